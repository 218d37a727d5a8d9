"""One running server of another engine."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.grammars import Schema
from ...engine.sampling import Sampling
from ...model.modeling_pic import PicCompressorModel
from .cells import Cells
from .connection import Connection, EngineError, EngineTimeout, ErrorResponse, Json
from .trial import TOP_TOKENS, Trial

FORCING_BIAS = 100


class MemoryNotLoaded(EngineError):
    """The engine has not loaded a prefix, or has lost it. Nothing of its reply is used."""


class RequestRefused(ValueError):
    """The engine is well, and will not do what the request asks."""


@dataclass(frozen=True)
class Prefix:
    """A file in the engine's folder that holds the cells of a prompt's first `length` positions."""

    path: Path
    length: int


@dataclass(frozen=True)
class Request:
    """For one reply.

    Attributes:
        ids: the text that follows the `prefix`.
        tenant: whose request it is. What the engine caches for one tenant is not used for another.
        topic: the same for requests that are likely to begin alike.
    """

    prefix: Prefix | None
    ids: list[int]
    sampling: Sampling
    tenant: str
    topic: str = ""
    schema: Schema | None = None

    @property
    def positions(self) -> int:
        return len(self.ids) + (self.prefix.length if self.prefix else 0)


@dataclass(frozen=True)
class Step:
    """What the engine adds to a reply. Its last step has a `finish_reason`.

    Attributes:
        ids: mostly one token. Several spell one character, for which the engine took `count` tokens.
        logprob, top: of the last of them, where the request asks.
        cached: how many of the request's `ids` the engine did not read again, as far as it tells.
    """

    ids: Sequence[int] = ()
    count: int = 0
    logprob: float = 0.0
    top: Mapping[int, float] = field(default_factory=dict)
    cached: int = 0
    finish_reason: str | None = None


class Replica(ABC):
    """`folder` is the one that the engine loads prefixes from. `window` and `suffix` are known after `connect`."""

    program: str
    default_url: str
    request_paths: Sequence[str]  # to which a `body` is posted, in turn
    suffix: str  # of its files, which differs wherever their format does

    def __init__(self, model: PicCompressorModel, trial: Trial, connection: Connection, folder: Path) -> None:
        self.model, self.trial, self.connection, self.folder = model, trial, connection, folder
        self.url, self.window = connection.url, model.window
        self._checked: object = None
        self._checking = threading.Lock()

    @abstractmethod
    def write(self, path: Path, cells: Cells) -> Prefix:
        """Write a file in the folder. It appears there only once it is whole."""

    @abstractmethod
    def open(self, path: Path) -> Prefix:
        """Raises `OSError` or `ValueError` if the file is missing or damaged."""

    @abstractmethod
    def body(self, request: Request) -> Json:
        """What is sent to the engine for a reply."""

    @abstractmethod
    def _steps(self, request: Request) -> Generator[Step]: ...

    @abstractmethod
    def _describe(self) -> Any:
        """What the server says of itself. When that changes, it has been started anew."""

    @abstractmethod
    def _prepare(self, description: Any) -> None:
        """Learn its window, and how its files are laid out."""

    def connect(self) -> None:
        """Raise `EngineError` unless the server is up and runs our decoder. Each server is tried only once."""
        with self.connection.expecting(self.program):
            description = self._describe()
            with self._holding(self._checking):
                if description != self._checked:
                    self._checked = None
                    self._prepare(description)
                    self._run_trial()
                    self._checked = description

    def distrust(self) -> None:
        """Have the next `connect` try the server again."""
        self._checked = None

    def generate(self, request: Request) -> Generator[Step]:
        """Raises `MemoryNotLoaded` before the first step, or never. Closing it early stops the engine."""
        try:
            with self.connection.expecting(self.program):
                yield from self._steps(request)
        except ErrorResponse as error:
            if error.status in (400, 422):
                raise RequestRefused(f"The engine refuses the request.{error.detail}") from error
            raise

    def _other_decoder(self) -> EngineError:
        name = Path(self.model.decoder_name).name
        return EngineError(self.url, f"runs another model than {name}, so it cannot read that model's memories")

    @contextmanager
    def _holding(self, lock: threading.Lock) -> Iterator[None]:
        """For a lock that is held while the engine works, so that requests do not wait out a stuck one in turn."""
        if not lock.acquire(timeout=self.connection.timeout):
            raise self._too_busy()
        try:
            yield
        finally:
            lock.release()

    def _too_busy(self) -> EngineTimeout:
        return EngineTimeout(self.url, f"had no room for the request for {self.connection.timeout:g} seconds")

    def _run_trial(self) -> None:
        prefix = self.write(self.folder / f"pic-trial-{secrets.token_hex(16)}{self.suffix}", self.trial.cells)
        try:
            if not self.trial.is_passed(partial(self._predict, prefix)):
                raise self._other_decoder()
        except RequestRefused as error:  # as for tokens that its vocabulary lacks
            raise EngineError(self.url, "refuses a trial prompt for our decoder", str(error.__cause__)) from error
        finally:
            prefix.path.unlink(missing_ok=True)

    def _predict(self, prefix: Prefix, ids: list[int], following: int) -> Mapping[int, float]:
        """The token is forced, as llama-server tells nothing of one that is only a part of a character."""
        sampling = Sampling(max_tokens=1, top_logprobs=TOP_TOKENS, logit_bias={following: FORCING_BIAS})
        with closing(self.generate(Request(prefix, ids, sampling, tenant="trial"))) as steps:
            return list(steps)[0].top


def likeliest(top: Mapping[int, float], count: int | None) -> dict[int, float]:
    return dict(sorted(top.items(), key=lambda entry: -entry[1])[: count or 0])
