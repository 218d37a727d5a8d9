"""Measure F1 on SQuAD-style questions with lm-evaluation-harness, asking as `pic-compressor evaluate` does."""

import argparse
from typing import Any

import lm_eval
from datasets import Dataset, DatasetDict
from lm_eval.utils import make_table

import pic_compressor
from pic_compressor.data import load_passages
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.integrations.lm_eval import PicLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a file or a Hub dataset id, such as google/xquad:xquad.en")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
parser.add_argument("--ratio", type=float, default=4, help="1 reads the text")
parser.add_argument("--limit", type=int, help="the first questions only")
options = parser.parse_args()


def score(row: dict[str, Any], replies: list[str]) -> dict[str, float]:
    return {"f1": 100 * max(overlap(words(replies[0]), words(answer)) for answer in row["answers"])}


rows = [
    {"prompt": f"{passage.text}\n{' '.join(question.text.split())}", "answers": question.answers}
    for passage in load_passages(options.data, "validation")
    for question in passage.questions
]
task: dict[str, Any] = {
    "task": "questions",
    "custom_dataset": lambda **unused: DatasetDict(test=Dataset.from_list(rows)),
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "prompt",
    "doc_to_target": lambda row: row["answers"][0],
    "generation_kwargs": {"max_gen_toks": 32, "until": []},
    "process_results": score,
    "metric_list": [{"metric": "f1", "aggregation": "mean", "higher_is_better": True}],
}
model = PicLM(options.model, options.ratio, ask=True)
print(make_table(lm_eval.simple_evaluate(model, tasks=[task], limit=options.limit)))
