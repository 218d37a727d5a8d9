"""Question answering from a memory, beside its controls."""

import hashlib
import json
import os
import random
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ..data import Passage
from ..model.hub.card import weights_checksum
from ..model.hub.card_tables import CONDITIONS
from ..model.hub.saving import check_replaceable
from ..model.memory.memory import Memory
from ..model.modeling_pic import Context, PicCompressorModel
from .conditions import conditions, describe_setting
from .metric import AnswerMatch
from .report import Scores, summarize

CACHE_VERSION = 3
MAX_NEW_TOKENS = 32


def default_cache() -> Path:
    return cached_assets_path("brillm-pic") / "controls.sqlite"


def check_cache(path: str | os.PathLike[str]) -> None:
    check_replaceable(path, "a cache of answers", _is_cache)


def _is_cache(path: Path) -> bool:
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    try:
        with closing(sqlite3.connect(path)) as database:
            return database.execute(query).fetchall() in ([], [("answers", "key"), ("answers", "answer")])
    except sqlite3.DatabaseError:
        return False


class AnswerCache:
    """Answers from plain text, which depend on how the decoder is asked, but not on the compressor."""

    def __init__(self, model: PicCompressorModel, path: str | os.PathLike[str] | None, max_new_tokens: int) -> None:
        self.model, self.path, self.max_new_tokens = model, path or ":memory:", max_new_tokens
        if path:
            check_cache(path)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        tree = model.question_tree(["?"])
        reading = [model.layout.sink, tree.stem, tree.branches, model.prompt.tolist(), sorted(model.stop_ids)]
        if model.answer_adapter:
            reading.append([weights_checksum(model.answer_adapter.state_dict()), model.config.decline_threshold])
        reading.append([model.config.answer_closing, model.reader.weight_bits])
        setting = [CACHE_VERSION, model.fingerprint, str(model.dtype), model.device.type, reading, max_new_tokens]
        self.setting = hashlib.sha256(json.dumps(setting).encode()).hexdigest()

    def ask(self, questions: list[list[str]], contexts: Sequence[Context]) -> list[list[str]]:
        if any(isinstance(part, Memory) for own in contexts for part in (own if isinstance(own, list) else [own])):
            answers = self.model.ask_many(questions, contexts, self.max_new_tokens, focus=False)
            return [list(map(str, row)) for row in answers]
        keys = [[self._key(context, q) for q in asked] for asked, context in zip(questions, contexts, strict=True)]
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, answer TEXT)")
            query = "SELECT * FROM answers WHERE key = ?"
            known = dict(found for row in keys for key in row for found in database.execute(query, [key]))
            new = [i for i, row in enumerate(keys) if not known.keys() >= set(row)]
            answers = self.model.ask_many([questions[i] for i in new], [contexts[i] for i in new], self.max_new_tokens)
            for i, given in zip(new, answers, strict=True):
                known.update(zip(keys[i], given, strict=True))
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", known.items())
        return [[known[key] for key in row] for row in keys]

    def _key(self, context: Context, question: str) -> str:
        return hashlib.sha256(
            json.dumps([self.setting, context, self.model.layout.question(question)]).encode()
        ).hexdigest()


def join_passages(passages: Sequence[Passage], size: int) -> list[Passage]:
    """Each `size` neighbours as one document, in a fixed random order, with all of their questions."""
    if size < 1:
        raise ValueError(f"A document needs at least 1 passage, not {size}.")
    rng, documents = random.Random(0), []
    for start in range(0, len(passages), size):
        group = list(passages[start : start + size])
        rng.shuffle(group)
        documents.append(Passage("\n\n".join(p.text for p in group), [q for p in group for q in p.questions]))
    return documents


def sample_passages(passages: Sequence[Passage], questions: int) -> list[Passage]:
    """A fixed random choice of passages that holds that many questions, in their original order."""
    if questions < 1:
        raise ValueError(f"The number of questions must be at least 1, not {questions}.")
    chosen: dict[int, Passage] = {}
    for index in random.Random(0).sample(range(len(passages)), len(passages)):
        if questions > 0:
            chosen[index] = Passage(passages[index].text, passages[index].questions[:questions])
            questions -= len(chosen[index].questions)
    return [chosen[index] for index in sorted(chosen)]


def answer_scores(passages: Sequence[Passage], answers: Sequence[Sequence[str]]) -> Scores:
    flat = AnswerMatch(keep_in_memory=True).compute(
        predictions=[answer for given in answers for answer in given],
        references=[question.answers for passage in passages for question in passage.questions],
    )
    scores: Scores = {}
    for name, values in flat.items():
        remaining = iter(values)
        scores[name] = [[next(remaining) for _ in passage.questions] for passage in passages]
    return scores


def evaluate_answers(
    model: PicCompressorModel,
    passages: Sequence[Passage],
    ratio: float = 4,
    cache: str | os.PathLike[str] | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    peers: dict[str, Callable[[str], str]] | None = None,
) -> dict[str, Any]:
    """F1 and exact match in every condition. Each of `peers` shortens a text in its own way, and adds a condition."""
    reader, peers = AnswerCache(model, cache, max_new_tokens), peers or {}
    answers: dict[str, list[list[str]]] = {name: [[] for _ in passages] for name in (*CONDITIONS, *peers)}
    for indices, contexts in conditions(model, [passage.text for passage in passages], ratio):
        contexts.update({name: [shorten(passages[i].text) for i in indices] for name, shorten in peers.items()})
        questions = [[question.text for question in passages[i].questions] for i in indices]
        for name, read in contexts.items():
            for index, given in zip(indices, reader.ask(questions, read), strict=True):
                answers[name][index] = given
    return {
        **describe_setting(model, ratio),
        "documents": len(passages),
        "questions": sum(len(passage.questions) for passage in passages),
        "conditions": summarize({name: answer_scores(passages, given) for name, given in answers.items()}),
    }
