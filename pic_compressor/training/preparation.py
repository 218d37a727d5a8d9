"""What comes before the compressor is trained: its rarity table, its task prompt, and an estimate of the run."""

import copy
import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from tqdm.auto import tqdm
from transformers import Trainer, TrainingArguments

from _brillm_pic.runs import last_whole_checkpoint

from ..data import Passage
from ..model.answer_adapter import AnswerAdapter
from ..model.hub.card import record_stage
from ..model.inputs.layout import ANSWER_LEAD, INSTRUCTION
from ..model.inputs.salience import count_rarity
from ..model.modeling_pic import PicCompressorModel
from .examples import AS_TEXT, Mix, context_characters, qa_examples
from .trainer import RATE_FACTORS, PicTrainer

RARITY_CHARACTERS = 800  # counted as one document: about a paragraph
MAX_RARITY_PASSAGES = 60_000
PROMPT_RATE = 1e-2
PROMPT_WARMUP = 0.03
PROMPT_GROUP_SIZES = (1,) * 11 + (4,)
PROMPT_FACTS = {"objective": "task prompt", "ratios": "plain text", "group_sizes": PROMPT_GROUP_SIZES}
ANSWER_RANK = 16
MEASURED_BATCHES = 3
SEARCHED_ROWS = 1000  # of examples that are made on demand, for the longest


def fit_rarity(model: PicCompressorModel, texts: Sequence[str]) -> None:
    """Count how rare each token is in `texts`. Blocks and pooling both lean on it."""
    pieces = [text[at : at + RARITY_CHARACTERS] for text in texts for at in range(0, len(text), RARITY_CHARACTERS)]
    sample = pieces[:: math.ceil(len(pieces) / MAX_RARITY_PASSAGES)]
    passages = map(model.source_layout.ids, tqdm(sample, desc="Counting tokens", delay=3, disable=None))
    # Rounded as a 16-bit checkpoint will hold it, so that saving moves no block's edge.
    model.compressor.rarity.copy_(count_rarity(passages, len(model.compressor.rarity)).half())


def set_prompt(model: PicCompressorModel, prompt: torch.Tensor, lead_length: int) -> None:
    """Give the model a task prompt, whose last `lead_length` embeddings lead into the answer."""
    model.prompt = torch.nn.Parameter(prompt.detach().to(model.device, torch.float32, copy=True), requires_grad=False)
    model.config.prompt_length, model.config.lead_length = len(prompt), lead_length


def start_prompt(model: PicCompressorModel, lead: str = ANSWER_LEAD) -> None:
    """Add the parts that the task prompt lacks, as the embeddings of written words, to be trained."""
    prompt = model.prompt if model.config.prompt_length else model.embed(model.layout.ids(INSTRUCTION))
    if not model.config.lead_length:
        words = model.embed(model.layout.ids(lead))
        set_prompt(model, torch.cat([prompt.float(), words.float()]), len(words))


def train_prompt(
    model: PicCompressorModel,
    passages: Sequence[Passage],
    args: TrainingArguments,
    steps: int,
    facts: dict[str, Any] | None = None,
    lead: str = ANSWER_LEAD,
) -> None:
    """Train the task prompt on uncompressed text, then freeze it.

    Text and memory are then read through one prompt, and a comparison of the two measures compression alone.
    """
    start_prompt(model, lead)
    args = copy.copy(args)
    args.output_dir = os.path.join(args.output_dir, "_prompt")
    args.max_steps, args.learning_rate, args.push_to_hub = steps, PROMPT_RATE / RATE_FACTORS["prompt"], False
    args.lr_scheduler_type, args.lr_scheduler_kwargs, args.warmup_steps = "linear", None, PROMPT_WARMUP
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False).prompt.requires_grad_(True)
    examples = qa_examples(model, passages, Mix([AS_TEXT], PROMPT_GROUP_SIZES, args.seed))
    trainer = PicTrainer(model, args, {**(facts or {}), **PROMPT_FACTS}, train_dataset=examples)
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(args.output_dir))
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    model.prompt.requires_grad_(False)
    for parameter in trainable:
        parameter.requires_grad_(True)


def copy_prompt(model: PicCompressorModel, source: PicCompressorModel) -> None:
    """Take another checkpoint's task prompt, with the record of its training."""
    if not source.config.prompt_length:
        raise ValueError(f"{source.name_or_path} has no task prompt.")
    set_prompt(model, source.prompt, source.config.lead_length)
    _copy_stages(model, source, str(PROMPT_FACTS["objective"]))


def copy_answer_adapter(model: PicCompressorModel, source: PicCompressorModel) -> None:
    """Start from another checkpoint's answer adapter, if it has one and the model has none."""
    if source.answer_adapter is None or model.answer_adapter is not None:
        return
    add_answer_adapter(model, source.config.answer_rank)
    model.get_submodule("answer_adapter").load_state_dict(source.answer_adapter.state_dict())
    _copy_stages(model, source, "answers", trained_in="another checkpoint, whose answer adapter was taken")


def _copy_stages(model: PicCompressorModel, source: PicCompressorModel, objective: str, **facts: str) -> None:
    for stage in source.record.get("stages", []):
        if stage.get("objective") == objective and stage not in model.record.get("stages", []):
            record_stage(model, stage | facts)


def add_answer_adapter(model: PicCompressorModel, rank: int = ANSWER_RANK) -> None:
    """Make the model's answer adapter trainable. A model without one gets a new one, of that rank.

    Example:
        >>> add_answer_adapter(model)
        >>> model.compressor.requires_grad_(False)  # to leave memories as they are
    """
    if model.answer_adapter is None:
        if rank < 1:
            raise ValueError(f"The answer adapter's rank must be at least 1, not {rank}.")
        model.answer_adapter = AnswerAdapter(model.decoder, rank)
        # An adapter learns where to stop, so no quote need be opened for it.
        model.config.update({"answer_rank": rank, "answer_opening": "" if model.config.prompt_length else ANSWER_LEAD})
    model.answer_adapter.requires_grad_(True)


@dataclass
class Estimate:
    steps: int
    seconds: float
    peak_bytes: int


def estimate(trainer: Trainer) -> Estimate:
    """Time a few batches forward and backward, and measure memory on the longest. No weight changes."""
    model, args, rows = trainer.model, trainer.args, trainer.train_dataset
    size, rng = min(args.per_device_train_batch_size, len(rows)), random.Random(args.seed)
    drawn = rng.sample(range(len(rows)), min(len(rows), SEARCHED_ROWS))
    some = rows if isinstance(rows, list) else [rows[at] for at in drawn]
    longest = sorted(some, key=context_characters)[-size:]
    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    model.train()
    seconds, peak = [], 0
    for batch in (longest, *(rng.sample(some, size) for _ in range(MEASURED_BATCHES))):
        start = time.perf_counter()
        with trainer.accelerator.autocast():
            loss = model(**trainer.data_collator(batch)).loss
        on_cpu = args.device.type == "cpu"
        held = psutil.Process().memory_info().rss if on_cpu else 0
        loss.backward()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - start)
        peak = max(peak, held if on_cpu else torch.accelerator.max_memory_allocated())
    model.zero_grad()
    each_step = size * args.gradient_accumulation_steps * args.world_size
    steps = (
        args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * math.ceil(len(rows) / each_step))
    )
    moments = 2 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    each_batch = sum(seconds[1:]) / MEASURED_BATCHES
    return Estimate(steps, steps * args.gradient_accumulation_steps * each_batch, peak + moments)
