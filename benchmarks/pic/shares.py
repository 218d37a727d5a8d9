"""The headline shares of full-text F1, on a set of questions. Rows that the file holds are kept."""

from functools import partial

from pic_compressor import PicCompressorModel
from pic_compressor.data import load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.conditions import describe_setting

from . import harness

ROWS = {"kv-4": 4, "kv-16": 16}  # ratios


def main() -> None:
    parser = harness.options(__doc__, "shares", harness.XQUAD)
    parser.add_argument("--name", default="XQuAD", help="what the docs call the set")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--questions", type=int, help="use this many fixed questions (default: all)")
    options = parser.parse_args()
    passages, model = load_passages(options.data, "validation"), PicCompressorModel.from_pretrained(options.model)
    passages = sample_passages(passages, options.questions) if options.questions else passages
    for name in options.rows:
        if name not in harness.load(options.json).get(options.name, {}):
            ratio = ROWS[name]
            reads = {"memory": partial(model.compress, ratio=ratio), **harness.CONTROLS}
            scores = harness.scored(passages, {key: harness.answer(model, passages, own) for key, own in reads.items()})
            result = {**describe_setting(model, ratio), **harness.sizes(passages), "conditions": scores}
            harness.keep(options.json, options.name, name, result)


if __name__ == "__main__":
    main()
