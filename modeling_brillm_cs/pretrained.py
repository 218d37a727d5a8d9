"""Saving, loading and pushing."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from .configuration_brillm_cs import BrillmCsConfig
from .uploads import write_ignore_rules

HOW_TO_PUBLISH = "To publish them, pass --publish_phrases or set model.publish_phrases = True."

logger = logging.get_logger(__name__)


class BrillmCsPreTrainedModel(PreTrainedModel):
    config_class = BrillmCsConfig
    _no_split_modules = ["BrillmCsForCausalLM"]
    publish_phrases = False  # consent to upload the training text's phrases; it is never saved
    _location: dict[str, Any] | None = None  # where it was loaded from, and so where its tokenizer is

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint of any format version so far.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id.
            kwargs: Those of any transformers model, and settings of the config to override.

        Example:
            >>> graph_alone = BrillmCsForCausalLM.from_pretrained(ENGLISH_CHECKPOINT, heavy_hitters=False)
        """
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.network.edges.absorb_scale()
        model._location = {name: kwargs[name] for name in ("revision", "subfolder", "cache_dir") if kwargs.get(name)}
        return loaded

    @property
    def _withholds_weights(self) -> bool:
        """After `add_adapter`, transformers saves the adapter alone, which holds no phrases."""
        return self.config.num_phrases > 0 and not self.publish_phrases and not self._hf_peft_config_loaded

    def check_publishable(self) -> None:
        """Raise `ValueError` if an upload would publish the training text's phrases without consent."""
        if self._withholds_weights:
            raise ValueError(
                f"This model holds {self.config.num_phrases:,} phrases of its training text, which anyone who has it "
                f"can read, so it is not uploaded. {HOW_TO_PUBLISH} A model trained with prior_order=2 has none."
            )

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        *,
        quantize: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save weights, config and code. Unless `publish_phrases` is set, a `.gitignore` keeps phrases from uploads.

        Args:
            save_directory: A folder. A file there that an earlier save did not write is never replaced: that raises
                `FileExistsError` before anything is written.
            quantize: Store the table of matrices in 8 bits. It loads as floats.

        Example:
            >>> model.save_pretrained("my-model", quantize=True)
        """
        if push_to_hub:
            self.check_publishable()
        name = "modeling_brillm_cs.BrillmCsForCausalLM"
        self.config.auto_map = {"AutoModel": name, "AutoModelForCausalLM": name}
        if self.should_save_on_this_rank(is_main_process):
            self.config.save_pretrained(save_directory)
            write_ignore_rules(Path(save_directory), self._withholds_weights)
            if self._withholds_weights:
                logger.warning_once(
                    "The saved weights hold phrases of their training text, so a .gitignore keeps them out of any "
                    f"upload. {HOW_TO_PUBLISH}"
                )
        if quantize:
            table = {f"network.edges.{key}": value for key, value in self.network.edges.quantized().items()}
            state_dict = {**(state_dict or self.state_dict()), **table}
        super().save_pretrained(save_directory, is_main_process, state_dict, push_to_hub, **kwargs)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        quantize: bool = False,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        max_shard_size: int | str = "50GB",
        tags: Sequence[str] | None = None,
        commit_message: str | None = None,
        commit_description: str | None = None,
    ) -> CommitInfo:
        """Upload weights, code, tokenizer and card in one commit. A model with phrases needs `publish_phrases` set.

        Args:
            repo_id: The repository, which is created if it is missing.
            tokenizer: By default, the one that was saved beside the model.
            quantize: Store the table of matrices in 8 bits. The other arguments are those of any transformers model.

        Example:
            >>> model.publish_phrases = True
            >>> model.push_to_hub("me/my-model", private=True)
        """
        self.check_publishable()
        if tokenizer is None:
            tokenizer = self._saved_tokenizer(token)
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision not in (None, "main") and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, quantize=quantize, max_shard_size=max_shard_size)
            tokenizer.save_pretrained(folder)
            try:
                from modeling_brillm_cs.card import write_card
            except ImportError:
                pass  # Code from the Hub has no template, so the repository keeps the card that it has.
            else:
                write_card(self, folder, repo_id, [*(self.model_tags or ()), *(tags or ())])
            # The upload is slow, so it reads from memory: a kill during it leaves no folder behind.
            files = [CommitOperationAdd(file.name, file.read_bytes()) for file in sorted(Path(folder).iterdir())]
        return api.create_commit(
            repo_id,
            files,
            commit_message=commit_message or "Upload model",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )

    def _saved_tokenizer(self, token: bool | str | None) -> PreTrainedTokenizerBase:
        advice = "No tokenizer was saved with this model. Pass it: push_to_hub(repo_id, tokenizer=tokenizer)."
        if self._location is None:
            raise ValueError(advice)
        try:
            return AutoTokenizer.from_pretrained(self.name_or_path, config=self.config, token=token, **self._location)
        except (OSError, ValueError) as error:
            raise ValueError(advice) from error
