"""Measures PIC's speed beside its peers, and writes the docs' tables and plots."""

import argparse
from typing import Any

from . import docs
from .pic import harness, speed, training_speed

PARTS = ("pic", "training", "docs")
EARLIER_COMMIT = "ee83d3c"  # 0.4.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    speed.add_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the others keep their results")
    parser.add_argument("--data", default="rajpurkar/squad", help="the paragraphs on which training is timed")
    parser.add_argument("--before", default=EARLIER_COMMIT, help="the commit whose training is timed beside ours")
    options, file = parser.parse_args(), harness.results_file("speed")

    def keep(result: dict[str, Any]) -> None:
        harness.save(file, harness.load(file) | result)

    if "pic" in options.parts:
        speed.run(options, keep)
    if "training" in options.parts:
        keep({"training": training_speed.compare(options.data, options.before)})
    if "docs" in options.parts:
        docs.main()


if __name__ == "__main__":
    main()
