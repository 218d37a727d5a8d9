"""What every request passes first: its host, origin and key, the size of its body, and a place in the queue."""

import asyncio
import hmac
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal
from .metrics import Metrics
from .settings import Settings

BODY_SECONDS = 30  # of silence, after which an unfinished body gives its place up


class Guard:
    """ASGI middleware. It leaves the number of the request's key in `request.state.tenant`."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app, self.settings, self.metrics, self.posts = app, settings, metrics, 0
        own = [] if settings.is_loopback else [socket.gethostname()]
        self.names = {name.lower() for name in ("localhost", settings.host, *own, *settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_begun, is_post = False, scope["method"] == "POST"

        async def counted(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                self.metrics.requests.labels(message["status"]).inc()
            await send(message)

        self.posts += is_post
        try:
            self._check(scope, Headers(scope=scope))
            await self.app(scope, self._limited(receive), counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else Refusal.unexpected(error)
            if not has_begun:
                await refusal.response()(scope, receive, counted)
        finally:
            self.posts -= is_post

    def _check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "")
        if not self._is_ours(host):
            raise Refusal(403, "This server does not answer to that Host. Name it in --allowed-hosts.", "invalid_host")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise Refusal(403, "Requests from other origins are refused.", "invalid_origin")
        if scope["path"] != "/health":
            scope.setdefault("state", {})["tenant"] = self._tenant(headers.get("authorization", ""))
        self._check_size(int(headers.get("content-length", 0)))
        if scope["method"] == "POST" and self.posts > (limit := self.settings.max_batch + self.settings.max_queue):
            raise Refusal(429, f"The server holds its limit of {limit:,} requests. Try again shortly.", "queue_full")

    def _is_ours(self, host: str) -> bool:
        """A web page can point a name of its own at this machine, but not a number."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self.names or ip_address(name).is_loopback or not self.settings.is_loopback
        except ValueError:
            return False

    def _tenant(self, authorization: str) -> int:
        if not self.settings.api_keys:
            return 0
        scheme, _, given = authorization.partition(" ")
        matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in self.settings.api_keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        return matches.index(True)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.settings.max_body_bytes):
            raise Refusal(413, f"The body is larger than the limit of {limit:,.0f} bytes.", "request_too_large")

    def _limited(self, receive: Receive) -> Receive:
        """A chunked body states no length, so it is counted as it comes."""
        size, is_whole = 0, False

        async def limited() -> Message:
            nonlocal size, is_whole
            try:
                async with asyncio.timeout(None if is_whole else BODY_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, f"No more of the body came for {BODY_SECONDS} seconds.") from None
            size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
            self._check_size(size)
            return message

        return limited
