"""`pic-compressor train`"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments, set_seed

from _brillm_pic import terminal
from _brillm_pic.runs import last_whole_checkpoint
from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.calibration.fitting import CALIBRATED_SETTINGS, calibrate
from pic_compressor.data import hold_out_passages, hold_out_texts, load_texts
from pic_compressor.evaluation import evaluate_answers, evaluate_divergence, sample_passages
from pic_compressor.model.hub.card import round_weights
from pic_compressor.model.hub.card_tables import table
from pic_compressor.model.hub.checkpoint_folder import is_checkpoint
from pic_compressor.model.hub.checkpoints import check_destination, public_config, save_card
from pic_compressor.training.resuming import (
    SETTINGS_NAME,
    check_checkpoints,
    check_settings,
    digest,
    run_settings,
)

from . import sources
from .extras import STREAMED, Extras, count_sources
from .inputs import checkpoint_path, load_checkpoint
from .options import TrainOptions

TRAINER_DEFAULTS = {
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 2,
    "num_train_epochs": 1,
    "warmup_steps": 0.03,
    "adam_beta2": 0.99,
    "logging_steps": 10,
    "save_steps": 50,
    "save_total_limit": 2,
}
CONFIG_FIELDS = {"base": "base_model", "decoder": "decoder_model"} | {
    name: name
    for name in (
        "base_revision",
        "carrier",
        "mask",
        "form",
        "blocks",
        "salience",
        "segment_size",
        "context_slots",
        "compressor_layers",
        "lora_rank",
    )
}
FREE_FIELDS = ("segment_size", "context_slots")  # no weight's shape depends on them
EXAMPLES: dict[str, Any] = {
    "qa": training.qa_examples,
    "quiz": training.quiz_examples,
    "pretrain": training.pretraining_examples,
    "distill": training.distillation_examples,
}
SEGMENTS_PER_QUESTION = 1 / 6
ORIGIN_OPTIONS = (  # with the data, they decide the examples and the weights that training starts from
    "objective",
    "init_from",
    "calibrate",
    "ratios",
    "group_sizes",
    "prompt_steps",
    "answer_lead",
    "prompt_from",
    "replies",
    "extra_share",
    "extra_group_sizes",
)


def run(options: TrainOptions, trainer_flags: list[str]) -> None:
    args = training_arguments(options, trainer_flags)
    checkpoint = resume_point(options, args)
    if options.objective == "mixed" and not options.shares:
        options.shares = (1, 1, 1, 1)
    if not options.ratios or options.ratios[0] < 1:
        raise ValueError("The first of --ratios becomes the checkpoint's default, and must be at least 1.")
    mix = training.Mix(
        options.ratios, options.group_sizes, args.seed, options.planted, options.even_share, options.plain_share
    )
    is_qa = options.objective in ("qa", "mixed", "prompt", "answers")
    if options.salience == "learned" and not (is_qa or options.init_from):
        raise ValueError("Salience is learned from questions: --salience learned needs --objective qa.")
    data: Any = sources.passages(options, "train") if is_qa else sources.texts(options, "train")
    held_out: Any
    data, held_out = hold_out_passages(data) if is_qa else hold_out_texts(data)
    texts = [passage.text for passage in data] if is_qa else data
    wider_text = [text for source in options.rarity_data for text in load_texts(source)]

    extras = Extras.load(options)
    origin = {name: getattr(options, name) for name in ORIGIN_OPTIONS}
    origin |= {"data": digest(data), "text_data": digest(extras.texts), "chat_data": digest(extras.chats)}
    origin["rarity_data"] = digest(wider_text)
    origin |= {name: value for name in ("planted", *FREE_FIELDS) if (value := getattr(options, name))}
    origin |= {"shares": options.shares} if options.objective in STREAMED else {}
    if options.objective == "answers":
        origin |= {"question_data": digest(extras.questions), "table_data": digest(extras.tables)}
        origin["frozen_compressor"] = options.frozen_compressor
        origin |= changed_shares(options)
    if checkpoint and Path(checkpoint, SETTINGS_NAME).exists():  # as the trainer will, but before any slow step
        check_settings(Path(checkpoint), run_settings(args, origin))
    facts = {**description(options), "origin": origin}

    set_seed(args.seed)
    model = build_model(options, args, checkpoint)
    if args.push_to_hub:
        public_config(model.config)
    check_destination(model, args.output_dir)
    if options.eval_size and not is_qa and len(training.distillation_examples(model, held_out, training.Mix())) < 2:
        needed = 20 * model.config.segment_size
        raise ValueError(
            f"There is too little text to hold some out. Give at least {needed:,} tokens, or --eval_size 0."
        )
    if not checkpoint and not options.init_from:
        if is_calibrated(options):
            calibrate(model, texts)
        training.fit_rarity(model, texts + wider_text)
        if model.config.salience == "learned":
            training.fit_salience(model, data, args.seed)
    if not checkpoint and options.prompt_from:
        donor = load_checkpoint(options.prompt_from, decoder=model.decoder, tokenizer=model.tokenizer)
        training.copy_prompt(model, donor)
        if options.objective == "answers":
            training.copy_answer_adapter(model, donor)
    lacks_prompt = not model.config.prompt_length or (options.answer_lead and not model.config.lead_length)
    if options.objective == "answers":
        training.add_answer_adapter(model, options.answer_rank)
        if options.frozen_compressor:
            model.compressor.requires_grad_(False)
        elif options.even_share:
            model.config.fit_values = False  # learned corrections take the fit's place, which then gains nothing
    elif is_qa and options.prompt_steps and lacks_prompt and model.answer_adapter is None:
        say(args, f"Training the task prompt on plain text for {options.prompt_steps} steps.")
        training.train_prompt(model, data, args, options.prompt_steps, facts, options.answer_lead)
    if options.objective == "prompt":
        return save(model, options, args, texts)
    examples = make_examples(model, data, extras, mix, examples_needed(args))
    trainer = training.PicTrainer(model, args, facts, train_dataset=examples)
    announce(model, trainer, len(examples))
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    if not args.should_save:
        return
    if options.objective == "answers" and options.decline_threshold is None:
        training.fit_decline_threshold(model.eval(), held_out, args.seed)
    save(model, options, args, texts)
    if options.eval_size:
        ratio = model.config.ratio
        result = (
            evaluate_answers(model, sample_passages(held_out, options.eval_size), ratio)
            if is_qa
            else evaluate_divergence(model, held_out, ratio, max(2, round(options.eval_size * SEGMENTS_PER_QUESTION)))
        )
        terminal.show(table(result))
        model.record_result("Held out from the training data", result)
        save_card(model, args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub()
    say(args, f"The checkpoint and its card are in {args.output_dir}.")


def make_examples(model: PicCompressorModel, data: Any, extras: Extras, mix: training.Mix, wanted: int | None) -> Any:
    options = extras.options
    if options.objective == "mixed":
        texts = [text for source in extras.texts for text in source]
        return training.ExampleStream(model, data, texts, mix, options.shares, wanted or len(data))
    if options.objective == "answers":
        sources = training.AnswerSources([data, *extras.questions], extras.texts, extras.tables, options.shares)
        return training.AnswerStream(model, sources, mix, wanted or len(data))
    make = EXAMPLES[options.objective]
    if options.objective == "quiz" and wanted:  # questions for a whole corpus would take longer than a short run
        examples = training.sample_examples(make, model, data, mix, wanted)
    else:
        examples = make(model, data, mix)
    if not examples:
        raise ValueError(f"{options.data} holds no text long enough to train on.")
    return extras.mix_into(examples, model, data, mix, wanted)


def save(model: PicCompressorModel, options: TrainOptions, args: TrainingArguments, texts: list[str]) -> None:
    if options.half_weights:
        round_weights(model)
    if not model.config.focus_heads:
        training.find_focus_heads(model.eval(), texts, args.seed)
    model.eval().save_pretrained(args.output_dir, is_main_process=args.should_save)


def training_arguments(options: TrainOptions, flags: list[str]) -> TrainingArguments:
    parser = HfArgumentParser(TrainingArguments, prog="pic-compressor train", allow_abbrev=False)
    parser.set_defaults(output_dir=options.output_dir, use_cpu=not torch.accelerator.is_available(), **TRAINER_DEFAULTS)
    args, unknown = parser.parse_args_into_dataclasses(flags, return_remaining_strings=True, look_for_args_file=False)
    if unknown:
        raise ValueError(f"Unknown options: {' '.join(unknown)}")
    if options.objective == "answers":  # its examples are random already, and the last ones differ
        args.train_sampling_strategy = "sequential"
    return args


def examples_needed(args: TrainingArguments) -> int | None:
    each_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return args.max_steps * each_step if args.max_steps > 0 else None


def resume_point(options: TrainOptions, args: TrainingArguments) -> str | None:
    folder, given = Path(args.output_dir), args.resume_from_checkpoint
    check_checkpoints(folder)
    if is_checkpoint(folder) and (folder / "model.safetensors").exists():
        raise ValueError(
            f"{folder} holds a finished model. To train it further, give it as --init_from, with another --output_dir."
        )
    if given and given.lower() not in ("true", "false"):
        return given
    last, resumes = last_whole_checkpoint(folder), options.resume or str(given).lower() == "true"
    if not resumes and (last or last_whole_checkpoint(folder / "_prompt")):
        raise ValueError(f"{folder} holds an earlier run. Pass --resume, or choose another --output_dir.")
    return last


def is_calibrated(options: TrainOptions) -> bool:
    selects = options.carrier in (None, "kv") and options.form in (None, "selected")
    return options.calibrate and selects and options.objective != "prompt"


def build_model(options: TrainOptions, args: TrainingArguments, checkpoint: str | None) -> PicCompressorModel:
    settings = {key: value for name, key in CONFIG_FIELDS.items() if (value := getattr(options, name)) is not None}
    placement = {"dtype": options.dtype, "device_map": args.device}
    if start := checkpoint or options.init_from:
        model = load_checkpoint(start, **placement, **{key: settings[key] for key in FREE_FIELDS if key in settings})
        for key, value in settings.items():
            if getattr(model.config, key) not in (value, os.path.abspath(str(value))) and key != "base_revision":
                raise ValueError(f"{start} has {key} {getattr(model.config, key)}, which cannot become {value}.")
    else:
        if options.form == "corrected" and options.carrier != "embeddings":
            raise ValueError("A new kv compressor takes the selected form, which answers better: leave --form out.")
        if is_calibrated(options):
            settings = {**CALIBRATED_SETTINGS, **settings}
        if options.prompt_from:  # a task prompt was trained after its own sink
            settings["system_prompt"] = PicCompressorConfig.from_pretrained(
                checkpoint_path(options.prompt_from)
            ).system_prompt
        model = PicCompressorModel(PicCompressorConfig(**settings), **placement)
    model.config.ratio = options.ratios[0]
    model.config.update(
        {key: getattr(options, key) for key in ("base_hub_id", "decoder_hub_id") if getattr(options, key)}
    )
    if options.decline_threshold is not None:
        model.config.decline_threshold = options.decline_threshold
        model.config.check()
    return model


def announce(model: PicCompressorModel, trainer: training.PicTrainer, examples: int) -> None:
    expected, config = training.estimate(trainer), model.config
    token_bytes = model.compress("A few words.", slots=1).nbytes / config.ratio
    lines = [
        f"{examples:,} examples, {expected.steps:,} steps: expect about {expected.seconds / 60:,.1f} minutes and "
        f"{expected.peak_bytes / 1e9:.1f} GB of memory in each process.",
        f"At {config.ratio:g}x a stored token takes {token_bytes:,.0f} bytes ({config.carrier}).",
    ]
    say(trainer.args, *lines)


def description(options: TrainOptions) -> dict[str, Any]:
    """What the card says of the run. It names no local path."""
    hub_id = None if os.path.exists(sources.source(options)) else options.data
    extra_share = options.extra_share * count_sources(options)
    extras = {"extra_group_sizes": options.extra_group_sizes, "replies": options.replies}
    return {
        "data": options.data_name or hub_id,
        "dataset_id": hub_id and hub_id.partition(":")[0],
        "data_license": options.data_license,
        **{key: value for key, value in asdict(options).items() if key in ("objective", "ratios", "group_sizes")},
        **({"shares": options.shares} if options.shares else {}),
        **({"compressor": "frozen"} if options.frozen_compressor else {}),
        **({"planted": options.planted} if options.planted else {}),
        **changed_shares(options),
        **({"distilled_per_example": round(extra_share, 3), **extras} if extra_share else {}),
    }


def changed_shares(options: TrainOptions) -> dict[str, float]:
    """Those of the answers objective that are not the defaults."""
    shares = {name: getattr(options, name) for name in ("even_share", "plain_share")}
    return {name: share for name, share in shares.items() if share != getattr(TrainOptions, name)}


def say(args: TrainingArguments, *lines: str) -> None:
    if args.should_log:
        terminal.say(*lines)
