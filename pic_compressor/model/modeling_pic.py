"""`PicCompressorModel`: a causal language model that can read a short memory in place of a text."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from torch import nn
from transformers import BatchFeature, PreTrainedModel, PreTrainedTokenizerBase

from .answer_adapter import AnswerAdapter
from .answer_text import AnswerText
from .answering import Asker, question_tree
from .causal_lm import PicCausalLM
from .configuration_pic import PicCompressorConfig
from .decoder.branches import Tree
from .decoder.insertions import to_inputs
from .decoder.loading import check_options, open_readers
from .excerpts import Focus
from .export import export_inputs
from .focus import focus_contexts
from .hub.card import TEMPLATE_NAME
from .inputs.segments import Tokens, count_slots
from .memory.memory import Memory
from .writers.base import Writer
from .writers.embeddings import AnchoredWriter, PlainWriter
from .writers.pooled import PooledWriter
from .writers.selected import SelectedWriter
from .writers.states import StateWriter

Source = str | Tokens | Memory  # a PIL image may stand for a text
Context = Source | Sequence[Source] | None

WRITERS: dict[tuple[str, str], Callable[..., Writer]] = {  # by carrier and form
    ("kv", "selected"): SelectedWriter,
    ("kv", "corrected"): PooledWriter,
    ("embeddings", "states"): StateWriter,
    ("embeddings", "corrected"): AnchoredWriter,
    ("embeddings", "plain"): PlainWriter,
}
REBUILD_START = "\nRepeat the text:"


class PicCompressorModel(PicCausalLM):
    """A trained `compressor`, and the frozen `decoder` that reads what it writes.

    Its bases give it `from_pretrained`, `from_decoder` and saving, and `forward` and `generate`.

    Args:
        config: names the frozen models. The compressor starts untrained.
        decoder, tokenizer: use these, which are already loaded.
        load_options: for the frozen models, as in `from_pretrained`.

    Example:
        >>> model = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
        >>> model.ask("When was the ferry built?", model.compress(text))
    """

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
        config.vocab_size, config.max_position_embeddings = self.reader.config.vocab_size, self.window
        self.compressor = WRITERS[config.carrier, config.form](config, source, self.reader)
        start = self.reader.embed(self.reader.tensor(self.layout.ids(REBUILD_START))).detach().float()
        self.rebuild_token = nn.Parameter(start.mean(dim=0, keepdim=True))
        self.prompt = nn.Parameter(start.new_zeros(config.prompt_length, start.shape[1]), requires_grad=False)
        self.answer_adapter = AnswerAdapter(self.decoder, config.answer_rank) if config.answer_rank else None
        self.compressor.place()
        devices = {name: parameter.device for name, parameter in self.decoder.named_parameters()}
        if len(set(devices.values())) > 1:
            self.hf_device_map = devices  # without it, `Trainer` and pipelines would move everything to one device
        self.eval()

    @overload
    def compress(
        self,
        text: Source,
        ratio: float | None = ...,
        slots: int | None = ...,
        *,
        method: str | None = ...,
        even: bool = ...,
    ) -> Memory: ...
    @overload
    def compress(
        self,
        text: list[Any],
        ratio: float | None = ...,
        slots: int | None = ...,
        *,
        method: str | None = ...,
        even: bool = ...,
    ) -> list[Memory]: ...
    def compress(
        self,
        text: Source | list[Any],
        ratio: float | None = None,
        slots: int | None = None,
        *,
        method: str | None = None,
        even: bool = False,
    ) -> Memory | list[Memory]:
        """Turn a text or an image into a memory, or a memory into a smaller one. A list gives a list.

        Args:
            text: a text, a PIL image (for a vision-language model), a `Memory`, or a list of them.
            ratio: the text's tokens for each slot; by default the checkpoint's.
            slots: a number of slots, in place of a ratio. No text gets more than it has tokens, and no memory grows.
            method: how cells are scored; by default the checkpoint's. `exact` has the decoder repeat each segment,
                and takes several times as long as `one-pass`.
            even: give every attention head as many cells, so that a stock engine can load the memory. By default the
                heads that need most get most, which answers better.

        Example:
            >>> memory = model.compress(text, ratio=8)
        """
        if ratio is not None and slots is not None:
            raise ValueError("Give a ratio or a number of slots, not both.")
        items = list(text) if isinstance(text, list | tuple) else [text]
        sources = [item if isinstance(item, Memory) else self.source_layout.tokenize(item) for item in items]
        sizes = [source.num_tokens if isinstance(source, Memory) else len(source.ids) for source in sources]
        counts = [count_slots(size, self.config.ratio if ratio is None else ratio, slots) for size in sizes]
        written = self.compressor.compress(sources, counts, even, self.config.check_method(method) == "exact")
        writer: dict[str, Any] = {"compressor_name": self.compressor_name, "compressor_digest": self.compressor_digest}
        memories = [
            new if isinstance(old, Memory) else replace(new, **writer)
            for old, new in zip(sources, written, strict=True)
        ]
        return memories if isinstance(text, list | tuple) else memories[0]

    def load_memory(self, path: str | os.PathLike[str]) -> Memory:
        """Read the memory that `Memory.save` wrote to `path`. One made for another decoder is refused.

        Example:
            >>> memory = model.load_memory("report.memory")
        """
        memory = Memory.load(path)
        self.reader.check_memories([memory])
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
        with self.reader.refreshed():
            return asker.answer(questions, [self.layout.items(context) for context in contexts], focus)

    def focus(self, question: str, context: Context) -> Focus:
        """What `ask` reads: the `context` with its long memories cut down to what `question` needs, and their `spans`.

        Memories of up to 512 tokens in all are kept whole, and so is any text.

        Example:
            >>> found = model.focus("Who signed it?", memory)
            >>> [text[span.start : span.end] for span in found.spans], model.ask("Who signed it?", found.context)
        """
        with self.reader.refreshed():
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

    def export_inputs(
        self, messages: Sequence[Any], add_generation_prompt: bool = True, **template_options: Any
    ) -> BatchFeature:
        """`input_ids`, `attention_mask` and a stock `DynamicCache` as `cache`, for the plain decoder's `generate`.

        The cache holds the chat up to its last memory, whose slots have placeholders among the ids. `generate` adds to
        the cache, so the inputs serve one call.

        Args:
            messages: as for `prepare_inputs`. Each kv memory must have been compressed with `even=True`.
            template_options: for `apply_chat_template`, such as `tools`.

        Example:
            >>> memory = model.compress(text, even=True)
            >>> inputs = model.export_inputs([{"role": "user", "content": [memory, " Who signed it?"]}])
            >>> model.decoder.generate(**inputs, max_new_tokens=32)
        """
        with self.reader.refreshed():
            return export_inputs(self.reader, messages, add_generation_prompt=add_generation_prompt, **template_options)

    def question_tree(self, questions: Sequence[str], instruction: str | None = None) -> Tree:
        """What follows a context: the prompt, then each question up to where its answer starts."""
        return question_tree(self, questions, instruction)
