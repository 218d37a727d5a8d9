"""What `/metrics` shows one key: its own requests, and the process. No label comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.base import BaseEngine, Stage
from ..engine.contents import ContentCache

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: BaseEngine, cache: ContentCache) -> None:
        def count(stage: Stage) -> int:
            return sum(job.cache is cache for job in engine.jobs(stage))

        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pic_requests", "Responses, by HTTP status", ["status"], registry=registry)
        self.tokens = Counter(
            "pic_tokens", "Tokens: prompt, cached, compressed or completion", ["kind"], registry=registry
        )
        self.first_token = Histogram(
            "pic_first_token_seconds", "Time to the first token", buckets=SECONDS, registry=registry
        )
        gauges = {
            "pic_running_replies": ("Replies that are being written", lambda: count("running")),
            "pic_starting_prompts": ("Prompts that are being compressed or read", lambda: count("starting")),
            "pic_waiting_prompts": ("Prompts that wait for a place", lambda: count("waiting")),
            "pic_cache_bytes": ("The size of cached text and memories", lambda: cache.nbytes),
        }
        for name, (about, read) in gauges.items():
            Gauge(name, about, registry=registry).set_function(read)
