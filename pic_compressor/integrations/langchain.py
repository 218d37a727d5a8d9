"""A chat model and a retriever for LangChain. They need the `langchain` extra."""

import json
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Literal

from langchain_core.callbacks import CallbackManagerForLLMRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnablePassthrough, run_in_executor
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import ConfigDict, Field, PrivateAttr

from ..engine.chats import ChatRequest
from ..engine.sampling import Sampling
from ..store import MemoryStore
from .assistant import DEFAULT_CHECKPOINT, Assistant, Progress

SAMPLING = {"max_tokens", "temperature", "top_p", "seed"}
REQUEST_OPTIONS = ("ratio", "tools", "tool_choice", "named_tool", "parallel_tool_calls", "schema")


class ChatPic(BaseChatModel):
    """A chat model that caches what it has read, and reads passages from a `PicRetriever` as their memories.

    Args:
        model: a `PicCompressorModel`, or a checkpoint's folder or Hub id.
        store: documents to answer from. `response_metadata` then has the `sources`, `quote` and `confidence`.
        ratio: tokens for each slot of long content. By default that stays text while it fits; with 1, always.
        max_tokens, temperature, top_p, seed, stop: as OpenAI's. Replies are greedy by default.

    Example:
        >>> ChatPic(model=model).invoke(report + "\\n\\nWho signed it?").content
    """

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model: Any = Field(default=DEFAULT_CHECKPOINT, exclude=True, repr=False)
    store: MemoryStore | None = Field(default=None, exclude=True, repr=False)
    ratio: float | None = None
    max_tokens: int | None = 256
    temperature: float = Field(default=0.0, ge=0)
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    streaming: bool = False  # LangChain then gives each token to callbacks, in `invoke` too
    _assistant: Assistant = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._assistant = Assistant(self.model)

    @property
    def model_name(self) -> str:
        return self._assistant.name

    @property
    def _llm_type(self) -> str:
        return "pic"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache of replies goes by these."""
        model = self._assistant.model
        names = {"model_name": self.model_name, "decoder": model.fingerprint, "compressor": model.name_or_path}
        names |= {} if self.store is None else {"documents": str(self.store.stamps())}
        return names | {name: getattr(self, name) for name in (*sorted(SAMPLING), "ratio", "stop")}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> Any:
        return {**super()._get_ls_params(stop, **kwargs), "ls_model_name": kwargs.get("model", self.model_name)}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        options = {name: getattr(self, name) for name in (*SAMPLING, "ratio")} | kwargs
        options.pop("ls_structured_output_format", None)
        asked = {name: options.pop(name) for name in REQUEST_OPTIONS if name in options}
        request = ChatRequest(list(map(_turn, messages)), Sampling(stop=stop or self.stop or (), **options), **asked)
        called = 0
        for progress in self._assistant.reply(request, self.store):
            update = progress.update
            fields = _ending(progress, self.model_name) if update.finish_reason else {}
            if update.reasoning:
                fields["additional_kwargs"] = {"reasoning_content": update.reasoning}
            if update.calls:
                fields["tool_call_chunks"] = [
                    tool_call_chunk(name=call.name, args=call.arguments_json, id=call.id, index=index)
                    for index, call in enumerate(update.calls, called)
                ]
                called += len(update.calls)
            if update.text or fields:
                yield ChatGenerationChunk(message=AIMessageChunk(content=update.text, **fields))

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable:
        """Offer `tools`. With a `tool_choice` of "any" or a tool's name, the reply is always a valid call.

        Example:
            >>> ChatPic(model=model).bind_tools([weather], tool_choice="any").invoke("Is it cold in Oslo?").tool_calls
        """
        choice = tool_choice["function"]["name"] if isinstance(tool_choice, dict) else tool_choice or "auto"
        if choice not in (True, "any", "required", "auto", "none"):
            kwargs["named_tool"] = choice
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=schemas, tool_choice=choice if choice in ("auto", "none") else "required", **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable:
        """Hold replies to `schema`, whichever the `method`, and parse them. One that is cut short is an error.

        Example:
            >>> ChatPic(model=model).with_structured_output(Person).invoke("Ada is 36.")
        """
        json_schema = {"type": "object"} if schema is None else convert_to_json_schema(schema)
        traced = {"kwargs": {"method": method}, "schema": json_schema}
        closed = {"additionalProperties": False} if json_schema.get("properties") else {}
        model = self.bind(schema=closed | json_schema, ls_structured_output_format=traced, **kwargs)
        is_class = isinstance(schema, type) and is_basemodel_subclass(schema)
        parser = _whole | (PydanticOutputParser(pydantic_object=schema) if is_class else JsonOutputParser())  # type: ignore
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return {"raw": model} | parsed.with_fallbacks([unparsed], exception_key="parsing_error")


def _whole(message: AIMessage) -> AIMessage:
    """LangChain's parsers would close the open strings and brackets of JSON that is cut short."""
    if message.response_metadata["finish_reason"] == "length":
        raise OutputParserException("The reply reached max_tokens before its JSON ended.", llm_output=message.text)
    return message


def _ending(progress: Progress, name: str) -> dict[str, Any]:
    job = progress.job
    read, written = job.prompt.num_tokens, job.new_tokens
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    facts = {"model_name": name, "finish_reason": progress.update.finish_reason}
    return {
        "usage_metadata": {**usage, "input_token_details": {"cache_read": job.cached_tokens}},
        "response_metadata": {**facts, "compressed_tokens": job.compressed_tokens, **progress.evidence},
        "chunk_position": "last",
    }


def _turn(message: BaseMessage) -> dict[str, Any]:
    (turn,) = convert_to_openai_messages([message], text_format="block")
    blocks = [block for block in turn["content"] if block["type"] not in ("reasoning", "thinking", "tool_call")]
    if other := {block["type"] for block in blocks} - {"text"}:
        raise ValueError(f"PIC reads text, and a message holds {min(other)}.")
    turn["content"] = [block["text"] for block in blocks]
    turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
    for call in turn.get("tool_calls", ()):  # templates take arguments as a dictionary
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return turn


class PicRetriever(BaseRetriever):
    """Passages from a `MemoryStore`. A `ChatPic` over the store's model reads their stored memories.

    Args:
        store: what to search.
        k: the most passages to return.

    Example:
        >>> PicRetriever(store=store, k=2).invoke("Where is the mill?")[0].metadata["source"]
        'mill'
    """

    store: MemoryStore
    k: int = 3
    _assistant: Assistant = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._assistant = Assistant(self.store.model)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun | None = None, k: int | None = None
    ) -> list[Document]:
        return [
            Document(s.text, metadata={"source": s.document_id, "start": s.start, "end": s.end, "score": s.score})
            for s in self._assistant.search(self.store, query, self.k if k is None else k)
        ]

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, k: int | None = None) -> list[Document]:
        return await run_in_executor(None, self._get_relevant_documents, query, k=k)
