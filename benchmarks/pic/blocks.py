"""How text is cut into segments and blocks, on documents of five passages held out from the training data."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from transformers import AutoModel

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation import join_passages, sample_passages
from pic_compressor.model.inputs import segments

from . import harness

NEVER = re.compile("(?!)")


def fixed_edges() -> AbstractContextManager:
    return patch.multiple(segments, PARAGRAPH_END=NEVER, SENTENCE_END=NEVER)


def crossing(model: PicCompressorModel, passages: list[Passage], count: int) -> list[Passage]:
    """Passages behind as much of their neighbours as puts an answer across the first edge of fixed segments."""
    size, documents = model.config.segment_size, []
    for at in range(3, len(passages), max(1, len(passages) // (2 * count))):
        text, before = passages[at].text, "\n\n".join(passage.text for passage in passages[at - 3 : at]) + "\n\n"
        for question in passages[at].questions:
            answer = question.answers[0]
            if text.count(answer) == 1 and len(answer.split()) > 1:
                tokens = model.layout.tokenize(before + text)
                first = len(before) + text.index(answer)
                inside = [i for i, start in enumerate(tokens.starts) if first < start < first + len(answer)]
                if (edge := inside[len(inside) // 2]) >= size:
                    documents.append(Passage(tokens.text[tokens.starts[edge - size] :], [question]))
                    break
    return documents[:count]


def main() -> None:
    parser = harness.options(__doc__, "blocks", "rajpurkar/squad")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--crossing", type=int, default=40, help="questions whose answers cross a fixed edge")
    parser.add_argument("--controls_only", action="store_true", help="only fill the cache of answers from text")
    options = parser.parse_args()
    model, held_out = AutoModel.from_pretrained(options.model), hold_out_passages(load_passages(options.data))[1]
    variants: dict[str, Any] = {"default": nullcontext(), "fixed edges": fixed_edges()}
    variants["blocks=equal"] = patch.object(model.config, "blocks", "equal")
    sets = {
        "joined": (sample_passages(join_passages(held_out, 5), options.questions), list(variants)),
        "crossing": (crossing(model, held_out, options.crossing), ["default", "fixed edges"]),
    }
    result = {}
    for title, (passages, names) in sets.items():
        answers = {"full_text": harness.answer(model, passages, list)}
        for name in () if options.controls_only else names:
            with variants[name]:
                answers[name] = harness.answer(model, passages, model.compress)
        result[title] = {**harness.sizes(passages), "conditions": harness.scored(passages, answers)}
    if not options.controls_only:
        harness.save(options.json, result)


if __name__ == "__main__":
    main()
