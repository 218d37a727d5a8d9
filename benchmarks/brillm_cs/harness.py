"""What the benchmarks share: the corpus as the shipped recipe cuts it, the results files, and the figures' style."""

import hashlib
import json
import platform
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.axes import Axes
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from modeling_brillm_cs import ENGLISH_CHECKPOINT
from modeling_brillm_cs.ownership import refuse_to_replace
from modeling_brillm_cs.sources import read_documents
from modeling_brillm_cs.training.corpus import encode, hold_out
from modeling_brillm_cs.training.workflow import Job

DOCS = Path(__file__).parents[2] / "docs"
SHIPPED = Path(ENGLISH_CHECKPOINT).parent
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#999999"


class Corpus(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    stream: Tensor
    held_out: list[Tensor]

    @classmethod
    def load(cls, checkpoint: str, source: str) -> "Corpus":
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        stream, gates, test = hold_out(encode(tokenizer, read_documents(source)), Job.held_out)
        return cls(tokenizer, stream, gates + test)

    def encode(self, source: str) -> list[Tensor]:
        return encode(self.tokenizer, read_documents(source, split="validation"))


def digest(folder: str | Path) -> str:
    return hashlib.sha256(Path(folder, "model.safetensors").read_bytes()).hexdigest()[:16]


def is_current(results: dict[str, Any]) -> bool:
    """Whether the shipped checkpoints still have the weights that `results` measured."""
    return all(digest(SHIPPED / name) == then for name, then in results["checkpoints"].items())


def results_file(name: str) -> Path:
    return DOCS / "results" / f"brillm-cs-{name}.json"


def recorded(name: str) -> dict[str, Any]:
    return json.loads(results_file(name).read_bytes()) if results_file(name).exists() else {}


def save_results(file: Path, results: dict[str, Any], *checkpoints: str) -> None:
    """With the machine, and a digest of the weights in each of the folders that were measured."""
    if file.exists() and b'"machine": {' not in file.read_bytes():
        refuse_to_replace([file])
    machine = {
        "architecture": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    digests = {Path(folder).name: digest(folder) for folder in checkpoints}
    file.write_text(json.dumps({**results, "checkpoints": digests, "machine": machine}, indent=1) + "\n")
    print(f"Wrote {file}", flush=True)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize=9)
