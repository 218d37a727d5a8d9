"""The responses that a later request can name as its `previous_response_id`."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from .errors import Refusal

HISTORY_BYTES = 32 * 10**6  # of JSON, for each key


@dataclass(frozen=True)
class Stored:
    """A response, and every item up to its end. Later responses share those, and each counts their bytes."""

    response: dict[str, Any]
    items: list[Any]
    item_bytes: int
    nbytes: int


class History:
    """One key's latest responses, in memory."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._nbytes, self._lock = 0, threading.Lock()

    def get(self, id: str, param: str = "response_id") -> Stored:
        with self._lock:
            if id not in self._stored:
                message = "There is no response of that id. Only the latest are kept, and only while the server runs."
                raise Refusal(404, message, "previous_response_not_found", param)
            self._stored.move_to_end(id)
            return self._stored[id]

    def add(self, stored: Stored) -> None:
        with self._lock:
            self._stored[stored.response["id"]] = stored
            self._nbytes += stored.nbytes
            while self._nbytes > HISTORY_BYTES and len(self._stored) > 1:
                self._nbytes -= self._stored.popitem(last=False)[1].nbytes

    def remove(self, id: str) -> None:
        self.get(id)
        with self._lock:
            self._nbytes -= stored.nbytes if (stored := self._stored.pop(id, None)) else 0
