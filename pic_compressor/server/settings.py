"""What an operator chooses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from ..engine.base import MAX_BATCH
from ..engine.contents import DEFAULT_BYTES
from ..integrations.engines.connection import TIMEOUT_SECONDS, check_url
from ..integrations.engines.fleet import ENGINES
from ..integrations.engines.folder import DEFAULT_FOLDER, DEFAULT_FOLDER_BYTES
from ..model.inputs.segments import check_ratio


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `pic-compressor serve`, with sizes in bytes.

    Example:
        >>> serve(model, Settings(port=8000, store="pic-store"))
        >>> serve(model, Settings(engine="llama.cpp", engine_urls=["http://127.0.0.1:8080"], engine_folder="slots"))
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_hosts: Sequence[str] = ()
    store: str | None = None
    ratio: float | None = None
    cache_bytes: float = DEFAULT_BYTES
    max_batch: int = MAX_BATCH
    max_queue: int = 64
    max_body_bytes: float = 20 * 10**6
    max_prompt_tokens: int = 131_072
    drain_seconds: int = 60
    engine: str | None = None
    engine_urls: Sequence[str] = ()
    engine_folder: str = DEFAULT_FOLDER
    engine_folder_bytes: float = DEFAULT_FOLDER_BYTES
    engine_key: str | None = field(default=None, repr=False)
    engine_timeout: float = TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str) or not all(key.isascii() and key.split() == [key] for key in self.api_keys):
            raise ValueError("Each API key must be one word of ASCII characters, and none may be empty.")
        if not self.api_keys and not self.is_loopback:
            raise ValueError(f"Other machines could reach the address {self.host!r}, so it needs --api-key.")
        if not 0 <= self.port < 2**16:
            raise ValueError(f"The port must be from 0 to 65535, not {self.port}.")
        least = {"cache_bytes": 0, "max_queue": 0, "drain_seconds": 0, "engine_folder_bytes": 0}
        for name, value in (least | {"max_batch": 1, "max_body_bytes": 1, "max_prompt_tokens": 1}).items():
            if not getattr(self, name) >= value:
                raise ValueError(f"{name} must be at least {value}, not {getattr(self, name)}.")
        if self.ratio is not None:
            check_ratio(self.ratio)
        self._check_engine()

    def _check_engine(self) -> None:
        if self.engine not in ENGINES and (self.engine or self.engine_urls):
            raise ValueError(f"Say which engine decodes: --engine is {' or '.join(ENGINES)}.")
        if not 0 < self.engine_timeout < math.inf:
            raise ValueError(f"engine_timeout must be a number of seconds above 0, not {self.engine_timeout}.")
        if isinstance(self.engine_urls, str):
            raise ValueError("engine_urls takes a list of URLs.")
        for url in self.engine_urls:
            check_url(url)

    @property
    def is_loopback(self) -> bool:
        try:
            return self.host == "localhost" or ip_address(self.host).is_loopback
        except ValueError:
            return False
