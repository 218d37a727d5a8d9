"""A chat's job, with what a store's documents have to say on it. The server and the frameworks reply through this."""

from dataclasses import replace

from ..engine.chats import ChatRequest, Chats
from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.replies import Form
from ..engine.sampling import Sampling
from ..store import MemoryStore
from .consulting import Consultation, consult
from .loops import before_loop

MAX_SUMMARY_TOKENS = 16_000  # of a document that a chat may ask to have summed up
TRUSTED_TOKENS = 1024  # a reply with a limit as low as this may repeat itself up to it


def ending_loops(sampling: Sampling) -> Sampling:
    if sampling.max_tokens is not None and sampling.max_tokens <= TRUSTED_TOKENS:
        return sampling
    return replace(sampling, is_looping=lambda text: before_loop(text)[1])


def chat_job(
    chats: Chats,
    request: ChatRequest,
    cache: ContentCache,
    store: MemoryStore | None = None,
    insist: bool = False,
    reads_text: bool = False,
) -> tuple[Job, Consultation | None]:
    """The job, and what was found in `store`. With `insist`, every question is taken to be about its documents.

    `reads_text` gives the store's passages as text, for an engine that cannot load its ragged memories.
    """
    request = replace(request, sampling=ending_loops(request.sampling))
    job, last = chats.job(request, cache), request.messages[-1]
    texts = [
        {"role": message["role"], "content": "\n".join(part for part in message["content"] if isinstance(part, str))}
        for message in request.messages
    ]
    if store is None or last["role"] != "user" or not texts[-1]["content"].strip():
        return job, None
    # The store's memories have its own ratio. For any other, its passages are content like the request's.
    read = "text" if reads_text or request.ratio is not None else None
    found = consult(store, texts, insist=insist, read=read, max_summary_tokens=MAX_SUMMARY_TOKENS)
    needs_decoder = chats.may_call(request) or request.schema is not None or request.reply_start
    if found.answer is not None and not needs_decoder:
        ending = [] if found.answer.is_cut else [min(chats.model.stop_ids)]
        job.form = Form(known=chats.layout.opening_ids(found.answer.text) + ending)
        return job, found
    if found.context:
        context = [item for part in found.context for item in (part, "\n\n")]
        grounded = [*request.messages[:-1], {**last, "content": [*context, *last["content"]]}]
        job = chats.job(replace(request, messages=grounded), cache)
    return job, replace(found, answer=None)
