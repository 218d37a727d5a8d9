"""`pic-compressor chat`"""

import sys
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

from _brillm_pic.progress import working
from _brillm_pic.terminal import say, show
from pic_compressor import Chat, Memory, MemoryStore
from pic_compressor.model.hub.saving import claim
from pic_compressor.model.inputs.pixels import is_image
from pic_compressor.model.memory.tensor_file import check_destination
from pic_compressor.store.folders import is_store

from .answers import say_evidence, show_json
from .index import read_folder
from .inputs import load_model, read_documents, read_inputs
from .options import ChatOptions


def run(options: ChatOptions) -> None:
    with ExitStack() as held:
        if options.history:
            check_destination(options.history, "chat")
            file = Path(options.history).resolve()
            try:
                held.enter_context(claim(file.parent, f"{file.name}/chat", wait=1))
            except TimeoutError:
                raise ValueError(f"Another chat is using {options.history}. End it, or name another file.") from None
        talk(open_chat(options), options)


def talk(chat: Chat, options: ChatOptions) -> None:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (message := sys.stdin.readline()):
            return
        if message.strip():
            reply(chat, message.strip(), options)


def open_chat(options: ChatOptions) -> Chat:
    if options.history and Path(options.history).exists() and Path(options.history).stat().st_size:
        chat = Chat.load(options.history, load_model(options))
        settings = {name: getattr(options, name) for name in ("system", "budget", "ratio")}
        for name, value in settings.items():
            if value not in (None, getattr(chat, name)):
                raise ValueError(f"{options.history} was begun with another --{name}. Leave it out to resume.")
        if options.document and not is_about(chat, options.document):
            raise ValueError(f"{options.history} is not about {options.document} as it is now. Leave it out to resume.")
        say(f"Resumed after {len(chat.messages):,} turns.")
        return chat
    if options.document == "-":
        raise ValueError("Standard input carries the messages, so the document must be a file.")
    if options.document and Path(options.document).is_dir():
        if options.history and not is_store(options.document):
            raise ValueError(f"To keep a --history, index {options.document} first, and chat about the store.")
        model = load_model(options)
        store = read_folder(options.document, model, None if is_store(options.document) else options.ratio)
        return Chat(model, options.system, store, options.budget, options.ratio)
    document = read_documents([options.document])[0] if options.document else None
    return Chat(load_model(options, [document]), options.system, document, options.budget, options.ratio)


def is_about(chat: Chat, name: str) -> bool:
    if isinstance(chat.document, MemoryStore):
        return chat.document.path == Path(name).resolve()
    (given,) = read_inputs([name])
    given, held = chat.model.compress(given, chat.ratio) if is_image(given) else given, chat.document
    if not (isinstance(given, Memory) and isinstance(held, Memory)):
        return given == held
    if held.spans[-1][1]:
        return given.spans == held.spans
    first, second = (memory.dequantize().slots.cpu().float() for memory in (given, held))
    # Images have no characters to compare, and another thread count may choose a few other cells.
    return given.spans == held.spans and bool(first.norm().isclose(second.norm(), rtol=1e-4))


def reply(chat: Chat, message: str, options: ChatOptions) -> None:
    try:
        with closing(chat.stream(message, options.max_new_tokens)) as pieces:
            with working("Answering"):
                first = next(pieces, "")
            for piece in chain([first], pieces):
                show("" if options.json else piece, end="")
    except KeyboardInterrupt:
        say("", "(dropped)")
        chat.answer = None
    if not options.json:
        show("")
    if chat.answer and options.json:
        show_json(chat.answer)
    elif chat.answer:
        say_evidence(chat.answer, None if isinstance(chat.document, MemoryStore) else options.document)
    if options.history:
        chat.save(options.history)
