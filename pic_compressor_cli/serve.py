"""`pic-compressor serve`"""

import os

from pic_compressor.server import Settings, serve

from .index import parse_size
from .inputs import load_model
from .options import ServeOptions

SHARED = ("host", "port", "allowed_hosts", "store", "ratio", "max_batch", "max_queue", "max_prompt_tokens")
ENGINE_SHARED = ("engine", "engine_folder", "engine_key", "engine_timeout")


def run(options: ServeOptions) -> None:
    settings = Settings(
        **{name: getattr(options, name) for name in (*SHARED, *ENGINE_SHARED)},
        api_keys=list(dict.fromkeys(options.api_key or os.environ.get("PIC_API_KEY", "").split())),
        cache_bytes=parse_size(options.cache_size, "--cache_size"),
        max_body_bytes=parse_size(options.max_body, "--max_body"),
        drain_seconds=options.drain_seconds,
        engine_urls=options.engine_url,
        engine_folder_bytes=parse_size(options.engine_folder_size, "--engine_folder_size"),
    )
    serve(load_model(options), settings)
