"""An LLM and a retriever for LlamaIndex. They need the `llama-index` extra."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from llama_index.core.base.llms.generic_utils import (
    astream_chat_to_completion_decorator,
    chat_to_completion_decorator,
    stream_chat_to_completion_decorator,
)
from llama_index.core.llms import LLM, ChatMessage, ChatResponse, LLMMetadata, TextBlock
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeRelationship, NodeWithScore, QueryBundle, RelatedNodeInfo, TextNode
from pydantic import Field, PrivateAttr

from ..engine.chats import ChatRequest
from ..engine.planning import PromptTooLong
from ..engine.sampling import Sampling
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore
from .assistant import DEFAULT_CHECKPOINT, Assistant

OPTIONS = ("ratio", "max_tokens", "temperature", "top_p", "seed")
TOKENS_FOR_ONE = 3  # that a decoder may need for each that LlamaIndex counts, as when it reads digits one by one


class PicLLM(LLM):
    """An LLM that caches what it has read, and reads passages from a `PicRetriever` as their memories.

    Args:
        model: a `PicCompressorModel`, or a checkpoint's folder or Hub id.
        store: documents to answer from. `additional_kwargs` then has the `sources`, `quote` and `confidence`.
        ratio: tokens for each slot of long content. By default that stays text while it fits; with 1, always.
        max_tokens, temperature, top_p, seed: as OpenAI's. Replies are greedy by default.

    Example:
        >>> RetrieverQueryEngine.from_args(PicRetriever(store), llm=PicLLM(model)).query("Where is the mill?")
    """

    store: MemoryStore | None = Field(default=None, exclude=True, repr=False)
    ratio: float | None = None
    max_tokens: int = 256
    temperature: float = Field(default=0.0, ge=0)
    top_p: float | None = None
    seed: int | None = None
    _assistant: Assistant = PrivateAttr()

    def __init__(self, model: PicCompressorModel | str = DEFAULT_CHECKPOINT, **options: Any) -> None:
        if unknown := options.keys() - type(self).model_fields.keys():
            raise TypeError(f"PicLLM has no option {min(unknown)}.")
        super().__init__(**options)
        self._assistant = Assistant(model)

    @classmethod
    def class_name(cls) -> str:
        return "PicLLM"

    @property
    def metadata(self) -> LLMMetadata:
        window, name = self._assistant.model.window, self._assistant.name
        if self.ratio == 1:  # nothing can then be compressed to fit what was packed by another tokenizer
            window = self.max_tokens + (window - self.max_tokens) // TOKENS_FOR_ONE
        return LLMMetadata(context_window=window, num_output=self.max_tokens, is_chat_model=True, model_name=name)

    def _responses(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Iterator[ChatResponse]:
        options, text = {name: getattr(self, name) for name in OPTIONS} | kwargs, ""
        ratio = options.pop("ratio")
        request = ChatRequest(list(map(_turn, messages)), Sampling(**options), ratio)
        try:
            for progress in self._assistant.reply(request, self.store):
                update, job = progress.update, progress.job
                text += update.text
                facts: dict[str, Any] = {"prompt_tokens": job.prompt.num_tokens, "completion_tokens": job.new_tokens}
                facts |= {"cached_tokens": job.cached_tokens, "compressed_tokens": job.compressed_tokens}
                facts |= {"finish_reason": update.finish_reason, **progress.evidence} if update.finish_reason else {}
                message = ChatMessage(text, role="assistant")
                yield ChatResponse(message=message, delta=update.text, additional_kwargs=facts)
        except PromptTooLong as error:  # LlamaIndex's Refine would swallow a ValueError, and answer from the rest
            raise OverflowError(str(error)) from None

    def _response(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return deque(self._responses(messages, **kwargs), maxlen=1)[0].model_copy(update={"delta": None})

    async def _async_responses(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        async def waited(responses: Iterator[ChatResponse]) -> Any:
            while response := await asyncio.to_thread(next, responses, None):
                yield response

        return waited(self._responses(messages, **kwargs))

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return self._response(messages, **kwargs)

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return self._responses(messages, **kwargs)

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return await asyncio.to_thread(self._response, messages, **kwargs)

    @llm_chat_callback()
    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return await self._async_responses(messages, **kwargs)

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return chat_to_completion_decorator(self._response)(prompt, **kwargs)

    @llm_completion_callback()
    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return stream_chat_to_completion_decorator(self.stream_chat)(prompt, **kwargs)

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return await asyncio.to_thread(chat_to_completion_decorator(self._response), prompt, **kwargs)

    @llm_completion_callback()
    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return await astream_chat_to_completion_decorator(self._async_responses)(prompt, **kwargs)


def _turn(message: ChatMessage) -> dict[str, Any]:
    if other := [block.block_type for block in message.blocks if not isinstance(block, TextBlock)]:
        raise ValueError(f"PIC reads text, and a message holds {other[0]}.")
    role = "system" if message.role.value == "developer" else message.role.value
    return {"role": role, "content": [block.text for block in message.blocks if isinstance(block, TextBlock)]}


class PicRetriever(BaseRetriever):
    """Passages from a `MemoryStore`. A `PicLLM` over the store's model reads their stored memories.

    Args:
        store: what to search.
        similarity_top_k: the most passages to return.

    Example:
        >>> PicRetriever(store).retrieve("Where is the mill?")[0].node.ref_doc_id
        'mill'
    """

    def __init__(self, store: MemoryStore, similarity_top_k: int = 3, **options: Any) -> None:
        super().__init__(**options)
        self.store, self.similarity_top_k, self._assistant = store, similarity_top_k, Assistant(store.model)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        nodes = []
        for source in self._assistant.search(self.store, query_bundle.query_str, self.similarity_top_k):
            node = TextNode(
                id_=f"{source.document_id}:{source.start}",
                text=source.text,
                start_char_idx=source.start,
                end_char_idx=source.end,
                relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source.document_id)},
            )
            nodes.append(NodeWithScore(node=node, score=source.score))
        return nodes

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)
