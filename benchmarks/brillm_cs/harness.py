"""What the benchmarks share: the corpus as the shipped recipe cuts it, a quiet trainer, and the results files."""

import json
import platform
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PrinterCallback

from modeling_brillm_cs import BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.configuration_brillm_cs import Architecture
from modeling_brillm_cs.ownership import refuse_to_replace
from modeling_brillm_cs.sources import read_documents
from modeling_brillm_cs.training.corpus import Windows, encode, hold_out
from modeling_brillm_cs.training.trainer import RECIPE_FIELDS, BrillmCsTrainer, BrillmCsTrainingArguments
from modeling_brillm_cs.training.workflow import Job

DOCS = Path(__file__).parents[2] / "docs"
LENGTH = Job.sequence_length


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


def train_quietly(model: BrillmCsForCausalLM, stream: Tensor, length: int = LENGTH, **settings: Any) -> BrillmCsTrainer:
    with tempfile.TemporaryDirectory() as folder:
        args = BrillmCsTrainingArguments(folder, save_strategy="no", disable_tqdm=True, use_cpu=True, **settings)
        trainer = BrillmCsTrainer(model, args, train_dataset=Windows(stream, length))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


def settings_of(checkpoint: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The architecture and the training arguments that made a checkpoint."""
    config = BrillmCsConfig.from_pretrained(checkpoint)
    architecture = {field.name: getattr(config, field.name) for field in fields(Architecture)}
    arguments = {name: value for name, value in (config.run or {})["recipe"].items() if name in RECIPE_FIELDS}
    return {**architecture, "eos_token_id": config.eos_token_id}, arguments


def results_file(name: str) -> Path:
    return DOCS / "results" / f"brillm-cs-{name}.json"


def save_results(file: Path, results: dict[str, Any]) -> None:
    if file.exists() and b'"machine": {' not in file.read_bytes():
        refuse_to_replace([file])
    machine = {
        "architecture": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    file.write_text(json.dumps({**results, "machine": machine}, indent=1) + "\n")
