"""The stock `Trainer`, with a rate for each kind of weight, safe resumption, and uploads that leak nothing."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..tasks.inspection import pair_cosines, statistics
from .examples import PicCollator, context_characters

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
    "up": 0.5,
    "scale": 3,
    "shift": 3,
}
HEAD_FACTOR = 2
PROBE_CHARACTERS = 600
RECORDED_ARGUMENTS = ("learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "bf16", "fp16", "seed")


def rate_factor(name: str) -> float:
    return 1 if ".lora_" in name or ".factors." in name else RATE_FACTORS.get(name.rpartition(".")[2], HEAD_FACTOR)


def last_whole_checkpoint(folder: str) -> str | None:
    """Trainer writes its state last, so a checkpoint whose state parses was saved whole."""
    whole = []
    for state in Path(folder).glob("checkpoint-*/trainer_state.json"):
        try:
            whole.append((json.loads(state.read_bytes())["global_step"], str(state.parent)))
        except ValueError:
            continue
    return max(whole)[1] if whole else None


class PicTrainer(Trainer):
    """Trains a `PicCompressorModel`, or a PEFT model over one, on examples from `pic_compressor.training`."""

    def __init__(
        self, model: Any, args: TrainingArguments | None = None, facts: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """`facts`, such as `data` and `data_license`, go into the card beside the recipe."""
        self.facts = facts or {}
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
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} holds no whole checkpoint to resume from.")
        output = super().train(resume_from_checkpoint=resume_from_checkpoint, **kwargs)
        self._record_run()
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Beside the loss, how alike the slots of the first example are, so that a collapse shows."""
        row = self.train_dataset[0] if "loss" in logs and hasattr(self.train_dataset, "__len__") else {}
        if (
            row.get("ratio")
            and (text := getattr(row["context"][0], "text", row["context"][0])[:PROBE_CHARACTERS]).strip()
        ):
            cosines = pair_cosines(self.model.compress(text))
            logs |= {f"cosine_{name}": round(value, 4) for name, value in statistics(cosines).items() if len(cosines)}
        super().log(logs, start_time)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # every process's files come before the state that marks them whole

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Without Trainer's pickle of its arguments, which holds local paths and may hold an access token."""
        if self.args.should_save:
            self.model.save_pretrained(os.fspath(output_dir or self.args.output_dir), state_dict=state_dict)

    def _record_run(self) -> None:
        args = self.args
        losses = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
        recipe = {
            "steps": self.state.global_step,
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: getattr(args, name) for name in RECORDED_ARGUMENTS},
            "frozen_dtype": str(self.model.dtype).removeprefix("torch."),
            **({"last_loss": round(losses[-1], 3)} if losses else {}),
        }
        self.model.record_stage({**self.facts, **recipe})

    def _describe(self, fields: dict[str, Any]) -> None:
        """Of the card fields that the stock Trainer takes, those that the run itself cannot supply."""
        chosen = {name: fields.get(name) for name in ("language", "license", "tags")}
        self.model.describe(**chosen, datasets=fields.get("dataset_tags"))

    def create_model_card(self, **fields: Any) -> None:
        self._describe(fields)
        if self.args.should_save and not isinstance(self.model, PeftModel):
            self.model.save_card(self.args.output_dir)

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
