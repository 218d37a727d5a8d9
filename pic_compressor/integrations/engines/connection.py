"""Requests to an engine's server, and the ways in which they fail."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

TIMEOUT_SECONDS = 120
CONNECT_SECONDS = 5
MESSAGE_CHARACTERS = 300

Json = dict[str, Any]


class EngineError(OSError):
    """The engine is down, or is not what it should be.

    `reason` goes on from "The engine", and holds no user's text. `detail`, the engine's own message, may hold some.
    """

    def __init__(self, url: str, reason: str, detail: str = "") -> None:
        self.url, self.reason = url, reason
        self.detail = f" It says: {detail[:MESSAGE_CHARACTERS]}" if detail else ""
        super().__init__(f"The engine at {url} {reason}.{self.detail}")


class EngineTimeout(EngineError):
    pass


class ErrorResponse(EngineError):
    """The engine answered with an error's `status`."""

    def __init__(self, url: str, status: int, message: str) -> None:
        hint = ". Give its key as --engine-key" if status == 401 else ""
        super().__init__(url, f"answered with status {status}{hint}", message)
        self.status, self.message = status, message


class Connection:
    """`timeout` is the longest silence, in seconds. Threads may share it."""

    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        self.url, self.timeout = check_url(url).rstrip("/").removesuffix("/v1"), timeout
        self._client = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=httpx2.Timeout(timeout, connect=CONNECT_SECONDS),
            # llama-server closes a connection after a stream, unannounced.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # or prompts would go through whichever proxy the environment names
        )

    def get(self, path: str) -> Json:
        with self._response("GET", path) as response:
            return json.loads(response.read())

    def post(self, path: str, body: Json) -> Json:
        with self._response("POST", path, body) as response:
            return json.loads(response.read())

    def events(self, path: str, body: Json) -> Generator[Json]:
        """The server-sent events of a reply. The caller stops at the last, so running out of them is an error."""
        with self._response("POST", path, body | {"stream": True}) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                if "error" in (data := json.loads(event.data)):
                    raise ErrorResponse(self.url, data["error"]["code"], data["error"]["message"])
                yield data
        raise EngineError(self.url, "broke its reply off")

    @contextmanager
    def expecting(self, program: str) -> Iterator[None]:
        """Within, an answer that lacks a field comes from another program."""
        try:
            yield
        except (LookupError, TypeError, json.JSONDecodeError) as error:
            raise EngineError(self.url, f"does not answer as {program} does") from error

    @contextmanager
    def _response(self, method: str, path: str, body: Json | None = None) -> Iterator[httpx2.Response]:
        try:
            with self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    raise ErrorResponse(self.url, response.status_code, _message(response.read()))
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise EngineError(self.url, "cannot be reached") from error
        except httpx2.TimeoutException as error:
            raise EngineTimeout(self.url, f"was silent for {self.timeout:g} seconds") from error
        except httpx2.HTTPError as error:
            raise EngineError(self.url, "broke its reply off") from error


def check_url(url: str) -> str:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.userinfo:  # which messages would show
        raise ValueError("An engine's URL may hold no password. Give its key as --engine-key.")
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8080.")
    return url


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return ""
