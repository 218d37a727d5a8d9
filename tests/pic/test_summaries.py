import pytest

from pic_compressor import summarize
from pic_compressor.tasks.summaries import INSTRUCTION, tidy

from . import tiny

TEXT = tiny.text(400)


@pytest.mark.parametrize("read", ["memory", "text"])
def test_sections_cover_the_text_and_the_whole_comes_from_them(model, read):
    def alone(text):
        context = model.compress(text.strip()) if read == "memory" else text.strip()
        inputs = model.prepare_inputs([{"role": "user", "content": [context, "\n\n" + INSTRUCTION]}])
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :].tolist()
        return tidy(model.layout.text(new), new[-1] in model.stop_ids)

    summary = summarize(model, TEXT, 6, 256, read)
    assert len(summary.sections) > 2 and "".join(TEXT[s.start : s.end] for s in summary.sections) == TEXT
    assert [s.text for s in summary.sections] == [alone(TEXT[s.start : s.end]) for s in summary.sections]
    assert summary.text == alone("\n\n".join(dict.fromkeys(s.text for s in summary.sections)))


def test_a_summary_says_whether_it_was_cut(model, monkeypatch):
    summary = summarize(model, TEXT, 2, 256)
    assert summary.is_cut and all(section.is_cut for section in summary.sections)
    monkeypatch.setattr(type(model), "stop_ids", set(range(model.config.vocab_size)))
    assert not summarize(model, TEXT, 2, 256).is_cut


def test_many_levels_come_to_one_short_summary(model):
    summary = summarize(model, TEXT, 6, 24)
    assert len(summary.sections) > 20 and 0 < len(summary.text) < 60


@pytest.mark.parametrize(
    "text, finished, expected",
    [
        ("It sank. It rose. It sank. And th", False, "It sank. It rose."),
        ("It sank. No stop", True, "It sank. No stop"),
        ("One long clause that", False, "One long clause that"),
        ("河很长。河很长。它流", False, "河很长。"),
    ],
)
def test_loops_and_broken_sentences_are_dropped(text, finished, expected):
    assert tidy(text, finished) == expected


def test_bad_calls_are_named(model):
    with pytest.raises(ValueError, match="text is empty"):
        summarize(model, " ")
    with pytest.raises(ValueError, match="quarter of section_tokens"):
        summarize(model, TEXT, max_new_tokens=300)
