"""`pic-compressor ask`"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from _brillm_pic.progress import working
from _brillm_pic.terminal import printable, say, show
from pic_compressor import Chat, Memory, MemoryStore, PicCompressorModel
from pic_compressor.files import Document
from pic_compressor.model.decoder.window import check_sizes
from pic_compressor.model.focus import LONG_TOKENS, is_long
from pic_compressor.model.inputs.segments import count_slots
from pic_compressor.model.question_kinds import needs_everything
from pic_compressor.store import Answer, Source, memory_store
from pic_compressor.store.answers.answerer import Request
from pic_compressor.store.answers.confidence import MIN_CONFIDENCE
from pic_compressor.store.answers.questions import Question
from pic_compressor.store.search import words_decide
from pic_compressor.tasks.messages import SUMMARY
from pic_compressor.tasks.unquoted import answer_unquoted

from .answers import say_evidence, show_json
from .index import read_folder
from .inputs import compress_inputs, load_model, read_documents, texts_of
from .options import AskOptions

HIERARCHY_SHARE = 4  # a text too long for the window is compressed into this part of it
SPAN_TOKENS, REPLY_TOKENS = 32, 128


def run(options: AskOptions) -> None:
    if options.min_confidence is not None and not 0 <= options.min_confidence <= 1:
        raise ValueError(f"--min_confidence must be from 0 to 1, not {options.min_confidence}.")
    with working("Answering"):
        answer = ask_folder(options) if any(Path(name).is_dir() for name in options.files) else ask_files(options)
    if options.json:
        show_json(answer)
    else:
        if not answer.declined:
            show(answer.text)
        say_evidence(answer)
    if answer.declined:
        raise ValueError(answer.text)


def ask_folder(options: AskOptions) -> Answer:
    if len(options.files) > 1 or options.method == "whole" or options.slots is not None:
        raise ValueError("A folder or store is searched alone: it takes no other input, --method whole or --slots.")
    return ask_store(read_folder(options.files[0], load_model(options), options.ratio, options.embedder), options)


def ask_files(options: AskOptions) -> Answer:
    """Texts are searched, so that the answer can be checked and quoted. An instruction is about all of them."""
    given = read_documents(options.files)
    model = load_model(options, given)
    inputs: list[Any] = model.source_layout.items(texts_of(given))
    is_text = all(isinstance(item, Document) for item in given)
    is_summary = bool(SUMMARY.search(options.question))
    is_about_all = options.instruction is not None or (is_summary and len(given) > 1)
    if is_text and (options.method == "retrieve" or not is_about_all):
        is_short = sum(len(model.source_layout.ids(text)) for text in inputs) <= LONG_TOKENS
        store = searchable(model, dict(zip(options.files, given, strict=True)), options, is_short)
        reads_all = (options.method == "whole" or options.slots is not None) and not is_summary
        return ask_store(store, options, whole(model, inputs, options) if reads_all else None)
    if is_summary and options.instruction is None:
        options = replace(options, instruction=options.question)
    return ask_unquoted(model, inputs, options)


def searchable(
    model: PicCompressorModel, documents: dict[str, Document], options: AskOptions, is_short: bool
) -> MemoryStore:
    """A store for this one question. Embedding a text takes far longer than the answer, so words are tried first.

    A short text is read whatever the search makes of it.
    """
    wanted = options.embedder or memory_store.DEFAULT_EMBEDDER
    for embedder in dict.fromkeys([wanted] if is_short else ["none", wanted]):
        store = MemoryStore(None, model, options.ratio, compress=False, embedder=embedder, rerank=wanted == "english")
        for name, document in documents.items():
            store.add("standard input" if name == "-" else printable(name), document)
        if embedder == wanted or SUMMARY.search(options.question) or words_decide(store.search(options.question, 2)):
            break
    store.min_score = 0 if is_short else store.min_score
    return store


def ask_store(store: MemoryStore, options: AskOptions, context: Sequence[str | Memory] | None = None) -> Answer:
    """A store that is not kept would compress a segment to read it once, so it reads text unless told otherwise."""
    if SUMMARY.search(options.question) and options.instruction is None:
        chat = Chat(store.model, document=store)
        chat.send(options.question, options.max_new_tokens)
        return chat.answer or Answer("")
    saves_nothing = store.path is None and (options.read, options.ratio) == (None, None)
    request = Request(
        Question(options.question),
        min_score=store.min_score,
        min_confidence=min_confidence(options),
        max_new_tokens=new_tokens(options),
        read="text" if options.uncompressed or saves_nothing else options.read,
        instruction=options.instruction,
        context=context,
    )
    return store.answerer.answer(request)


def ask_unquoted(model: PicCompressorModel, inputs: list[Any], options: AskOptions) -> Answer:
    """From saved memories or images, or by an instruction. Where the model has focused, it names what that found."""
    may_focus = options.method != "whole" and bool(model.config.focus_heads)
    if options.method == "retrieve" and not may_focus:
        raise ValueError("This checkpoint has no focus heads, so it searches text alone: no memories or images.")
    context = whole(model, inputs, options, must_fit=not may_focus)
    limit = new_tokens(options) if options.instruction else options.max_new_tokens
    settings: dict[str, Any] = {"focus": may_focus, "min_confidence": min_confidence(options)}
    answer = answer_unquoted(model, options.question, context, limit, options.instruction, **settings)
    is_focused = may_focus and is_long(model.config.focus_heads, context)
    if answer.declined or not is_focused or options.instruction or needs_everything(options.question):
        return answer
    names = [name for name, item in zip(options.files, context, strict=True) if isinstance(item, Memory)]
    spans = model.focus(options.question, context).spans
    return replace(answer, sources=[Source(names[span.memory], span.start, span.end, "", 1.0) for span in spans])


def whole(model: PicCompressorModel, inputs: list[Any], options: AskOptions, must_fit: bool = True) -> list[Any]:
    """All of the inputs. To compress a text is to read it, so for one question that pays only where the text is long.

    What cannot fit is refused before compressing, which for a book takes minutes.
    """
    tokens = [item.num_tokens if isinstance(item, Memory) else len(model.source_layout.ids(item)) for item in inputs]
    text_tokens = sum(count for item, count in zip(inputs, tokens, strict=True) if isinstance(item, str))
    is_sized = (options.ratio, options.slots) != (None, None)
    if options.uncompressed or not (is_sized or text_tokens > LONG_TOKENS):
        return inputs
    if not must_fit:
        return compress_inputs(model, inputs, options.ratio, options.slots)
    ratio = model.config.ratio if options.ratio is None else options.ratio
    slots = [count_slots(count, ratio, options.slots) for count in tokens]
    for at, item in enumerate(inputs):
        if isinstance(item, Memory):
            slots[at] = min(slots[at], len(item)) if is_sized else len(item)
    tree = model.question_tree([options.question], options.instruction)
    reserved = len(model.layout.sink + tree.stem + tree.branches[0]) + new_tokens(options)
    may_shrink = text_tokens == sum(tokens) and not is_sized
    if may_shrink and sum(slots) + reserved > model.window:
        ratio = max(ratio, sum(tokens) * HIERARCHY_SHARE / model.window)
        slots = [count_slots(count, ratio, None) for count in tokens]
        say(f"To fit the decoder's window, {sum(tokens):,} tokens are compressed at ratio {ratio:.0f}.")
    check_sizes(model.window, list(zip(slots, tokens, strict=True)), reserved)
    return compress_inputs(model, inputs, ratio if may_shrink else options.ratio, options.slots)


def new_tokens(options: AskOptions) -> int:
    if options.max_new_tokens is not None:
        return options.max_new_tokens
    return SPAN_TOKENS if options.instruction is None else REPLY_TOKENS


def min_confidence(options: AskOptions) -> float:
    return MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
