"""Prometheus metrics. They hold counts and times, and never text from a request."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from draftline.engine.scheduler import Load
from draftline.server.events import Finished

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180)
_LOAD = {
    "running": ("running_requests", "Answers that hold a KV cache."),
    "waiting": ("queue_depth", "Answers that wait to start, or are preempted."),
    "preemptions": (
        "pauses",
        "Preemptions for KV memory, since the replica began.",
    ),
    "kv_bytes": ("kv_bytes", "KV memory in use, cached prefixes and draft models included."),
    "kv_request_bytes": ("kv_request_bytes", "The target's KV caches for answers under way."),
    "kv_budget_bytes": ("kv_budget_bytes", "The budget for KV memory."),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"draftline_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"draftline_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self.requests = counter("requests", "Requests for answers, by how they ended.", "outcome")
        self.request_time = seconds("request_time", "Of an answered request, from its first byte.")
        self._queue = seconds("queue_time", "From arrival to the start of an answer's prefill.")
        self._first = seconds("time_to_first_token", "From arrival, waiting included.")
        self._each = seconds("time_per_token", "An answer's mean, after its first token.")
        self._tokens = {
            name: counter(name, meaning)
            for name, meaning in {
                "prompt_tokens": "Of finished answers.",
                "cached_tokens": "Prompt tokens that came from the prefix cache.",
                "generated_tokens": "Of finished answers.",
                "target_passes": "After the first token, counted once for each answer in them.",
            }.items()
        }
        self._drafts = counter("drafts", "Passes that checked a token of this drafter.", "drafter")
        self._drafted = counter("drafted_tokens", "Verified by the target.", "drafter", "position")
        self._accepted = counter("accepted_tokens", "Drafted and kept.", "drafter", "position")
        self._load = {
            field: Gauge(f"draftline_{name}", meaning, ["replica"], registry=registry)
            for field, (name, meaning) in _LOAD.items()
        }

    def record(self, answer: Finished) -> None:
        self._queue.observe(answer.queue_seconds)
        self._first.observe(answer.first_token_seconds)
        if answer.stats.decoded_tokens:
            self._each.observe(answer.decode_seconds / answer.stats.decoded_tokens)
        for name, counter in self._tokens.items():
            counter.inc(getattr(answer.stats, name))
        for drafter, count in answer.drafts.items():
            self._drafts.labels(drafter).inc(count)
        for key, count in answer.drafted.items():
            self._drafted.labels(*key).inc(count)
            self._accepted.labels(*key).inc(answer.accepted[key])

    def render(self, loads: Mapping[str, Load]) -> bytes:
        for field, gauge in self._load.items():
            gauge.clear()
            for replica, load in loads.items():
                gauge.labels(replica).set(getattr(load, field))
        return generate_latest(self._registry)
