"""The options of `serve` and `export`."""

import os
from dataclasses import MISSING, dataclass

from .common import ModelOptions, option

ENGINES = ("llama.cpp", "vllm")


@dataclass(kw_only=True)
class EngineOptions(ModelOptions):
    engine_url: tuple[str, ...] = option(
        "the engine's server, or each of its replicas (default: its usual port on this machine)", (), action="extend"
    )
    engine_folder: str = option(
        "where memories are written for the engine: llama-server's --slot-save-path, or the folder of vLLM's connector",
        "pic-engine",
    )
    engine_key: str | None = option("the engine's API key, if it has one; or set PIC_ENGINE_KEY")
    engine_timeout: float = option("how many seconds the engine may stay silent", 120.0)

    def __post_init__(self) -> None:
        self.engine_key = self.engine_key or os.environ.get("PIC_ENGINE_KEY")


@dataclass(kw_only=True)
class ExportOptions(EngineOptions):
    """Write documents' memories and a question in the form that llama.cpp, vLLM or MLX takes."""

    files: list[str] = option("documents or saved memories; - is standard input", MISSING, metavar="FILES", nargs="+")
    question: str = option("what to ask", MISSING, metavar="QUESTION")
    to: str = option(
        "llama.cpp and vllm get a file in --engine-folder and a request, and must be running; mlx gets a prompt cache; "
        "embeddings is the tensor that vLLM takes as prompt_embeds, from the embeddings checkpoint",
        "embeddings",
        choices=("embeddings", *ENGINES, "mlx"),
    )
    output: str | None = option(
        "the file to write (default: prompt.safetensors, or request.json for llama.cpp and vllm)", short=["-o"]
    )
    instruction: str | None = option(
        "a written instruction; for embeddings, in place of the task prompt that asks for a short span"
    )
    max_new_tokens: int = option("the longest reply that a request asks for", 256)
    mlx_model: str | None = option("the decoder as mlx_lm loads it, such as a quantised copy (default: the decoder)")


@dataclass(kw_only=True)
class ServeOptions(EngineOptions):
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
    engine: str | None = option("have that engine's servers decode (default: this process does)", choices=ENGINES)
    engine_folder_size: str = option("the most that --engine-folder keeps, shared out evenly among the keys", "10GB")
