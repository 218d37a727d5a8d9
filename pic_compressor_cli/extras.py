"""The data that `train` mixes in beside its `--data`."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pic_compressor import PicCompressorModel, training
from pic_compressor.data import (
    Conversation,
    Passage,
    Table,
    hold_out_conversations,
    load_conversations,
    load_passages,
    load_tables,
    load_texts,
)
from pic_compressor.training.examples import Example

from .options import TrainOptions

STREAMED = ("mixed", "answers")  # objectives whose examples are made as they are needed


def asks_questions(options: TrainOptions) -> bool:
    return options.objective == "qa" and options.replies > 0


def count_sources(options: TrainOptions) -> int:
    sources = len(options.text_data) + len(options.chat_data) + asks_questions(options)
    return 0 if options.objective in STREAMED else sources


@dataclass
class Extras:
    options: TrainOptions
    texts: list[list[str]]  # of each source
    chats: list[list[Conversation]]
    questions: list[list[Passage]]
    tables: list[Table]

    @classmethod
    def load(cls, options: TrainOptions) -> "Extras":
        if options.replies < 0 or not 0 <= options.extra_share < math.inf:
            raise ValueError("--replies and --extra_share must be finite and at least 0.")
        if options.objective in STREAMED and (options.replies or options.chat_data):
            raise ValueError(f"--objective {options.objective} takes neither --replies nor --chat_data.")
        if options.objective != "answers" and (
            options.question_data or options.table_data or options.frozen_compressor
        ):
            raise ValueError("--question_data, --table_data and --frozen_compressor need --objective answers.")
        if options.replies and not (options.text_data or asks_questions(options)):
            raise ValueError("--replies needs something to reply to: give --text_data, or use --objective qa.")
        chats = [hold_out_conversations(load_conversations(source))[0] for source in options.chat_data]
        tables = [table for source in options.table_data for table in load_tables(source)]
        texts, questions = list(map(load_texts, options.text_data)), list(map(load_passages, options.question_data))
        return cls(options, texts, chats, questions, tables)

    def mix_into(
        self, examples: list[Example], model: PicCompressorModel, data: Any, mix: training.Mix, needed: int | None
    ) -> list[Example]:
        """The objective's `examples` of `data`, and each source's share. Replies cost time: none is made unneeded."""
        options, rng = self.options, random.Random(mix.seed)
        mix = replace(mix, group_sizes=options.extra_group_sizes)
        if options.replies and needed:
            main_count = math.ceil(needed / (1 + options.extra_share * count_sources(options)))
            examples = rng.sample(examples, min(main_count, len(examples)))
        count = math.ceil(options.extra_share * len(examples))

        def sample(make: Callable[..., list[Example]], sources: list[Any]) -> list[Example]:
            return [row for items in sources for row in training.sample_examples(make, model, items, mix, count)]

        texts = sample(training.distillation_examples, self.texts)
        if asks_questions(options):
            asked = training.question_examples(data, mix)
            texts += rng.sample(asked, min(count, len(asked)))
        if options.replies:
            texts = training.add_replies(model, texts, options.replies, mix.seed)
        return examples + texts + sample(training.dialogue_examples, self.chats)
