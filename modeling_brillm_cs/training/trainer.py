"""The `Trainer` whose step costs what the edges that it touches cost."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import HubStrategy

from _brillm_pic.runs import last_whole_checkpoint, naming_failed_writes

from ..configuration_brillm_cs import option
from ..graph import check_ids
from ..modeling_brillm_cs import BrillmCsForCausalLM
from ..ownership import TOKENIZER_FILES, WEIGHT_FILES, check_folder, refuse_to_replace
from .objective import RowGradients, backpropagate
from .optimizer import GraphOptimizer
from .resuming import check_same_run, digest, foreign_checkpoints
from .sampling import RivalSampler

RECIPE_FIELDS = (
    "num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "quantize",
    "learning_rate", "shared_learning_rate", "edge_learning_rate", "lr_scheduler_type", "warmup_steps", "max_grad_norm",
    "weight_decay", "edge_weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "num_rivals", "signal_dropout",
    "lr_scheduler_kwargs", "bf16", "data_seed", "dataloader_drop_last", "train_sampling_strategy",
)  # fmt: skip


@dataclass
class BrillmCsTrainingArguments(TrainingArguments):
    """`TrainingArguments`, with the defaults that suit a graph model and the options that only it has.

    Example:
        >>> args = BrillmCsTrainingArguments("my-model", num_train_epochs=3, signal_dropout=0.15)
    """

    per_device_train_batch_size: int = option(128, "Windows of text in a step, on each device.")
    num_train_epochs: float = option(2.0, "Passes over the text.")
    learning_rate: float = option(0.015, "AdamW's rate for the vectors of nodes.")
    shared_learning_rate: float = option(0.003, "AdamW's rate for the parameters that all nodes share.")
    edge_learning_rate: float = option(0.35, "Adagrad's rate for the table of matrices.")
    edge_weight_decay: float = option(0.5, "L2 penalty on a row of the table, at each step that touches it.")
    max_grad_norm: float = option(0.0, "Clips the dense parameters' gradient. 0 is off.")
    num_rivals: int = option(64, "Tokens drawn for each true token to be scored against.")
    signal_dropout: float = option(0.1, "Dropout on the signal z when scoring.")
    quantize: bool = option(False, "Store the finished model's table in 8 bits. Checkpoints stay exact.")
    publish_phrases: bool = option(False, "Allow uploads of a model that holds phrases of its training text.")
    logging_steps: float = option(200, "Steps between logs.")
    save_total_limit: int | None = option(2, "Checkpoints to keep.")
    hub_strategy: HubStrategy | str = option("end", "'end' pushes once; any other also pushes the model at each save.")
    dataloader_pin_memory: bool = option(False, "Pin batches in memory.")

    def __post_init__(self) -> None:
        # Without this, processes launched on a machine with no accelerator would each train alone.
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()

    def recipe(self) -> dict[str, Any]:
        """The settings that decide the weights, for one process to reproduce them."""
        recipe = {name: value for name, value in self.to_dict().items() if name in RECIPE_FIELDS}
        return {**recipe, "per_device_train_batch_size": self.per_device_train_batch_size * self.world_size}


class PushAtEachSave(TrainerCallback):
    def __init__(self, trainer: "BrillmCsTrainer") -> None:
        self.trainer = trainer

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.push_to_hub(f"Training in progress, step {state.global_step}")


def gather_rows(local: RowGradients) -> list[RowGradients]:
    """Every process's factors, in rank order."""
    columns = []
    for tensor in local:
        sizes = [torch.zeros(1, dtype=torch.long, device=tensor.device) for _ in range(distributed.get_world_size())]
        distributed.all_gather(sizes, sizes[0].new_tensor([len(tensor)]))
        padded = torch.cat([tensor, tensor.new_zeros(int(torch.cat(sizes).max()) - len(tensor), *tensor.shape[1:])])
        parts = [torch.empty_like(padded) for _ in sizes]
        distributed.all_gather(parts, padded)
        columns.append([part[: int(size)] for part, size in zip(parts, sizes, strict=True)])
    return [RowGradients(*parts) for parts in zip(*columns, strict=True)]


class BrillmCsTrainer(Trainer):
    """Trains the graph network with a sampled softmax and sparse updates. `fit_gates` then fits the heavy hitters.

    Batches hold `input_ids` and `labels`, and may hold `attention_mask`. The logged loss is the sampled one, which is
    lower than the exact cross-entropy that `evaluate` reports.

    Args:
        model: A float32 model, usually from `BrillmCsForCausalLM.from_corpus`.
        args: With `bf16`, the products are made in bfloat16. The other arguments are `Trainer`'s.

    Example:
        >>> BrillmCsTrainer(model, args, train_dataset=Windows(stream, length=32)).train()
    """

    loss_is_scaled_for_ga = True
    optimizer: torch.optim.Optimizer | None

    def __init__(self, model: BrillmCsForCausalLM, args: BrillmCsTrainingArguments, **kwargs: Any) -> None:
        if not hasattr(type(model), "from_corpus"):
            raise TypeError("BrillmCsTrainer trains a bare BrillmCsForCausalLM. Train PEFT adapters with Trainer.")
        if args.fp16 or model.dtype != torch.float32:
            raise ValueError("BrillmCsTrainer keeps its weights in float32: load the model so, and leave fp16 off.")
        if args.num_rivals < 2 or not 0 <= args.signal_dropout < 1:
            raise ValueError("num_rivals must be at least 2, and signal_dropout at least 0 and below 1.")
        model.publish_phrases |= args.publish_phrases
        if args.push_to_hub:
            model.check_publishable()
        pushes_each_save = args.push_to_hub and args.hub_strategy != HubStrategy.END
        if pushes_each_save:  # The stock way would upload all of output_dir.
            args = copy.copy(args)
            args.hub_strategy = HubStrategy.END
        super().__init__(model=model, args=args, **kwargs)
        if pushes_each_save:
            self.add_callback(PushAtEachSave(self))
        self.measures: dict[str, float] = defaultdict(float)

    @cached_property
    def sampler(self) -> RivalSampler:
        return RivalSampler(self.model.network, self.args.num_rivals)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args, network = self.args, self.model.network
            dense = {name: p for name, p in network.named_parameters() if p is not network.edges.weight}
            of_nodes = ("target_bias", "node_vectors", "start_bias", "memory.position_weights")
            groups = [
                {"params": [p for name, p in dense.items() if name.startswith(of_nodes)], "lr": args.learning_rate},
                {"params": [p for name, p in dense.items() if not name.startswith(of_nodes)], "weight_decay": 0.0},
                {
                    "params": [network.edges.weight],
                    "lr": args.edge_learning_rate,
                    "weight_decay": args.edge_weight_decay,
                },
            ]
            self.optimizer = self.graph_optimizer = GraphOptimizer(
                groups,
                lr=args.shared_learning_rate,
                weight_decay=args.weight_decay,
                betas=(args.adam_beta1, args.adam_beta2),
                eps=args.adam_epsilon,
            )
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Several processes fill up an epoch's last batch with repeats. They go unscored, as one process has none."""
        batches, loader = list(islice(epoch_iterator, num_batches)), self.accelerator.gradient_state
        if any("labels" not in batch for batch in batches):
            raise ValueError("The batch has no labels. They are the input_ids, with -100 where nothing is learned.")
        if batches and loader.end_of_dataloader and loader.remainder > 0:
            real = loader.remainder - self.args.process_index * self.args.train_batch_size
            batches[-1]["labels"][max(real, 0) :] = -100
        items = torch.tensor(sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches), device=device)
        return batches, self.accelerator.reduce(items, "sum") if batches else None

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        inputs, network = {name: value.to(self.args.device) for name, value in inputs.items()}, self.model.network
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
        tokens, labels = inputs["input_ids"] * mask, inputs["labels"]
        check_ids(tokens, network.config.vocab_size)
        check_ids(labels.masked_fill(labels == -100, 0), network.config.vocab_size, "labels")
        seed = self.args.seed * 1_000_003 + self.state.global_step
        dropout, bf16 = self.args.signal_dropout, self.args.bf16
        measures, rows = backpropagate(network, self.sampler, tokens, mask, labels, dropout, seed, bf16)
        self.graph_optimizer.pending += rows
        items = max(float(num_items_in_batch), 1.0)
        if self.accelerator.sync_gradients:
            self._combine_gradients(items)
        loss = measures.pop("loss")
        for name, value in {**measures, "tokens": (labels[:, 1:] != -100).sum()}.items():
            self.measures[name] += float(value)
        return loss * self.args.world_size / items

    def _combine_gradients(self, items: float) -> None:
        """Sum over processes. DistributedDataParallel cannot, as the table's gradient is never a tensor."""
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        if self.args.world_size > 1:
            self.graph_optimizer.pending = gather_rows(RowGradients.join(self.graph_optimizer.pending))
            for gradient in gradients:
                distributed.all_reduce(gradient)
        for gradient in gradients:
            gradient /= items

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (tokens := self.measures.pop("tokens", 0)):
            logs.update({name: value / tokens for name, value in self.measures.items()})
            self.measures.clear()
        super().log(logs, start_time)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """Train, or continue a run.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one that was saved to its end.
                One that had other data or settings is refused.

        Example:
            >>> trainer.train(resume_from_checkpoint=True)
        """
        if self.args.save_strategy != "no":
            refuse_to_replace(foreign_checkpoints(self.args.output_dir))
        self.model.config.last_training = {**self.args.recipe(), "train_dataset": digest(self.train_dataset)}
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        if resume_from_checkpoint:
            check_same_run(resume_from_checkpoint, self.model.config)
        self.accelerator.wait_for_everyone()
        return super().train(resume_from_checkpoint, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with naming_failed_writes(self.args.output_dir):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model and the tokenizer, without the stock pickle of the arguments, which holds local paths."""
        folder = output_dir or self.args.output_dir
        if self.args.should_save:
            check_folder(folder, [*WEIGHT_FILES, *(TOKENIZER_FILES if self.processing_class else ())])
            self.model.save_pretrained(folder)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Upload the model, its code, tokenizer and card, and nothing else that lies in `output_dir`. Always blocks."""
        if not self.is_world_process_zero():
            return None
        args = self.args
        return self.model.push_to_hub(
            args.hub_model_id or Path(args.output_dir).absolute().name,
            tokenizer=self.processing_class,
            quantize=args.quantize,
            token=token or args.hub_token,
            revision=revision or args.hub_revision,
            private=args.hub_private_repo if private is None else private,
            tags=[tags] if isinstance(tags := kwargs.get("tags"), str) else tags,
            commit_message=commit_message,
        )
