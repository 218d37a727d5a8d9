"""What a store has for a conversation: an answer, a decline, something to read, or nothing."""

import pytest
from transformers import AutoModel

from pic_compressor import MemoryStore
from pic_compressor.tasks import summaries
from pic_compressor.tasks.consulting import WHICH, Consultation, consult

from . import tiny

DOCUMENTS = {
    "ferry.txt": "The ferry sails to Bergen.\n\nIt was built in 1987.",
    "mill.txt": "The mill grinds corn.\n\nIt was built in 1874.",
    "office.md": "The Lyon office in France is shut on Mondays.",
    "client.md": "# Timeouts\n\nThe default timeout is 5.\n\nChange it so:\n\n```\nget(wait=9)\n```",
}


@pytest.fixture
def store(checkpoint):
    store = MemoryStore(None, AutoModel.from_pretrained(checkpoint), min_confidence=0)
    for name, text in DOCUMENTS.items():
        store.add(name, text)
    return store


def after(store, *turns, **options):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return consult(store, messages, max_new_tokens=3, **options)


@pytest.mark.parametrize(
    "turns",
    [
        ["What is the capital of France?"],
        ["What is the capital of Peru?", "Lima.", "When was it built?"],
        ["Tell me about Peru.", "It is high.", "Summarize that."],
        ["Write a poem about the sea."],
        ["How are you?"],
        ["Our party is on Friday.", "Good.", "When is our party?"],
        ["Summarize this text: " + tiny.text(200).replace("mill", "hill")],
    ],
)
def test_a_chat_on_another_subject_is_left_alone(store, turns):
    store.min_confidence = 1  # the reader finds nothing
    assert after(store, *turns) == Consultation()


@pytest.mark.parametrize(
    "question, insist",
    [("What is our leave policy?", False), ("How much does the support plan cost?", False), ("Who is Tesla?", True)],
)
def test_what_only_the_documents_could_answer_is_declined(store, question, insist):
    assert after(store, question, insist=insist).answer.declined


@pytest.mark.parametrize(
    "subject, name", [("Where does the ferry sail?", "ferry.txt"), ("What grinds corn?", "mill.txt")]
)
def test_a_follow_up_stays_with_its_document(store, subject, name):
    found = after(store, subject, "So.", "Why?", "So.", "When was it built?")
    assert found.answer.quote.document_id == name and found.context == [found.answer.quote.text]


def test_an_example_is_the_code_beside_the_last_answer(store):
    store._cut = lambda text: [(0, len(text), 4)]
    store.add("other.md", DOCUMENTS["client.md"])
    store.remove("client.md")
    answer = after(store, "What is the default timeout?", "5", "Can you show me an example?").answer
    assert answer.text == "Change it so:\n\n```\nget(wait=9)\n```"


def test_a_task_gets_the_passages_that_it_is_about(store):
    found = after(store, "Write to the Lyon office about Mondays.", read="text")
    assert found.answer is None and "Mondays" in "".join(found.context) and found.sources[0].document_id == "office.md"


def test_a_summary_reads_the_document_that_is_meant_or_asks_which(store):
    which = after(store, "Summarize this document").answer
    assert which.text.startswith(WHICH) and "mill.txt" in which.text
    for turns in (
        ["Summarize this document", which.text, "mill.txt"],
        ["Give me a short summary of mill.txt"],
        ["What grinds corn?", "The mill.", "Summarize this document"],
    ):
        found = after(store, *turns)
        assert found.answer is None and found.context[0] == DOCUMENTS["mill.txt"] == found.sources[0].text
    store.remove("ferry.txt", "office.md", "client.md")
    assert after(store, "What is this about?").context == [DOCUMENTS["mill.txt"]]


def test_a_long_document_is_summarised_by_its_sections_or_refused(store, monkeypatch):
    sections = [summaries.Section(0, 1, "First."), summaries.Section(1, 2, "Last.")]
    monkeypatch.setattr(summaries, "summarize", lambda *arguments: summaries.Summary("All.", sections))
    store.add("book.txt", tiny.text(400))
    assert after(store, "Summarize book.txt").context == ["First.\n\nLast."]
    assert "too long" in after(store, "Summarize book.txt", max_summary_tokens=99).answer.text
