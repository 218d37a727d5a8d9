"""Measures the speed of both families beside their peers, and writes the docs' tables and plots."""

import argparse
from typing import Any

import torch

from modeling_brillm_cs import DEFAULT_CHECKPOINT, BrillmCsForCausalLM

from . import docs
from .brillm_cs import speed as brillm_speed
from .pic import harness, speed, training_speed

PARTS = ("pic", "training", "brillm", "docs")
FIRST_RELEASE = "c64e4d4"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    speed.add_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the others keep their results")
    parser.add_argument("--data", default="rajpurkar/squad", help="the paragraphs on which training is timed")
    parser.add_argument("--before", default=FIRST_RELEASE, help="the commit whose training is timed beside ours")
    options, file = parser.parse_args(), harness.results_file("speed")

    def keep(result: dict[str, Any]) -> None:
        harness.save(file, harness.load(file) | result)

    if "pic" in options.parts:
        speed.run(options, keep)
    if "training" in options.parts:
        keep({"training": training_speed.compare(options.data, options.before)})
    if "brillm" in options.parts:
        model = BrillmCsForCausalLM.from_pretrained(DEFAULT_CHECKPOINT)
        torch.set_num_threads(1)
        keep({"brillm_generation": brillm_speed.generation(model)})
    if "docs" in options.parts:
        docs.main()


if __name__ == "__main__":
    main()
