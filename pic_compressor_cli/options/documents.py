"""The options of the commands that read documents."""

from dataclasses import MISSING, dataclass

from .common import ModelOptions, option

READS = ("memory", "mixed", "text")
EMBEDDERS = ("english", "multilingual", "none")


@dataclass(kw_only=True)
class CompressOptions(ModelOptions):
    """Compress text into a memory file.

    Several inputs are joined in order.
    """

    files: list[str] = option(
        "documents, images or saved memories; - is standard input", MISSING, metavar="FILES", nargs="+"
    )
    output: str | None = option("the file to write (default: the input's name plus .memory)", short=["-o"])
    slots: int | None = option("a number of slots for each text, in place of a ratio")
    bits: int | None = option("quantise the memory's numbers (default: as the decoder's)", choices=(8, 4))
    even: bool = option("give every attention head as many cells, which llama.cpp, vLLM and MLX need", False)


@dataclass(kw_only=True)
class AskOptions(ModelOptions):
    """Answer a question from documents, saved memories, a folder or a store.

    Only the answer goes to standard output. Its quote, place and confidence go to standard error. A question that is
    declined shows the closest passage, and exits with 1.
    """

    files: list[str] = option(
        "documents, images or saved memories, or one folder or store; - is standard input",
        MISSING,
        metavar="FILES",
        nargs="+",
    )
    question: str = option("what to ask", MISSING, metavar="QUESTION")
    slots: int | None = option("a number of slots for each text, in place of a ratio")
    max_new_tokens: int | None = option("the longest answer (default: 32 for a span of a text, and more for the rest)")
    instruction: str | None = option("a written instruction, in place of the task prompt that asks for a short span")
    uncompressed: bool = option("read text files as they are", False)
    method: str = option(
        "retrieve: read the parts that the question needs; whole: read everything; auto: retrieve from long inputs",
        "auto",
        choices=("auto", "retrieve", "whole"),
    )
    read: str | None = option("how retrieved segments are read; mixed takes the best as text", choices=READS)
    min_confidence: float | None = option("withhold an answer that is less likely to be right; 0 withholds none")
    embedder: str | None = option("for files and folders, as in index; none downloads nothing", choices=EMBEDDERS)
    json: bool = option("print the answer, its quote, confidence and sources as JSON", False)


@dataclass(kw_only=True)
class IndexOptions(ModelOptions):
    """Keep a store in step with files and folders.

    Only what has changed is compressed again. Run it under `accelerate launch` to use several processes.
    """

    files: list[str] = option(
        "files and folders; none are needed to rebuild a store or finish it", MISSING, metavar="FILES", nargs="*"
    )
    store: str = option("the store's folder", "pic-store")
    budget: str | None = option("disk for the store, such as 2GB; none keeps every memory (default: 100MB of them)")
    embedder: str | None = option("finds meanings; none searches words alone (default: english)", choices=EMBEDDERS)
    bits: int | None = option("for each stored number (default: 8)", choices=(8, 16))
    remove: bool = option("remove these documents, or all from these folders, and add nothing", False)
    rebuild: bool = option("compress the stored texts again, for this model, ratio and bits", False)


@dataclass(kw_only=True)
class ChatOptions(ModelOptions):
    """Talk with the model within a fixed budget, optionally about a document.

    An empty input (Ctrl-D) ends it. Ctrl-C drops the reply that is being written. Quotes go to standard error.
    """

    document: str | None = option(
        "a document, image, saved memory, folder or store", MISSING, metavar="DOCUMENT", nargs="?"
    )
    history: str | None = option("a file from which the chat resumes, and to which it is saved after each reply")
    system: str | None = option("the system prompt")
    budget: int | None = option("the most positions that the decoder reads (default: 2048)")
    max_new_tokens: int | None = option("the longest reply (default: an eighth of the budget)")
    json: bool = option("print each reply as one line of JSON, with its quote, confidence and sources", False)


@dataclass(kw_only=True)
class SummarizeOptions(ModelOptions):
    """Summarise a document: its sections first, then the whole."""

    file: str = option("a document; - is standard input", MISSING, metavar="FILE")
    sections: bool = option("also print each section's summary, with its characters", False)
    section_tokens: int = option("the longest section", 1024)
    max_new_tokens: int = option("the longest summary", 96)
    uncompressed: bool = option("read the text as it is", False)


@dataclass(kw_only=True)
class InspectOptions(ModelOptions):
    """Draw a text's mask and its slots' similarities, and print each slot's text and what the decoder rebuilds.

    Of an image, it draws the regions that the memory keeps.
    """

    file: str = option("an image, or a text of up to 2,048 tokens; - is standard input", MISSING, metavar="FILE")
    output: str = option("the picture to write", "inspection.png", short=["-o"])
