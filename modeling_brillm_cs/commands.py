"""Each command's options, and what it prints. A command imports only the workflow that it runs."""

import json
import warnings
from argparse import SUPPRESS, ArgumentDefaultsHelpFormatter, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from transformers import AutoTokenizer, HfArgumentParser, PreTrainedTokenizerBase, TextStreamer
from transformers.utils import logging

from _brillm_pic.flags import Parser, recipe_flags
from _brillm_pic.terminal import show, shown
from _brillm_pic.text import to_text

from . import DEFAULT_CHECKPOINT, ENGLISH_CHECKPOINT
from .brillm_format import CHANGEABLE
from .configuration_brillm_cs import Architecture
from .holdings import MAX_TOKENS, describe_holdings, holdings
from .registration import BrillmCsConfig, BrillmCsForCausalLM

SHIPPED = {"zh": DEFAULT_CHECKPOINT, "en": ENGLISH_CHECKPOINT}
MAX_CONTROL_CHARACTERS = 50_000_000
MAX_BYTES_PER_TOKEN = 16


class RecipeParser(HfArgumentParser, Parser):
    """Makes flags from the fields of dataclasses."""


class PrintableStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        show(text, end="\n" if stream_end else "")


def _parser(command: str, purpose: str) -> ArgumentParser:
    parser = Parser(f"brillm-cs {command}", description=purpose, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="zh", help="en or zh for a shipped model, a folder, or a Hub id")
    parser.add_argument("--device", default="cpu", help="a PyTorch device")
    parser.add_argument("--no_heavy_hitters", action="store_true", help="use the graph network alone")
    return parser


def _load(options: Namespace) -> tuple[BrillmCsForCausalLM, PreTrainedTokenizerBase]:
    logging.disable_progress_bar()
    if not Path(options.model, "config.json").exists():
        options.model = SHIPPED.get(options.model, options.model)
    if options.model.startswith(("/", ".")) and not Path(options.model, "config.json").exists():
        raise FileNotFoundError(f"{options.model} is not a model's folder: it has no config.json.")
    settings, _ = BrillmCsConfig.get_config_dict(options.model)
    if settings.get("model_type") != BrillmCsConfig.model_type:
        raise ValueError(f"{options.model} is not a BriLLM-CS model.")
    model = BrillmCsForCausalLM.from_pretrained(options.model).to(options.device)
    model.config.heavy_hitters &= not options.no_heavy_hitters
    return model, AutoTokenizer.from_pretrained(options.model)


def _print_results(results: dict[str, Any]) -> None:
    documents = f"{results['documents']:,} document" + "s" * (results["documents"] != 1)
    print(f"Perplexity on {results['tokens']:,} tokens in {documents}")
    if results["longest_context"]:
        print(f"(BriLLM-CS read them in pieces of {results['longest_context']:,} tokens, its memory's limit)")
    for name, value in results["perplexity"].items():
        print(f"{value:10.2f}  {name}")


def train(argv: list[str], purpose: str) -> None:
    from .training.trainer import BrillmCsTrainingArguments
    from .training.workflow import Job
    from .training.workflow import train as run

    first = Parser(add_help=False, allow_abbrev=False)
    first.add_argument("--recipe", help="A YAML file of these options. Flags override it.")
    chosen, flags = first.parse_known_args(argv)
    kinds = Job, Architecture, BrillmCsTrainingArguments
    settings = {"prog": "brillm-cs train", "description": purpose, "parents": [first]}
    parser = RecipeParser(kinds, **settings)  # type: ignore[arg-type]  # mypy does not see HfArgumentParser
    parser.usage = "brillm-cs train --data DATA --output_dir FOLDER [--recipe FILE] [options]"
    flags = [*(recipe_flags(chosen.recipe) if chosen.recipe else ()), *flags]
    job, architecture, args, _ = parser.parse_args_into_dataclasses(flags, look_for_args_file=False)
    if job.from_model:  # The penalty would wear away the edges that the model came with.
        *_, args, _ = parser.parse_args_into_dataclasses(["--edge_weight_decay=0", *flags], look_for_args_file=False)
    if results := run(job, architecture, args):
        _print_results(results)


def convert(argv: list[str], purpose: str) -> None:
    parser = Parser("brillm-cs convert", description=purpose)
    parser.add_argument("weights", help="a state dict such as model_zh.bin, or a checkpoint of BriLLM's training")
    parser.add_argument("--vocabulary", required=True, help="its tokens and their numbers, such as vocab_wiki_4k.json")
    parser.add_argument(
        "--edges", help="its edge list, such as word_frequency.json; without it, all edges own a matrix"
    )
    parser.add_argument("--tokenizer", help="the file of its subword tokenizer; without it, each character is a token")
    parser.add_argument("--output_dir", required=True, help="an empty folder")
    changes = parser.add_argument_group("changes to the model, which by default is the published one")
    for field in fields(Architecture):
        if field.name in CHANGEABLE:
            kinds: dict[type, dict[str, Any]] = {
                bool: {"action": BooleanOptionalAction},
                NoneType: {"type": float, "nargs": "+"},
            }
            kind = kinds.get(type(field.default), {"type": type(field.default)})
            changes.add_argument(f"--{field.name}", default=SUPPRESS, help=field.metadata["help"], **kind)
    options = parser.parse_args(argv)

    from .conversion import convert as run

    model = run(**vars(options))
    show(f"Saved {model.num_parameters():,} parameters and {model.config.num_edges:,} edges in {options.output_dir}")


def generate(argv: list[str], purpose: str) -> None:
    parser = _parser("generate", purpose)
    parser.add_argument("prompt")
    parser.add_argument("--max_new_tokens", type=int, default=100, help="at most this many tokens are added")
    parser.add_argument("--temperature", type=float, default=0.9, help="0 is greedy")
    parser.add_argument("--top_k", type=int, default=50, help="sample from this many tokens; 0 is all")
    parser.add_argument("--num_beams", type=int, default=1, help="above 1, beam search without sampling")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    options = parser.parse_args(argv)
    model, tokenizer = _load(options)
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    inputs = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    if not options.prompt:
        raise ValueError("The prompt is empty.")
    settings: dict[str, Any] = {"max_new_tokens": options.max_new_tokens, "num_beams": options.num_beams}
    if options.num_beams > 1:
        show(tokenizer.decode(model.generate(**inputs, **settings)[0], skip_special_tokens=True))
        return
    if options.temperature:
        settings |= {"do_sample": True, "temperature": options.temperature, "top_k": options.top_k}
    model.generate(**inputs, **settings, streamer=PrintableStreamer(tokenizer, skip_special_tokens=True))


def evaluate(argv: list[str], purpose: str) -> None:
    parser = _parser("evaluate", purpose)
    parser.add_argument("data", help="a Hub dataset id, a folder, or a text, JSON, CSV or Parquet file")
    parser.add_argument("--text_column", default="text", help="the column that holds the text")
    parser.add_argument("--split", default="validation", help="of a Hub dataset")
    parser.add_argument("--train_data", help="text to count the Kneser-Ney 5-gram controls on")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)

    from .evaluation import evaluate as measure
    from .ngrams import KneserNey
    from .training.corpus import MAX_EVALUATION_CHARACTERS, encode, hold_out, read_at_most

    texts = read_at_most(MAX_EVALUATION_CHARACTERS, options.data, options.text_column, options.split)
    model, tokenizer = _load(options)
    ngrams, gate_documents = None, []
    if options.train_data:
        from .training.workflow import Job

        documents = encode(
            tokenizer, read_at_most(MAX_CONTROL_CHARACTERS, options.train_data, options.text_column, "train")
        )
        share = (model.config.run or {}).get("recipe", {}).get("held_out", Job.held_out)
        stream, *held_out = hold_out(documents, share)
        ngrams, gate_documents = KneserNey(stream, model.config.vocab_size), held_out[0] + held_out[1]
    results = measure(model, encode(tokenizer, texts), ngrams, gate_documents)
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        _print_results(results)


def inspect(argv: list[str], purpose: str) -> None:
    parser = _parser("inspect", purpose)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("text", nargs="?")
    source.add_argument("--file", type=Path, help="a longer text, for which only what the state holds is shown")
    parser.add_argument("--output", type=Path, default="brillm-cs-path.svg", help="the picture: .svg, .png or .pdf")
    parser.add_argument("--rivals", type=int, default=3, help="other tokens shown at each step")
    options = parser.parse_args(argv)
    if options.file:
        if options.file.stat().st_size > MAX_TOKENS * MAX_BYTES_PER_TOKEN:
            raise ValueError(
                f"{shown(options.file)} is too large: a state is inspected after {MAX_TOKENS:,} tokens at most."
            )
        text = to_text(options.file.read_bytes(), shown(options.file))
        model, tokenizer = _load(options)
        show(describe_holdings(holdings(model, tokenizer(text).input_ids), tokenizer))
        return

    from .inspection import check_picture, describe_path, draw_path, trace_path

    check_picture(options.output)
    model, tokenizer = _load(options)
    steps = trace_path(model, tokenizer, options.text, options.rivals)
    show(describe_path(steps), end="\n\n")
    show(describe_holdings(holdings(model, tokenizer(options.text).input_ids), tokenizer))
    with warnings.catch_warnings():
        # Only pixels need a font on this machine.
        warnings.filterwarnings("ignore" if options.output.suffix.lower() == ".svg" else "error", "Glyph .* missing")
        try:
            draw_path(steps, options.output)
        except UserWarning as error:
            raise ValueError(f"No installed font draws this text, so save an .svg instead. {error}") from error
    show(f"Saved {options.output}")
