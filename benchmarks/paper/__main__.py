"""Tests one of the paper's claims. Runs that the results file holds are kept, so a stopped command goes on."""

import argparse
from pathlib import Path

from transformers import AutoModel

import pic_compressor

from ..pic import harness
from . import in_context, runs
from .settings import Plain, Shipped

CLAIMS = {"masks": ("block", "global"), "pretraining": ("block", "pre-trained", "longer")}
SETTINGS = ("plain", "shipped")
GSM8K = "openai/gsm8k:main"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("claim", choices=(*CLAIMS, "gsm8k"))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data", help="a file or a Hub dataset id (default: SQuAD's, or GSM8K's, training set)")
    parser.add_argument("--test_data", help="(default: English XQuAD, or GSM8K's test set)")
    parser.add_argument("--problems", type=int, default=100, help="of GSM8K")
    parser.add_argument(
        "--reads", nargs="+", choices=in_context.READS, default=in_context.READS, help="of GSM8K's demonstrations"
    )
    parser.add_argument("--small_decoder", type=Path, default=Path("runs/small-decoder"), help="where it is kept")
    parser.add_argument("--results", type=Path, default=harness.RESULTS, help="the folder of results files")
    options = parser.parse_args()
    if options.claim == "gsm8k":
        model = AutoModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
        file, train, test = harness.results_file("paper-gsm8k", options.results), options.data, options.test_data
        result = in_context.measure(model, train or GSM8K, test or GSM8K, options.problems, options.reads)
        if (held := harness.load(file)).get("problems") == options.problems:
            result["conditions"] = held["conditions"] | result["conditions"]
        return harness.save(file, result)
    for name in options.settings:
        sources = options.data or "rajpurkar/squad", options.test_data or harness.XQUAD
        setting = Plain(options.small_decoder) if name == "plain" else Shipped(*sources)
        file = harness.results_file(f"paper-{name}", options.results)
        if not file.exists():
            harness.save(file, runs.controls(setting))
        for seed in options.seeds:
            for arm in CLAIMS[options.claim]:
                if str(seed) not in harness.load(file).get(arm, {}):
                    harness.keep(file, arm, str(seed), runs.run(setting, runs.ARMS[arm], seed))


if __name__ == "__main__":
    main()
