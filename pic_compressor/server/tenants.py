"""What belongs to one API key, and how its requests become prompts."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..engine.contents import TAIL_TOKENS, ContentCache
from ..engine.prompts import Prompt, Prompter
from ..formats.images import load_image
from ..model.inputs.vision import Picture
from .errors import Refusal
from .library import Library, name_of
from .schemas import ChatRequest, CompletionRequest, ImagePart, ImageUrl, Message, Request, TextPart
from .settings import Settings

MAX_TOKEN_CHARACTERS = 16  # on average. Text beyond it is refused without the time that counting its tokens takes
QUERY_CHARACTERS = 8 * TAIL_TOKENS
MAX_IMAGES = 32
INLINE = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

Sources = list[dict[str, Any]] | None


@contextmanager
def refusing(code: str | None = None) -> Iterator[None]:
    """The model says what is wrong with an input by a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise Refusal(400, str(error), "context_length_exceeded" if "window holds" in str(error) else code) from None


@dataclass
class Tenant:
    prompter: Prompter
    settings: Settings
    cache: ContentCache
    library: Library

    def completion(self, request: CompletionRequest) -> tuple[list[Prompt], Sources]:
        if len(request.prompts) > self.settings.max_batch:
            raise Refusal(400, f"A request may hold {self.settings.max_batch} prompts.", "invalid_value", "prompt")
        self._check_size(sum(map(len, request.prompts)) // MAX_TOKEN_CHARACTERS)
        if not all(request.prompts):
            raise Refusal(400, "The prompt is empty.", "invalid_value", "prompt")
        with refusing():
            prompts = [
                self.prompter.text(own, self.cache, self._ratio(request)) if isinstance(own, str) else Prompt([own])
                for own in request.prompts
            ]
        self._check_size(sum(prompt.num_tokens for prompt in prompts))
        return prompts, None

    def chat(self, request: ChatRequest) -> tuple[list[Prompt], Sources]:
        """The prompt, and the sources that were put into it, or None if none were looked for."""
        messages, ratio = self._messages(request.messages), self._ratio(request)
        with refusing():
            prompt, sources = self.prompter.chat(messages, self.cache, ratio), None
        self._check_size(prompt.num_tokens)
        asked = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if asked and self._is_grounded(request):
            question = "\n".join(part for part in asked["content"] if isinstance(part, str))
            context, sources = self._retrieve(question[-QUERY_CHARACTERS:], ratio)
            asked["content"] = [*context, *asked["content"]]
            with refusing():
                prompt = self.prompter.chat(messages, self.cache, ratio)
        return [prompt], sources

    def _is_grounded(self, request: ChatRequest) -> bool:
        """By default, when there are documents to search and the request brings no file or image itself."""
        if request.grounded is not None:
            return request.grounded
        names_file = any(part.type != "text" for message in request.messages for part in message.content)
        return not names_file and len(self.library.store) > 0

    def _retrieve(self, question: str, ratio: float | None) -> tuple[list[Any], Sources]:
        if not question.strip():
            return [], []
        # The store's memories have its own ratio. For any other, its passages are content like the request's.
        context, found = self.library.store.retrieve(question, read=None if ratio is None else "text")
        sources = []
        for source in found:
            name = name_of(source.document_id)
            place = {own: getattr(source, own) for own in ("start", "end", "text", "score", "out_of_reach")}
            sources.append({"file_id": name["id"], "filename": name["filename"], **place})
        return context, sources

    def _messages(self, given: list[Message]) -> list[dict[str, Any]]:
        if sum(isinstance(part, ImagePart) for message in given for part in message.content) > MAX_IMAGES:
            raise Refusal(400, f"A request may hold {MAX_IMAGES} images.", "invalid_value", "messages")
        messages, characters = [], 0
        for message in given:
            own = message.model_dump(include={"name", "tool_calls", "tool_call_id"})
            characters += len(str(own)) if any(own.values()) else 0
            texts: list[Any] = []
            for part in message.content:
                if isinstance(part, ImagePart):
                    texts.append(self._picture(part.image_url))
                    continue
                texts.append(part.text if isinstance(part, TextPart) else self.library.text(part.file.file_id))
                characters += len(texts[-1]) + 1
                self._check_size(characters // MAX_TOKEN_CHARACTERS)
            role = "system" if message.role == "developer" else message.role
            messages.append({"role": role, "content": texts} | {name: value for name, value in own.items() if value})
        self._check_size(characters // MAX_TOKEN_CHARACTERS)
        return messages

    def _picture(self, given: ImageUrl) -> Picture:
        """Only inline data is read, so that no client can make the server open an address or a file."""
        if (vision := self.prompter.layout.vision) is None:
            raise Refusal(400, "This model takes no image_url parts.", "unsupported_parameter", "image_url")
        if not (start := INLINE.match(given.url)):
            raise Refusal(400, "An image must be inline, as data:image/...;base64,...", "invalid_value", "image_url")
        try:
            data = base64.b64decode(given.url[start.end() :])
        except ValueError:
            raise Refusal(400, "The image's data is not base64.", "invalid_value", "image_url") from None
        with refusing("invalid_value"):
            return vision.picture(load_image(io.BytesIO(data), "The image"), is_split=given.detail != "low")

    def _ratio(self, request: Request) -> float | None:
        return request.ratio or self.settings.ratio

    def _check_size(self, tokens: int) -> None:
        if tokens > (limit := self.settings.max_prompt_tokens):
            raise Refusal(400, f"The prompt is longer than the limit of {limit:,} tokens.", "context_length_exceeded")
