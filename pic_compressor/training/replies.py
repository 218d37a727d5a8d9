"""Distillation on the decoder's own replies, so that free-form `generate` reads a memory as it reads the text."""

import random
from collections.abc import Sequence

import torch
from tqdm.auto import tqdm

from ..data import Passage
from ..model.attention.packing import batches
from ..model.decoder.branches import Tree
from ..model.modeling_pic import PicCompressorModel
from .examples import Example, Mix, context_characters, example, with_branches

REQUESTS = (
    "Summarize the text above in two or three sentences.",  # as `summarize` asks
    "Summarize this.",
    "Give a short summary of the passage.",
    "What is this text about?",
    "What are the key points?",
    "List the main facts.",
    "Which people and places are mentioned, and what is said of them?",
    "Which dates and numbers appear in the text, and what do they refer to?",
    "Rewrite this in simpler words.",
    "Explain the passage to a child.",
    "What happens first, and what happens next?",
    "How does the text end?",
    "Write a title and one sentence that describes the text.",
    "Write a question about the text, and answer it.",
)
REPLY_TOKENS = 48
BATCH_CHARACTERS = 16_000


def question_examples(passages: Sequence[Passage], mix: Mix) -> list[Example]:
    """Each group of passages with its questions, for `add_replies`. Their answers are not used."""
    rng, examples = random.Random(mix.seed), []
    for group in mix.groups(len(passages), rng):
        row = example(["\n\n".join(p.text for p in passages[group])], rng.choice(mix.ratios), [], [], distill=True)
        examples.append({**row, "questions": [q.text for p in passages[group] for q in p.questions]})
    return examples


@torch.no_grad()
def add_replies(model: PicCompressorModel, examples: Sequence[Example], count: int, seed: int = 0) -> list[Example]:
    """Distillation examples with more branches: a request after the text, and the decoder's greedy reply to it.

    Each takes `count` general requests, and up to twice as many of its own `questions`.
    """
    rng, layout, rows = random.Random(seed), model.layout, []
    groups = batches(list(map(context_characters, examples)), BATCH_CHARACTERS)
    for group in tqdm(groups, desc="Writing replies", delay=3):
        trees = []
        for row in examples[group]:
            own = row.get("questions", [])
            requests = rng.sample(own, min(2 * count, len(own))) + rng.sample(REQUESTS, min(count, len(REQUESTS)))
            trees.append(Tree([], [layout.ids("\n\n") + layout.ids(text) + layout.turn_end for text in requests]))
        contexts = [layout.context(row["context"]) for row in examples[group]]
        replies = iter(model.continue_trees(contexts, trees, REPLY_TOKENS))
        for row, tree in zip(examples[group], trees, strict=True):
            # The place after a reply's last token is scored too: there the decoder decides whether to stop.
            ended = [(request, [*next(replies), model.tokenizer.eos_token_id]) for request in tree.branches]
            rows.append(with_branches(row, ended))
    return rows
