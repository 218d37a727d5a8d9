"""Listens, and drains when it is told to stop."""

import signal
import socket
import sys

import uvicorn

from ..model.modeling_pic import PicCompressorModel
from .app import create_app
from .keys import key_file
from .settings import Settings


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each token would wait to fill a packet
    return listener


def make_server(model: PicCompressorModel, settings: Settings) -> uvicorn.Server:
    """It keeps no access log, since a URL can hold a user's text."""
    app, drain = create_app(model, settings), settings.drain_seconds
    for number, tenant in enumerate(app.state.tenants, 1):
        if (store := tenant.library.store).path:
            whose = f"Key {number} has" if settings.api_keys else "Answering from"
            print(f"{whose} {len(store):,} documents in {store.path}", file=sys.stderr)
    if settings.store and not settings.api_keys:
        shown = f": {app.state.settings.api_keys[0]}" if sys.stderr.isatty() else ""  # and so not in a log
        print(f"A store needs an API key. This one's is in {key_file(settings.store)}{shown}", file=sys.stderr)
    if settings.engine:
        print(f"{settings.engine} decodes. Memories are kept for it in {settings.engine_folder}", file=sys.stderr)
    options = {"access_log": False, "log_level": "warning", "ws": "none", "server_header": False}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=drain, **options))  # type: ignore[arg-type]


def serve(model: PicCompressorModel, settings: Settings | None = None) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests that have begun. Call it from the main thread.

    Args:
        model: the compressor, with the decoder that replies.
        settings: the address, keys, a store and limits. Port 0 takes a free one.

    Example:
        >>> serve(model, Settings(port=8000))
    """
    settings = settings or Settings()
    with listen(settings) as listener:
        server = make_server(model, settings)
        # uvicorn raises the signal again once it has drained, and a drained server has not failed.
        previous = signal.signal(signal.SIGTERM, server.handle_exit)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"Serving at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        try:
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
