"""What fewer bits cost: F1 from quantised memories and from rounded weights, beside the default's."""

from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.data import load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import table

DEFAULT = "The default: float16 cells, exact weights"


def main() -> None:
    parser = harness.options(__doc__, "precisions", harness.XQUAD)
    parser.add_argument("--questions", type=int, default=300)
    options = parser.parse_args()
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    model, texts = PicCompressorModel.from_pretrained(options.model), [passage.text for passage in passages]
    memories = model.compress(texts, 4)
    ways = {DEFAULT: (model, memories)}
    ways |= {f"`quantize({bits})`": (model, [memory.quantize(bits) for memory in memories]) for bits in (8, 4)}
    for bits in (16, 8):
        rounded = PicCompressorModel.from_pretrained(options.model, decoder=model.decoder, weight_bits=bits)
        ways[f"`weight_bits={bits}`"] = rounded, rounded.compress(texts, 4)
    asked, scores = [[question.text for question in passage.questions] for passage in passages], {}
    rows: dict[str, Any] = {}
    for name, (reader, memories) in ways.items():
        f1 = scores[name] = answer_scores(passages, reader.ask_many(asked, memories, focus=False))["f1"]
        change = harness.differences(f1, scores[DEFAULT])
        size = sum(memory.nbytes for memory in memories) / sum(memory.num_tokens for memory in memories)
        rows[name] = summarize({name: {"f1": f1, "change": change}})[name] | {"bytes": round(size)}
    harness.save(options.json, harness.stamp(model) | harness.sizes(passages) | {"rows": rows})


def tables() -> dict[str, str]:
    result = harness.recorded("precisions")
    rows = [
        [name, f"{row['bytes']:,}", f"{row['f1']['mean']:.1f}", "" if name == DEFAULT else interval(row["change"])]
        for name, row in result["rows"].items()
    ]
    return {"precisions": table(["At 4x", "Bytes a token", f"F1, {result['questions']} questions", "Change"], rows)}


if __name__ == "__main__":
    main()
