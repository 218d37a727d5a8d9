"""Saving and uploading a checkpoint: its trained weights, code, tokenizer and card, and nothing private."""

import copy
import os
import shutil
import tempfile
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_NAME

from .card import CARD_NAME, TEMPLATE_NAME, make_card, weights_checksum
from .checkpoint_folder import check_files, file_checksum, save_files, write_record
from .configuration_pic import PicCompressorConfig
from .loading import public_name
from .pipeline_pic import TASK, PicQuestionAnsweringPipeline
from .saving import draft_folder


class PublishingMixin(PreTrainedModel):
    """`record` holds the training stages and results that the card shows."""

    record: dict[str, Any]
    card_template: Path
    _auto_class = "AutoModel"

    def current_record(self) -> dict[str, Any]:
        """The record, less any results and limits that other weights than the present ones gave."""
        checksum = weights_checksum(self.state_dict())
        if self.record.get("weights", checksum) == checksum:
            return {**self.record, "weights": checksum}
        return {**self.record, "results": {}, "limits": [], "changed": True, "weights": checksum}

    def record_stage(self, stage: dict[str, Any]) -> None:
        stages = [*self.record.get("stages", []), stage]
        self.record = {**self.current_record(), "stages": stages, "changed": False, "decoder": self.fingerprint}

    def record_result(self, title: str, result: dict[str, Any]) -> None:
        record = self.current_record()
        self.record = {**record, "results": {**record.get("results", {}), title: result}}

    def describe(self, **metadata: Any) -> None:
        """Add fields such as `license`, `language` and `tags` to the card's header."""
        given = {name: value for name, value in metadata.items() if value}
        self.record = {**self.record, "metadata": {**self.record.get("metadata", {}), **given}}

    @torch.no_grad()
    def round_weights(self) -> None:
        """Round what was trained to float16. Tensors that 16 bits hold exactly are stored in 16 bits."""
        changed = self.current_record().get("changed", False)
        for tensor in self.state_dict().values():
            tensor.copy_(tensor.half())
        self.record = {**self.current_record(), "changed": changed}

    def save_card(self, folder: str | os.PathLike[str], repo_id: str | None = None) -> None:
        """Write `README.md` and `run.json`. A README that is not this model's kind of card, or was edited, stays."""
        save_files(folder, lambda draft: self._write_card(draft, repo_id))

    def _write_card(self, folder: Path, repo_id: str | None) -> None:
        record, config = self.current_record(), self.public_config() if repo_id else self.config
        make_card(self.card_template, config, record, repo_id).save(folder / CARD_NAME)
        files = {file.name: [file_checksum(file)] for file in sorted(folder.iterdir()) if file.is_file()}
        write_record(folder, {**record, "files": files})

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the checkpoint: its trained weights, config, code, tokenizer and card.

        An earlier checkpoint in the folder is replaced. If any other file is in the way, nothing is written, and a
        `ValueError` names it.

        Example:
            >>> model.save_pretrained("runs/mine")
        """
        if not is_main_process:
            return
        repo_id = kwargs.pop("repo_id", Path(save_directory).name)
        if self._hf_peft_config_loaded:  # after add_adapter(), transformers saves the adapter alone
            save_files(save_directory, partial(super().save_pretrained, state_dict=state_dict))
        else:
            save_files(save_directory, lambda draft: self._write(draft, copy.deepcopy(self.config), state_dict, None))
        if push_to_hub:
            self.push_to_hub(repo_id, **kwargs)

    def check_destination(self, folder: str | os.PathLike[str]) -> None:
        """Raise now if `save_pretrained` could not write to `folder`."""
        with draft_folder(Path(folder)) as draft:
            self._write(draft, copy.deepcopy(self.config), None, None)
            check_files(draft, Path(folder))

    def _write(self, folder: Path, config: PicCompressorConfig, state_dict: Any, repo_id: str | None) -> None:
        if any(".lora_" in name for name in self.state_dict()):
            raise ValueError("This model has a PEFT adapter. Save the PeftModel, or call merge_and_unload() first.")
        weights = {name: tensor.detach().cpu() for name, tensor in (state_dict or self.state_dict()).items()}
        stored = {name: (t.half() if torch.equal(t.half().to(t), t) else t).contiguous() for name, t in weights.items()}
        save_file(stored, folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
        custom_object_save(self, folder)
        config.architectures, config.dtype = [type(self).__name__], None
        config.auto_map = {"AutoConfig": _reference(type(config)), "AutoModel": _reference(type(self))}
        config.custom_pipelines = {TASK: {"impl": _reference(PicQuestionAnsweringPipeline), "pt": ["AutoModel"]}}
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        shutil.copyfile(self.card_template, folder / TEMPLATE_NAME)
        self._write_card(folder, repo_id)

    def public_config(self) -> PicCompressorConfig:
        """The config as an upload holds it: every model named by its Hub id."""
        config = copy.deepcopy(self.config)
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

    def push_to_hub(
        self,
        repo_id: str,
        *,
        base_hub_id: str | None = None,
        decoder_hub_id: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
        commit_description: str | None = None,
        create_pr: bool = False,
        tags: list[str] | None = None,
        max_shard_size: int | str | None = None,
    ) -> CommitInfo:
        """Upload a fresh copy of the checkpoint, so that nothing which lies in a folder beside it can go along."""
        self.config.base_hub_id = base_hub_id or self.config.base_hub_id
        self.config.decoder_hub_id = decoder_hub_id or self.config.decoder_hub_id
        self.describe(tags=tags)
        config, api = self.public_config(), HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with draft_folder(Path(tempfile.gettempdir()), uuid.uuid4().hex) as folder:
            self._write(folder, config, None, repo_id)
            return self._upload_modified_files(
                folder, repo_id, {}, commit_message, token, create_pr, revision, commit_description
            )


def _reference(kind: type) -> str:
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"
