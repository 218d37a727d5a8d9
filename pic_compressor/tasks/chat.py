"""A conversation in a fixed number of positions: recent turns as text, older ones as memory."""

import json
import os
import threading
import time
import uuid
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import StoppingCriteriaList, TextIteratorStreamer

from ..model.decoder.fingerprint import same_decoder
from ..model.decoder.generation import greedy_unless_asked
from ..model.inputs.pixels import is_image
from ..model.inputs.segments import Tokens, check_ratio, count_slots
from ..model.memory.memory import Memory
from ..model.memory.tensor_file import read_tensors, write_tensors
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore, Source
from ..store.folders import is_store
from ..store.memory_store import NO_MATCH
from .grounding import Ground, Grounding
from .loops import before_loop
from .messages import PERSONAL, is_question, refers_back, wants_a_fact, wants_own_fact
from .recall import Recall

CHAT_VERSION = 1
DEFAULT_BUDGET = 2048
MIN_BUDGET = 128
# Shares of the budget. What they leave is for the system prompt, the new message and the reply.
MEMORY_SHARE = 1 / 2  # older turns and the document together
DOCUMENT_SHARE = 1 / 4
RECENT_SHARE = 1 / 8
FACT_TOKENS = 32
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class Chat:
    """The decoder never reads more than `budget` positions, reply included, however long the conversation grows.

    Args:
        model: the compressor, with the decoder that replies.
        system: the system prompt, which stays text.
        document: what the conversation is about. A text or a store is searched for each message, and a question on
            which it has nothing is declined. A PIL image is compressed.
        budget: by default 2,048, or the decoder's window if that is less.
        ratio: at which turns are first compressed. Once their share is full, the memory is compressed again.

    Attributes:
        messages: every turn, as text.
        memory: the first `folded` of them.
        sources: what was read of the document for the last reply.

    Example:
        >>> chat = Chat(model, system="Be brief.", document="The night ferry reaches Bergen at dawn.")
        >>> reply = chat.send("Where does the ferry go?")
        >>> chat.save("talk.chat")
    """

    def __init__(
        self,
        model: PicCompressorModel,
        system: str | None = None,
        document: str | Memory | MemoryStore | None = None,
        budget: int | None = None,
        ratio: float | None = None,
    ) -> None:
        self.model, self.system = model, system
        self.budget = min(DEFAULT_BUDGET, model.window) if budget is None else budget
        self.ratio = check_ratio(model.config.ratio if ratio is None else ratio)
        if not MIN_BUDGET <= self.budget <= model.window:
            raise ValueError(f"budget must be from {MIN_BUDGET} to the decoder's {model.window:,}, not {self.budget}.")
        self.document = document = model.compress(cast(Tokens, document), ratio) if is_image(document) else document
        self.messages: list[dict[str, str]] = []
        self.memory: Memory | None = None
        self.folded = 0
        self._document_room = 0 if document is None else int(DOCUMENT_SHARE * self.budget)
        self.sources: list[Source] = []
        self._grounding, self._recall = Grounding(model, document, self.ratio, self._document_room), Recall()
        self._begun = time.time_ns()
        self._versions: dict[Path, str] = {}  # of each file, as this chat last read or wrote it

    def add(self, message: str, reply: str) -> None:
        """Record an exchange that has taken place, and compress the turns that are no longer recent."""
        for text in (message, reply):
            self.model.layout.check_text(text)
        self.messages += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
        if self._recent_tokens(self.folded) > RECENT_SHARE * self.budget:
            # Well below the limit, so that turns are compressed in runs that give each other context.
            start = len(self.messages)
            while start > self.folded and self._recent_tokens(start - 2) <= RECENT_SHARE * self.budget / 3:
                start -= 2
            if start == len(self.messages) and self._recent_tokens(start - 2) <= RECENT_SHARE * self.budget:
                start -= 2
            self._fold(start)

    def _recent_tokens(self, start: int) -> int:
        return len(self.model.layout.turns(self.messages[start:]).ids)

    def _fold(self, end: int) -> None:
        """Turn the messages up to `end` into memory. Earlier ones are not read again."""
        if end > self.folded:
            turns, room = self.model.source_layout.turns(self.messages[self.folded : end]), self._memory_room
            (new,) = self.model.compressor.compress([turns], [min(count_slots(len(turns.ids), self.ratio, None), room)])
            joined = new if self.memory is None else self.memory + new
            self.memory, self.folded = self.model.compress(joined, slots=room), end

    @property
    def _memory_room(self) -> int:
        return int(MEMORY_SHARE * self.budget) - self._document_room

    def context(self, message: str, max_new_tokens: int | None = None) -> list[dict[str, Any]]:
        """The messages that the decoder reads to answer `message`, as `prepare_inputs` takes them."""
        return self._context(message, *self._consult(message), max_new_tokens)

    def _consult(self, message: str) -> tuple[Ground, list[int]]:
        """What the document has on `message`, and where the earlier exchanges that it asks about start."""
        self.model.layout.check_text(message)
        if not message.strip():
            raise ValueError("The message is empty.")
        ground, is_personal = self._grounding.find(message, self.messages), bool(PERSONAL.search(message))
        if not is_question(message) or refers_back(message):
            return ground, []
        told = self._recall.find(self.messages, message, told_only=True)
        if told and (is_personal or ground.is_lacking):  # "my" is the user's, whatever a document says of others
            return Ground(ground.context, ground.sources), told
        return ground, [] if self.document is not None else self._recall.find(self.messages, message, told_only=False)

    def _context(
        self, message: str, ground: Ground, recalled: list[int], max_new_tokens: int | None
    ) -> list[dict[str, Any]]:
        room = self.budget - self._new_tokens(max_new_tokens)
        about = [item for part in ground.context for item in (part, "\n\n")]
        # Other turns only mislead a small decoder on a question that the document answers, or the user's own words.
        is_found = bool(ground.sources) and is_question(message) and not refers_back(message)
        is_alone = self._is_told(message, recalled) if recalled else is_found
        for first in range(len(recalled) + 1):  # what does not fit is left to the memory
            turns = self._lay_out([*about, message], recalled[first:], is_alone)
            if (excess := self._positions(turns) - room) <= 0:
                return turns
        # A message too long to stand whole keeps its end, where the request usually is; the rest becomes memory.
        tokens = self.model.layout.tokenize(message)
        fits = len(tokens.ids) - excess
        if fits < 4:
            raise ValueError(
                f"The system prompt and the reply leave no room for a message in a budget of {self.budget:,}. "
                "Raise the budget, or lower max_new_tokens."
            )
        cut = tokens.starts[-(fits // 4)]
        head = [self.model.compress(message[:cut], slots=fits // 2)] if message[:cut].strip() else []
        return self._lay_out([*about, *head, message[cut:]], [], is_alone)

    def _is_told(self, message: str, recalled: list[int]) -> bool:
        """Whether `message` asks for a fact that the user has stated in the `recalled` exchanges."""
        is_stated = not any(is_question(self.messages[at]["content"]) for at in recalled)
        return bool(recalled) and is_stated and wants_own_fact(message)

    def _new_tokens(self, given: int | None) -> int:
        if given is not None and given < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {given}.")
        return given or int(RECENT_SHARE * self.budget)

    def _lay_out(self, content: list[str | Memory], recalled: list[int], is_alone: bool) -> list[dict[str, Any]]:
        """Exchanges recalled from the memory stand before the recent ones, which they must not displace."""
        again = [message for at in recalled if is_alone or at < self.folded for message in self.messages[at : at + 2]]
        earlier = again if is_alone else again + self.messages[self.folded :]
        turns: list[dict[str, Any]] = [*earlier, {"role": "user", "content": content}]
        if self.memory is not None and not is_alone:  # it holds whole turns, and ends where a user starts to speak
            turns[0] = {"role": "user", "content": [self.memory, turns[0]["content"]]}
        return [*([{"role": "system", "content": self.system}] if self.system else []), *turns]

    def _positions(self, messages: list[dict[str, Any]]) -> int:
        return sum(map(len, self.model.layout.chat(messages, add_generation_prompt=True)))

    def _generate(self, message: str, max_new_tokens: int | None, options: dict[str, Any]) -> tuple[str, list[Source]]:
        (ground, recalled), limit = self._consult(message), self._new_tokens(max_new_tokens)
        if ground.is_lacking:
            return NO_MATCH, []
        if options.get("temperature") != 0 and any(map(options.get, SAMPLING_OPTIONS)):
            options = {"do_sample": True, **options}
        options = greedy_unless_asked(self.model.generation_config, options)
        turns = self._context(message, ground, recalled, max_new_tokens)
        # The task prompt finds a fact more often than a free reply does, but it follows no system prompt.
        told = [self.messages[at]["content"] for at in recalled] if self._is_told(message, recalled) else []
        read = Ground([*ground.context, *told])
        is_fact = read.context and wants_a_fact(message) and (told or not recalled) and not self.system
        if is_fact and self._asked_positions(message, read) + limit <= self.budget:
            ending = self._ending(0, options)
            reply = self.model.ask(message, read.context, min(limit, FACT_TOKENS), focus=False, **ending)
        else:
            inputs = self.model.prepare_inputs(turns)
            width = inputs["input_ids"].shape[1]
            output = self.model.generate(**inputs, max_new_tokens=limit, **self._ending(width, options))
            reply = self.model.layout.text(output[0, width:].tolist())
        return before_loop(reply)[0].strip(), ground.sources

    def _asked_positions(self, message: str, ground: Ground) -> int:
        return sum(map(len, self.model.layout.context(ground.context))) + self.model.question_tree([message]).height

    def _ending(self, width: int, options: dict[str, Any]) -> dict[str, Any]:
        """`options`, with an end to a reply that loops. It starts after `width` tokens."""

        def loops(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            texts = map(self.model.layout.text, ids[:, width:].tolist())
            return torch.tensor([before_loop(text)[1] for text in texts], device=ids.device)

        return options | {"stopping_criteria": StoppingCriteriaList([*options.get("stopping_criteria", ()), loops])}

    def send(self, message: str, max_new_tokens: int | None = None, **options: Any) -> str:
        """Reply to `message`, and record the exchange. `sources` then names what was read of the document.

        Args:
            max_new_tokens: the longest reply; by default an eighth of the budget.
            options: go to `generate`. The reply is greedy unless they say otherwise, as `temperature=0.7` does.

        Example:
            >>> chat.send("My dog is called Pepper.", max_new_tokens=12)
        """
        reply, self.sources = self._generate(message, max_new_tokens, options)
        self.add(message, reply)
        return reply

    def stream(self, message: str, max_new_tokens: int | None = None, **options: Any) -> Generator[str, None, None]:
        """`send`, a piece at a time. An exchange that is broken off is not recorded.

        Example:
            >>> for piece in chat.stream("What is my dog called?"):
            ...     print(piece, end="")
        """
        pieces = TextIteratorStreamer(self.model.tokenizer, skip_prompt=True, skip_special_tokens=True)
        stop = threading.Event()
        criteria = [*options.pop("stopping_criteria", ()), lambda *args, **kwargs: stop.is_set()]
        options.update(streamer=pieces, stopping_criteria=StoppingCriteriaList(criteria))
        with ThreadPoolExecutor(1) as worker:
            result, written, sent = worker.submit(self._generate, message, max_new_tokens, options), "", ""
            result.add_done_callback(lambda _: pieces.text_queue.put(pieces.stop_signal))  # after an error too
            try:
                for piece in pieces:
                    written += piece
                    if new := before_loop(written, is_whole=False)[0].lstrip()[len(sent) :]:
                        sent += new
                        yield new
            finally:
                stop.set()
        reply, sources = result.result()
        if rest := reply[len(sent) :]:
            yield rest
        self.sources = sources
        self.add(message, reply)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole conversation, with its memory and document. Of a store, only its path is kept.

        Raises:
            ValueError: if `path` is no saved chat, or another chat has saved turns there that this one lacks.
        """
        if isinstance(self.document, MemoryStore) and self.document.path is None:
            raise ValueError("A chat about a temporary store cannot be saved. Give the store a folder.")
        state = {name: getattr(self, name) for name in ("system", "budget", "ratio", "messages", "folded")}
        state |= {"fingerprint": self.model.fingerprint, "carrier": self.model.config.carrier}
        tensors: dict[str, torch.Tensor] = {}
        for role in ("memory", "document"):
            if isinstance(part := getattr(self, role), Memory):
                state[role] = {"facts": [part.num_tokens, part.decoder_name, part.fingerprint]}
                tensors |= {f"{role}.{name}": tensor for name, tensor in part.tensors().items()}
            else:
                state[role] = {"store": os.path.realpath(str(part.path))} if isinstance(part, MemoryStore) else part
        tensors["state"] = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
        facts = {"id": uuid.uuid4().hex, "saved": str(time.time_ns())}
        write_tensors(path, "chat", CHAT_VERSION, (tensors, facts), check=lambda: self._check_turns(Path(path)))
        self._versions[Path(path).resolve()] = facts["id"]

    def _check_turns(self, path: Path) -> None:
        """A chat from before this one began is replaced on purpose. One that has been saved since is somebody's."""
        try:
            with safe_open(path, "pt") as file:
                facts = file.metadata()
                messages = json.loads(file.get_tensor("state").numpy().tobytes())["messages"]
        except (FileNotFoundError, SafetensorError):  # missing, empty or cut short
            return
        known = self._versions.get(path.resolve())
        is_foreign = int(facts.get("saved", 0)) > self._begun if known is None else known != facts.get("id", "")
        if is_foreign and messages != self.messages[: len(messages)]:
            raise ValueError(f"Another chat has saved turns in {path} that this one lacks. Save this one elsewhere.")

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: PicCompressorModel) -> "Chat":
        """Resume the conversation in `path`. For another decoder or carrier, its turns are compressed again.

        Example:
            >>> chat = Chat.load("talk.chat", model)
        """
        tensors, facts = read_tensors(path, "chat", CHAT_VERSION)
        state = json.loads(tensors["state"].numpy().tobytes())

        def restore(role: str) -> Any:
            if not isinstance(saved := state[role], dict):
                return saved
            if "facts" in saved:
                own = {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(role)}
                return Memory.from_tensors(own, *saved["facts"]).to(model.device)
            if not is_store(saved["store"]):
                raise ValueError(f"{path} is a chat about the store {saved['store']}, which is no longer there.")
            return MemoryStore(saved["store"], model)

        chat = cls(model, state["system"], restore("document"), min(state["budget"], model.window), state["ratio"])
        chat._versions[Path(path).resolve()] = facts.get("id", "")
        same = same_decoder(state["fingerprint"], model.fingerprint) and state["carrier"] == model.config.carrier
        if same:
            chat.messages, chat.memory, chat.folded = state["messages"], restore("memory"), state["folded"]
        else:
            for message, reply in zip(state["messages"][::2], state["messages"][1::2], strict=True):
                chat.add(message["content"], reply["content"])
        return chat
