"""Loads the frozen models that a checkpoint names."""

import os
import weakref
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, extract_commit_hash

from ..configuration_pic import PicCompressorConfig
from ..inputs.layout import Layout
from ..inputs.vision import Vision, language_model, tower_of
from .layers import VISION_ARCHITECTURES, check_architecture, check_placement
from .reader import Reader

# What a checkpoint's `from_pretrained` passes on. Its `revision` and `subfolder` are its own.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
MODEL_OPTIONS = ("dtype", "device_map", "max_memory", "attn_implementation", "quantization_config")
# What the Auto classes and pipelines pass to any model, and options that change nothing here.
INERT_OPTIONS = (
    "trust_remote_code",
    "code_revision",
    "adapter_kwargs",
    "name_or_path",
    "low_cpu_mem_usage",
    "use_safetensors",
    "weights_only",
)

_guarded: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


def check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name not in (*HUB_OPTIONS, *MODEL_OPTIONS, *INERT_OPTIONS, "weight_bits") and not name.startswith("_"):
            raise TypeError(f"PicCompressorModel got an unexpected keyword argument {name!r}.")


def open_readers(
    config: PicCompressorConfig, decoder: Any, tokenizer: PreTrainedTokenizerBase | None, options: dict[str, Any]
) -> tuple[Reader, Reader]:
    """The base that reads texts, and the decoder that reads memories. `config` comes to name them exactly."""
    if not config.decoder_model:
        reader = _open_reader(config, "base", decoder, tokenizer, options)
        return reader, reader
    target = _open_reader(config, "decoder", decoder, tokenizer, options)
    beside = {**options, "dtype": target.model.dtype, "device_map": target.model.device}
    return _open_reader(config, "base", None, None, beside), target


def place_weights(model: Any) -> None:
    """Put a PIC model's adapters beside their layers, and its other weights beside the decoder's embeddings."""
    writer = model.compressor.to(model.device)
    for adapters, layer in zip(writer.model.layers, writer.reader.stack.layers, strict=False):
        adapters.to(layer.device)
    devices = {name: parameter.device for name, parameter in model.decoder.named_parameters()}
    if len(set(devices.values())) > 1:
        model.hf_device_map = devices  # without it, `Trainer` and pipelines would move everything to one device


def _open_reader(
    config: PicCompressorConfig,
    role: str,
    model: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    options: dict[str, Any],
) -> Reader:
    name, revision = getattr(config, f"{role}_model"), getattr(config, f"{role}_revision")
    if model is None:
        revision = pin_revision(name, revision, options)
        model = load_frozen(name, revision, options)
    elif (model := freeze(model)).name_or_path not in ("", name):
        name, revision = model.name_or_path, None
    config.update(
        {f"{role}_model": os.path.abspath(name) if os.path.isdir(name) else name, f"{role}_revision": revision}
    )
    vision, tokenizer = None, tokenizer or load_tokenizer(name, revision, options)
    if tower := tower_of(model):
        if config.form != "selected":
            raise ValueError(f"{name} is a vision-language model, and needs carrier='kv' and form='selected'.")
        vision = Vision(tower, name, revision=revision, **hub_options(options))
        tokenizer.chat_template = vision.processor.chat_template
    layout = Layout(tokenizer, config.system_prompt, vision)
    return Reader(model, layout, public_name(name), options.get("weight_bits"))


def pin_revision(name: str, revision: str | None, options: dict[str, Any]) -> str | None:
    """The commit that `revision` stands for, or None for a folder."""
    if os.path.isdir(name):
        return None
    return extract_commit_hash(cached_file(name, "config.json", revision=revision, **hub_options(options)), None)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def load_tokenizer(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedTokenizerBase:
    """With mistral-common installed, a Mistral would by default get a tokenizer that has no offsets or template."""
    return AutoTokenizer.from_pretrained(name, revision=revision, mistral_format=False, **hub_options(options))


def load_frozen(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedModel:
    """Unless `dtype` names one: float32 on the CPU, where 16 bits are often slower, and elsewhere the model's own."""
    config = AutoConfig.from_pretrained(name, revision=revision, **hub_options(options))
    sees = config.model_type in VISION_ARCHITECTURES
    check_architecture(config.text_config if sees else config, name)
    chosen = {key: options[key] for key in MODEL_OPTIONS if options.get(key) is not None}
    if chosen.get("dtype") == "auto":
        del chosen["dtype"]
    if not torch.accelerator.is_available() or str(options.get("device_map") or "cpu") == "cpu":
        chosen.setdefault("dtype", torch.float32)
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return freeze(kind.from_pretrained(name, revision=revision, **hub_options(options), **chosen))


def freeze(model: Any) -> PreTrainedModel:
    """Check a loaded causal language model, or one wrapped by PEFT, and turn its gradients off."""
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(f"PIC cannot read through a decoder with {model.active_peft_config.peft_type.value}.")
        model = model.get_base_model()
    if model.config.model_type in VISION_ARCHITECTURES and model.get_output_embeddings() is not None:
        model = language_model(model)
    name = model.name_or_path or type(model).__name__
    check_architecture(model.config, name)
    check_placement(model, name)
    if model.get_output_embeddings() is None:
        raise ValueError(f"{name} has no language-model head: load it with AutoModelForCausalLM.")
    if getattr(model.config, "quantization_config", None):
        with torch.no_grad():  # on some CPUs bitsandbytes rewrites its weights when they are first used
            model.eval()(torch.zeros(1, 1, dtype=torch.long, device=model.device))
    if model not in _guarded:
        _guarded.add(model)
        for module in (model, model.base_model):
            module.register_forward_pre_hook(_refuse_memory, with_kwargs=True)
    return model.requires_grad_(False).eval()


def _refuse_memory(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A decoder passes over arguments that it does not know, and would answer as if there were no memory."""
    if kwargs.get("memory") is not None:
        raise ValueError("A plain decoder cannot read a memory. Call the PIC model, not its .decoder.")


def public_name(name: str) -> str:
    """A Hub id, or only the last part of a folder's path."""
    return os.path.basename(os.path.abspath(name)) if os.path.isabs(name) or os.path.isdir(name) else name
