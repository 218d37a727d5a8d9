"""The replies of `/v1/completions` and `/v1/chat/completions`."""

from collections.abc import AsyncIterator, Sequence
from itertools import accumulate

from ..engine.replies import BROKEN, Scored, Update
from .errors import Refusal
from .exchange import Exchange, Json, Work, event
from .metrics import Metrics


class CompletionExchange(Exchange):
    prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, work: Work, name: str, metrics: Metrics, streams_usage: bool) -> None:
        super().__init__(work, name, metrics)
        self.header, self.streams_usage = {"id": self.id, "created": self.created, "model": name}, streams_usage
        self._characters, self._calls = [0] * self.count, [0] * self.count  # that each reply has sent

    async def whole(self) -> Json:
        replies: list[list[Update]] = [[] for _ in range(self.count)]
        async for update in self.updates():
            replies[update.index].append(update)
        choices = [self._choice(Update.join(updates), is_chunk=False) for updates in replies]
        return {**self.header, "object": self.whole_object, "choices": choices, "usage": self._usage(), **self.evidence}

    async def events(self) -> AsyncIterator[str]:
        """The first holds the evidence."""
        header, extra, begun = {**self.header, "object": self.chunk_object}, self.evidence, set()
        async for update in self.updates():
            is_news = update.text or update.reasoning or update.calls or update.scored or update.finish_reason
            if is_news or update.index not in begun:
                choice = self._choice(update, is_chunk=True, is_first=update.index not in begun)
                yield event({**header, "choices": [choice], **extra})
                extra = {}
                begun.add(update.index)
        if self.streams_usage:
            yield event({**header, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def error_event(self, refusal: Refusal) -> str:
        return event(refusal.body)

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached, "compressed_tokens": usage.compressed},
        }

    def _choice(self, update: Update, is_chunk: bool, is_first: bool = True) -> Json:
        has_logprobs = self.jobs[0].sampling.top_logprobs is not None
        logprobs = self._logprobs(update.scored, update.index) if has_logprobs else None
        said = self._said(update, is_chunk, is_first)
        return {"index": update.index, **said, "logprobs": logprobs, "finish_reason": update.finish_reason}

    def _said(self, update: Update, is_chunk: bool, is_first: bool) -> Json:
        return {"text": update.text}

    def _logprobs(self, scored: Sequence[Scored], index: int) -> Json:
        lengths = (len(entry.token) for entry in scored)
        *offsets, self._characters[index] = accumulate(lengths, initial=self._characters[index])
        return {
            "tokens": [entry.token for entry in scored],
            "token_logprobs": [entry.logprob for entry in scored],
            "top_logprobs": [dict(reversed(entry.top)) for entry in scored],  # of tokens spelt alike, the likeliest
            "text_offset": offsets,
        }


class ChatExchange(CompletionExchange):
    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _said(self, update: Update, is_chunk: bool, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = update.text or (None if update.calls else "")
        if update.reasoning:
            message["reasoning_content"] = update.reasoning
        for call in update.calls:
            place = {"index": self._calls[update.index]} if is_chunk else {}
            function = {"name": call.name, "arguments": call.arguments_json}
            message.setdefault("tool_calls", []).append(
                {**place, "id": call.id, "type": "function", "function": function}
            )
            self._calls[update.index] += 1
        return {"delta" if is_chunk else "message": message}

    def _logprobs(self, scored: Sequence[Scored], index: int) -> Json:
        tokens = [
            {**_token(entry.token, entry.logprob), "top_logprobs": [_token(*top) for top in entry.top]}
            for entry in scored
        ]
        return {"content": tokens}


def _token(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": logprob, "bytes": None if BROKEN in token else list(token.encode())}
