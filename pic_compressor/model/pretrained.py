"""Building, loading and moving a model that holds only what was trained, and borrows the rest."""

import copy
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file, logging

from .adapters import match_ranks
from .card import RECORD_NAME, TEMPLATE_NAME
from .compressor import Compressor, depth
from .configuration_pic import PicCompressorConfig
from .fingerprint import fingerprint, same_decoder, weights_state
from .hub import PublishingMixin
from .layout import ANSWER_LEAD, INSTRUCTION, Layout
from .loading import (
    HUB_OPTIONS,
    MODEL_OPTIONS,
    freeze,
    hub_options,
    load_frozen,
    load_tokenizer,
    pin_revision,
    public_name,
)
from .reader import Reader
from .rotation import rotary_frequencies

REBUILD_START = "\nRepeat the text:"

logger = logging.get_logger(__name__)


class PicPreTrainedModel(PublishingMixin):
    config: PicCompressorConfig
    config_class = PicCompressorConfig
    supports_gradient_checkpointing = True

    def __init__(
        self,
        config: PicCompressorConfig,
        decoder: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **load_options: Any,
    ) -> None:
        """An untrained compressor over the models that `config` names, or over a `decoder` that is already loaded."""
        config = copy.deepcopy(config)
        config.check()
        config._attn_implementation = "eager"  # this model has no attention of its own
        super().__init__(config)
        self.post_init()  # before anything is attached that it would initialise

        name_key, revision_key = (
            ("decoder_model", "decoder_revision") if config.decoder_model else ("base_model", "base_revision")
        )
        name, revision = getattr(config, name_key), getattr(config, revision_key)
        if decoder is None:
            setattr(config, revision_key, revision := pin_revision(name, revision, load_options))
            decoder = load_frozen(name, revision, load_options)
        else:
            decoder = freeze(decoder)
            if decoder.name_or_path and decoder.name_or_path != name:
                name, revision = decoder.name_or_path, None
                config.update({name_key: name, revision_key: None})
        for key in ("base_model", "decoder_model"):
            if os.path.isdir(getattr(config, key) or ""):
                setattr(config, key, os.path.abspath(getattr(config, key)))
        self.record, self.card_template = {}, Path(__file__).with_name(TEMPLATE_NAME)
        self.tokenizer = tokenizer or load_tokenizer(name, revision, load_options)
        self.layout = self.source_layout = Layout(self.tokenizer)
        self.decoder_name = public_name(name)
        self.reader = Reader(decoder, self.layout.sink)
        self.prepare_inputs_for_generation = decoder.prepare_inputs_for_generation  # PEFT's CAUSAL_LM wants it
        self._fingerprint: tuple[object, str] | None = None

        base = decoder
        if config.decoder_model:
            config.base_revision = pin_revision(config.base_model, config.base_revision, load_options)
            placed = {**load_options, "dtype": decoder.dtype, "device_map": decoder.device}
            base = load_frozen(config.base_model, config.base_revision, placed)
            self.source_layout = Layout(load_tokenizer(config.base_model, config.base_revision, load_options))
        source = self.reader if config.carrier == "kv" else Reader(base, self.source_layout.sink, depth(config, base))
        self.compressor = Compressor(config, base, source, decoder.config.hidden_size)
        self.rebuild_token = nn.Parameter(self._start_from(REBUILD_START).mean(dim=0, keepdim=True))
        self.prompt = nn.Parameter(torch.zeros(config.prompt_length, decoder.config.hidden_size), requires_grad=False)
        self.to(decoder.device).eval()

    @property
    def decoder(self) -> PreTrainedModel:
        """The frozen language model. It is no submodule: adapters, optimisers and checkpoints never touch it."""
        return self.reader.model

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.dtype

    @classmethod
    def can_generate(cls) -> bool:
        """`generate` is the decoder's. As remote code, transformers would otherwise set up a second one here."""
        return False

    @property
    def generation_config(self) -> GenerationConfig:
        return self.decoder.generation_config

    @generation_config.setter
    def generation_config(self, config: GenerationConfig) -> None:
        self.decoder.generation_config = config

    @property
    def window(self) -> int:
        return self.decoder.config.max_position_embeddings

    @property
    def stop_ids(self) -> set[int]:
        ids = self.decoder.generation_config.eos_token_id
        return {*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id} - {None}

    @property
    def fingerprint(self) -> str:
        """What a memory is bound to: the decoder's weights, adapters, tokenizer and rotary settings."""
        state, cached = weights_state(self.decoder), self._fingerprint
        if cached is None or cached[0] != state:
            cached = self._fingerprint = state, fingerprint(self.decoder, self.layout.identity)
        return cached[1]

    @property
    def rebuild_id(self) -> int:
        """Ids past the vocabulary stand for learned embeddings: the paper's <AE>, then the task prompt."""
        return self.decoder.config.vocab_size

    def embed(self, ids: list[int]) -> Tensor:
        tokens = self.reader.tensor(ids)
        words = self.reader.embed(tokens.clamp(max=self.rebuild_id - 1))
        if max(ids) < self.rebuild_id:
            return words
        # An unused <AE> gets no gradient, so that training on questions leaves it as it is.
        rebuild = self.rebuild_token if self.rebuild_id in ids else self.rebuild_token.detach()
        learned = torch.cat([rebuild, self.prompt]).to(words)[(tokens - self.rebuild_id).clamp(min=0)]
        return torch.where(tokens[:, None] < self.rebuild_id, words, learned)

    def set_prompt(self, prompt: Tensor, lead_length: int) -> None:
        """Give the model a task prompt, whose last `lead_length` embeddings lead into the answer."""
        self.prompt = nn.Parameter(prompt.detach().to(self.device, torch.float32, copy=True), requires_grad=False)
        self.config.prompt_length, self.config.lead_length = len(prompt), lead_length

    def start_prompt(self, lead: str = ANSWER_LEAD) -> None:
        """Add the parts that the task prompt lacks, as the embeddings of written words, to be trained."""
        prompt = self.prompt if self.config.prompt_length else self._start_from(INSTRUCTION)
        if not self.config.lead_length:
            words = self._start_from(lead)
            self.set_prompt(torch.cat([prompt, words]), len(words))

    def _start_from(self, text: str) -> Tensor:
        return self.reader.embed(self.reader.tensor(self.layout.ids(text))).detach().float()

    def __setattr__(self, name: str, value: Any) -> None:
        # PEFT sets `peft_config` last. Finding our LoRA layers, it has left every weight of ours trainable, though it
        # will save the user's adapter alone.
        if name == "peft_config":
            for path, parameter in self.named_parameters():
                if value.keys().isdisjoint(path.split(".")):
                    parameter.requires_grad_(False)
        super().__setattr__(name, value)

    def _borrowed(self) -> list[nn.Module]:
        readers = {self.reader, self.compressor.reader}
        return [tree for reader in readers for tree in (reader.model, reader.layers)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        frequencies = rotary_frequencies(self, *self._borrowed())
        for tree in self._borrowed():
            tree._apply(fn)
        super()._apply(fn, recurse)
        for module, exact in frequencies:
            module.inv_freq = exact.to(self.device)
        return self

    def train(self, mode: bool = True) -> Self:
        for layer in self.reader.layers.layers:
            layer.training = mode  # activation checkpointing needs it; dropout within stays off
        return super().train(mode)

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **kwargs: Any) -> None:
        options = {"use_reentrant": False, **(activation_checkpointing_kwargs or {})}
        if options["use_reentrant"]:
            raise ValueError("Reentrant checkpointing would drop the gradients of memories: set use_reentrant=False.")
        super().activation_checkpointing_enable(options, **kwargs)

    def enable_input_require_grads(self) -> None:
        """Only reentrant checkpointing needs it, and its hook would sit on the frozen decoder."""

    def _set_gradient_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        for tree in (self.compressor.model, self.reader.layers):
            tree._set_gradient_checkpointing(*args, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        config: PicCompressorConfig | None = None,
        decoder: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a checkpoint, and the base that it names. `decoder` reuses a model that is already in memory."""
        path = os.fspath(pretrained_model_name_or_path)
        if kwargs.get("quantization_config") is not None:
            raise ValueError("PIC does not support a quantised base: leave quantization_config out.")
        kwargs["dtype"] = kwargs.pop("torch_dtype", None) or kwargs.get("dtype")
        options = {name: kwargs.pop(name, None) for name in (*HUB_OPTIONS, *MODEL_OPTIONS)}
        where = {
            "revision": kwargs.pop("revision", None),
            "subfolder": kwargs.pop("subfolder", ""),
            **hub_options(options),
        }
        if config is None:
            config, _ = PicCompressorConfig.from_pretrained(path, return_unused_kwargs=True, **where, **kwargs)
        if config.model_type != PicCompressorConfig.model_type:
            raise ValueError(f"{path} is a {config.model_type} model, not a PIC checkpoint. Train one over it.")
        optional = partial(cached_file, path, _raise_exceptions_for_missing_entries=False, **where)
        if tokenizer is None and optional("tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(path, config=config, **where)
        try:
            weights = load_file(cached_file(path, SAFE_WEIGHTS_NAME, **where))
        except SafetensorError as error:
            raise ValueError(f"The weights of {path} are damaged: {error}") from error
        with torch.random.fork_rng(devices=[]):
            model = cls(config, decoder, tokenizer, **options)
            match_ranks(model, weights)
        wanted = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if wrong := sorted(set(wanted.items()) ^ {(name, tensor.shape) for name, tensor in weights.items()}):
            raise ValueError(
                f"{path} was not trained for {model.decoder_name} with this config: {wrong[0][0]} differs."
            )
        model.load_state_dict(weights)
        if record := optional(RECORD_NAME):
            model.record = json.loads(Path(record).read_bytes())
        trained_for = model.record.get("decoder")
        if decoder is not None and trained_for and not same_decoder(trained_for, model.fingerprint):
            logger.warning(f"{model.decoder_name} is not the decoder that {path} was trained for: evaluate it first.")
        if not model.card_template.exists():  # as remote code, which brings only Python files along
            model.card_template = Path(cached_file(path, TEMPLATE_NAME, **where))
        model.name_or_path = model.config.name_or_path = path
        # AutoModel was given an adapter, and has found the checkpoint that the adapter names.
        if adapter := (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
            revision = kwargs["adapter_kwargs"].get("revision")
            model = PeftModel.from_pretrained(
                model, adapter, revision=revision, **hub_options(options)
            ).merge_and_unload()
        return model.eval()
