"""Training examples for each objective, and the collator that pads them.

An example is a dict of `PicCompressorModel.forward`'s arguments for one row.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..data import Conversation, Passage
from ..model.decoder.branches import IGNORE, PADDING, STEM
from ..model.inputs.layout import MAX_CHARACTERS
from ..model.inputs.segments import Tokens, segment_edges
from ..model.modeling_pic import PicCompressorModel
from .objective import plain_branch, training_losses
from .quizzes import Planter, gap_questions

Example = dict[str, Any]
Branch = tuple[list[int], list[int]]  # tokens that are given, then tokens that are scored

AS_TEXT = 0.0
MAX_QUESTIONS = 8  # for each passage in one example; the rest go into further examples
MAX_GROUP_QUESTIONS = 40  # of a long context, only so many are asked
GAP_QUESTIONS = 5  # for each segment
CONTINUATION_TOKENS = 48
QUOTES = 3
QUOTE_TOKENS = 24
MIN_TOKENS = 8
TURN_TOKENS = 96
MIN_CANDIDATES = 1000  # made before a few examples are sampled, so that those span many texts


def example(
    context: Sequence[str | Tokens], ratio: float, stem: list[int], branches: list[Branch], distill: bool = False
) -> Example:
    row = {"input_ids": stem, "branch_ids": [STEM] * len(stem), "labels": [IGNORE] * len(stem)}
    return with_branches({"context": context, "ratio": float(ratio), "distill": distill, **row}, branches)


def with_branches(row: Example, branches: list[Branch], are_plain: bool = False) -> Example:
    """Plain branches follow the context without the stem, and are distilled. A row takes them once."""
    ids, numbers, labels = (list(row[name]) for name in ("input_ids", "branch_ids", "labels"))
    for number, (given, scored) in enumerate(branches, start=1 if are_plain else max(numbers, default=STEM) + 1):
        ids += given + scored
        numbers += [plain_branch(number) if are_plain else number] * (len(given) + len(scored))
        labels += [IGNORE] * len(given) + scored
    return {**row, "input_ids": ids, "branch_ids": numbers, "labels": labels}


def answer_ids(model: PicCompressorModel, answer: str, instruction: str | None = None) -> list[int]:
    """What the decoder should write after a question. An empty answer declines."""
    config = model.config
    quote = config.answer_closing if instruction is None else ""
    has_lead = config.lead_length or (config.answer_opening and not config.prompt_length)
    # After a lead, an answer starts with a space, and so with the very token that the context has.
    space = " " if instruction is None and has_lead and not quote else ""
    return [*(model.layout.ids(space + answer + quote) if answer else ()), model.tokenizer.eos_token_id]


def context_characters(row: Example) -> int:
    return sum(len(text if isinstance(text, str) else text.text) for text in row["context"])


class PicCollator:
    """Pads a batch to its own longest row."""

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch: dict[str, Any] = {name: [row[name] for row in examples] for name in ("context", "ratio", "distill")}
        for name, value in (("input_ids", 0), ("branch_ids", PADDING), ("labels", IGNORE)):
            rows = [torch.tensor(row[name]) for row in examples]
            batch[name] = pad_sequence(rows, batch_first=True, padding_value=value)
        return {**batch, "objective": training_losses}


@dataclass
class Mix:
    """What each example draws from, evenly: repeat a value to make it likelier.

    Args:
        ratios: at which contexts are compressed. 0 reads the text.
        group_sizes: how many neighbouring passages make one context.
        planted: the share of passages that get random strings, and questions on them.
        even: the share of an `AnswerStream`'s memories whose heads are even.
        plain: the share of them that are also read without the answer adapter, and distilled.
    """

    ratios: Sequence[float] = (4,)
    group_sizes: Sequence[int] = (1,)
    seed: int = 0
    planted: float = 0
    even: float = 0.2
    plain: float = 0.4

    def __post_init__(self) -> None:
        if not self.ratios or any(not ratio >= 1 and ratio != AS_TEXT for ratio in self.ratios):
            raise ValueError(f"Each ratio must be at least 1, not {list(self.ratios)}.")
        if not self.group_sizes or min(self.group_sizes) < 1:
            raise ValueError(f"Each group size must be at least 1, not {list(self.group_sizes)}.")
        for name in ("planted", "even", "plain"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is a share of the examples, from 0 to 1, not {getattr(self, name)}.")

    def groups(self, count: int, rng: random.Random) -> Iterator[slice]:
        start = 0
        while start < count:
            end = min(start + rng.choice(self.group_sizes), count)
            yield slice(start, end)
            start = end


def qa_examples(
    model: PicCompressorModel, passages: Sequence[Passage], mix: Mix, instruction: str | None = None
) -> list[Example]:
    """Every question of a group behind its one context, in the layout of `ask`.

    Half of the groups are compressed as one document, and half as memories that are then joined.
    """
    rng, examples = random.Random(mix.seed), []
    if mix.planted:
        plant = Planter([passage.text for passage in passages], rng)
        passages = [plant(passage) if rng.random() < mix.planted else passage for passage in passages]
    for group in mix.groups(len(passages), rng):
        members = rng.sample(passages[group], len(passages[group]))
        for first in range(0, max(len(passage.questions) for passage in members), MAX_QUESTIONS):
            asked = [passage for passage in members if passage.questions[first:]]
            questions = [q for passage in asked for q in passage.questions[first : first + MAX_QUESTIONS]]
            if len(questions) > MAX_GROUP_QUESTIONS:
                questions = rng.sample(questions, MAX_GROUP_QUESTIONS)
            tree = model.question_tree([question.text for question in questions], instruction)
            answers = [answer_ids(model, question.answers[0], instruction) for question in questions]
            texts = [passage.text for passage in asked]
            context = ["\n\n".join(texts)] if rng.random() < 0.5 else texts
            branches = list(zip(tree.branches, answers, strict=True))
            examples.append(example(context, rng.choice(mix.ratios), tree.stem, branches))
    return examples


def excerpts(model: PicCompressorModel, texts: Sequence[str], mix: Mix) -> Iterator[tuple[str, list[int], list[int]]]:
    """Runs of whole segments: each one's text, its ids, and as many following ids, plus one, as the text has."""
    rng = random.Random(mix.seed)
    for text in (t[at : at + MAX_CHARACTERS] for t in texts for at in range(0, len(t), MAX_CHARACTERS)):
        tokens = model.layout.tokenize(text)
        edges = segment_edges(tokens, model.config.segment_size)
        starts = [0, *tokens.starts[1:], len(text)]
        for group in mix.groups(len(edges) - 1, rng):
            start, end = edges[group.start], edges[group.stop]
            if end - start >= MIN_TOKENS and (piece := text[starts[start] : starts[end]]).strip():
                yield piece, tokens.ids[start:end], tokens.ids[end : 2 * end - start + 1]


def quiz_examples(model: PicCompressorModel, texts: Sequence[str], mix: Mix) -> list[Example]:
    """Match the decoder reading the text, in the layout of `ask`, on questions that are made by rule."""
    rng = random.Random(mix.seed)
    segments = (text for text, _, _ in excerpts(model, texts, Mix(seed=mix.seed)))
    passages = [Passage(text.strip(), gap_questions(text, GAP_QUESTIONS, rng)) for text in segments]
    return [{**row, "distill": True} for row in qa_examples(model, passages, mix)] if passages else []


def pretraining_examples(model: PicCompressorModel, texts: Sequence[str], mix: Mix) -> list[Example]:
    """The paper's 0.5 TR + 0.5 TC: rebuild the text after <AE>, and continue it for as many tokens."""
    rng, examples = random.Random(mix.seed), []
    for text, ids, following in excerpts(model, texts, mix):
        if len(following) <= len(ids):  # the text ends too soon: its own second half is the continuation
            half = (len(ids) - 1) // 2
            text, ids, following = model.layout.text(ids[:half]), ids[:half], ids[half : 2 * half + 1]
        if text.strip():
            branches = [([model.rebuild_id], ids), (following[:1], following[1:])]
            examples.append(example([text], rng.choice(mix.ratios), [], branches))
    return examples


def distillation_examples(model: PicCompressorModel, texts: Sequence[str], mix: Mix) -> list[Example]:
    """Match the decoder reading the text: on what follows it, and on quotations from it, which need its details."""
    rng, examples, gap = random.Random(mix.seed), [], model.layout.ids("\n\n")
    for text, ids, following in excerpts(model, texts, mix):
        quotes = QUOTES * -(-len(ids) // model.config.segment_size)
        zones = pairwise(len(ids) * i // quotes for i in range(quotes + 1))
        starts = [rng.randint(low, max(low, high - QUOTE_TOKENS)) for low, high in zones]
        branches = [(gap + ids[at : at + 1], ids[at + 1 : at + QUOTE_TOKENS]) for at in starts]
        branches = [branch for branch in branches if branch[1]]
        continuation = [(following[:1], following[1:CONTINUATION_TOKENS])] if following[1:] else []
        row = example([text], rng.choice(mix.ratios), [], branches + continuation, distill=True)
        examples.append({**row, "quotes": len(branches)})
    return examples


def dialogue_examples(model: PicCompressorModel, conversations: Sequence[Conversation], mix: Mix) -> list[Example]:
    """Match the decoder reading a conversation's earlier turns, in the chat template, on the turns that follow."""
    rng, examples = random.Random(mix.seed), []
    for messages in conversations:
        if starts := [at for at, message in enumerate(messages[:-1]) if at and message["role"] == "user"]:
            at = rng.choice(starts[len(starts) // 3 : len(starts) * 2 // 3 + 1])
            earlier, later = model.layout.turns(messages[:at]), model.layout.turns(messages[at:]).ids[:TURN_TOKENS]
            context = earlier if model.source_layout.identity == model.layout.identity else earlier.text
            examples.append(example([context], rng.choice(mix.ratios), [], [(later[:1], later[1:])], distill=True))
    return examples


def sample_examples(
    make: Callable[[PicCompressorModel, Any, Mix], list[Example]],
    model: PicCompressorModel,
    items: Sequence[Any],
    mix: Mix,
    count: int,
) -> list[Example]:
    """Up to `count` examples from items drawn at random, without the cost of making them all."""
    rng = random.Random(mix.seed)
    examples: list[Example] = []
    for item in rng.sample(items, len(items)):
        if len(examples) >= max(2 * count, MIN_CANDIDATES):
            break
        examples += make(model, [item], replace(mix, seed=rng.getrandbits(32)))
    return rng.sample(examples, min(count, len(examples)))
