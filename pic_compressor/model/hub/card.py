"""A checkpoint's record of how it was trained and measured, and the model card made from that record."""

import zlib
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import ModelCard, ModelCardData
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..answer_adapter import AnswerAdapter
from ..configuration_pic import PicCompressorConfig
from ..decoder.branches import Tree
from ..decoder.loading import public_name
from .card_tables import table

CARD_NAME = "README.md"
RECORD_NAME = "run.json"
TEMPLATE_NAME = "card_template.md"


class SavedModel(Protocol):
    """What cards and checkpoints need of a `PicCompressorModel`, whose module imports this one."""

    config: PicCompressorConfig
    tokenizer: PreTrainedTokenizerBase
    record: dict[str, Any]
    card_template: Path
    answer_adapter: AnswerAdapter | None

    @property
    def fingerprint(self) -> str: ...

    @property
    def rebuild_id(self) -> int: ...

    def question_tree(self, questions: list[str]) -> Tree: ...

    def state_dict(self) -> dict[str, Tensor]: ...


def weights_checksum(weights: dict[str, Tensor]) -> str:
    """Ties figures to the weights that gave them."""
    checksum = 0
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].float().cpu().contiguous().numpy().tobytes(), checksum)
    return f"{checksum:08x}"


def current_record(model: SavedModel) -> dict[str, Any]:
    """The model's `record`, less any results and limits that other weights than the present ones gave."""
    checksum = weights_checksum(model.state_dict())
    if model.record.get("weights", checksum) == checksum:
        return {**model.record, "weights": checksum}
    return {**model.record, "results": {}, "limits": [], "changed": True, "weights": checksum}


def record_stage(model: SavedModel, stage: dict[str, Any]) -> None:
    stages = [*model.record.get("stages", []), stage]
    model.record.update(current_record(model), stages=stages, changed=False, decoder=model.fingerprint)


def describe(model: SavedModel, **metadata: Any) -> None:
    """Add fields such as `license`, `language` and `tags` to the card's header."""
    given = {name: value for name, value in metadata.items() if value}
    model.record["metadata"] = {**model.record.get("metadata", {}), **given}


def round_weights(model: SavedModel) -> None:
    """Round what was trained to float16, and keep its record. What 16 bits hold exactly is stored in 16 bits."""
    changed = current_record(model).get("changed", False)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())
    model.record.update(current_record(model), changed=changed)


def make_card(template: Path, config: PicCompressorConfig, record: dict[str, Any], repo_id: str | None) -> ModelCard:
    names = [name for name in (config.decoder_model, config.base_model) if name]
    stages = record.get("stages", [])
    data = ModelCardData(
        library_name="transformers",
        base_model=[name for name in names if public_name(name) == name] or None,
        base_model_relation="adapter",
        datasets=sorted({stage["dataset_id"] for stage in stages if stage.get("dataset_id")}) or None,
    )
    for name, value in record.get("metadata", {}).items():
        data[name] = value
    data.tags = ["pic", "context-compression", *([data.tags] if isinstance(data.tags, str) else data.tags or [])]
    return ModelCard.from_template(
        data,
        template_path=str(template),
        config=config,
        decoder=public_name(names[0]),
        base=public_name(names[-1]),
        stages=stages,
        changed=record.get("changed"),
        results={title: table(result) for title, result in record.get("results", {}).items()},
        limits=record.get("limits", []),
        repo_id=repo_id,
    )
