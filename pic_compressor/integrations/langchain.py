"""A chat model and a retriever for LangChain. They need the `langchain` extra."""

from collections.abc import Iterator
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import run_in_executor
from pydantic import ConfigDict, Field, PrivateAttr

from ..engine.jobs import Job
from ..store import MemoryStore
from .assistant import DEFAULT_CHECKPOINT, Assistant

SAMPLING = {"max_tokens", "temperature", "top_p", "seed"}


class ChatPic(BaseChatModel):
    """A chat model that reads long content, and passages from a `PicRetriever`, as cached memories.

    Args:
        model: a `PicCompressorModel`, or a checkpoint's folder or Hub id.
        ratio: tokens for each slot; 1 reads everything as text.
        max_tokens, temperature, top_p, seed, stop: as OpenAI's. Replies are greedy by default.

    Example:
        >>> ChatPic(model=model).invoke(report + "\\n\\nWho signed it?").content
    """

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model: Any = Field(default=DEFAULT_CHECKPOINT, exclude=True, repr=False)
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
        for update, job in self._assistant.reply(list(map(_turn, messages)), stop=stop or self.stop or (), **options):
            ending = _ending(job, update.finish_reason, self.model_name) if update.finish_reason else {}
            if update.text or ending:
                yield ChatGenerationChunk(message=AIMessageChunk(content=update.text, **ending))


def _ending(job: Job, reason: str, name: str) -> dict[str, Any]:
    read, written = job.prompt.num_tokens, job.new_tokens
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return {
        "usage_metadata": {**usage, "input_token_details": {"cache_read": job.cached_tokens}},
        "response_metadata": {"model_name": name, "finish_reason": reason},
        "chunk_position": "last",
    }


def _turn(message: BaseMessage) -> dict[str, Any]:
    (turn,) = convert_to_openai_messages([message], text_format="block")
    if other := {block["type"] for block in turn["content"]} - {"text"}:
        raise ValueError(f"PIC reads text, and a message holds {min(other)}.")
    turn["content"] = [block["text"] for block in turn["content"]]
    turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
    if isinstance(message, AIMessage) and message.tool_calls:  # templates take arguments as a dictionary
        for call, own in zip(turn["tool_calls"], message.tool_calls, strict=True):
            call["function"]["arguments"] = own["args"]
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
