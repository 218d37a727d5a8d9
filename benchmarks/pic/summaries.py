"""Summaries from memory beside the same procedure on text. An article's lead paragraph is its body's reference."""

from itertools import pairwise

from transformers import AutoModel

from pic_compressor import summarize
from pic_compressor.data import load_texts
from pic_compressor.evaluation import report
from pic_compressor.evaluation.metric import overlap, words

from . import harness
from .meters import now

BODY_TOKENS = range(1100, 2000)
LEAD_WORDS = range(40, 150)


def rouge(summary: str, reference: str) -> dict[str, float]:
    """F1 of shared words and of shared pairs of words."""
    own, other = words(summary), words(reference)
    pairs = ([" ".join(pair) for pair in pairwise(text)] for text in (own, other))
    return {"rouge_1": 100 * overlap(own, other), "rouge_2": 100 * overlap(*pairs)}


def main() -> None:
    parser = harness.options(__doc__, "summaries")
    parser.add_argument("--articles", type=int, default=8)
    options = parser.parse_args()
    model = AutoModel.from_pretrained(options.model)
    split = [text.partition("\n\n")[::2] for text in load_texts(options.data, "validation")]
    articles = [(a, b) for a, b in split if len(a.split()) in LEAD_WORDS and len(model.layout.ids(b)) in BODY_TOKENS]
    leads, bodies = zip(*articles[: options.articles], strict=True)
    written: dict[str, list[str]] = {"memory": [], "text": []}
    times = dict.fromkeys(written, 0.0)
    for body in bodies:
        for read, own in written.items():
            start = now()
            own.append(summarize(model, body, read=read).text)
            times[read] += now() - start
    written["first 60 words"] = [" ".join(body.split()[:60]) for body in bodies]
    written["another article's memory"] = written["memory"][1:] + written["memory"][:1]
    scores = {name: list(map(rouge, own, leads)) for name, own in written.items()}
    conditions = {name: {key: [[s[key]] for s in own] for key in own[0]} for name, own in scores.items()}
    for name in ("memory", "text"):
        print(f"From {name}:", *written[name], sep="\n- ")
    result = {"articles": len(leads), "seconds_each": {read: round(t / len(leads), 1) for read, t in times.items()}}
    harness.save(options.json, {**result, "conditions": report.summarize(conditions)})


if __name__ == "__main__":
    main()
