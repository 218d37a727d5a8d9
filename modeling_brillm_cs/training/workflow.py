"""The whole job: tokenizer, graph, weights, gates, evaluation and card."""

import hashlib
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, default_data_collator, set_seed

from _brillm_pic.runs import last_whole_checkpoint, naming_failed_writes
from _brillm_pic.sources import is_hub_id

from ..card import check_card, fingerprint, write_card
from ..configuration_brillm_cs import Architecture, BrillmCsConfig, option
from ..evaluation import evaluate, fit_gates
from ..modeling_brillm_cs import BrillmCsForCausalLM
from ..ngrams import KneserNey
from ..ownership import TOKENIZER_FILES, WEIGHT_FILES, check_folder, holds_our_config
from ..sources import PLAIN_TEXT, read_documents
from .corpus import MAX_EVALUATION_CHARACTERS, Windows, encode, hold_out, read_at_most
from .resuming import check_same_run, checkpoints_in
from .tokenizer import train_tokenizer
from .trainer import BrillmCsTrainer, BrillmCsTrainingArguments

MAX_CONTROL_TOKENS = 50_000_000  # Counting 5-grams takes about 100 bytes a token.


@dataclass
class Job:
    """What to train on, and what the card says of it."""

    data: str = field(metadata={"help": "A Hub dataset id, a folder, or a text, JSON, CSV or Parquet file."})
    from_model: str | None = option(None, "Fine-tune this result of `convert`, which brings its own architecture.")
    text_column: str = option("text", "The column that holds the text.")
    split: str = option("train", "The split of a Hub dataset.")
    eval_data: str | None = option(None, "Text to measure on at the end. By default, a held-out slice of the data.")
    eval_split: str = option("validation", "The split of a Hub dataset given as eval_data.")
    held_out: float = option(0.03, "Share of the data, up to 160,000 tokens, kept for the gates and for measuring.")
    sequence_length: int = option(32, "Tokens in a training window.")
    resume: bool = option(False, "Continue from the last complete checkpoint in output_dir, if there is one.")
    data_name: str | None = option(None, "For the card: what the data is and who made it. Paths are never recorded.")
    data_license: str | None = option(None, "For the card: the data's licence.")
    language: str | None = option(None, "For the card: the language's code.")
    model_license: str | None = option(None, "For the card: the Hub's id of the weights' licence.")
    example_prompt: str = option("The", "For the card: the prompt in its usage snippet.")


def _is_finished(folder: Path) -> bool:
    """The weights are the last file of a run, and appear whole or not at all."""
    return holds_our_config(folder) and (folder / "model.safetensors").exists()


def _check_output(folder: Path, resume: bool) -> None:
    check_folder(folder, [*WEIGHT_FILES, *TOKENIZER_FILES])
    check_card(folder)
    is_a_run = checkpoints_in(folder) or holds_our_config(folder)
    if folder.exists() and any(folder.iterdir()) and not (resume and is_a_run):
        advice = ", or continue its run with --resume" if is_a_run and not _is_finished(folder) else ""
        raise ValueError(f"{folder} is not empty. Choose another output_dir{advice}.")


def _converted_model(job: Job, architecture: Architecture) -> BrillmCsForCausalLM | None:
    if not job.from_model:
        return None
    if architecture != Architecture():
        raise ValueError("from_model brings its own architecture. Choose its memory with `brillm-cs convert`.")
    if not holds_our_config(Path(job.from_model)):
        raise ValueError(f"{job.from_model} is not the folder of a BriLLM-CS model.")
    model = BrillmCsForCausalLM.from_pretrained(job.from_model)
    if model.config.bigram_prior:  # This trainer takes each text out of the prior's counts, which never held new text.
        raise ValueError(f"{job.from_model} has a counted prior, so fine-tune it with LoRA and the stock Trainer.")
    return model


def train(job: Job, architecture: Architecture, args: BrillmCsTrainingArguments) -> dict[str, Any] | None:
    """Write a finished checkpoint to `args.output_dir`. The main process returns its results."""
    config, folder = BrillmCsConfig(**asdict(architecture)), Path(args.output_dir)
    if job.sequence_length < 1:
        raise ValueError(f"sequence_length must be at least 1, not {job.sequence_length}.")
    _check_output(folder, job.resume or bool(args.resume_from_checkpoint))
    if converted := _converted_model(job, architecture):
        config = converted.config
    eval_texts = []
    if job.eval_data:
        eval_texts = read_at_most(MAX_EVALUATION_CHARACTERS, job.eval_data, job.text_column, job.eval_split)
    texts = read_documents(job.data, job.text_column, job.split)
    tokenizer = (
        AutoTokenizer.from_pretrained(job.from_model) if converted else train_tokenizer(texts, config.vocab_size)
    )
    stream, gate_documents, test_documents = hold_out(encode(tokenizer, texts), job.held_out)
    if eval_texts:
        gate_documents, test_documents = gate_documents + test_documents, encode(tokenizer, eval_texts)

    hub_id = job.data.partition(":")[0] if is_hub_id(job.data, PLAIN_TEXT) else None
    config.run = {
        "data": {
            "name": job.data_name or hub_id or "a local corpus",
            "hub_id": hub_id,
            "license": job.data_license,
            "language": job.language,
            "tokens": len(stream),
            "sha256": hashlib.sha256(stream.numpy().data).hexdigest()[:16],
        },
        "recipe": {**args.recipe(), "sequence_length": job.sequence_length, "held_out": job.held_out},
        "license": job.model_license,
        "example_prompt": job.example_prompt,
        "converted": bool(converted and (config.run or {}).get("converted")),
    }
    if not converted:
        config.vocab_size = len(tokenizer)
        config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
    if _is_finished(folder):
        check_same_run(folder, config)
        raise ValueError(f"{folder} holds a finished model, so there is nothing to resume. Choose another output_dir.")
    checkpoint = args.resume_from_checkpoint or (last_whole_checkpoint(folder) if job.resume else None)

    set_seed(args.seed)
    model = converted or BrillmCsForCausalLM.from_corpus(config, stream)
    windows = Windows(stream, job.sequence_length)
    trainer = BrillmCsTrainer(
        model, args, train_dataset=windows, data_collator=default_data_collator, processing_class=tokenizer
    )
    started = time.process_time()
    trainer.train(checkpoint)
    seconds = None if checkpoint else round(time.process_time() - started)
    if not trainer.is_world_process_zero():
        return None

    model.eval()
    if args.quantize:
        model.network.edges.load_state_dict(model.network.edges.quantized())
        model.network.edges.absorb_scale()
    if config.heavy_hitters:
        fit_gates(model, gate_documents)
    ngrams = KneserNey(stream, config.vocab_size) if len(stream) <= MAX_CONTROL_TOKENS else None
    results = evaluate(model, test_documents, ngrams, gate_documents)
    results["text"] = "separate evaluation text" if eval_texts else "a held-out slice of the data"
    model.config.run |= {"results": results, "fingerprint": fingerprint(model), "training_cpu_seconds": seconds}
    model.config.last_training = None  # The run's record says the same.
    with naming_failed_writes(folder):
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        write_card(model, folder, args.hub_model_id or folder.absolute().name)
        model.save_pretrained(folder, quantize=args.quantize)
    if args.push_to_hub:
        trainer.push_to_hub()
    return results
