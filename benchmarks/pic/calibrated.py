"""Compressors from `from_decoder`, with no training: answers from memory beside the same decoder's from text."""

from functools import partial

from pic_compressor import PicCompressorModel
from pic_compressor.data import load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import truncate
from pic_compressor.evaluation.metric import words
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.results import interval

from . import harness
from .fidelity import holds
from .pages import table

READS = {"full_text": "Text", "4": "4x", "16": "16x", "truncation": "Truncated, 4x", "no_context": "No context"}


def main() -> None:
    parser = harness.options(__doc__, "calibrated", harness.XQUAD)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--dtype")
    options = parser.parse_args()
    model = PicCompressorModel.from_decoder(options.model, dtype=options.dtype)
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    reads = {ratio: partial(model.compress, ratio=int(ratio)) for ratio in ("4", "16")} | harness.CONTROLS
    reads["truncation"] = lambda texts: [truncate(model, text, 4) for text in texts]  # type: ignore[assignment]
    scores, held = {}, {}
    for name, read in reads.items():
        answers = harness.answer(model, passages, read)
        scores[name] = answer_scores(passages, answers)
        rows = zip(passages, answers, strict=True)
        found = [[100.0 * holds(words(a), q.answers) for q, a in zip(p.questions, own, strict=True)] for p, own in rows]
        held[name] = {"f1": found}  # under this name, `summarize` also gives its share of the text's
    result = {**harness.sizes(passages), "dtype": str(model.dtype).removeprefix("torch.")}
    harness.keep(
        options.json, "decoders", model.decoder_name, result | {"f1": summarize(scores), "holds": summarize(held)}
    )


def tables() -> dict[str, str]:
    rows = []
    for name, own in harness.recorded("calibrated")["decoders"].items():
        for measure, title in (("holds", "Holds the answer, %"), ("f1", "F1")):
            scores = own[measure]
            cells = [f"{scores[read]['f1']['mean']:.1f}" for read in READS]
            label = f"{name.split('/')[-1].removesuffix('-Instruct')}, {own['dtype']}, {own['questions']} questions"
            rows.append([label * (measure == "holds"), title, *cells, interval(scores["4"]["share_of_full_text"], 0)])
    return {"calibrated": table(["Decoder", "Measure", *READS.values(), "4x, % of the text's"], rows, left=2)}


if __name__ == "__main__":
    main()
