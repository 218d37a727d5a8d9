"""`pic-compressor ask` as a whole process, beside a process that only imports a model class of transformers."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from . import harness
from .pages import table

DOCUMENT = Path(__file__).parents[2] / "examples" / "lighthouse_railway.md"
IMPORT = "from transformers import LlamaForCausalLM"
# Words alone do not find its answer, so it loads the embedder and the cross-encoder too.
QUESTION = "In what year was the rail firm established?"
COMMANDS = {"ask": ["-m", "pic_compressor_cli", "ask", str(DOCUMENT), QUESTION], "import": ["-c", IMPORT]}


def run(arguments: list[str]) -> tuple[float, str]:
    """The seconds, and what Python has printed."""
    start = time.perf_counter()
    printed = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    return round(time.perf_counter() - start, 2), printed.strip()


def tables() -> dict[str, str]:
    seconds = harness.recorded("command")["seconds"]
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    labels = {"import": f"`{IMPORT}`", "ask": "`pic-compressor ask`, on a paraphrased question"}
    rows = [
        [label, f"{medians[name]:.1f}", f"{medians[name] / medians['import']:.2f}x", str(len(seconds[name]))]
        for name, label in labels.items()
    ]
    return {"command": table(["A whole process", "Median seconds", "Of the import's time", "Runs"], rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=harness.results_file("command"))
    options = parser.parse_args()
    _, answer = run(COMMANDS["ask"])  # fills the caches of files, bytecode and kernels
    rounds = [{name: run(arguments)[0] for name, arguments in COMMANDS.items()} for _ in range(options.rounds)]
    seconds = {name: [times[name] for times in rounds] for name in COMMANDS}
    harness.save(options.json, harness.stamp("kv") | {"seconds": seconds, "answer": answer})


if __name__ == "__main__":
    main()
