"""The headline shares of full-text F1, on a whole set of questions. Rows that the file holds are kept."""

from functools import partial
from typing import NamedTuple

from pic_compressor.data import load_passages
from pic_compressor.evaluation import join_passages
from pic_compressor.evaluation.conditions import describe_setting

from . import harness


class Row(NamedTuple):
    carrier: str
    ratio: int
    paragraphs: int  # in each document

    @property
    def title(self) -> str:
        joined = f", {self.paragraphs} paragraphs" if self.paragraphs > 1 else ""
        return f"`{self.carrier}`, {self.ratio}x{joined}"


ROWS = {
    "kv-4": Row("kv", 4, 1),
    "kv-16": Row("kv", 16, 1),
    "kv-five": Row("kv", 4, 5),
    "embeddings-4": Row("embeddings", 4, 1),
}


def main() -> None:
    parser = harness.options(__doc__, "shares", harness.XQUAD)
    parser.add_argument("--name", default="XQuAD", help="what the docs call the set")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    paragraphs, models = load_passages(options.data, "validation"), harness.both_carriers(options.model)
    for name in options.rows:
        if name not in harness.load(options.json).get(options.name, {}):
            carrier, ratio, size = ROWS[name]
            passages, model = join_passages(paragraphs, size), models[carrier]
            reads = {"memory": partial(model.compress, ratio=ratio), **harness.CONTROLS}
            scores = harness.scored(passages, {key: harness.answer(model, passages, own) for key, own in reads.items()})
            result = {**describe_setting(model, ratio), **harness.sizes(passages), "conditions": scores}
            harness.keep(options.json, options.name, name, result)


if __name__ == "__main__":
    main()
