"""llama.cpp's `llama-server`, which restores a prefix into one of its slots from a file."""

import hashlib
import math
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from ...model.hub.saving import replacing
from .cells import Cells
from .connection import EngineError, ErrorResponse, Json
from .replica import MemoryNotLoaded, Prefix, Replica, Request, Step, likeliest
from .slot_file import SlotFormat, UnknownSlot, read_header, read_slot
from .slots import Slot, Slots

MARK_TOKENS = 6
REPLY_TOKENS = 512  # that are set aside in a shared cache for a reply that may be longer
RANDOM_SEED = 2**32 - 1
SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]  # in transformers' order
NO_FOLDER = "Start llama-server with --slot-save-path, and give the same folder as --engine-folder"


class LlamaCpp(Replica):
    program, default_url = "llama-server", "http://127.0.0.1:8080"
    request_paths = ("/slots/0?action=restore", "/completion")
    _format: SlotFormat

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slots, self._launching = Slots(), threading.Lock()
        self._clears_idle_slots = False  # at the start of each request, as a server does whose slots share one cache

    def write(self, path: Path, cells: Cells) -> Prefix:
        prefix = Prefix(path, len(cells))
        with replacing(path, "a slot", Path.is_file) as draft, draft.open("wb") as file:
            self._format.write(file, self._placeholders(prefix), cells)
        return prefix

    def open(self, path: Path) -> Prefix:
        with path.open("rb") as file:
            return Prefix(path, read_header(file)[1])

    def body(self, request: Request) -> Json:
        """The server ignores `filename` and `expected_cache_n` here, by which the same body restores the slot."""
        sampling, prefix = request.sampling, request.prefix
        body: Json = {"filename": prefix.path.name, "expected_cache_n": prefix.length} if prefix else {}
        return body | {
            "id_slot": 0,
            "cache_prompt": True,
            "n_predict": sampling.max_tokens,
            "samplers": SAMPLERS,
            "temperature": 0 if sampling.is_greedy else sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "min_p": sampling.min_p or 0,
            "seed": RANDOM_SEED if sampling.seed is None else sampling.seed % RANDOM_SEED,
            "repeat_penalty": sampling.repetition_penalty or 1,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "presence_penalty": sampling.presence_penalty or 0,
            "logit_bias": list(sampling.logit_bias.items()),
            "n_probs": 0 if sampling.top_logprobs is None else max(sampling.top_logprobs, 1),
            **({} if request.schema is None else {"json_schema": request.schema}),
            "prompt": [*(self._placeholders(prefix) if prefix else ()), *request.ids],
        }

    def _placeholders(self, prefix: Prefix) -> list[int]:
        """The server knows a slot by its tokens alone. So the first spell the file's name, and no other slot fits."""
        digest, size = hashlib.sha256(prefix.path.name.encode()).digest(), len(self.model.tokenizer)
        mark = [int.from_bytes(digest[4 * at : 4 * at + 4]) % size for at in range(MARK_TOKENS)]
        return [*mark, *[self.model.layout.sink[0]] * prefix.length][: prefix.length]

    def _steps(self, request: Request) -> Generator[Step]:
        wanted = request.prefix.path.name if request.prefix else request.topic
        positions = request.positions + min(request.sampling.max_tokens or 0, REPLY_TOKENS)
        with self._lease(wanted, positions) as slot:
            events, first = self._launch(slot, wanted, request)
            with closing(events):
                written = 0
                for event in chain([first], events):
                    cached, count = self._cached_tokens(event, request.prefix), event["tokens_predicted"] - written
                    if event["stop"]:
                        reason = "length" if event["stop_type"] == "limit" else "stop"
                        yield Step(count=count, cached=cached, finish_reason=reason)
                        return
                    if "prompt_progress" not in event:
                        written += count
                        yield self._step(event, count, cached, request)

    def _launch(self, slot: Slot, wanted: str, request: Request) -> tuple[Generator[Json], Json]:
        """Start the request in `slot`. Its first event tells, before any token is read, what the slot held."""
        with ExitStack() as stack:
            if self._clears_idle_slots:  # another request would clear this slot between its restoring and its start
                stack.enter_context(self._holding(self._launching))
                self._slots.forget(but=slot)
            is_loaded, may_reuse = slot.holds == wanted, bool(request.prefix) or slot.tenant == request.tenant
            # A slot that has read placeholders as text would pass the next check, so it is trusted only after this one.
            slot.tenant = slot.holds = None
            if request.prefix and not is_loaded:
                self._restore(slot, request.prefix)
            options = {"id_slot": slot.number, "cache_prompt": may_reuse}
            reports = {"timings_per_token": True, "return_progress": True}
            events = self.connection.events("/completion", self.body(request) | options | reports)
            try:
                self._cached_tokens(first := next(events), request.prefix)
            except MemoryNotLoaded:
                events.close()
                raise
            slot.tenant, slot.holds = request.tenant, wanted
            return events, first

    def _cached_tokens(self, event: Json, prefix: Prefix | None) -> int:
        """Of the text after the prefix. Where the slot was lost, the server would invent an answer, and not fail."""
        cached = event["prompt_progress"]["cache"] if "prompt_progress" in event else event["timings"]["cache_n"]
        if prefix and cached < prefix.length:
            raise MemoryNotLoaded(self.url, "lost the memory from its slot. Let no other client use that server")
        return cached - (prefix.length if prefix else 0)

    def _step(self, event: Json, count: int, cached: int, request: Request) -> Step:
        """Of tokens that make up one character, the server sends the text, and only the last one's id."""
        ids = event["tokens"] if count == 1 else self.model.layout.ids(event["content"])
        if request.sampling.top_logprobs is None:
            return Step(ids, count, cached=cached)
        (scores,) = event["completion_probabilities"]
        top = {entry["id"]: entry["logprob"] for entry in scores["top_logprobs"]}
        return Step(ids, count, scores["logprob"], likeliest(top, request.sampling.top_logprobs), cached)

    @contextmanager
    def _lease(self, wanted: str | None, positions: int) -> Iterator[Slot]:
        with ExitStack() as stack:
            try:
                slot = stack.enter_context(self._slots.lease(wanted, positions, self.connection.timeout))
            except TimeoutError:
                raise self._too_busy() from None
            yield slot

    def _restore(self, slot: Slot, prefix: Prefix) -> None:
        try:
            self._act(slot, "restore", prefix.path.name)
        except ErrorResponse as error:
            for other in list(self._slots.idle):  # for the next try, as idle slots may fill a cache that all share
                other.holds = None
                self._act(other, "erase", "")
            reason = "could not restore the memory. If its slots share one cache, that may be full: set --parallel"
            raise MemoryNotLoaded(self.url, reason, error.message) from error

    def _act(self, slot: Slot, action: str, name: str) -> Json:
        return self.connection.post(f"/slots/{slot.number}?action={action}", {"filename": name})

    def _describe(self) -> Json:
        properties = self.connection.get("/props")
        names = ("model_path", "build_info", "total_slots", "media_marker")  # the last is drawn anew at each start
        return {"window": properties["default_generation_settings"]["n_ctx"]} | {n: properties.get(n) for n in names}

    def _prepare(self, description: Json) -> None:
        self.window = min(self.model.window, description["window"])
        if len(self._slots.all) != description["total_slots"]:
            self._slots = Slots(description["total_slots"])
        path = self.folder / f"pic-probe-{hashlib.sha256(self.url.encode()).hexdigest()[:16]}.slot"
        try:
            self._save_probe(path.name)
            with path.open("rb") as file:
                saved_format, saved_keys = read_slot(file)
        except FileNotFoundError:
            raise EngineError(self.url, f"saves its slots in another folder. {NO_FOLDER}") from None
        except UnknownSlot as error:
            raise EngineError(self.url, str(error)) from None
        finally:
            path.unlink(missing_ok=True)
        if (slot_format := saved_format.matching(saved_keys, self.trial.cells)) is None:
            raise self._other_decoder()
        self._format = slot_format
        self._slots.capacity = description["window"] if slot_format.streams == 1 else math.inf
        self.suffix = f"-{hashlib.sha256(repr(slot_format).encode()).hexdigest()[:8]}.slot"

    def _save_probe(self, name: str) -> None:
        """Have the server read the trial's prefix in up to two slots and save them, the last one over the first."""
        with ExitStack() as stack:
            slots = [stack.enter_context(self._lease(None, 0)) for _ in self._slots.all[:2]]
            stack.enter_context(self._holding(self._launching))
            self._slots.forget()
            try:
                for slot in slots:
                    body = {"prompt": self.trial.prefix, "n_predict": 1, "id_slot": slot.number, "cache_prompt": False}
                    self.connection.post("/completion", body)
                saved = [self._act(slot, "save", name)["n_saved"] for slot in slots]
            except ErrorResponse as error:
                if error.status == 501:
                    raise EngineError(self.url, f"cannot save slots. {NO_FOLDER}", error.message) from error
                raise self._other_decoder() if error.status == 400 else error from None
        self._clears_idle_slots = not saved[0]
