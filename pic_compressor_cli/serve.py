"""`pic-compressor serve`"""

import os

from pic_compressor.server import Settings, serve

from .index import parse_size
from .inputs import load_model
from .options import ServeOptions

SHARED = ("host", "port", "allowed_hosts", "store", "ratio", "max_batch", "max_queue", "max_prompt_tokens")


def run(options: ServeOptions) -> None:
    settings = Settings(
        **{name: getattr(options, name) for name in SHARED},
        api_keys=list(dict.fromkeys(options.api_key or os.environ.get("PIC_API_KEY", "").split())),
        cache_bytes=parse_size(options.cache_size, "--cache_size"),
        max_body_bytes=parse_size(options.max_body, "--max_body"),
        drain_seconds=options.drain_seconds,
    )
    serve(load_model(options), settings)
