"""Loading, saving and uploading a checkpoint: its trained weights, code, tokenizer and card, and nothing private."""

import copy
import glob
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, cached_file, logging

from ..configuration_pic import CHECKPOINT_VERSION, PicCompressorConfig
from ..decoder.loading import check_options, hub_options, public_name
from ..memory.memory import same_decoder
from ..pipeline_pic import TASK, PicQuestionAnsweringPipeline
from ..writers.adapters import match_ranks
from .card import CARD_NAME, RECORD_NAME, TEMPLATE_NAME, SavedModel, current_record, make_card
from .checkpoint_folder import check_files, file_checksum, file_names, listed_files, save_files, write_record
from .flattening import ENTRY_MODULE, class_reference, write_code
from .saving import draft_folder

MODEL_CLASS = "PicCompressorModel"

logger = logging.get_logger(__name__)


def load(
    model_class: type[PreTrainedModel],
    path: str,
    config: PicCompressorConfig | None,
    decoder: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    options: dict[str, Any],
) -> PreTrainedModel:
    """The arguments are those of `PicCompressorModel.from_pretrained`."""
    location = {
        "revision": options.pop("revision", None),
        "subfolder": options.pop("subfolder", ""),
        **hub_options(options),
    }
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype")
    if config is None:
        fields = PicCompressorConfig.take_fields(options)
        config = PicCompressorConfig.from_pretrained(path, **location, **fields)
    check_options(options)
    if config.model_type != PicCompressorConfig.model_type:
        raise ValueError(
            f"{path} is a {config.model_type} model, not a PIC checkpoint. Use PicCompressorModel.from_decoder."
        )
    if tokenizer is None and _find(path, "tokenizer.json", location):
        tokenizer = AutoTokenizer.from_pretrained(path, config=config, **location)
    with _naming_damage(path):
        weights = load_file(cached_file(path, SAFE_WEIGHTS_NAME, **location))
    with torch.random.fork_rng(devices=[]):
        model = model_class(config, decoder, tokenizer, **options)
        match_ranks(model, weights)
    if model.answer_adapter:
        with _naming_damage(path):
            weights |= model.answer_adapter.read_file(lambda name: cached_file(path, name, **location))
    if mismatches := _shapes(model.state_dict()) ^ _shapes(weights):
        name, _ = min(mismatches)
        raise ValueError(f"{path} was not trained for {model.decoder_name} with this config: {name} differs.")
    model.load_state_dict(weights)
    if record := _find(path, RECORD_NAME, location):
        model.record = json.loads(Path(record).read_bytes())
    trained_for = model.record.get("decoder")
    if decoder is not None and trained_for and not same_decoder(trained_for, model.fingerprint):
        logger.warning(f"{model.decoder_name} is not the decoder that {path} was trained for: evaluate it first.")
    if not model.card_template.exists():  # as remote code, which brings only Python files along
        model.card_template = Path(cached_file(path, TEMPLATE_NAME, **location))
    model.name_or_path = model.config.name_or_path = path
    # An Auto class was given an adapter, and has found the checkpoint that the adapter names.
    adapter_options = options.get("adapter_kwargs") or {}
    if adapter := adapter_options.get("_adapter_model_path"):
        revision = adapter_options.get("revision")
        model = PeftModel.from_pretrained(model, adapter, revision=revision, **hub_options(options)).merge_and_unload()
    return model.eval()


def _shapes(weights: dict[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in weights.items()}


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"The weights of {path} are damaged: {error}") from error


def _find(path: str, name: str, location: dict[str, Any]) -> str | None:
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **location)


def write_checkpoint(
    model: SavedModel, folder: Path, state_dict: dict[str, Tensor] | None = None, repo_id: str | None = None
) -> None:
    """Into an empty folder. For the repository `repo_id`, it names no local path."""
    if any(".lora_" in name for name in model.state_dict()):
        raise ValueError("This model has a PEFT adapter. Save the PeftModel, or call merge_and_unload() first.")
    stored = {name: _as_stored(tensor) for name, tensor in (state_dict or model.state_dict()).items()}
    config = public_config(model.config) if repo_id else copy.deepcopy(model.config)
    if model.answer_adapter:
        prompt = [token for token in model.question_tree(["?"]).stem if token < model.rebuild_id]
        decoder_name = public_name(config.decoder_model or config.base_model)
        model.answer_adapter.move_to_file(stored, folder, decoder_name, prompt)
    save_file(stored, folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
    write_code(folder)
    config.architectures, config.dtype = [MODEL_CLASS], None
    config.format_version = CHECKPOINT_VERSION  # whatever it was loaded from, it may now use later settings
    config.auto_map = {"AutoConfig": class_reference("configuration_pic", PicCompressorConfig.__name__)}
    config.auto_map |= dict.fromkeys(("AutoModel", "AutoModelForCausalLM"), class_reference(ENTRY_MODULE, MODEL_CLASS))
    pipeline = class_reference("pipeline_pic", PicQuestionAnsweringPipeline.__name__)
    config.custom_pipelines = {TASK: {"impl": pipeline, "pt": ["AutoModel"]}}
    config.to_json_file(folder / CONFIG_NAME)  # as remote code, `save_pretrained` would copy its module to the top
    model.tokenizer.save_pretrained(folder)
    shutil.copyfile(model.card_template, folder / TEMPLATE_NAME)
    _write_card(model, folder, config, repo_id)


def _as_stored(tensor: Tensor) -> Tensor:
    """In 16 bits, where that loses nothing."""
    tensor = tensor.detach().cpu().contiguous()
    return tensor.half() if torch.equal(tensor.half().to(tensor), tensor) else tensor


def save_card(model: SavedModel, folder: str | os.PathLike[str]) -> None:
    """Write `README.md` and `run.json`. A README that is not this model's kind of card, or was edited, stays."""
    save_files(folder, lambda draft: _write_card(model, draft, model.config, None))


def _write_card(model: SavedModel, folder: Path, config: PicCompressorConfig, repo_id: str | None) -> None:
    record = current_record(model)
    make_card(model.card_template, config, record, repo_id).save(folder / CARD_NAME)
    files = {name: [file_checksum(folder / name)] for name in file_names(folder)}
    write_record(folder, {**record, "files": files})


def check_destination(model: SavedModel, folder: str | os.PathLike[str]) -> None:
    """Raise now if `save_pretrained` could not write to `folder`."""
    with draft_folder(Path(folder)) as draft:
        write_checkpoint(model, draft)
        check_files(draft, Path(folder))


def public_config(config: PicCompressorConfig) -> PicCompressorConfig:
    """The config as an upload holds it: every model named by its Hub id."""
    config = copy.deepcopy(config)
    for role in ("base", "decoder"):
        name, hub_id = getattr(config, f"{role}_model"), getattr(config, f"{role}_hub_id")
        if name and public_name(name) != name:
            if not hub_id or public_name(hub_id) != hub_id:
                raise ValueError(
                    f"The {role} model is the local folder {name}, which others cannot load. Give its Hub id as "
                    f"{role}_hub_id: an argument of push_to_hub, a config field, and a flag of `train`."
                )
            setattr(config, f"{role}_model", hub_id)
        setattr(config, f"{role}_hub_id", None)
    return config


def upload(
    model: SavedModel, repo_id: str, private: bool | None, token: bool | str | None, **commit: Any
) -> CommitInfo:
    """A fresh copy of the checkpoint goes up, so that nothing which lies in a folder beside it can go along."""
    public_config(model.config)  # refuses before a repository is made
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if commit.get("revision") and not commit.get("create_pr") and not commit["revision"].startswith("refs/pr"):
        api.create_branch(repo_id, branch=commit["revision"], exist_ok=True)
    with draft_folder(Path(tempfile.gettempdir()), uuid.uuid4().hex) as folder:
        write_checkpoint(model, folder, repo_id=repo_id)
        outdated = _earlier_files(api, repo_id, commit.get("revision")) - set(file_names(folder))
        patterns = [glob.escape(name) for name in sorted(outdated)]
        return api.upload_folder(repo_id=repo_id, folder_path=folder, delete_patterns=patterns or None, **commit)


def _earlier_files(api: HfApi, repo_id: str, revision: str | None) -> set[str]:
    """The files of the checkpoint that the repository holds now, if it holds one."""
    with suppress(EntryNotFoundError):
        return set(listed_files(Path(api.hf_hub_download(repo_id, RECORD_NAME, revision=revision))))
    return set()
