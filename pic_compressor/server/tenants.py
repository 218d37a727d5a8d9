"""What belongs to one API key, and how its requests become jobs."""

import base64
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from anyio import CapacityLimiter
from pydantic_core import from_json

from ..engine.base import BaseEngine
from ..engine.chats import ChatRequest, Chats
from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.planning import PromptTooLong
from ..engine.prompts import FileText
from ..engine.replies import Form
from ..store import MemoryStore, Quote, Source
from ..store.encoders import WIDTH, load_embedder
from ..tasks.replying import chat_job, ending_loops
from .attachments import file_text, pictures
from .bodies import check_values
from .errors import Refusal, refusing
from .exchange import Json, Work
from .history import History
from .library import Library, name_of
from .metrics import Metrics
from .schemas import ChatBody, CompletionBody, EmbeddingBody, FilePart, ImagePart, Message, TextPart, ToolCall
from .settings import Settings

MAX_TOKEN_CHARACTERS = 16  # on average. Text beyond it is refused without the time that counting its tokens takes
COUNTED_CHARACTERS = 8192  # at a time
THREADS = 2  # in which one key's requests are laid out at once


class Tenant:
    def __init__(
        self, chats: Chats, engine: BaseEngine, settings: Settings, cache: ContentCache, store: MemoryStore
    ) -> None:
        self.chats, self.engine, self.settings, self.cache = chats, engine, settings, cache
        self.library = Library(store, is_busy=lambda: engine.is_busy, on_removal=lambda: engine.forget(cache))
        self.model, self.history, self.metrics = chats.model, History(), Metrics(engine, cache)
        self.threads, self.upload_threads = CapacityLimiter(THREADS), CapacityLimiter(1)

    def completion(self, body: CompletionBody) -> Work:
        if len(body.prompts) > self.settings.max_batch:
            raise Refusal(400, f"A request may hold {self.settings.max_batch} prompts.", "invalid_value", "prompt")
        if not all(body.prompts):
            raise Refusal(400, "The prompt is empty.", "invalid_value", "prompt")
        prompter, ratio = self.chats.prompter, body.ratio or self.settings.ratio
        with refusing():
            if isinstance(body.prompts[0], str):
                self._check_texts(body.prompts)
                prompts = [prompter.text(text, ratio) for text in body.prompts]
            else:
                self._check_size(sum(map(len, body.prompts)))
                prompts = [prompter.ids(ids, body.ratio or 1) for ids in body.prompts]
            sampling = ending_loops(body.sampling(self.model.generation_config))
            return self._checked(Work([Job(prompt, sampling, self.cache, Form(continues=True)) for prompt in prompts]))

    def chat(self, body: ChatBody) -> Work:
        """By default it consults the documents, if there are any and the request brings no file or image itself."""
        has_documents = self.library.refresh()
        brings_file = any(part.type != "text" for message in body.messages for part in message.content)
        is_grounded = has_documents and not brings_file if body.grounded is None else body.grounded
        with refusing():
            store = self.library.store if is_grounded else None
            request, insist = self._request(body), bool(body.grounded)
            job, found = chat_job(self.chats, request, self.cache, store, insist, reads_text=self.engine.is_remote)
            evidence: Json = {"sources": list(map(_cited, found.sources))} if found else {}
            if answer := found and found.answer:
                quote = answer.quote and _cited(answer.quote)
                evidence |= {"quote": quote, "confidence": answer.confidence, "declined": answer.declined}
            return self._checked(Work([job], evidence))

    def count_tokens(self, body: ChatBody) -> int:
        with refusing():
            return self.chats.job(self._request(body), self.cache).prompt.num_tokens

    def embed(self, body: EmbeddingBody) -> Json:
        texts, store = body.input, self.library.store
        if not all(isinstance(text, str) and text.strip() for text in texts):
            hint = "Another model's token ids mean nothing here: give LangChain check_embedding_ctx_length=False"
            raise Refusal(400, f"Each input must be a text, and not empty. {hint}.", "invalid_value", "input")
        if body.dimensions not in (None, WIDTH):
            raise Refusal(400, f"The embedder gives {WIDTH} dimensions.", "invalid_value", "dimensions")
        if store.embedder == "none":
            raise Refusal(400, "This server's store has no embedder.", "unsupported_parameter")
        with refusing():
            self._check_texts(texts)
        embedder = load_embedder(store.embedder, self.model.device)
        data = []
        for index, vector in enumerate(embedder(texts)):
            is_packed = body.encoding_format == "base64"
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        tokens = sum(len(self.model.layout.ids(text)) for text in texts)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": embedder.model.name_or_path, "data": data, "usage": usage}

    def _checked(self, work: Work) -> Work:
        self._check_size(sum(job.prompt.num_tokens for job in work.jobs))
        for job in work.jobs:
            if job.form.known is None:
                self.engine.check(job)
        return work

    def _request(self, body: ChatBody) -> ChatRequest:
        tools = [tool.model_dump() for tool in body.tools]
        schema = None if body.response_format.type == "text" else body.response_format.json_schema.value
        given, reply_start = body.messages, ""
        if body.continue_final_message and given[-1].role == "assistant" and len(given) > 1:
            given, reply_start = given[:-1], "".join(part.text for part in given[-1].content if part.type == "text")
        messages = self._messages(given, [reply_start, json.dumps([tools, schema], ensure_ascii=False)])
        choice = body.tool_choice
        return ChatRequest(
            messages=messages,
            sampling=body.sampling(self.model.generation_config),
            ratio=body.ratio or self.settings.ratio,
            tools=tools,
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=body.parallel_tool_calls,
            schema=schema,
            reply_start=reply_start,
        )

    def _messages(self, given: list[Message], other_texts: list[str]) -> list[Json]:
        """They are measured, together with the prompt's `other_texts`, before anything is made of them."""
        parts = [part for message in given for part in message.content]
        calls = [call for message in given for call in message.tool_calls]
        files: list[FileText] = []

        def texts() -> Iterator[str]:
            yield from other_texts
            yield from (part.text for part in parts if isinstance(part, TextPart))
            yield from (text for call in calls for text in (call.id, call.function.name, str(call.function.arguments)))
            yield from (text or "" for m in given for text in (m.name, m.tool_call_id, m.reasoning_content))
            for file in (part.file for part in parts if isinstance(part, FilePart)):
                files.append(FileText(self.library.text(file.file_id) if file.file_id else file_text(file)))
                yield files[-1]

        self._check_texts(texts())
        check_values(*(text.encode() for call in calls if isinstance(text := call.function.arguments, str)))
        images = pictures(self.model.layout.vision, [part.image_url for part in parts if isinstance(part, ImagePart)])
        attached: dict[str, Iterator[Any]] = {"file": iter(files), "image_url": iter(images)}
        messages = []
        for message in given:
            content = [part.text if part.type == "text" else next(attached[part.type]) for part in message.content]
            fields = message.model_dump(include={"name", "tool_call_id", "reasoning_content"})
            fields["tool_calls"] = list(map(_template_call, message.tool_calls))
            role = "system" if message.role == "developer" else message.role
            messages.append({"role": role, "content": content} | {name: x for name, x in fields.items() if x})
        return messages

    def _check_texts(self, texts: Iterable[str]) -> None:
        """Refuses too many tokens as soon as that is known. A tokenizer takes 100 times a text's size in memory."""
        kept, characters, limit = [], 0, self.settings.max_prompt_tokens
        for text in texts:
            kept.append(text)
            characters += len(text)
            self._check_size(characters // MAX_TOKEN_CHARACTERS)
        if len((joined := "".join(kept)).encode()) > 2 * limit:
            tokens = 0
            for at in range(0, len(joined), COUNTED_CHARACTERS):
                tokens += len(self.model.layout.ids(joined[at : at + COUNTED_CHARACTERS])) - 1  # a cut may add one
                self._check_size(tokens)

    def _check_size(self, tokens: int) -> None:
        if tokens > (limit := self.settings.max_prompt_tokens):
            raise PromptTooLong(f"it has more than the limit of {limit:,} tokens")


def _template_call(call: ToolCall) -> Json:
    """Templates take the arguments as a dictionary."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        except ValueError as error:
            raise ValueError(f"A tool call's arguments are not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise ValueError("A tool call's arguments must be a JSON object.")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _cited(passage: Source | Quote) -> Json:
    """Clients are not told where an indexed file lies, or its metadata."""
    name = name_of(passage.document_id)
    place = {field: value for field, value in asdict(passage).items() if field not in ("document_id", "metadata")}
    return {"file_id": name["id"], "filename": name["filename"], **place}
