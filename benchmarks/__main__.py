"""Measures PIC's speed beside its peers, and writes the docs' tables and plots."""

import argparse
from typing import Any

from . import docs
from .pic import command_speed, gpu, harness, llama_cpp_speed, speed, training_speed

PARTS = ("pic", "training", "command", "llama_cpp", "docs")
EARLIER_COMMIT = "ee83d3c"  # 0.4.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    speed.add_options(parser)
    llama_cpp_speed.add_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="the others keep their results")
    parser.add_argument("--data", default="rajpurkar/squad", help="the paragraphs on which training is timed")
    parser.add_argument("--before", default=EARLIER_COMMIT, help="the commit that training and the command race")
    options, file = parser.parse_args(), harness.results_file("speed")
    if options.device.startswith("cuda") and not options.parts:
        return gpu.run()
    options.parts = options.parts or [part for part in PARTS if part != "llama_cpp" or options.llama_builds]
    if "llama_cpp" in options.parts and not (options.gguf and all("=" in own for own in options.llama_builds or [""])):
        parser.error("llama_cpp needs --llama_builds NAME=PYTHON and --gguf.")

    def keep(result: dict[str, Any]) -> None:
        harness.save(file, harness.load(file) | result)

    if "pic" in options.parts:
        speed.run(options, keep)
    if "training" in options.parts:
        keep({"training": training_speed.compare(options.data, options.before)})
    if "command" in options.parts:
        keep({"command": command_speed.compare(options.text, options.before, options.rounds)})
    if "llama_cpp" in options.parts:
        llama_cpp_speed.run(options, harness.results_file("llama-cpp"))
    if "docs" in options.parts:
        docs.main()


if __name__ == "__main__":
    main()
