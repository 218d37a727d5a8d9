"""The stock `Trainer`, with a rate for each kind of weight, safe resumption, and uploads that leak nothing."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import ProgressCallback, Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from _brillm_pic.runs import last_whole_checkpoint

from ..model.hub.card import CARD_NAME, RECORD_NAME, describe, record_stage
from ..model.hub.checkpoint_folder import read_json, save_files
from ..model.hub.checkpoints import save_card
from ..similarity import pair_cosines, statistics
from .examples import PicCollator, context_characters
from .resuming import (
    SETTINGS_NAME,
    UNCHECKED,
    check_checkpoints,
    check_settings,
    check_state,
    check_unfinished,
    digest_examples,
    model_settings,
    run_settings,
)
from .throughput import Throughput

# Multiples of `learning_rate`, by the end of a parameter's name. LoRA has 1.
RATE_FACTORS = {
    "prompt": 20,
    "rebuild_token": 20,
    "score": 6,
    "salience_weight": 40,
    "gain": 10,
    "memory_token": 2,
    "head_score": 150,
    "feature_score": 30,
    "shared_score": 20,
    "memory_score": 0.5,
    "token_down": 1,
    "memory_down": 1,
    "direct": 1,
    "mixes": 1,
    "up": 0.5,
    "scale": 3,
    "shift": 3,
}
HEAD_FACTOR = 2
ANSWER_ADAPTER_FACTOR = 3
PROBE_CHARACTERS = 600
RECORDED_ARGUMENTS = ("learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "bf16", "fp16", "seed")


def rate_factor(name: str) -> float:
    if "answer_adapter." in name:
        return ANSWER_ADAPTER_FACTOR
    return 1 if ".lora_" in name or ".factors." in name else RATE_FACTORS.get(name.rpartition(".")[2], HEAD_FACTOR)


class PicTrainer(Trainer):
    """Trains a `PicCompressorModel`, or a PEFT model over one, on examples from `pic_compressor.training`.

    Args:
        model: the compressor. Its decoder stays frozen.
        args: as for `Trainer`. `learning_rate` is LoRA's; other weights learn at fixed multiples of it.
        facts: such as `data` and `data_license`, for the card. An `origin` among them stays off the card: it is a dict
            of what the examples were made from, which a resumed run must repeat in place of the examples themselves.
        kwargs: go to `Trainer`.

    Example:
        >>> examples = qa_examples(model, passages, Mix())
        >>> trainer = PicTrainer(model, TrainingArguments("runs/mine"), {"data": "my notes"}, train_dataset=examples)
        >>> trainer.train()
        >>> trainer.save_model()
    """

    def __init__(
        self, model: Any, args: TrainingArguments | None = None, facts: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.facts = dict(facts or {})
        self._origin = self.facts.pop("origin", None)
        self._settings: dict[str, Any] = {}
        self._throughput: Throughput | None = None
        kwargs.setdefault("data_collator", PicCollator())
        super().__init__(model=model, args=args, **kwargs)
        if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError("PicTrainer uploads models, not optimiser states: use hub_strategy every_save or end.")
        if self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = True  # <AE> serves one objective only

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:  # type: ignore[has-type]
            groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
            for name, parameter in (model or self.model).named_parameters():
                if parameter.requires_grad:
                    groups.setdefault((rate_factor(name), name.endswith(".weight")), []).append(parameter)
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            rate, decay = self.args.learning_rate, self.args.weight_decay
            self.optimizer = kind(
                [
                    {"params": parameters, "lr": rate * factor, "weight_decay": decay * decays}
                    for (factor, decays), parameters in sorted(groups.items())
                ],
                **options,
            )
        return self.optimizer

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.train_sampling_strategy != "group_by_length":
            return super()._get_train_sampler(train_dataset)
        # The context is most of the work, and Trainer would count only `input_ids`. A token is about 4 characters.
        rows = self.train_dataset if train_dataset is None else train_dataset
        lengths = [context_characters(row) // 4 + len(row["input_ids"]) for row in rows]
        return LengthGroupedSampler(self.args.train_batch_size * self.args.gradient_accumulation_steps, lengths=lengths)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """Train, and record the run for the card.

        Args:
            resume_from_checkpoint: a checkpoint, or `True` for the last whole one in `output_dir`. A `ValueError` names
                any data or setting that differs from the checkpoint's, or says that its run has finished.
        """
        checkpoint, folder, saves = resume_from_checkpoint, self.args.output_dir, self.args.save_strategy != "no"
        if saves:
            check_checkpoints(folder)
        if checkpoint is True and (checkpoint := last_whole_checkpoint(folder)) is None:
            raise ValueError(f"{folder} holds no whole checkpoint to resume from.")
        if saves or checkpoint:
            origin = self._origin or {"training data": digest_examples(self.train_dataset)}
            self._settings = run_settings(self.args, origin) | model_settings(self.model)
        caveat = self._resume(Path(str(checkpoint))) if checkpoint else {}
        self._throughput = None
        for reader in (self.model.reader, self.model.compressor.reader):
            reader.load_weights()  # at once, and not matrix by matrix as the first gradients need them
        try:
            output = super().train(resume_from_checkpoint=checkpoint, **kwargs)
        finally:  # a bar that an error leaves open would be drawn over its message
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.close()
        self._record_run(caveat)
        return output

    def _resume(self, checkpoint: Path) -> dict[str, Any]:
        """Check that this is the checkpoint's run, and take up its record. Returns what the card must add."""
        check_unfinished(checkpoint, Path(self.args.output_dir))
        if (checkpoint / SETTINGS_NAME).exists():
            is_unchecked = UNCHECKED in check_settings(checkpoint, self._settings)
        else:
            check_state(checkpoint, self.args, {*RATE_FACTORS.values(), HEAD_FACTOR, 1})
            is_unchecked = True
        if record := read_json(checkpoint / RECORD_NAME):
            self.model.record.update(stages=record.get("stages", []))
        caveat = {UNCHECKED: True} if is_unchecked else {}
        self._settings |= caveat
        return caveat

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if (adapter := self.model.answer_adapter) and not isinstance(self.model, PeftModel):  # it has a file of its own
            self.model.load_state_dict(adapter.read_file(Path(resume_from_checkpoint).joinpath), strict=False)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        if self._throughput is None:
            dtype = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else self.model.dtype
            self._throughput = Throughput(self.model, dtype)
        self._throughput.add(inputs)
        return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Beside the loss, this process's speed, and how alike the first example's slots are: a collapse shows."""
        meter = self._throughput if "loss" in logs else None
        logs |= meter.rates() if meter else {}
        row = self.train_dataset[0] if "loss" in logs and hasattr(self.train_dataset, "__len__") else {}
        if (
            row.get("ratio")
            and (text := getattr(row["context"][0], "text", row["context"][0])[:PROBE_CHARACTERS]).strip()
        ):
            cosines = pair_cosines(self.model.compress(text))
            logs |= {f"cosine_{name}": round(value, 4) for name, value in statistics(cosines).items() if len(cosines)}
        super().log(logs, start_time)
        if meter:
            meter.restart()

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # every process's files come before the state that marks them whole

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        try:
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # an earlier run's would mark this one whole
                (folder / SETTINGS_NAME).write_text(json.dumps(self._settings, indent=1) + "\n")
            super()._save_checkpoint(model, trial)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            if read_json(folder / TRAINER_STATE_NAME):
                raise
            free = shutil.disk_usage(self.args.output_dir).free
            shutil.rmtree(folder, ignore_errors=True)
            raise OSError(
                f"Could not save {folder}, with {free / 1e6:,.0f} MB of disk free: {error}. "
                "Earlier checkpoints are unharmed, so make room and resume."
            ) from error

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Without Trainer's pickle of its arguments, which holds local paths and may hold an access token."""
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        if not isinstance(self.model, PeftModel):
            return self.model.save_pretrained(folder, state_dict=state_dict)

        def write_adapter(draft: Path) -> None:
            self.model.save_pretrained(os.fspath(draft), state_dict=state_dict)
            if (folder / CARD_NAME).exists():  # PEFT's card is a blank form
                (draft / CARD_NAME).unlink(missing_ok=True)

        save_files(folder, write_adapter)

    def _record_run(self, caveat: dict[str, Any]) -> None:
        args = self.args
        losses = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
        recipe = {
            "steps": self.state.global_step,
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: getattr(args, name) for name in RECORDED_ARGUMENTS},
            "frozen_dtype": str(self.model.dtype).removeprefix("torch."),
            **({"last_loss": round(losses[-1], 3)} if losses else {}),
        }
        record_stage(self.model, {**self.facts, **recipe, **caveat})

    def _describe(self, fields: dict[str, Any]) -> None:
        """Of the card fields that the stock Trainer takes, those that the run itself cannot supply."""
        chosen = {name: fields.get(name) for name in ("language", "license", "tags")}
        describe(self.model, **chosen, datasets=fields.get("dataset_tags"))

    def create_model_card(self, **fields: Any) -> None:
        self._describe(fields)
        if self.args.should_save and not isinstance(self.model, PeftModel):
            save_card(self.model, self.args.output_dir)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **fields: Any,
    ) -> Any:
        """Upload the model's own files, and nothing else from the output folder. It always waits for the upload."""
        if not self.is_world_process_zero():
            return None
        if isinstance(self.model, PeftModel) and os.path.isdir(self.model.active_peft_config.base_model_name_or_path):
            raise ValueError("This adapter is for a checkpoint in a local folder. Merge it, or train it over a Hub id.")
        hub_ids = {name: fields.pop(name) for name in ("base_hub_id", "decoder_hub_id") if name in fields}
        self._describe(fields)
        return self.model.push_to_hub(
            self.args.hub_model_id or Path(self.args.output_dir).absolute().name,
            commit_message=commit_message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            private=self.args.hub_private_repo if private is None else private,
            **hub_ids,
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != "end":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")
