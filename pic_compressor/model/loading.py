"""Finds the frozen models that a checkpoint names."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, extract_commit_hash

from .decoder import check_architecture, check_placement

# What a checkpoint's `from_pretrained` passes on. Its `revision` and `subfolder` are its own.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
MODEL_OPTIONS = ("dtype", "device_map", "max_memory", "attn_implementation")


def pin_revision(name: str, revision: str | None, options: dict[str, Any]) -> str | None:
    """The commit that `revision` stands for, or None for a folder."""
    if os.path.isdir(name):
        return None
    return extract_commit_hash(cached_file(name, "config.json", revision=revision, **hub_options(options)), None)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def load_tokenizer(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(name, revision=revision, **hub_options(options))


def load_frozen(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedModel:
    """Unless `dtype` names one: float32 on the CPU, where 16 bits are often slower, and elsewhere the model's own."""
    check_architecture(AutoConfig.from_pretrained(name, revision=revision, **hub_options(options)), name)
    chosen = {key: options[key] for key in MODEL_OPTIONS if options.get(key) is not None}
    if chosen.get("dtype") == "auto":
        del chosen["dtype"]
    if not torch.accelerator.is_available() or str(options.get("device_map") or "cpu") == "cpu":
        chosen.setdefault("dtype", torch.float32)
    return freeze(AutoModelForCausalLM.from_pretrained(name, revision=revision, **hub_options(options), **chosen))


def freeze(model: Any) -> PreTrainedModel:
    """Check a loaded causal language model, or one wrapped by PEFT, and turn its gradients off."""
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(f"PIC cannot read through a decoder with {model.active_peft_config.peft_type.value}.")
        model = model.get_base_model()
    name = model.name_or_path or type(model).__name__
    check_architecture(model.config, name)
    check_placement(model, name)
    if model.get_output_embeddings() is None:
        raise ValueError(f"{name} has no language-model head: load it with AutoModelForCausalLM.")
    return model.requires_grad_(False).eval()


def public_name(name: str) -> str:
    """A Hub id, or only the last part of a folder's path."""
    return os.path.basename(os.path.abspath(name)) if os.path.isabs(name) or os.path.isdir(name) else name
