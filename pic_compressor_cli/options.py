"""Every command's options, declared once: each field is a flag and, for `train`, a key of a recipe."""

from dataclasses import MISSING, dataclass, field
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
READS = ("memory", "mixed", "text")


def option(help: str, default: Any = None, **settings: Any) -> Any:
    return field(default=default, metadata={"help": help, **settings})


@dataclass(kw_only=True)
class ModelOptions:
    model: str = option(
        "the folder or Hub id of a checkpoint, or of any decoder, which is then calibrated once; smollm2-135m (or kv), "
        "smollm2-360m, smollm2-1.7b, smolvlm-256m and embeddings name the shipped ones; auto takes what the given "
        "store or memory was made with, or else smolvlm-256m for images and kv for text",
        "auto",
    )
    dtype: str | None = option("of the frozen model (default: float32 on a CPU, else its own)", choices=DTYPES)
    weight_bits: int | None = option("round the decoder's weights, for speed on a CPU (default: exact)", choices=(8,))
    device: str | None = option("such as cpu or cuda:0 (default: an accelerator, if there is one)")
    ratio: float | None = option("tokens for each slot (default: the checkpoint's, 4)")


@dataclass(kw_only=True)
class DataOptions:
    data: str | None = option(
        "a Hub dataset id (ID or ID:CONFIG), a folder, or a text, JSON Lines, CSV or Parquet file"
    )
    split: str | None = option("of a Hub dataset (default: train for training, validation for evaluation)")
    text_column: str = option("the column of unlabelled text", "text")
    context_column: str = option("the column of passages", "context")
    question_column: str = option("the column of questions", "question")
    answers_column: str = option("the column of answers", "answers")


@dataclass(kw_only=True)
class CompressOptions(ModelOptions):
    """Compress text into a memory file.

    Several inputs are joined in order.
    """

    files: list[str] = option("documents, images or saved memories; - is standard input", MISSING)
    output: str | None = option("the file to write (default: the input's name plus .memory)", short=["-o"])
    slots: int | None = option("a number of slots for each text, in place of a ratio")
    bits: int | None = option("quantise the memory's numbers (default: as the decoder's)", choices=(8, 4))


@dataclass(kw_only=True)
class AskOptions(ModelOptions):
    """Answer a question from documents, saved memories, a folder or a store.

    Only the answer goes to standard output; its sources, if it was searched for, go to standard error.
    """

    files: list[str] = option(
        "documents, images or saved memories, or one folder or store; - is standard input", MISSING
    )
    question: str = option("what to ask", MISSING)
    slots: int | None = option("a number of slots for each text, in place of a ratio")
    max_new_tokens: int = option("the longest answer", 32)
    instruction: str | None = option("a written instruction, in place of the task prompt that asks for a short span")
    uncompressed: bool = option("read text files as they are", False)
    method: str = option(
        "retrieve: read the parts that the question needs; whole: read everything; auto: retrieve from long inputs",
        "auto",
        choices=("auto", "retrieve", "whole"),
    )
    read: str | None = option("how retrieved segments are read; mixed takes the best as text", choices=READS)


@dataclass(kw_only=True)
class IndexOptions(ModelOptions):
    """Keep a store in step with files and folders.

    Only what has changed is compressed again. Run it under `accelerate launch` to use several processes.
    """

    files: list[str] = option("files and folders; none are needed to rebuild a store or finish it", MISSING, nargs="*")
    store: str = option("the store's folder", "pic-store")
    budget: str | None = option("disk for the store, such as 2GB; none keeps every memory (default: 100MB of them)")
    embedder: str | None = option(
        "finds meanings; none searches words alone (default: english)", choices=("english", "multilingual", "none")
    )
    bits: int | None = option("for each stored number (default: 8)", choices=(8, 16))
    remove: bool = option("remove these documents, or all from these folders, and add nothing", False)
    rebuild: bool = option("compress the stored texts again, for this model, ratio and bits", False)


@dataclass(kw_only=True)
class ChatOptions(ModelOptions):
    """Talk with the model within a fixed budget, optionally about a document.

    An empty input (Ctrl-D) ends it. Ctrl-C drops the reply that is being written. Sources go to standard error.
    """

    document: str | None = option("a document, image, saved memory, folder or store", MISSING, nargs="?")
    history: str | None = option("a file from which the chat resumes, and to which it is saved after each reply")
    system: str | None = option("the system prompt")
    budget: int | None = option("the most positions that the decoder reads (default: 2048)")
    max_new_tokens: int | None = option("the longest reply (default: an eighth of the budget)")


@dataclass(kw_only=True)
class SummarizeOptions(ModelOptions):
    """Summarise a document: its sections first, then the whole."""

    file: str = option("a document; - is standard input", MISSING)
    sections: bool = option("also print each section's summary, with its characters", False)
    section_tokens: int = option("the longest section", 1024)
    max_new_tokens: int = option("the longest summary", 96)
    uncompressed: bool = option("read the text as it is", False)


@dataclass(kw_only=True)
class ExportOptions(ModelOptions):
    """Write documents' memories and a question as the tensor that vLLM takes as prompt_embeds."""

    model: str = option("an embeddings checkpoint's folder or Hub id", "embeddings")
    files: list[str] = option("documents or saved memories; - is standard input", MISSING)
    question: str = option("what to ask", MISSING)
    output: str = option("the safetensors file to write", "prompt.safetensors", short=["-o"])
    instruction: str | None = option("a written instruction, in place of the task prompt that asks for a short span")


@dataclass(kw_only=True)
class ServeOptions(ModelOptions):
    """Serve OpenAI's API, with long content compressed once and cached.

    SIGTERM or Ctrl-C stops it, after the requests that have begun.
    """

    store: str | None = option("a store's folder, which keeps uploaded files and grounds replies (default: in memory)")
    host: str = option("the address to listen on; any but loopback needs a key", "127.0.0.1")
    port: int = option("0 takes a free one", 8000)
    api_key: tuple[str, ...] = option(
        "keys, each with its own cache and files; or set PIC_API_KEY", (), action="extend"
    )
    allowed_hosts: tuple[str, ...] = option("further names by which clients or a proxy reach the server", ())
    cache_size: str = option("for cached memories, shared out evenly among the keys", "1GB")
    max_batch: int = option("replies that are written at once", 16)
    max_queue: int = option("further requests that may wait", 64)
    max_body: str = option("the largest request or upload", "20MB")
    max_prompt_tokens: int = option("the longest prompt, before compression", 131072)
    drain_seconds: int = option("how long begun requests may take once the server is told to stop", 60)


@dataclass(kw_only=True)
class InspectOptions(ModelOptions):
    """Draw a text's mask and its slots' similarities, and print each slot's text and what the decoder rebuilds.

    Of an image, it draws the regions that the memory keeps.
    """

    file: str = option("an image, or a text of up to 2,048 tokens; - is standard input", MISSING)
    output: str = option("the picture to write", "inspection.png", short=["-o"])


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
        "train only the task prompt, on questions about plain text",
        "distill",
        choices=("distill", "quiz", "pretrain", "qa", "mixed", "prompt"),
    )
    shares: tuple[float, ...] = option(
        "mixed: of qa, quiz, distill and pretrain, the last three on --text_data", (1, 1, 1, 1)
    )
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
        "how slots are made (default: selected for kv, else states, or corrected with --decoder); plain is the paper's",
        choices=("selected", "states", "corrected", "plain"),
    )
    blocks: str | None = option("how segments are cut (default: salient)", choices=("equal", "dense", "salient"))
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
    ratios: tuple[float, ...] = option("each example draws one; the first is the checkpoint's default", (4,))
    group_sizes: tuple[int, ...] = option("each example joins one of these numbers of passages", (1, 1, 1, 2, 4))
    planted: float = option("qa and quiz: the share of passages that get random strings, and questions on them", 0.0)
    prompt_steps: int = option(
        "qa: steps that first train a task prompt on text, if there is none or it has no lead", 150
    )
    answer_lead: str = option("qa: the words from which the prompt's part after the question starts", "Short answer:")
    prompt_from: str | None = option("take the task prompt of this checkpoint")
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


COMMANDS: dict[str, type] = {
    "compress": CompressOptions,
    "ask": AskOptions,
    "index": IndexOptions,
    "chat": ChatOptions,
    "summarize": SummarizeOptions,
    "serve": ServeOptions,
    "export": ExportOptions,
    "inspect": InspectOptions,
    "train": TrainOptions,
    "evaluate": EvaluateOptions,
}
