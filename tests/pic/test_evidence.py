"""An answer is in its source's own words and shows where, or it is declined."""

import random

import pytest
from transformers import AutoModel

from pic_compressor import MemoryStore
from pic_compressor.model.answer_text import AnswerText
from pic_compressor.store.answers import candidates, confidence
from pic_compressor.store.answers.answer import NOT_SURE
from pic_compressor.store.answers.blocks import find_blocks
from pic_compressor.store.answers.questions import Form, Question
from pic_compressor.store.answers.spans import locate, read_span
from pic_compressor.tasks.unquoted import answer_unquoted

from . import tiny

CODE = "```python\nclient.get(url)\n\n# not a heading\nclient.close()\n```"
GUIDE = f"""# Redirects

Unlike others, the client does not follow
redirects by default. You can turn them on, e.g. for one call:

{CODE}

# Timeouts

The default timeout is 5 seconds. It was 2.5 seconds before.

These methods are supported:

- GET
- POST

Known faults

1. Proxies are slow.
2. Cookies are lost.
"""


@pytest.fixture(scope="module")
def kv(checkpoint):
    return AutoModel.from_pretrained(checkpoint)


@pytest.fixture
def store(kv):
    (store := MemoryStore(None, kv, min_score=0, min_confidence=0)).add("guide.md", GUIDE)
    return store


def reader_says(monkeypatch, *spans):
    """The reader gives each of `spans` in turn. Returns the contexts that it is given."""
    contexts, said = [], iter(spans)
    monkeypatch.setattr(
        candidates, "read_span", lambda model, _, context, *rest: contexts.append(context) or next(said)
    )
    return contexts


def blocks_of(kv, name, text):
    (store := MemoryStore(None, kv)).add(name, text)
    matches = store.searcher.find(" ".join([name, *text.split()]), 999, None)
    return [block.text for block in sorted(find_blocks(matches), key=lambda block: block.start)]


def test_blocks_are_paragraphs_with_their_code_or_short_list_and_other_items_alone(kv):
    assert blocks_of(kv, "guide.md", GUIDE) == [
        GUIDE[GUIDE.index("Unlike") : GUIDE.index("\n\n# Timeouts")],
        "The default timeout is 5 seconds. It was 2.5 seconds before.",
        "These methods are supported:\n\n- GET\n- POST",
        "Known faults",
        "1. Proxies are slow.",
        "2. Cookies are lost.",
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_so_are_those_of_restructured_text(kv, newline):
    text = "Mills\n~~~~~\n\n.. function:: grind\n\n   Grinds corn::\n\n      grind(corn)\n\n   It is loud.\n"
    found = blocks_of(kv, "mill.rst", text.replace("\n", newline))
    assert found == ["Grinds corn::\n\n      grind(corn)".replace("\n", newline), "It is loud."]


@pytest.mark.parametrize("seed", range(8))
def test_any_text_is_quoted_in_its_own_words_and_none_is_lost(kv, seed):
    rng = random.Random(seed)
    pieces = [
        "\n",
        "\n\n",
        "\n- ",
        "\n```\n",
        ":\n\n    ",
        "\r\n",
        ". ",
        "河很长。",
        "\n| a | b |\n|---|---|\n| 1 | 2 |\n",
    ]
    text = "".join(rng.choice(pieces) + tiny.text(rng.choice([1, 3, 9, 250]), at) for at in range(12))
    (store := MemoryStore(None, kv, min_score=0, min_confidence=0)).add("a", text)
    blocks = find_blocks(store.searcher.find(tiny.SENTENCE, 999, None))
    assert {word for block in blocks for word in block.text.split()} >= set(text.split()) & set(tiny.WORDS)
    for question in ("mill river?", "Is the mill by the river?"):
        answer = store.ask(question, 4)
        assert text[answer.quote.start : answer.quote.end] in answer.quote.text and answer.text in answer.quote.text


@pytest.mark.parametrize(
    "source", ["The rent is 4.80, in  Tessel's\nnorth.", "长江是最长的河流。", "naïve café 🙂 mill"]
)
@pytest.mark.parametrize("as_memory", [False, True])
def test_the_reader_can_write_only_whole_words_of_its_source(model, source, as_memory):
    for question in tiny.WORDS[:3]:
        span = read_span(model, question, [model.compress(source) if as_memory else source], [source], 60)
        assert span.log_probability < 0 and locate(span, source), span


def test_a_span_is_not_found_within_a_word_or_number():
    assert [locate(span, "4.80 or 180, 80.") for span in ("80", "4", "OR\n180,")] == [(13, 15), None, (5, 11)]


@pytest.mark.parametrize(
    "question, form",
    [
        ("How many days do I have?", Form.SPAN),
        ("Under the lease, how long is the notice?", Form.SPAN),
        ("Can you tell me who signed it?", Form.SPAN),
        ("market share of Opera", Form.SPAN),
        ("长江有多长？", Form.SPAN),
        ("Doesn't it follow redirects?", Form.SENTENCE),
        ("When I cancel, do I pay?", Form.SENTENCE),
        ("how to crop an image", Form.SENTENCE),
        ("What happens if I pay late?", Form.SENTENCE),
        ("Explain timeouts.", Form.PASSAGE),
        ("Can you show me an example?", Form.EXAMPLE),
        ("List all inspections.", Form.LIST),
    ],
)
def test_the_form_that_a_question_wants(question, form):
    assert Question(question).form is form


def test_a_span_comes_with_its_paragraph_and_place(store, monkeypatch):
    reader_says(monkeypatch, AnswerText("5 SECONDS."))
    answer = store.ask("What is the default timeout?", read="text")
    quote = answer.quote
    assert (answer.text, quote.document_id, quote.line, quote.heading) == ("5 seconds", "guide.md", 15, "Timeouts")
    assert quote.text == GUIDE[quote.start : quote.end] == GUIDE.splitlines()[14] and 0 < answer.confidence < 1


@pytest.mark.parametrize(
    "question, span, text",
    [
        (
            "Does it follow redirects?",
            AnswerText("not follow"),
            "Unlike others, the client does not follow\nredirects by default.",
        ),
        (
            "How do I turn redirects on?",
            AnswerText("You can", is_cut=True),
            f"You can turn them on, e.g. for one call:\n\n{CODE}",
        ),
        ("Which methods are supported?", AnswerText("GET"), "These methods are supported:\n\n- GET\n- POST"),
        ("What is the default timeout?", AnswerText("5", log_probability=-4), "The default timeout is 5 seconds."),
    ],
)
def test_what_gets_its_whole_sentence(store, monkeypatch, question, span, text):
    reader_says(monkeypatch, span)
    answer = store.ask(question, read="text")
    assert (answer.text, answer.is_cut) == (text, False)


def test_a_cut_span_says_so(store, monkeypatch):
    reader_says(monkeypatch, AnswerText("5 sec", is_cut=True))
    assert store.ask("What is the default timeout?", read="text").is_cut


def test_what_the_source_lacks_is_never_given(store, monkeypatch):
    reader_says(monkeypatch, AnswerText("$1000"))
    assert store.ask("What is the default timeout?", read="memory").declined


def test_doubt_about_a_memory_is_settled_from_the_text(store, monkeypatch):
    contexts = reader_says(monkeypatch, AnswerText("default timeout"), AnswerText("5 seconds"))
    assert store.ask("What is the default timeout?").text == "5 seconds"
    assert [{type(part).__name__ for part in context} for context in contexts] == [{"Memory"}, {"str"}]


def test_an_unlikely_answer_is_withheld_and_the_closest_passage_shown(store):
    given = store.ask("What is the default timeout?", 3)
    store.min_confidence = given.confidence + 0.01
    withheld = store.ask("What is the default timeout?", 3)
    assert (withheld.text, withheld.declined, withheld.sources) == (NOT_SURE, True, []) and not given.declined
    assert (withheld.quote, withheld.confidence) == (given.quote, given.confidence)


@pytest.mark.parametrize(
    "question", ["List all years when the viaduct was inspected.", "When was the viaduct last inspected?"]
)
@pytest.mark.parametrize("count", [5, 30])
def test_a_list_takes_a_sentence_from_every_paragraph_that_bears_on_it_or_is_cut(kv, question, count):
    facts = [f"In {year} the viaduct was inspected." for year in range(1901, 1901 + count)]
    (store := MemoryStore(None, kv, min_score=0, min_confidence=0)).add("a", "\n\nIt rained.\n\n".join(facts))
    answer = store.ask(question)
    assert (answer.text == "\n".join(facts)) == (not answer.is_cut) == (count == 5)


def test_a_table_answers_without_the_reader_or_declines(kv, monkeypatch):
    reader_says(monkeypatch)
    store = MemoryStore(None, kv)
    store.add("stock", "item,price\n" + "".join(f"bolt M{n},{n}.25\n" for n in range(60)) + "hinge,4.80\n")
    answer = store.ask("What is the price of a hinge?")
    assert (answer.text, answer.quote.text, answer.quote.line) == ("4.80", "item,price\nhinge,4.80", 62)
    assert store.ask("What is the price of bolt M99?").declined


def test_every_set_of_signs_has_weights_that_point_the_right_way():
    quote, reader = {"shared_terms", "unknown_name"}, {"span_probability", "misfit", "sentence", "agreement"}
    for names in (quote, quote | reader, quote | reader | {"decline_probability"}):
        plain = dict.fromkeys(names | {"ranker"}, 0.0) | {"shared_terms": 0.5}
        assert confidence.confidence(plain | {"ranker": -1}) < confidence.confidence(plain | {"ranker": 1})
        assert 0 < confidence.confidence(dict.fromkeys(names, 0.0)) < 1


def test_the_reader_judges_its_span_where_a_question_is_in_wholly_other_words():
    signs = dict.fromkeys(["shared_terms", "unknown_name", "misfit", "sentence", "agreement"], 0.0) | {"ranker": -0.9}
    sure, unsure = ({"span_probability": p, "decline_probability": 1 - p} for p in (0.95, 0.1))
    assert confidence.confidence(signs | unsure) < confidence.MIN_CONFIDENCE < confidence.confidence(signs | sure)
    assert confidence.confidence(signs | sure | {"shared_terms": 0.5}) < confidence.MIN_CONFIDENCE


def test_a_saved_memory_never_gets_a_bare_yes(kv, monkeypatch):
    replies = iter([AnswerText("Yes."), AnswerText("It floats."), AnswerText("no"), AnswerText("No.")])
    monkeypatch.setattr(kv, "ask", lambda *arguments, **options: next(replies))
    first, second = (answer_unquoted(kv, "Does it float?", []) for _ in range(2))
    assert (first.text, first.quote, first.confidence, second.declined) == ("It floats.", None, None, True)


def test_the_real_models_answer_quote_and_decline(shipped, meanings):
    (store := MemoryStore(None, shipped)).add("guide.md", GUIDE)
    assert store.ask("What is the default timeout?").text == "5 seconds"
    assert "does not follow" in store.ask("Does it follow redirects by default?").text
    declined = store.ask("Who wrote the client?")
    assert declined.declined and declined.quote and declined.confidence < 0.5
