"""What `ask` reads of a long memory, with a reader that answers by rule from the characters that it is given."""

import re

import pytest
import torch
from transformers import TextIteratorStreamer

from pic_compressor.model import long_reading
from pic_compressor.model.answer_text import AnswerText
from pic_compressor.model.answering import Asker
from pic_compressor.model.excerpts import Place, cut_context
from pic_compressor.model.question_kinds import Kind, for_one_item, kind_of

from . import tiny
from .test_answer_adapter import adapt

NAMES = ["Ash", "Birch", "Cedar", "Elm", "Fir"]
TEXT = " ".join(f"{tiny.text(130, at)} In 190{at} came {name}." for at, name in enumerate(NAMES)) + tiny.text(130)


@pytest.fixture(scope="module")
def model(base):
    return adapt(tiny.make_model(base, focus_heads=[[1, 3], [0, 0]]))


@pytest.fixture(scope="module")
def memory(model):
    return model.compress(TEXT)


@pytest.fixture
def read(monkeypatch):
    """The texts that were read. Focus prefers the start, which holds no fact."""
    texts = []

    def cut(self, places):
        return [TEXT[span.start : span.end] for span in cut_context(self.context, places).spans]

    def answer(self, jobs):
        answers = []
        for question, context in ((question, context) for asked, context in jobs for question in asked):
            texts.append(" ".join(context))
            year = re.search(r"\d+", question)
            found = re.search(rf"In {year[0] if year else r'190.'} came (\w+)\.", texts[-1])
            guess = "" if self.decline else "guess"
            answers.append(AnswerText(found[1] if found else guess, decline_probability=0.01 if found else 0.9))
        return answers

    def score(reader, heads, memories, prompts):
        return [torch.zeros(memories[0].num_tokens // 8 + 1).index_fill(0, torch.tensor(0), 3.5) for _ in prompts]

    monkeypatch.setattr(long_reading.LongReading, "_cut", cut)
    monkeypatch.setattr(long_reading, "score_places", score)
    monkeypatch.setattr(long_reading, "WIDER", 30)
    monkeypatch.setattr(Asker, "read", answer)
    return texts


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who came in 1903?", "Elm"),
        ("Who came in 1950?", ""),
        ("List all who came.", "Ash, Birch, Cedar, Elm, Fir"),
        ("Who came first?", "Ash"),
        ("Who came last?", "Fir"),
        ("How many came?", ""),
    ],
)
def test_what_focus_left_out_is_read(model, memory, read, question, expected):
    assert model.ask(question, memory) == expected
    assert all(any(name in text for text in read) for name in NAMES)


def test_questions_that_are_asked_together_get_the_answers_that_they_get_alone(model, memory, read):
    questions = ["Who came in 1903?", "Who came first?", "Who came in 1950?", "Who came last?", "Who came in 1903?"]
    assert model.ask_many([questions], [memory]) == [["Elm", "Ash", "", "Fir", "Elm"]]


def test_a_question_is_answered_all_the_same_if_it_must_be(model, memory, read):
    assert model.ask("Who came in 1950?", memory, decline=False) == "guess"
    assert model.ask("Who came in 1903?", memory, decline=False) == "Elm"


def test_only_the_final_answer_is_streamed(model, memory, read):
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True, timeout=5)
    assert model.ask("Who came in 1902?", memory, streamer=streamer) == "".join(streamer) == "Cedar"


def test_an_instruction_reads_everything_at_once_or_in_parts(model, memory, monkeypatch):
    options = dict(max_new_tokens=4, instruction="Say it.")
    assert model.ask("Who?", memory, **options) == model.ask("Who?", memory, focus=False, **options)
    book, places = memory + memory + memory, []
    cut = long_reading.LongReading._cut
    monkeypatch.setattr(long_reading.LongReading, "_cut", lambda self, some: places.extend(some) or cut(self, some))
    assert len(book) > model.window and model.ask("Who?", book, **options)
    assert [place.start for place in places] == [0, *(place.end for place in places[:-1])]
    assert places[-1].end >= book.num_tokens


def test_focus_keeps_everything_for_a_question_about_everything(model, memory):
    assert model.focus("List all who came.", memory).context == [memory]
    assert cut_context([memory], [Place(0, 100)]).spans[0].end < len(TEXT) / 2


@pytest.mark.parametrize(
    ("question", "kind"),
    [
        ("Who inspected the bridge in 1987?", Kind.FACT),
        ("What is her last name?", Kind.FACT),
        ("Is it on the price list?", Kind.FACT),
        ("List the inspectors.", Kind.LIST),
        ("Name every inspector", Kind.LIST),
        ("In which years was it inspected?", Kind.LIST),
        ("How many times was it inspected?", Kind.COUNT),
        ("Who inspected it first?", Kind.FIRST),
        ("Who inspected it most recently?", Kind.LAST),
        ("Which is older, the mill or the bridge?", Kind.COMPARISON),
        ("Which tower is the highest?", Kind.COMPARISON),
        ("谁最后检查了桥？", Kind.LAST),
    ],
)
def test_the_kind_of_a_question(question, kind):
    assert kind_of(question) is kind


@pytest.mark.parametrize(
    ("request_", "question"),
    [
        ("List all the people who inspected the bridge.", "Who inspected the bridge?"),
        ("Can you list every ship that sank?", "Which ship that sank?"),
        ("Name the first ship.", "Name the first ship."),
    ],
)
def test_a_request_for_a_list_is_put_to_each_excerpt_as_a_question(request_, question):
    assert for_one_item(request_) == question
