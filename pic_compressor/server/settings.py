"""What an operator chooses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from ..engine.contents import DEFAULT_BYTES
from ..engine.scheduler import MAX_BATCH
from ..model.inputs.segments import check_ratio


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `pic-compressor serve`, with sizes in bytes.

    Example:
        >>> serve(model, Settings(port=8000, store="pic-store"))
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

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str) or not all(key.isascii() and key.split() == [key] for key in self.api_keys):
            raise ValueError("Each API key must be one word of ASCII characters, and none may be empty.")
        if not self.api_keys and not self.is_loopback:
            raise ValueError(f"Other machines could reach the address {self.host!r}, so it needs --api-key.")
        if not 0 <= self.port < 2**16:
            raise ValueError(f"The port must be from 0 to 65535, not {self.port}.")
        least = {"cache_bytes": 0, "max_queue": 0, "drain_seconds": 0}
        for name, value in (least | {"max_batch": 1, "max_body_bytes": 1, "max_prompt_tokens": 1}).items():
            if not getattr(self, name) >= value:
                raise ValueError(f"{name} must be at least {value}, not {getattr(self, name)}.")
        if self.ratio is not None:
            check_ratio(self.ratio)

    @property
    def is_loopback(self) -> bool:
        try:
            return self.host == "localhost" or ip_address(self.host).is_loopback
        except ValueError:
            return False
