"""The benchmarks in which PIC meets other ways to shrink a cache."""

import json
import sys

import pytest

from benchmarks.pic import harness, peers_race, ruler
from pic_compressor import PicCompressorModel

from . import reference, tiny


def make_case(words, limit=3, task="niah"):
    asked = {"question": " Where?", "answer_prefix": " the mill", "answer": ["the"], "max_new_tokens": limit}
    return {"context": tiny.text(words), "task": task, **asked}


@pytest.mark.parametrize("task, points", [("niah_multivalue", 50), ("qa_1", 100)])
def test_a_reply_scores_the_share_of_its_answers_but_any_answers_a_question(task, points):
    assert ruler.score("They are abcde and 12.", {"task": task, "answer": ["ABCDE", "123"]}) == points


def test_each_reply_follows_its_prefix_and_ends_at_its_limit(checkpoint):
    model = PicCompressorModel.from_pretrained(checkpoint)
    quiz, layout = ruler.make_quiz(model, [make_case(20, 2), make_case(20, 5)]), model.layout
    prompt = layout.ids(quiz.text) + layout.ids(" Where?") + layout.turn_end + layout.ids(" the mill")
    written = reference.greedy(model, [layout.sink, prompt], 5)
    assert peers_race.replies(model, quiz, quiz.text) == [written[:2], written]


def test_a_lead_is_paired_and_an_unfinished_row_is_left_out():
    lines = {"full_text": ["100 50", "10"], "kv 4": ["90 40", "0"], "KVzip 4": ["95 45", "5"], "KVgrad 4": ["0 0"]}
    rows = {name: {"scores": scores, "bytes": 80, "tokens": 10} for name, scores in lines.items()}
    found = peers_race.figures({"rows": rows, "documents": 2})
    assert list(found) == ["full_text", "kv 4", "KVzip 4"]
    assert found["KVzip 4"]["lead"] == {"mean": -5, "low": -5, "high": -5}
    assert found["KVzip 4"]["bytes"] == 8


def test_texts_that_happen_to_agree_do_not_narrow_an_interval():
    found = peers_race.estimate([[0, 100] * 5] * 2)
    assert found["low"] <= 30 and found["high"] >= 70


def test_a_run_goes_on_where_it_stopped_and_starts_again_on_other_cases_or_weights(checkpoint, tmp_path, monkeypatch):
    data, file, compressed, compress = tmp_path / "cases.jsonl", tmp_path / "ruler.json", [], peers_race.compressed
    monkeypatch.setattr(peers_race, "compressed", lambda *given: compressed.append(given) or compress(*given))

    def count_compressions(cases, *options):
        compressed.clear()
        data.write_text("\n".join(map(json.dumps, cases)))
        files = ["--model", checkpoint, "--data", str(data), "--json", str(file)]
        monkeypatch.setattr(sys, "argv", ["ruler", *files, "--methods", "full_text", "kv", *options])
        ruler.main()
        return len(compressed) // len(peers_race.RATIOS)

    cases = [make_case(40), make_case(60), make_case(40, task="vt")]
    assert [count_compressions(cases, *options) for options in (["--contexts", "1"], [], [])] == [1, 1, 0]
    result = harness.load(file)
    assert result["rows"]["full_text"]["bytes"] > result["rows"]["kv 4"]["bytes"] > result["rows"]["kv 16"]["bytes"]
    assert all(column in ruler.score_table(result) for column in ("niah (2)", "vt (1)", "All (3)"))
    result["rows"]["kv 4"]["compressor"] = "another"
    harness.save(file, result)
    assert count_compressions(cases) == 2
    assert count_compressions(cases[:2]) == 2
