"""Loads the frozen models that a checkpoint names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, extract_commit_hash

from ..configuration_pic import PicCompressorConfig
from ..inputs.layout import Layout
from ..inputs.vision import Vision, language_model, tower_of
from .backend import COPIES_WEIGHTS
from .lazy_weights import widen_lazily
from .mirror import UnsupportedDecoder, refuse_memory
from .reader import Reader
from .weight_files import CAN_READ, StoredTensor, stored_tensors

VISION_ARCHITECTURES = ("idefics3",)  # the first SmolVLMs. Other multimodal models are loaded for their text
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


def check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name not in (*HUB_OPTIONS, *MODEL_OPTIONS, *INERT_OPTIONS, "weight_bits") and not name.startswith("_"):
            raise TypeError(f"PicCompressorModel got an unexpected keyword argument {name!r}.")


def open_readers(
    config: PicCompressorConfig,
    decoder: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    options: dict[str, Any],
) -> tuple[Reader, Reader]:
    """The base that reads texts, and the decoder that reads memories. `config` comes to name them exactly."""
    if not config.decoder_model:
        reader = _open_reader(config, "base", decoder, tokenizer, options)
        return reader, reader
    target = _open_reader(config, "decoder", decoder, tokenizer, options)
    beside = {**options, "dtype": target.model.dtype, "device_map": target.model.device}
    return _open_reader(config, "base", None, None, beside), target


@contextmanager
def exact_frequencies(model: PreTrainedModel) -> Iterator[None]:
    """Keeps the rotary frequencies through a cast to 16 bits, which would round them."""
    buffers = {path: x for path, x in model.named_buffers(remove_duplicate=False) if path.endswith("inv_freq")}
    yield
    for path, frequencies in buffers.items():
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, frequencies.to(model.get_buffer(path).device))


def _open_reader(
    config: PicCompressorConfig,
    role: str,
    model: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    options: dict[str, Any],
) -> Reader:
    name, revision = getattr(config, f"{role}_model"), getattr(config, f"{role}_revision")
    if model is None:
        revision = pin_revision(name, revision, options)
        model = load_frozen(name, revision, options)
    elif (model := unwrap(model)).name_or_path not in ("", name):
        name, revision = model.name_or_path, None
    config.update(
        {f"{role}_model": os.path.abspath(name) if os.path.exists(name) else name, f"{role}_revision": revision}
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
    if os.path.exists(name):
        return None
    repository, gguf = _split_gguf(name)
    with _naming_gguf(name):
        file = cached_file(repository, gguf.get("gguf_file", "config.json"), revision=revision, **hub_options(options))
    return extract_commit_hash(file, None)


def _split_gguf(name: str) -> tuple[str, dict[str, str]]:
    """A GGUF file is named as `folder/file.gguf` or `owner/repository/file.gguf`. Transformers takes them apart."""
    repository, file = os.path.split(name)
    return (repository or ".", {"gguf_file": file}) if file.lower().endswith(".gguf") else (name, {})


@contextmanager
def _naming_gguf(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _split_gguf(name)[1]:
            raise ValueError(f"Transformers cannot load the GGUF file {name}: {error}") from error
        if name.lower().endswith("gguf") or (os.path.isdir(name) and any(Path(name).glob("*.gguf"))):
            raise ValueError(f"{name} holds GGUF files. Name one of them, as in {name}/FILE.gguf.") from error
        raise


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def load_tokenizer(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedTokenizerBase:
    """With mistral-common installed, a Mistral would by default get a tokenizer that has no offsets or template."""
    repository, gguf = _split_gguf(name)
    with _naming_gguf(name):
        where = {"revision": revision, **gguf, **hub_options(options)}
        return AutoTokenizer.from_pretrained(repository, mistral_format=False, **where)


def load_frozen(name: str, revision: str | None, options: dict[str, Any]) -> PreTrainedModel:
    """Unless `dtype` names one: float32 on the CPU, where 16 bits are often slower, and elsewhere the model's own."""
    chosen = {key: options[key] for key in MODEL_OPTIONS if options.get(key) is not None}
    if chosen.get("dtype") == "auto":
        del chosen["dtype"]
    if not torch.accelerator.is_available() or str(options.get("device_map") or "cpu") == "cpu":
        chosen.setdefault("dtype", torch.float32)
    repository, gguf = _split_gguf(name)
    where = {"revision": revision, **gguf, **hub_options(options)}
    with _naming_gguf(name):
        config = AutoConfig.from_pretrained(repository, **where)
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or not (is_causal or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
            raise UnsupportedDecoder(f"{name} is a {config.model_type} model, which is no causal language model.")
        auto_class = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
        stored = {} if gguf or not _may_be_lazy(config, chosen) else _stored_for_kernels(repository, where, options)
        if stored:  # in the files' own dtype, transformers only maps them
            chosen["dtype"] = next(iter(stored.values())).dtype
        model = unwrap(auto_class.from_pretrained(repository, **where, **chosen).requires_grad_(False))
    if stored:
        widen_lazily(model, stored)
        model.config.dtype = torch.float32
    for module in {model, model.base_model}:
        module.register_forward_pre_hook(refuse_memory, with_kwargs=True)
    return model


def _may_be_lazy(config: PreTrainedConfig, chosen: dict[str, Any]) -> bool:
    is_on_cpu = str(chosen.get("device_map") or torch.get_default_device()) == "cpu"
    is_quantised = chosen.get("quantization_config") or getattr(config, "quantization_config", None)
    is_plain = is_on_cpu and chosen.get("dtype") in (torch.float32, "float32") and not is_quantised
    return CAN_READ and is_plain and any(copies(config) for copies in COPIES_WEIGHTS)


def _stored_for_kernels(repository: str, where: dict[str, Any], options: dict[str, Any]) -> dict[str, StoredTensor]:
    """The files' tensors, if they have one dtype, and the kernels can take it: only bfloat16 needs no rounding."""
    stored = stored_tensors(repository, **where)
    dtypes = {tensor.dtype for tensor in stored.values()}
    may_round = options.get("weight_bits") and len(dtypes) == 1 and None not in dtypes
    return stored if may_round or dtypes == {torch.bfloat16} else {}


def unwrap(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The language model in one that PEFT has wrapped, or that reads images."""
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(f"PIC cannot read through a decoder with {model.active_peft_config.peft_type.value}.")
        model = model.get_base_model()
    name = model.name_or_path or type(model).__name__
    if model.get_output_embeddings() is None:
        raise ValueError(f"{name} has no language-model head: load it with AutoModelForCausalLM.")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if "meta" in devices or ("cpu" in devices and len(devices) > 1):
        raise ValueError(
            f"{name} is offloaded to the CPU or to disk ({', '.join(sorted(devices))}). PIC shares its weights between "
            "compressor and decoder, and needs them all on accelerators, or all on the CPU."
        )
    if getattr(model.config, "quantization_config", None):
        with torch.no_grad():  # bitsandbytes and compressed-tensors may rewrite their weights at the model's first call
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device))
    return language_model(model) if model.config.model_type in VISION_ARCHITECTURES else model


def public_name(name: str) -> str:
    """A Hub id, or only the last part of a folder's path."""
    return os.path.basename(os.path.abspath(name)) if os.path.isabs(name) or os.path.exists(name) else name
