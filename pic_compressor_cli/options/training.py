"""The options of `train` and `evaluate`."""

from dataclasses import dataclass

from .common import DTYPES, DataOptions, ModelOptions, option


@dataclass(kw_only=True)
class EvaluateOptions(ModelOptions, DataOptions):
    """Measure a checkpoint beside its controls.

    Prints F1 and exact match, or the divergence from the full text, with 95% intervals.
    """

    metric: str = option(
        "answers needs questions; divergence needs only text", "answers", choices=("answers", "divergence")
    )
    questions: int | None = option("use this many fixed questions (default: all)")
    join: int = option("make each document of this many neighbouring passages", 1)
    max_new_tokens: int = option("the longest answer", 32)
    json: str | None = option("also write the results to this file")
    cache: str | None = option("the file that keeps the controls' answers (default: in the Hugging Face cache)")
    add_to_card: str | None = option("add the results, under this title, to the card of the checkpoint's folder")


@dataclass(kw_only=True)
class TrainOptions(DataOptions):
    """Train a compressor, evaluate it on held-out data, and write its card.

    Any other flag goes to transformers.TrainingArguments, such as --max_steps, --learning_rate, --bf16,
    --per_device_train_batch_size, --activation_checkpointing, --push_to_hub and --hub_model_id.
    """

    config: str | None = option("a YAML recipe of these options; flags override it")
    output_dir: str = option("where the checkpoint goes", "runs/pic")
    resume: bool = option("go on from the last whole checkpoint in the output folder", False)
    objective: str = option(
        "distill: match the decoder reading the text; quiz: the same, on questions made by rule; pretrain: rebuild and "
        "continue it; qa: answer questions; mixed: all four, in --shares, made afresh for as long as it runs; prompt: "
        "train only the task prompt, on questions about plain text; answers: train the answer adapter and the "
        "compressor, on questions, on ones to decline, and on ones made by rule",
        "distill",
        choices=("distill", "quiz", "pretrain", "qa", "mixed", "prompt", "answers"),
    )
    shares: tuple[float, ...] = option(
        "mixed: of qa, quiz, distill and pretrain, the last three on --text_data (default: equal); answers: of --data, "
        "each --question_data, the texts and the tables (default: 70% questions, 18% texts, 12% tables)",
        (),
    )
    question_data: tuple[str, ...] = option("answers: further passages with questions", ())
    table_data: tuple[str, ...] = option("answers: real tables for lookups, beside made-up records", ())
    answer_rank: int = option("answers: the rank of a new answer adapter", 16)
    decline_threshold: float | None = option(
        "answers: ask declines above this probability (default: fitted, to decline most unanswerable questions)"
    )
    frozen_compressor: bool = option("answers: train the adapter alone, and leave memories as they are", False)
    base: str | None = option("the frozen model (default: HuggingFaceTB/SmolLM2-135M-Instruct)")
    base_revision: str | None = option("its commit, branch or tag")
    base_hub_id: str | None = option("the Hub id that an upload names, where the base is a folder")
    decoder: str | None = option("another model to read the memory (embeddings only)")
    decoder_hub_id: str | None = option("the Hub id that an upload names, where the decoder is a folder")
    dtype: str | None = option("of the frozen model (default: float32 on a CPU, else its own)", choices=DTYPES)
    calibrate: bool = option(
        "start a new selected compressor from a calibration on the data, as from_decoder does", True
    )
    init_from: str | None = option("go on training this checkpoint; kv and embeddings name the shipped ones")
    carrier: str | None = option("what a slot is (default: kv)", choices=("kv", "embeddings"))
    mask: str | None = option("PIC's mask or PCC's (default: block)", choices=("block", "global"))
    form: str | None = option(
        "how slots are made: kv is selected; embeddings are states, corrected (with --decoder) or the paper's plain",
        choices=("selected", "states", "corrected", "plain"),
    )
    blocks: str | None = option("how segments are cut (default: salient)", choices=("equal", "salient"))
    salience: str | None = option(
        "what a token is worth (default: counted, from its rarity); qa can learn it from where answers lie",
        choices=("counted", "learned"),
    )
    segment_size: int | None = option("the most tokens that attend to each other (default: 256)")
    context_slots: int | None = option(
        "of the memory before it, that a segment attends to (default: 128 after calibration, else 0)"
    )
    compressor_layers: int | None = option("that memory tokens run through (default: 6; all in the plain form)")
    lora_rank: int | None = option("of the compressor's adapter (default: 16)")
    ratios: tuple[float, ...] = option(
        "each example draws one; the first is the checkpoint's default, and 0 reads the text", (4,)
    )
    group_sizes: tuple[int, ...] = option("each example joins one of these numbers of passages", (1, 1, 1, 2, 4))
    planted: float = option(
        "qa, quiz and answers: the share of passages that get random strings, and questions on them", 0.0
    )
    even_share: float = option("answers: the share of memories whose heads are even, as other engines need", 0.2)
    plain_share: float = option("answers: the share that are also distilled without the answer adapter", 0.4)
    prompt_steps: int = option(
        "qa: steps that first train a task prompt on text, if there is none or it has no lead", 150
    )
    answer_lead: str = option("qa: the words from which the prompt's part after the question starts", "Short answer:")
    prompt_from: str | None = option("take the task prompt of this checkpoint; answers takes its answer adapter too")
    text_data: tuple[str, ...] = option("texts on which to distil beside the objective, to keep general behaviour", ())
    chat_data: tuple[str, ...] = option("the same for conversations, in a column named messages", ())
    replies: int = option(
        "requests about each of those texts, on whose replies by the decoder to distil too; qa adds its questions", 0
    )
    extra_share: float = option("examples from each of those sources, as a share of the objective's", 0.06)
    extra_group_sizes: tuple[int, ...] = option("each of those examples joins one of these numbers of segments", (1,))
    rarity_data: tuple[str, ...] = option("more text on which to count how rare each token is", ())
    eval_size: int = option("held-out questions, or six times the held-out segments; 0 skips the evaluation", 300)
    half_weights: bool = option("store the trained weights in 16 bits", False)
    data_name: str | None = option("for the card: the data's name and makers (default: its Hub id, if it has one)")
    data_license: str | None = option("for the card: the data's licence")
