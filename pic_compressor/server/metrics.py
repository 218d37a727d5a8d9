"""What `/metrics` shows. No label comes from a request."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.contents import ContentCache
from ..engine.scheduler import Engine

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: Engine, caches: Sequence[ContentCache]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pic_requests", "Responses, by HTTP status", ["status"], registry=registry)
        self.tokens = Counter("pic_tokens", "Tokens: prompt, cached or completion", ["kind"], registry=registry)
        self.first_token = Histogram(
            "pic_first_token_seconds", "Time to the first token", buckets=SECONDS, registry=registry
        )
        gauges = {
            "pic_running_replies": ("Replies that are being written", lambda: len(engine.running)),
            "pic_starting_prompts": ("Prompts that are being compressed or read", lambda: len(engine.starting)),
            "pic_waiting_prompts": ("Prompts that wait for a place", lambda: len(engine.waiting)),
            "pic_cache_bytes": ("The size of cached memories", lambda: sum(cache.nbytes for cache in caches)),
        }
        for name, (about, read) in gauges.items():
            Gauge(name, about, registry=registry).set_function(read)
