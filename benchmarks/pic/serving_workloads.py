"""What the servers are asked: agents' conversations, documents in any order, and short chats."""

import random
import re
from dataclasses import dataclass, field
from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, Question
from pic_compressor.model.inputs.layout import INSTRUCTION, QUESTION_LEAD

SYSTEM = {"role": "system", "content": "Answer each question with a few words from the tool results."}
DOCUMENTS_EACH = 3


@dataclass(frozen=True)
class Turn:
    """The messages that a request adds. The next has `replayed` for the reply, or else what the server wrote."""

    messages: list[dict[str, Any]]
    question: Question | None
    replayed: str | None = None


@dataclass(frozen=True)
class Workload:
    """A client takes a conversation's turns in order. The `opening` ones warm the cache, and are not timed."""

    conversations: list[list[Turn]]
    max_tokens: int
    opening: list[list[Turn]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def agents(model: PicCompressorModel, passages: list[Passage], count: int, turns: int) -> Workload:
    """Each turn brings a tool's result, a short sentence. After the first quarter, it asks about any one so far."""
    facts = {}
    for passage in passages:
        sentences = re.split(r"(?<=[a-z][.!?]) (?=[A-Z])", passage.text)
        for question in passage.questions:
            holding = [sentence for sentence in sentences if question.answers[0] in sentence]
            if len(holding) == 1:
                facts[holding[0]] = question
    rng, conversations = random.Random(0), []
    chosen = sorted(facts, key=lambda sentence: len(model.layout.ids(sentence)))[: count * turns]
    rng.shuffle(chosen)
    for results in (chosen[at::count] for at in range(count)):
        conversation, unasked = [], []
        for number, result in enumerate(results):
            unasked.append(facts[result])
            messages = [SYSTEM] * (not number) + [{"role": "tool", "tool_call_id": "1", "content": result}]
            if number < turns // 4:
                conversation.append(Turn([*messages, user("Go on.")], None, "OK."))
            else:
                question = unasked.pop(rng.randrange(len(unasked)))
                conversation.append(Turn([*messages, user(question.text)], question, question.answers[0]))
        conversations.append(conversation)
    return Workload(conversations, max_tokens=12)


def make_documents(model: PicCompressorModel, passages: list[Passage], count: int, tokens: int) -> list[Passage]:
    """Runs of paragraphs, cut to length. Only whole paragraphs keep their questions."""
    documents, remaining = [], iter(passages)
    for _ in range(count):
        text = ""
        questions: list[Question] = []
        for passage in remaining:
            text += passage.text + "\n\n"
            if len(starts := model.layout.tokenize(text).starts) > tokens:
                documents.append(Passage(text[: starts[tokens]] + "\n\n", questions))
                break
            questions += passage.questions
    if len(documents) < count:
        raise ValueError(f"The data gives {len(documents)} documents of {tokens:,} tokens, and {count} are needed.")
    return documents


def documents(model: PicCompressorModel, passages: list[Passage], count: int, tokens: int, requests: int) -> Workload:
    """The opening requests show each document once, and the others draw theirs at random."""
    rng = random.Random(0)
    texts = make_documents(model, [p for p in passages if len(model.layout.ids(p.text)) < tokens], count, tokens)
    order = rng.sample(texts, count) * 2

    def asking(group: list[Passage]) -> list[Turn]:
        question = rng.choice([question for document in group for question in document.questions])
        parts = [*(document.text for document in group), f"{INSTRUCTION}{QUESTION_LEAD} {question.text}".strip()]
        return [Turn([user([{"type": "text", "text": part} for part in parts])], question)]

    opening = [asking(order[at : at + DOCUMENTS_EACH]) for at in range(0, count, DOCUMENTS_EACH)]
    return Workload([asking(rng.sample(texts, DOCUMENTS_EACH)) for _ in range(requests)], 24, opening, {"ratio": 4})


def chats(passages: list[Passage], count: int, turns: int) -> Workload:
    """A paragraph with a question, and then further questions about it."""
    conversations = []
    for passage in random.Random(0).sample([p for p in passages if len(p.questions) >= turns], count):
        leads = [f"{passage.text}\n\n", *[""] * (turns - 1)]
        conversations.append(
            [Turn([user(lead + q.text)], q) for lead, q in zip(leads, passage.questions, strict=False)]
        )
    return Workload(conversations, max_tokens=24)
