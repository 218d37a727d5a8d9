"""The model card, written from the record that a run leaves in the config."""

import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import PreTrainedModel

from .configuration_brillm_cs import Architecture
from .ownership import refuse_to_replace

TEMPLATE = Path(__file__).with_name("card_template.md")


def fingerprint(model: PreTrainedModel) -> str:
    """Identifies the weights that results were measured on, whether or not their table is then stored in 8 bits."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("network.edges.")}
    digest = hashlib.sha256()
    for _, tensor in [*sorted(tensors.items()), ("table", model.network.edges.quantized()["weight"])]:
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def as_text(text: str) -> str:
    """Markdown that shows `text` as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))


def as_code(text: str) -> str:
    """A Python string that cannot close the code block around it."""
    return json.dumps(text, ensure_ascii=False).replace("`", r"\x60")


def with_checksum(card: str) -> str:
    """The card, and a last line that shows whether it has been edited."""
    return f"{card}\n\n<!-- checksum {zlib.crc32(card.encode()):08x} -->\n"


def check_card(folder: str | Path) -> None:
    """Raise `FileExistsError` if `folder` has a README that is not an unedited card of ours."""
    file = Path(folder, "README.md")
    text = file.read_text("utf-8", "replace") if file.exists() else ""
    if text and text != with_checksum(text.rpartition("\n\n")[0]):
        refuse_to_replace([file])


def write_card(
    model: PreTrainedModel, folder: str | Path, repo_id: str, tags: Sequence[str] = (), shipped: str | None = None
) -> None:
    """Write README.md. Results are left out if the weights have changed since they were measured.

    `shipped` is the package's name for a checkpoint that comes with it.
    """
    check_card(folder)
    config, run = model.config, model.config.run or {}
    results = run["results"] if "results" in run and run.get("fingerprint") == fingerprint(model) else None
    data = run.get("data", {})
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["brillm-cs", *tags],
        license=run.get("license"),
        language=data.get("language"),
        datasets=[data["hub_id"]] if data.get("hub_id") else None,
        model_name=repo_id.split("/")[-1],
    )
    if results:
        score = next(value for name, value in results["perplexity"].items() if name.startswith("BriLLM-CS"))
        dataset = data.get("hub_id") or "custom"
        metadata.eval_results = [EvalResult("text-generation", dataset, results["text"], "perplexity", score)]
    card = ModelCard.from_template(
        metadata,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        as_text=as_text,
        as_code=as_code,
        repo_id=repo_id,
        shipped=shipped,
        config=config,
        parameters=model.num_parameters(),
        limit=model.network.memory.max_length,
        forbids_repeats=model.generation_config.no_repeat_ngram_size,
        run=run,
        results=results,
        settings={
            **{field.name: getattr(config, field.name) for field in fields(Architecture)},
            **run.get("recipe", {}),
        },
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "README.md").write_text(with_checksum(str(card).rstrip()), "utf-8")
