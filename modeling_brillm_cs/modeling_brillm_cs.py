"""BriLLM-CS as a transformers model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from .backend import kernels_for
from .brillm_format import BrillmFiles, File
from .configuration_brillm_cs import BrillmCsConfig
from .count_sketch import CountSketch
from .edges import EdgeTable
from .graph import check_ids, count_graph
from .heavy_hitters import Counts, Gates
from .memories import DecayingMemory, MeanMemory, Memory
from .network import GraphNetwork, Trace
from .phrases import PhraseGate
from .pretrained import BrillmCsPreTrainedModel
from .sketch_reader import SketchReader
from .state import BrillmCsState

TOKENS_PER_MIX = 128  # The experts' counts take 144 kB a token, so they are made and mixed a few tokens at a time.
# The heavy hitters reward whatever was just said, so text that is left alone soon loops.
AGAINST_LOOPS = {"repetition_penalty": 1.8, "no_repeat_ngram_size": 4}
# Arguments of `generate` that only the stock loop serves.
STOCK_ONLY = (
    "return_dict_in_generate", "cache", "past_key_values", "custom_generate", "synced_gpus", "stop_strings",
    "token_healing", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "penalty_alpha",
    "dola_layers", "constraints", "force_words_ids", "prefill_chunk_size",
)  # fmt: skip


def _decode_with_kernels(
    streamer: BaseStreamer | None, model: "BrillmCsForCausalLM", input_ids: Tensor, logits_processor: list,
    stopping_criteria: list, generation_config: GenerationConfig, **model_kwargs: Any,
) -> Tensor:  # fmt: skip
    tokens, mask = model._checked(input_ids, model_kwargs.get("attention_mask"), None)
    kernels = kernels_for(model.network.shared_bias)
    assert kernels is not None
    stepper = kernels.Stepper(model, model.empty_state(len(tokens)))
    mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
    return kernels.decode(stepper, input_ids, mask, logits_processor, stopping_criteria, generation_config, streamer)


class NoSelfEdges(LogitsProcessor):
    """A token may not follow itself, as in the decoding of BriLLM's own code."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        nodes = torch.arange(scores.shape[1], device=scores.device)
        return scores.masked_fill(input_ids[:, -1:] == nodes, -torch.inf)


@dataclass
class BrillmCsOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: BrillmCsState | None = None
    last_hidden_state: Tensor | None = None


class BrillmCsForCausalLM(BrillmCsPreTrainedModel, GenerationMixin):
    """A graph language model whose history is a sketch, mixed with the document's own n-gram counts.

    Example:
        >>> model = AutoModelForCausalLM.from_pretrained(modeling_brillm_cs.ENGLISH_CHECKPOINT)
    """

    # Assisted decoding is absent: it would have to roll the state back.
    _supported_generation_modes = ["greedy_search", "sample", "beam_search", "beam_sample"]
    _keys_to_ignore_on_load_unexpected = [r"^reader\."]  # when count_sketch_bytes=0 chooses the table

    def __init__(self, config: BrillmCsConfig) -> None:
        config.check()  # `from_pretrained` overrides settings after the config has checked itself.
        super().__init__(config)
        self.network = GraphNetwork(config)
        self.gates = Gates(config)
        if config.count_sketch_bytes:
            self.reader = SketchReader(config)
        self.post_init()

    @property
    def mixer(self) -> Gates | SketchReader:
        """What mixes the document's counts into the prediction: the table's gates, or the Count-Sketch's reader."""
        return self.reader if self.config.count_sketch_bytes else self.gates

    @classmethod
    def from_corpus(cls, config: BrillmCsConfig, tokens: Tensor) -> "BrillmCsForCausalLM":
        """An untrained model whose edges and prior are counted from a corpus.

        Args:
            config: Its `eos_token_id` tells the prior where documents begin.
            tokens: The training text, as one stream of ids.

        Example:
            >>> model = BrillmCsForCausalLM.from_corpus(BrillmCsConfig(vocab_size=len(tokenizer)), stream)
        """
        graph, sizes = count_graph(tokens, config)
        model = cls(BrillmCsConfig(**{**config.to_dict(), **sizes}))
        model.network.graph.load_state_dict(graph)
        if config.topics:
            model.gates.occurrences.copy_(torch.bincount(tokens, minlength=config.vocab_size))
        model.generation_config.update(**AGAINST_LOOPS)
        return model

    @classmethod
    def from_brillm(
        cls, weights: File, vocabulary: File, edges: File | None = None, **settings: Any
    ) -> "BrillmCsForCausalLM":
        """A model of BriLLM 0.5, from the files that its authors publish. Its greedy text is that of their `decode`.

        Args:
            weights: The state dict, such as `model_zh.bin`, or a checkpoint of their training.
            vocabulary: The JSON file of tokens and their numbers.
            edges: The JSON file of word frequencies, which says what edges own a matrix. Without it, all do.
            settings: Another `memory` and its sizes, `heavy_hitters` and theirs, or `position_scheme`.

        Example:
            >>> model = BrillmCsForCausalLM.from_brillm("model_zh.bin", "vocab_wiki_4k.json", "word_frequency.json")
        """
        files = BrillmFiles(weights, vocabulary, edges)
        model = cls(files.config(**settings))
        files.load_into(model.network)
        if model.config.topics:
            model.gates.occurrences.copy_(files.frequencies.clamp(min=0).sum(0))
        model.config.run = {"converted": True}
        model.generation_config.no_self_edges = True
        if model.config.heavy_hitters:
            model.generation_config.update(**AGAINST_LOOPS)
        return model.eval()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, GraphNetwork | EdgeTable | Memory | PhraseGate | Gates | SketchReader):
            module.reset_parameters()

    def get_input_embeddings(self) -> nn.Module:
        return self.network.start_bias

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def empty_state(self, rows: int) -> BrillmCsState:
        state = self.network.empty_state(rows)
        if self.config.heavy_hitters:
            state.counts = self.mixer.empty_counts(rows, state.length.device)
        return state

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: BrillmCsState | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> BrillmCsOutput | tuple:
        """Exact logits over the whole vocabulary. With heavy hitters they are log-probabilities.

        Args:
            input_ids: (batch, length), one document a row.
            attention_mask: 0 on padding, which may stand anywhere.
            cache: The state that an earlier call returned. It is advanced in place.
            labels: For a `loss`, which in training mode includes the config's penalties. -100 is not scored.
            use_cache: Return the state. By default it is returned when there are no labels.
            logits_to_keep: Score only so many last positions. 0 is all.
            return_dict: False gives a tuple.

        Example:
            >>> state = model(first_part, logits_to_keep=1).cache
            >>> logits = model(second_part, cache=state).logits
        """
        if kwargs.get("inputs_embeds") is not None:
            raise ValueError("BriLLM-CS follows edges between tokens, so it takes input_ids and not inputs_embeds.")
        if kwargs.get("past_key_values") is not None:
            raise ValueError("Pass the state as cache, not as past_key_values.")
        if input_ids is None or input_ids.ndim != 2:
            raise ValueError("input_ids must have the shape (batch, length).")
        tokens, mask = self._checked(input_ids, attention_mask, cache)
        state = cache if cache is not None else self.empty_state(len(tokens))
        table = self.network.edges(state.signal.dtype)
        trace = self.network(table, tokens, mask, state)
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        skipped = max(tokens.shape[1] - logits_to_keep, 0) if logits_to_keep else 0
        logits = self._logits(table, trace, tokens, mask, state.counts, skipped)

        loss = None
        if labels is not None:
            check_ids(labels.masked_fill(labels == -100, 0), self.config.vocab_size, "labels")
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
            if self.training:
                share = (labels[:, 1:] != -100).sum() / items if (items := kwargs.get("num_items_in_batch")) else 1
                loss = loss + share * self.network.penalties(trace, mask)[0]
        keep_state = labels is None if use_cache is None else use_cache
        output = BrillmCsOutput(loss, logits, state if keep_state else None, trace.signals)
        return output.to_tuple() if return_dict is False else output

    def _checked(
        self, tokens: Tensor, mask: Tensor | None, cache: BrillmCsState | None
    ) -> tuple[Tensor, Tensor | None]:
        if tokens.numel() == 0:
            raise ValueError("The prompt is empty: BriLLM-CS needs at least one token to start from.")
        if cache is not None and getattr(cache, "layout", None) != self.network.layout:
            raise ValueError("cache must be a state that this model returned.")
        if cache is not None and len(cache.length) != len(tokens):
            raise ValueError(f"The cache holds {len(cache.length)} texts, and input_ids has {len(tokens)}.")
        if mask is not None:
            mask = mask[:, -tokens.shape[1] :].bool()
            if cache is None and not mask.any(1).all():
                raise ValueError("A prompt in the batch is empty: its attention_mask is all zeros.")
            tokens = tokens * mask
        check_ids(tokens, self.config.vocab_size)
        return tokens.long(), mask

    def _logits(
        self, table: Tensor, trace: Trace, tokens: Tensor, mask: Tensor, counts: Counts | CountSketch | None,
        skipped: int,
    ) -> Tensor:  # fmt: skip
        recent, lengths, signals = trace.recent, trace.lengths, trace.signals
        if skipped:
            if counts is not None:
                counts.advance(tokens[:, :skipped], mask[:, :skipped], read=False)
            recent, lengths, signals, tokens, mask = (x[:, skipped:] for x in (recent, lengths, signals, tokens, mask))
        scores = self.network.scores(table, recent.flatten(0, 1), lengths.flatten(), signals.flatten(0, 1))
        scores = scores.view(*tokens.shape, -1)
        if counts is None:
            return scores
        columns = scores.softmax(-1), self.network.graph.tables()[1].totals[recent[..., -1]], signals, tokens, mask
        steps = max(1, TOKENS_PER_MIX // tokens.shape[0])
        if tokens.shape[1] <= steps:
            return self._mixed(counts, *columns)
        parts = zip(*(column.split(steps, dim=1) for column in columns), strict=True)
        return torch.cat([self._mixed(counts, *part) for part in parts], dim=1)

    def _mixed(
        self, counts: Counts | CountSketch, probabilities: Tensor, frequencies: Tensor, signals: Tensor,
        tokens: Tensor, mask: Tensor,
    ) -> Tensor:  # fmt: skip
        columns = probabilities, counts.advance(tokens, mask, read=True), frequencies, signals
        evidence = self.mixer.evidence(*(column.flatten(0, 1) for column in columns))
        return self.mixer(evidence).view_as(probabilities)

    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Continue prompts, with the arguments of any transformers model.

        Greedy decoding and sampling run in the kernels' own loop, which has the stock loop's scores.

        Args:
            inputs: The prompts' ids, padded on the left.
            generation_config: By default the checkpoint's, which penalises repeats. Keywords override it.
                With `no_self_edges`, which a converted BriLLM sets, no token follows itself.

        Example:
            >>> model.generate(**tokenizer("The river", return_tensors="pt"), max_new_tokens=40, do_sample=True)
        """
        configs = [config for config in (generation_config, self.generation_config) if config is not None]

        def setting(name: str) -> Any:
            values = kwargs.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in values if value is not None), None)

        if setting("no_self_edges"):
            logits_processor = LogitsProcessorList([NoSelfEdges(), *(logits_processor or ())])
        kwargs.pop("no_self_edges", None)
        if not args and self._suits_kernels(setting):
            kwargs["custom_generate"] = partial(_decode_with_kernels, kwargs.get("streamer"))
        return super().generate(inputs, generation_config, logits_processor, *args, **kwargs)

    def _suits_kernels(self, setting: Callable[[str], Any]) -> bool:
        """Not if the call wants more than ids, or if the memory is one that the kernels do not know."""
        is_known = isinstance(self.network.memory, DecayingMemory) or type(self.network.memory) is MeanMemory
        is_plain = not (self.training or torch.is_autocast_enabled("cpu") or setting("use_cache") is False)
        wants_more = (setting("num_beams") or 1) > 1 or any(setting(name) not in (None, False) for name in STOCK_ONLY)
        return bool(kernels_for(self.network.shared_bias)) and is_known and is_plain and not wants_more

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The stock method, without the masks and positions that would take a tenth of a token's time."""
        if next_sequence_length is not None and next_sequence_length < 1:
            raise ValueError("The cache has read all of input_ids already. Give it at least one token more.")
        new = input_ids if next_sequence_length is None else input_ids[:, -next_sequence_length:]
        inputs: dict[str, Any] = {
            name: kwargs[name] for name in ("cache", "use_cache", "logits_to_keep") if name in kwargs
        }
        device, mask = self.network.shared_bias.device, kwargs.get("attention_mask")
        if mask is not None:
            inputs["attention_mask"] = mask[:, -new.shape[1] :].to(device)
        return {"input_ids": new.to(device), **inputs}


BrillmCsForCausalLM.register_for_auto_class("AutoModelForCausalLM")
