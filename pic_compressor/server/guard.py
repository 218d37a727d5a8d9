"""What every request passes first: its host, origin and key, the size of its body, and a place in the queue."""

import asyncio
import hmac
import socket
from collections import Counter
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal
from .settings import Settings
from .tenants import Tenant

BODY_SECONDS = 30  # of silence, after which an unfinished body gives its place up


class Guard:
    """ASGI middleware. It leaves the request's `Tenant` in `request.state.tenant`."""

    def __init__(self, app: ASGIApp, settings: Settings, tenants: Sequence[Tenant]) -> None:
        self.app, self.settings, self.tenants = app, settings, tenants
        self.posts: Counter[Tenant | None] = Counter()
        machine = [] if settings.is_loopback else [socket.gethostname()]
        self.names = {name.lower() for name in ("localhost", settings.host, *machine, *settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, has_begun, is_post = Headers(scope=scope), False, scope["method"] == "POST"
        tenant = scope.setdefault("state", {})["tenant"] = self._tenant(headers)

        async def counted(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                if tenant:
                    tenant.metrics.requests.labels(message["status"]).inc()
            await send(message)

        self.posts[tenant] += is_post
        try:
            self._check(scope, headers, tenant)
            await self.app(scope, self._limited(receive), counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = Refusal.of(error)
            if not has_begun:
                await refusal.response(scope["path"])(scope, receive, counted)
        finally:
            self.posts[tenant] -= is_post

    def _check(self, scope: Scope, headers: Headers, tenant: Tenant | None) -> None:
        host = headers.get("host", "")
        if not self._is_ours(host):
            raise Refusal(403, "This server does not answer to that Host. Name it in --allowed-hosts.", "invalid_host")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise Refusal(403, "Requests from other origins are refused.", "invalid_origin")
        if tenant is None and scope["path"] != "/health":
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        self._check_size(int(headers.get("content-length", 0)))
        # A key may use what the others leave, and its own share is always there for it.
        limit = self.settings.max_batch + self.settings.max_queue
        is_past_share = self.posts[tenant] > max(limit // len(self.tenants), 1)
        if scope["method"] == "POST" and is_past_share and self.posts.total() > limit:
            raise Refusal(429, f"The server holds its limit of {limit:,} requests. Try again shortly.", "queue_full")

    def _is_ours(self, host: str) -> bool:
        """A web page can point a name of its own at this machine, but not a number."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self.names or ip_address(name).is_loopback or not self.settings.is_loopback
        except ValueError:
            return False

    def _tenant(self, headers: Headers) -> Tenant | None:
        """OpenAI's clients send a bearer token, and Anthropic's an x-api-key."""
        if not self.settings.api_keys:
            return self.tenants[0]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in self.settings.api_keys]
            if any(matches):
                return self.tenants[matches.index(True)]
        return None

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
