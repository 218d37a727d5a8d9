"""The servers of one engine, and which of them a request goes to."""

import hashlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ...model.modeling_pic import PicCompressorModel
from .connection import TIMEOUT_SECONDS, Connection, EngineError
from .llama_cpp import LlamaCpp
from .replica import Replica
from .trial import Trial
from .vllm import Vllm

ENGINES: dict[str, type[Replica]] = {"llama.cpp": LlamaCpp, "vllm": Vllm}
REST_SECONDS = 30  # after a failure, for which a replica is the last choice

logger = logging.getLogger(__name__)


class Fleet:
    """Without `urls`, it is one server at that engine's usual address."""

    def __init__(
        self,
        model: PicCompressorModel,
        engine: str,
        urls: Sequence[str],
        folder: Path,
        key: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        kind, trial = ENGINES[engine], Trial(model.reader)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        connections = (Connection(url, key, timeout) for url in urls or [kind.default_url])
        by_url = {connection.url: connection for connection in connections}
        self.replicas = [kind(model, trial, connection, folder) for connection in by_url.values()]
        self.computing = threading.Lock()  # held for each slice of our own work, which takes all the cores
        self._rests_until: dict[Replica, float] = {}

    def ranked(self, topic: str) -> list[Replica]:
        """By rendezvous hashing: a topic always gets the same order, and only a lost replica's topics move."""
        now = time.monotonic()

        def rank(replica: Replica) -> tuple[bool, bytes]:
            return now < self._rests_until.get(replica, now), hashlib.sha256(f"{replica.url} {topic}".encode()).digest()

        return sorted(self.replicas, key=rank)

    def report(self, replica: Replica, error: EngineError) -> None:
        logger.warning("The engine at %s %s.", error.url, error.reason)
        self._rests_until[replica] = time.monotonic() + REST_SECONDS

    def connect(self) -> None:
        """Try each replica now, so that the log tells of a mistake before the first request does."""
        for replica in self.replicas:
            try:
                replica.connect()
            except EngineError as error:
                self.report(replica, error)
