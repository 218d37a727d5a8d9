"""Fits the weights of an answer's confidence, and writes them into the package.

It asks the `tune` half of the folders' questions, and SQuAD's held-out ones, of which a quarter lack their paragraph.
Weights without some sign are fitted to the same answers, with that sign left out.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import torch
from torch.nn import functional as F

from pic_compressor import MemoryStore
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.store.answers.answerer import Request
from pic_compressor.store.answers.confidence import WEIGHTS_FILE, Signs
from pic_compressor.store.answers.questions import Question
from pic_compressor_cli.inputs import load_checkpoint

from .answers import Case, add_options, load_cases, open_stores

Sample = tuple[Signs, bool]  # an answer's signs, and whether it was right

READER = ("span_probability", "misfit", "sentence", "agreement")
QUOTE = ("shared_terms", "unknown_name")
HARMFUL = ("misfit", "unknown_name", "decline_probability")
PRIOR_VARIANCE = 6.0  # of each weight, around 0


class SquadCase(Case):
    def is_held_by(self, text: str) -> bool:
        """SQuAD's answers are not cut down to their key words, so half of their words will do."""
        return super().is_held_by(text) or any(overlap(words(text), words(answer)) >= 0.5 for answer in self.answers)


def squad_cases(store: MemoryStore, passages: Sequence[Passage]) -> list[Case]:
    """A paragraph that is left out has its neighbours in the store, so its question is hard to decline."""
    cases: list[Case] = []
    for number, passage in enumerate(passages):
        question, is_stored = passage.questions[0], number % 4 != 3
        if is_stored:
            store.add(str(number), passage.text)
        cases.append(SquadCase("squad", "tune", "fact", question.text, None, list(question.answers) * is_stored))
    return cases


def samples(stores: dict[str, MemoryStore], cases: Sequence[Case], read: str) -> Iterator[Sample]:
    for case in cases:
        store = stores[case.folder]
        best = store.answerer.best(Request(Question(case.question), store.min_score, min_confidence=0, read=read))
        if best and best.text:
            yield best.signs, case.is_held_by(best.text)


def fit(given: Sequence[Sample], names: Sequence[str]) -> dict[str, float]:
    """A logistic regression in which no sign may count the wrong way, as among so few answers one might by chance."""
    rows = [(signs, is_right) for signs, is_right in given if signs.keys() >= set(names)]
    values = torch.tensor([[1.0, *(signs[name] for name in names)] for signs, _ in rows], dtype=torch.float64)
    labels = torch.tensor([is_right for _, is_right in rows], dtype=torch.float64)
    directions = torch.tensor([0, *(0 if name == "sentence" else -1 if name in HARMFUL else 1 for name in names)])
    weights = torch.zeros(values.shape[1], dtype=torch.float64)
    step = 1 / (torch.linalg.matrix_norm(values, 2) ** 2 / 4 + 1 / PRIOR_VARIANCE)
    for _ in range(3000):
        weights -= step * (values.T @ (F.sigmoid(values @ weights) - labels) + weights / PRIOR_VARIANCE)
        weights[weights * directions < 0] = 0
    return {name: round(weight, 2) for name, weight in zip(["bias", *names], weights.tolist(), strict=True)}


def fit_all(adapted: Sequence[Sample], plain: Sequence[Sample]) -> list[dict[str, float]]:
    """One set of weights for each set of signs that an answer can have."""
    fitted = [fit(adapted, ["explained"]), fit(adapted, [*READER, "decline_probability"])]
    readers = [(adapted, [*READER, "decline_probability"]), (plain, READER), (adapted, ())]
    for (given, reader), ranker in product(readers, ([], ["ranker"])):
        fitted.append(fit(given, [*reader, *QUOTE, *ranker]))
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--models", nargs="+", default=["smollm2-135m", "embeddings"], help="with and without adapters")
    parser.add_argument("--reads", nargs="+", default=["text", "memory"], help="for the models with an adapter")
    parser.add_argument("--squad", default="rajpurkar/squad", help="a file or a Hub dataset id")
    parser.add_argument("--squad_questions", type=int, default=64)
    parser.add_argument("--json", type=Path, default=WEIGHTS_FILE)
    options = parser.parse_args()
    held_out = hold_out_passages(load_passages(options.squad, "train"))[1]
    adapted: list[Sample] = []
    plain: list[Sample] = []
    for name in options.models:
        model = load_checkpoint(name, weight_bits=options.weight_bits)
        stores = open_stores(model, options.cache)
        stores["squad"] = MemoryStore(None, model)
        squad = squad_cases(stores["squad"], held_out[:: len(held_out) // options.squad_questions])
        has_adapter = model.answer_adapter is not None
        for read in options.reads if has_adapter else ["text"]:
            cases = load_cases("tune") + squad * (read == "text")
            (adapted if has_adapter else plain).extend(samples(stores, cases, read))
    result = {"answers": {"adapted": len(adapted), "plain": len(plain)}, "weights": fit_all(adapted, plain)}
    options.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
