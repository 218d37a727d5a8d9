"""`pic-compressor ask`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _brillm_pic.terminal import printable, say, show
from pic_compressor import Memory, MemoryStore, PicCompressorModel
from pic_compressor.model.decoder.window import check_sizes
from pic_compressor.model.focus import LONG_TOKENS, is_long
from pic_compressor.model.inputs.segments import count_slots
from pic_compressor.store import Answer
from pic_compressor.store.search import words_decide
from pic_compressor.tasks.messages import is_general

from .index import name_sources, read_folder
from .inputs import compress_inputs, load_model, read_inputs
from .options import AskOptions

HIERARCHY_SHARE = 4  # a text too long for the window is compressed into this part of it


def run(options: AskOptions) -> None:
    if any(Path(name).is_dir() for name in options.files):
        return show_answer(ask_folder(options))
    given = read_inputs(options.files)
    model = load_model(options, given)
    inputs: list[Any] = model.source_layout.items(given)
    tokens = [item.num_tokens if isinstance(item, Memory) else len(model.source_layout.ids(item)) for item in inputs]
    texts = {name: item for name, item in zip(options.files, inputs, strict=True) if isinstance(item, str)}
    is_text = all(isinstance(item, str) for item in inputs)
    is_sized = (options.ratio, options.slots) != (None, None)
    is_plain = is_text and not (options.uncompressed or is_sized)
    may_focus = options.method != "whole" and bool(model.config.focus_heads)
    is_searchable = is_text and options.slots is None
    if options.method == "retrieve" and not (is_searchable or may_focus):
        raise ValueError(
            "This checkpoint has no focus heads, so it searches text alone: no memories, images or --slots."
        )
    is_long_text = is_plain and sum(tokens) > LONG_TOKENS
    if is_searchable and (options.method == "retrieve" or (options.method == "auto" and is_long_text)):
        answer = ask_store(searchable(model, texts, options), options, is_kept=False)
        if answer.sources or options.method == "retrieve" or not (options.instruction or is_general(options.question)):
            return show_answer(answer)
        say("No segment matches the question, so the whole text is read.")
        may_focus = False

    # To compress a text is to read it, so for one question that pays only where the text is long.
    text_tokens = sum(count for item, count in zip(inputs, tokens, strict=True) if isinstance(item, str))
    context: Sequence[str | Memory] = inputs
    if not options.uncompressed and (is_sized or text_tokens > LONG_TOKENS):
        if may_focus:
            context = compress_inputs(model, inputs, options.ratio, options.slots)
        else:
            context = whole(model, inputs, tokens, options, may_shrink=is_plain)
    if not (may_focus and is_long(model.config.focus_heads, context)):
        return show(model.ask(options.question, context, options.max_new_tokens, options.instruction, focus=False))
    found = model.focus(options.question, context)
    show(model.ask(options.question, found.context, options.max_new_tokens, options.instruction, focus=False))
    names = [name for name, item in zip(options.files, context, strict=True) if isinstance(item, Memory)]
    for span in found.spans:
        say(f"Source: {names[span.memory]}, characters {span.start} to {span.end}")


def searchable(model: PicCompressorModel, texts: dict[str, str], options: AskOptions) -> MemoryStore:
    """A store for this one question. Embedding a text takes far longer than the answer, so words are tried first."""
    for embedder in ("none", None):
        store = MemoryStore(None, model, options.ratio, compress=False, embedder=embedder)
        for name, text in texts.items():
            store.add(printable(name), text)
        if embedder and words_decide(store.search(options.question, 2)):
            break
    return store


def whole(
    model: PicCompressorModel, inputs: list[str | Memory], tokens: list[int], options: AskOptions, may_shrink: bool
) -> list[Memory]:
    """Every input's memory. What cannot fit is refused before compressing, which for a book takes minutes."""
    ratio, is_sized = model.config.ratio if options.ratio is None else options.ratio, options.ratio or options.slots
    slots = [count_slots(count, ratio, options.slots) for count in tokens]
    for at, item in enumerate(inputs):
        if isinstance(item, Memory):
            slots[at] = min(slots[at], len(item)) if is_sized else len(item)
    tree = model.question_tree([options.question], options.instruction)
    reserved = len(model.layout.sink + tree.stem + tree.branches[0]) + options.max_new_tokens
    if may_shrink and sum(slots) + reserved > model.window:
        ratio = max(ratio, sum(tokens) * HIERARCHY_SHARE / model.window)
        slots = [count_slots(count, ratio, None) for count in tokens]
        say(f"To fit the decoder's window, {sum(tokens):,} tokens are compressed at ratio {ratio:.0f}.")
    check_sizes(model.window, list(zip(slots, tokens, strict=True)), reserved)
    return compress_inputs(model, inputs, ratio if may_shrink else options.ratio, options.slots)


def ask_folder(options: AskOptions) -> Answer:
    if len(options.files) > 1 or options.method == "whole" or options.slots is not None:
        raise ValueError("A folder or store is searched alone: it takes no other input, --method whole or --slots.")
    store = read_folder(options.files[0], load_model(options), options.ratio)
    return ask_store(store, options, is_kept=store.path is not None)


def ask_store(store: MemoryStore, options: AskOptions, is_kept: bool = True) -> Answer:
    """A store that is not kept would compress a segment to read it once, so it reads text unless told otherwise."""
    saves_nothing = not is_kept and (options.read, options.ratio) == (None, None)
    read = "text" if options.uncompressed or saves_nothing else options.read
    return store.ask(options.question, options.max_new_tokens, read, instruction=options.instruction)


def show_answer(answer: Answer) -> None:
    if not answer.sources:
        raise ValueError(answer.text)
    show(answer.text)
    name_sources(answer.sources)
