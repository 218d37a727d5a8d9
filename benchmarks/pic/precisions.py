"""What fewer bits cost: F1 from quantised memories and from 8-bit weights, beside the exact memory's."""

from typing import Any

import torch

from pic_compressor import PicCompressorModel
from pic_compressor.data import load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import prose, table

EXACT = "4x, float32"


def main() -> None:
    parser = harness.options(__doc__, "precisions", harness.XQUAD)
    parser.add_argument("--questions", type=int, default=300)
    options = parser.parse_args()
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    model, texts = PicCompressorModel.from_pretrained(options.model), [passage.text for passage in passages]
    rounded = PicCompressorModel.from_pretrained(options.model, decoder=model.decoder, weight_bits=8)
    exact = model.compress(texts, 4)
    ways = {
        EXACT: (model, exact),
        "4x, 8 bits": (model, [memory.quantize(8) for memory in exact]),
        "4x, 4 bits": (model, [memory.quantize(4) for memory in exact]),
        "16x, 16 bits": (model, [memory.to(torch.float16) for memory in model.compress(texts, 16)]),
        "4x, float32, with `weight_bits=8`": (rounded, rounded.compress(texts, 4)),
    }
    asked, scores = [[question.text for question in passage.questions] for passage in passages], {}
    rows: dict[str, Any] = {}
    for name, (reader, memories) in ways.items():
        f1 = scores[name] = answer_scores(passages, reader.ask_many(asked, memories, focus=False))["f1"]
        change = harness.differences(f1, scores[EXACT])
        size = sum(memory.nbytes for memory in memories) / sum(memory.num_tokens for memory in memories)
        rows[name] = summarize({name: {"f1": f1, "change": change}})[name] | {"bytes": round(size)}
    harness.save(options.json, {**harness.sizes(passages), "rows": rows})


def tables() -> dict[str, str]:
    result = harness.recorded("precisions")
    rows = [
        [name, f"{own['bytes']:,}", f"{own['f1']['mean']:.1f}", "" if name == EXACT else interval(own["change"])]
        for name, own in result["rows"].items()
    ]
    method = f"{result['questions']} XQuAD questions, with paired intervals. Bytes include routes and scales."
    return {"precisions": f"{table(['Memory', 'Bytes a token', 'F1', 'Change'], rows)}\n\n{prose(method)}"}


if __name__ == "__main__":
    main()
