"""`PicCompressorModel`: a causal language model that can read a short memory in place of a text."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import (
    BatchFeature,
    Cache,
    GenerationMixin,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from .answer_adapter import AnswerAdapter
from .answer_text import AnswerText
from .answering import Asker, question_tree
from .attention.cache import MemoryCache, Part
from .calibration import CALIBRATED_SETTINGS, VISION_SETTINGS, calibrate
from .configuration_pic import PicCompressorConfig
from .decoder.branches import Tree, open_trees, tree_batches
from .decoder.generation import DECODER_OPTIONS, continue_rows, prepare_call
from .decoder.insertions import Memories, cache_for, repad, to_inputs, unpad
from .decoder.layers import exact_frequencies
from .decoder.loading import check_options, open_readers, place_weights
from .excerpts import Focus
from .focus import focus_contexts, focus_rows
from .hub.card import TEMPLATE_NAME, current_record, describe
from .hub.checkpoint_folder import save_files
from .hub.checkpoints import load, upload, write_checkpoint
from .inputs.segments import Tokens, count_slots
from .inputs.vision import tower_of
from .memory.memory import Memory
from .writers.base import Writer
from .writers.embeddings import AnchoredWriter, PlainWriter
from .writers.pooled import PooledWriter
from .writers.selected import SelectedWriter
from .writers.states import StateWriter

Context = str | Tokens | Memory | Sequence[str | Tokens | Memory] | None  # a PIL image may stand for a text

WRITERS: dict[tuple[str, str], Callable[..., Writer]] = {  # by carrier and form
    ("kv", "selected"): SelectedWriter,
    ("kv", "corrected"): PooledWriter,
    ("embeddings", "states"): StateWriter,
    ("embeddings", "corrected"): AnchoredWriter,
    ("embeddings", "plain"): PlainWriter,
}
REBUILD_START = "\nRepeat the text:"


class PicCompressorModel(PreTrainedModel, GenerationMixin):
    """A trained `compressor`, and the frozen `decoder` that reads what it writes.

    Args:
        config: names the frozen models. The compressor starts untrained.
        decoder, tokenizer: use these, which are already loaded.
        load_options: for the frozen models, as in `from_pretrained`.

    Example:
        >>> model = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
        >>> model.ask("When was the ferry built?", model.compress(text))
    """

    config: PicCompressorConfig
    record: dict[str, Any]  # the training stages and results that the card shows
    config_class = PicCompressorConfig
    supports_gradient_checkpointing = accepts_loss_kwargs = True

    def __init__(
        self,
        config: PicCompressorConfig,
        decoder: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **load_options: Any,
    ) -> None:
        check_options(load_options)
        config = copy.deepcopy(config)
        config.check()
        config._attn_implementation = "eager"  # transformers' kinds of attention concern the decoder alone
        super().__init__(config)
        self.post_init()  # before anything is attached that it would initialise

        source, self.reader = open_readers(config, decoder, tokenizer, load_options)
        self.layout, self.source_layout = self.reader.layout, source.layout
        self.tokenizer = self.layout.tokenizer
        self.decoder_name, self.generation_config = self.reader.name, self.decoder.generation_config
        self.record, self.card_template = {}, Path(__file__).with_name(TEMPLATE_NAME)
        # generate() and other tools look for these here.
        config.vocab_size, config.max_position_embeddings = self.decoder.config.vocab_size, self.window
        self.compressor = WRITERS[config.carrier, config.form](config, source, self.reader)
        start = self.reader.embed(self.reader.tensor(self.layout.ids(REBUILD_START))).detach().float()
        self.rebuild_token = nn.Parameter(start.mean(dim=0, keepdim=True))
        self.prompt = nn.Parameter(start.new_zeros(config.prompt_length, start.shape[1]), requires_grad=False)
        self.answer_adapter = AnswerAdapter(self.decoder, config.answer_rank) if config.answer_rank else None
        place_weights(self)
        self.eval()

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
            options: `dtype`, `device_map`, `max_memory` and `attn_implementation` for the base; `weight_bits=8` for
                its CPU kernels; `revision`, `subfolder`, `token` and the Hub's other options; and fields of the config.

        Example:
            >>> model = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT, dtype="bfloat16")
        """
        return load(cls, os.fspath(pretrained_model_name_or_path), config, decoder, tokenizer, options)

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
        """A compressor for any supported decoder, calibrated in minutes, with no labels and no training.

        The calibration is kept in the Hugging Face cache, so the same decoder and data then load at once.

        Args:
            decoder: a Hub id (with its `revision`), a folder, or a loaded model.
            data: a text, or a list of texts and images, like those to be compressed. By default the decoder writes
                some text and, for a vision-language model, some pictures are drawn.
            options: as for `from_pretrained`.

        Example:
            >>> model = PicCompressorModel.from_decoder("HuggingFaceTB/SmolLM2-360M-Instruct")
        """
        loaded = decoder if isinstance(decoder, nn.Module) else None
        name = getattr(loaded, "name_or_path", "") if loaded else os.fspath(decoder)
        if not name and tokenizer is None:
            raise ValueError("This decoder was not loaded from a folder or the Hub, so give its tokenizer too.")
        given = PicCompressorConfig.take_fields(options)
        settings = CALIBRATED_SETTINGS | given
        config = PicCompressorConfig(base_model=name or type(loaded).__name__, base_revision=revision, **settings)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = cls(config, loaded, tokenizer, **options)
        model.config.update(VISION_SETTINGS | given if model.layout.vision else {})
        calibrate(model, data)
        return model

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
        return self.reader.window

    @property
    def fingerprint(self) -> str:
        """What a memory is bound to: the decoder's weights, adapters, tokenizer and rotary settings."""
        return self.reader.fingerprint

    @property
    def stop_ids(self) -> set[int]:
        ids = self.generation_config.eos_token_id
        return {*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id} - {None}

    @overload
    def compress(self, text: str | Tokens | Memory, ratio: float | None = ..., slots: int | None = ...) -> Memory: ...
    @overload
    def compress(self, text: list[Any], ratio: float | None = ..., slots: int | None = ...) -> list[Memory]: ...
    def compress(
        self, text: str | Tokens | Memory | list[Any], ratio: float | None = None, slots: int | None = None
    ) -> Memory | list[Memory]:
        """Turn a text or an image into a memory, or a memory into a smaller one. A list gives a list.

        Args:
            text: a text, a PIL image (for a vision-language model), a `Memory`, or a list of them.
            ratio: the text's tokens for each slot; by default the checkpoint's.
            slots: a number of slots, in place of a ratio. No text gets more than it has tokens, and no memory grows.

        Example:
            >>> memory = model.compress(text, ratio=8)
        """
        if ratio is not None and slots is not None:
            raise ValueError("Give a ratio or a number of slots, not both.")
        items = list(text) if isinstance(text, list | tuple) else [text]
        sources = [item if isinstance(item, Memory) else self.source_layout.tokenize(item) for item in items]
        sizes = [source.num_tokens if isinstance(source, Memory) else len(source.ids) for source in sources]
        counts = [count_slots(size, self.config.ratio if ratio is None else ratio, slots) for size in sizes]
        memories = self.compressor.compress(sources, counts)
        return memories if isinstance(text, list | tuple) else memories[0]

    def load_memory(self, path: str | os.PathLike[str]) -> Memory:
        """Read the memory that `Memory.save` wrote to `path`. One made for another decoder is refused.

        Example:
            >>> memory = model.load_memory("report.memory")
        """
        memory = Memory.load(path)
        memory.check_decoder(self.decoder_name, self.fingerprint)
        return memory.to(self.device)

    def ask(
        self,
        question: str,
        context: Context = None,
        max_new_tokens: int | None = None,
        instruction: str | None = None,
        focus: bool = True,
        decline: bool = True,
        **options: Any,
    ) -> AnswerText:
        """Answer a question, greedily unless `options` say otherwise. The text is empty if the reader finds no answer.

        Args:
            context: a memory, a text or image (which is read uncompressed), a list that mixes them, or None.
            max_new_tokens: by default 64 through an answer adapter, and else 32. The result's `is_cut` tells.
            instruction: read in place of the checkpoint's task prompt and answer adapter.
            focus: of long memories, read only the parts that the question needs. False reads everything at once.
            decline: False always answers.
            options: for `generate`, such as `streamer`, `do_sample` and `temperature`.

        Example:
            >>> model.ask("Who signed it?", memory, instruction="Answer in one sentence.")
        """
        if isinstance(context, str) and not context.strip():
            raise ValueError("The text is empty. To ask without a context, pass None.")
        return self.ask_many([[question]], [context], max_new_tokens, instruction, focus, decline, **options)[0][0]

    def ask_many(
        self,
        questions: Sequence[Sequence[str]],
        contexts: Sequence[Context],
        max_new_tokens: int | None = None,
        instruction: str | None = None,
        focus: bool = True,
        decline: bool = True,
        **options: Any,
    ) -> list[list[AnswerText]]:
        """`ask` every one of `questions[i]` about `contexts[i]`, in batches, reading each context once.

        Example:
            >>> (where, when), (what,) = model.ask_many([["Where?", "When?"], ["What?"]], [ferry, mill])
        """
        asker = Asker(self, max_new_tokens, instruction, decline, options)
        return asker.answer(questions, [self.layout.items(context) for context in contexts], focus)

    def focus(self, question: str, context: Context) -> Focus:
        """What `ask` reads: the `context` with its long memories cut down to what `question` needs, and their `spans`.

        Memories of up to 512 tokens in all are kept whole, and so is any text.

        Example:
            >>> found = model.focus("Who signed it?", memory)
            >>> [text[span.start : span.end] for span in found.spans], model.ask("Who signed it?", found.context)
        """
        return focus_contexts(self.reader, self.config.focus_heads, self.layout.items(context), [question])[0]

    def prepare_inputs(
        self, messages: Sequence[Any], add_generation_prompt: bool = True, **template_options: Any
    ) -> BatchFeature:
        """Inputs for `generate` or the model itself, in the tokenizer's chat template.

        Args:
            messages: a chat, or a list of chats. A content, also a tool's, is a text, image or `Memory`, or a list.
            template_options: for `apply_chat_template`, such as `tools`.

        Example:
            >>> inputs = model.prepare_inputs([{"role": "user", "content": [memory, " Sum this up."]}])
        """
        chats = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        rows = [self.layout.chat(c, add_generation_prompt=add_generation_prompt, **template_options) for c in chats]
        return to_inputs(rows, self.tokenizer.pad_token_id or 0, self.device)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        memory: Memories = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        context: Sequence[Sequence[str | Tokens]] | None = None,
        ratio: Sequence[float] = (),
        distill: Sequence[bool] = (),
        branch_ids: Tensor | None = None,
        objective: Callable[..., Tensor] | None = None,
        **decoder_options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Logits for `input_ids`, as from any causal model, with a loss if there are `labels`, and a cache.

        Args:
            memory: read where the first user's turn opens, or before a plain prompt: one for all rows, or a list
                with one or None for each. `prepare_inputs` gives one that stands amid the ids.
            cache: that of an earlier call, to go on from. It holds the memory.
            context, ratio, distill, branch_ids, objective: from `PicCollator`, for training. Only a loss is returned.

        Example:
            >>> loss = model(input_ids, memory=memory, labels=input_ids).loss
        """
        if context is not None:
            if objective is None:
                raise TypeError("context is for training batches. To read a memory, pass it as memory=.")
            losses = objective(self, context, ratio, distill, input_ids, branch_ids, labels)
            count = len(losses) if num_items_in_batch is None else num_items_in_batch
            return CausalLMOutputWithPast(loss=losses.sum() / count)
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if isinstance(logits_to_keep, Tensor) or (attention_mask is not None and attention_mask.dim() != 2):
            raise ValueError("The PIC model takes a number as logits_to_keep, and an attention_mask of two dimensions.")
        decoder_options.pop("token_type_ids", None)  # some tokenizers give them, and no decoder reads them
        if unknown := [name for name, value in decoder_options.items() if value is not None and value is not False]:
            raise TypeError(f"The PIC model takes no {unknown[0]}. For text alone, model.decoder may.")
        width = inputs.shape[1]
        real = [[True] * width] * len(inputs) if attention_mask is None else attention_mask[:, -width:].bool().tolist()
        cache = cache_for(self.reader, memory, cache, unpad(inputs, real))
        real = [[False] * width if row.is_finished else flags for row, flags in zip(cache.rows, real, strict=True)]

        keep, states = width if output_hidden_states else min(logits_to_keep or width, width), []
        observe = (lambda layer, hidden, normalised: states.append(hidden)) if output_hidden_states else None
        hidden = self.reader.read(cache, unpad(inputs, real), keep, observe)
        cache.length += width
        output = CausalLMOutputWithPast(logits=repad(self.reader.logits(hidden), real, keep)[:, -logits_to_keep:])
        if labels is not None:
            loss = self.decoder.loss_function(output.logits, labels, self.config.vocab_size, num_items_in_batch)
            output = CausalLMOutputWithPast(loss=loss, logits=output.logits)
        if use_cache is not False:
            output["cache"] = cache
        if output_hidden_states:
            output["hidden_states"] = tuple(repad(own, real, keep).clone() for own in (*states, hidden))
        return output.to_tuple() if return_dict is False else output

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        memory: Memories = None,
        focus: bool | str = False,
        **options: Any,
    ) -> Any:
        """The stock `generate`, with its sampling, beams and streamers. It returns the prompt and the new tokens.

        Args:
            memory: as for the model itself.
            focus: of long memories, read only the parts that each row's prompt needs, or that this question needs.
            options: those of transformers. To go on, pass an earlier output's `sequences` and its `cache`.

        Example:
            >>> out = model.generate(input_ids, memory=memory, return_dict_in_generate=True)
            >>> longer = model.generate(out.sequences, cache=out.cache)
        """
        input_ids, cache = options.pop("inputs", input_ids), options.pop("cache", None)
        if focus and memory is not None:
            inputs = options.get("inputs_embeds") if input_ids is None else input_ids
            memory = focus_rows(self.reader, self.config.focus_heads, inputs, attention_mask, memory, focus)
        needs_decoder = cache is not None or any(options.get(name) is not None for name in DECODER_OPTIONS)
        if needs_decoder and memory is None and not isinstance(cache, MemoryCache):
            return self.decoder.generate(input_ids, attention_mask=attention_mask, cache=cache, **options)
        return super().generate(input_ids, **prepare_call(self, input_ids, attention_mask, memory, cache, options))

    @property
    def rebuild_id(self) -> int:
        """Ids past the vocabulary stand for learned embeddings: the paper's <AE>, then the task prompt."""
        return self.config.vocab_size

    def embed(self, ids: list[int]) -> Tensor:
        tokens = self.reader.tensor(ids)
        words = self.reader.embed(tokens.clamp(max=self.rebuild_id - 1))
        if max(ids, default=0) < self.rebuild_id:
            return words
        # An unused <AE> gets no gradient, so that training on questions leaves it as it is.
        rebuild = self.rebuild_token if self.rebuild_id in ids else self.rebuild_token.detach()
        learned = torch.cat([rebuild, self.prompt]).to(words)[(tokens - self.rebuild_id).clamp(min=0)]
        return torch.where(tokens[:, None] < self.rebuild_id, words, learned)

    def question_tree(self, questions: Sequence[str], instruction: str | None = None) -> Tree:
        """What follows a context: the prompt, then each question up to where its answer starts."""
        return question_tree(self, questions, instruction)

    @torch.no_grad()
    def continue_trees(
        self, contexts: Sequence[Sequence[Part]], trees: Sequence[Tree], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        """What the decoder writes after each branch, up to a stop token; greedily, unless `options` say otherwise."""
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        self.reader.check(contexts, [tree.height + max_new_tokens for tree in trees])
        written: list[list[int]] = []
        for group in tree_batches(contexts, trees):
            cache, branches = open_trees(self.reader, self.embed, contexts[group], trees[group])
            written += continue_rows(self, cache, branches, {**options, "max_new_tokens": max_new_tokens})
        return written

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
            with exact_frequencies(reader.model):
                (tower_of(reader.model) or reader.model)._apply(fn)
            reader.refresh()
        return super()._apply(fn, recurse)
