"""The options of `serve`."""

from dataclasses import dataclass

from .common import ModelOptions, option


@dataclass(kw_only=True)
class ServeOptions(ModelOptions):
    """Serve OpenAI's and Anthropic's APIs. What was read is cached, and old turns are compressed when room runs out.

    SIGTERM or Ctrl-C stops it, after the requests that have begun.
    """

    ratio: float | None = option(
        "compress all long content so, for requests that give none (default: only to make room)"
    )
    store: str | None = option(
        "a store's folder, which keeps uploaded files and grounds replies; it gets a key if none is given "
        "(default: in memory)"
    )
    host: str = option("the address to listen on; any but loopback needs a key", "127.0.0.1")
    port: int = option("0 takes a free one", 8000)
    api_key: tuple[str, ...] = option(
        "keys, each with its own cache and files; or set PIC_API_KEY", (), action="extend"
    )
    allowed_hosts: tuple[str, ...] = option("further names by which clients or a proxy reach the server", ())
    cache_size: str = option("for cached text and memories, shared out evenly among the keys", "1GB")
    max_batch: int = option("replies that are written at once", 16)
    max_queue: int = option("further requests that may wait", 64)
    max_body: str = option("the largest request or upload", "20MB")
    max_prompt_tokens: int = option("the longest prompt, before compression", 131072)
    drain_seconds: int = option("how long begun requests may take once the server is told to stop", 60)
