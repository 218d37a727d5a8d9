"""The PIC model as transformers and PEFT load, save and move it."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .attention.transfers import fetch
from .configuration_pic import PicCompressorConfig
from .decoder.lazy_weights import has_lazy_weights
from .decoder.loading import exact_frequencies, public_name
from .decoder.reader import Reader
from .hub.card import current_record, describe
from .hub.checkpoint_folder import save_files
from .hub.checkpoints import load, upload, write_checkpoint
from .inputs.vision import tower_of
from .writers.base import Writer


class PicPreTrainedModel(PreTrainedModel):
    """A base of `PicCompressorModel`, which makes the `reader` and the `compressor`."""

    config: PicCompressorConfig
    config_class = PicCompressorConfig
    supports_gradient_checkpointing = accepts_loss_kwargs = True
    reader: Reader
    compressor: Writer
    record: dict[str, Any]  # the training stages and results that the card shows
    _digest: tuple[object, str] = (None, "")  # of the compressor's weights, after the versions that they had then
    _loaded_digest: str | None = None

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        config: PicCompressorConfig | None = None,
        decoder: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **options: Any,
    ) -> Self:
        """Load a checkpoint, and the base that it names.

        Args:
            pretrained_model_name_or_path: a folder or a Hub id.
            decoder, tokenizer: use these, which are already loaded.
            options: `dtype`, `device_map`, `max_memory` and `attn_implementation` for the base; `weight_bits`, 8 or
                16, for its CPU kernels; `revision`, `token` and the Hub's other options; and fields of the config.

        Example:
            >>> model = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT, dtype="bfloat16")
        """
        model = load(cls, os.fspath(pretrained_model_name_or_path), config, decoder, tokenizer, options)
        model._loaded_digest = model.compressor_digest
        return model

    @classmethod
    def from_decoder(
        cls,
        decoder: str | os.PathLike[str] | PreTrainedModel,
        data: Any = None,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """A compressor for a decoder that has none, calibrated in minutes, with no labels and no training.

        The calibration is kept in the Hugging Face cache, so the same decoder and data then load at once.

        Args:
            decoder: a Hub id (with its `revision`), a folder, a GGUF file in either, or a loaded model.
            data: a text, or a list of texts and images, like those to be compressed. By default the decoder writes
                some text and, for a vision-language model, some pictures are drawn.
            options: as for `from_pretrained`, such as `method="exact"`.

        Example:
            >>> model = PicCompressorModel.from_decoder("HuggingFaceTB/SmolLM2-360M-Instruct")
        """
        try:  # a checkpoint's own code does not bring it along
            calibration = import_module("pic_compressor.calibration")
        except ModuleNotFoundError as error:
            raise ImportError("from_decoder needs the installed package: pip install brillm-pic") from error
        return calibration.calibrated_model(cls, decoder, data, tokenizer, revision, options)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the trained weights, config, code, tokenizer and card to `save_directory`.

        An earlier checkpoint there is replaced. If any other file is in the way, a `ValueError` names it.

        Example:
            >>> model.save_pretrained("runs/mine")
        """
        if not is_main_process:
            return
        # After add_adapter(), transformers saves the adapter alone.
        write = super().save_pretrained if self._hf_peft_config_loaded else partial(write_checkpoint, self)
        save_files(save_directory, partial(write, state_dict=state_dict))
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        base_hub_id: str | None = None,
        decoder_hub_id: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        tags: list[str] | None = None,
        max_shard_size: int | str | None = None,
        **commit: Any,
    ) -> CommitInfo:
        """Upload the checkpoint, with no base weights, training text or local paths.

        Args:
            base_hub_id, decoder_hub_id: the Hub ids of frozen models that were loaded from a folder.
            commit: `revision`, `commit_message`, `commit_description` and `create_pr`.

        Example:
            >>> model.push_to_hub("you/name", private=True)
        """
        self.config.base_hub_id = base_hub_id or self.config.base_hub_id
        self.config.decoder_hub_id = decoder_hub_id or self.config.decoder_hub_id
        describe(self, tags=tags)
        return upload(self, repo_id, private, token, **commit)

    def record_result(self, title: str, result: dict[str, Any]) -> None:
        """Have the card show `result` under `title`, until the weights change.

        Example:
            >>> model.record_result("My questions", evaluate_answers(model, passages))
        """
        record = current_record(self)
        self.record = {**record, "results": {**record.get("results", {}), title: result}}

    @property
    def decoder(self) -> PreTrainedModel:
        """The frozen language model. It is no submodule: adapters, optimisers and checkpoints never touch it."""
        return self.reader.model

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.get_input_embeddings()

    @property
    def device(self) -> torch.device:
        return self.reader.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.reader.model.dtype

    @property
    def window(self) -> int:
        """The most positions that a prompt and its reply may take. A memory takes one for each slot."""
        return self.reader.window

    @property
    def fingerprint(self) -> str:
        """What a memory is bound to: the decoder's weights, adapters, tokenizer and rotary settings."""
        return self.reader.fingerprint

    @property
    def compressor_digest(self) -> str:
        """Identifies the compressor's weights, on any device, in float32 or bfloat16. Memories record it."""
        tensors = [*self.compressor.parameters(), *self.compressor.buffers()]
        versions = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        if versions != self._digest[0]:
            rounded = fetch(tensor.detach().bfloat16().flatten() for tensor in tensors).view(torch.int16)
            self._digest = versions, hashlib.sha256(rounded.numpy().data).hexdigest()[:16]
        return self._digest[1]

    @property
    def compressor_name(self) -> str | None:
        """The checkpoint's Hub id, or the last part of its folder's path; None unless the weights are still its."""
        return public_name(self.name_or_path) if self.compressor_digest == self._loaded_digest else None

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **kwargs: Any) -> None:
        """Keep fewer activations in training, and compute them again for the backward pass."""
        if (activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("Reentrant checkpointing would drop the gradients of memories: set use_reentrant=False.")
        self.reader.checkpoints = self.compressor.reader.checkpoints = True

    def activation_checkpointing_disable(self) -> None:
        self.reader.checkpoints = self.compressor.reader.checkpoints = False

    @property
    def is_activation_checkpointing(self) -> bool:
        return self.reader.checkpoints

    def enable_input_require_grads(self) -> None:
        """Only reentrant checkpointing needs it, and its hook would sit on the frozen decoder."""

    def __setattr__(self, name: str, value: Any) -> None:
        # PEFT sets `peft_config` last. Finding our LoRA layers, it has left every weight of ours trainable, though it
        # will save the user's adapter alone.
        if name == "peft_config":
            for path, parameter in self.named_parameters():
                if value.keys().isdisjoint(path.split(".")):
                    parameter.requires_grad_(False)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `half` move the frozen models too."""
        for reader in {self.reader, self.compressor.reader}:
            if has_lazy_weights(reader.model) and fn(like := torch.zeros(0, dtype=torch.float32, device="cpu")) is like:
                continue  # nothing would change, and the weights need not be loaded
            with exact_frequencies(reader.model):
                (tower_of(reader.model) or reader.model)._apply(fn)
            reader.refresh()
        return super()._apply(fn, recurse)
