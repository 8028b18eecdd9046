"""What `/metrics` tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fusequant.models.serving.engine import Engine

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = self._counter("responses", "HTTP responses.", "status")
        self.finished = self._counter("requests_finished", "Answers that ended or were abandoned.", "reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, the cached ones included.")
        self.cached_tokens = self._counter("cached_tokens", "Tokens of prompts that were in the cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens of answers.")
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.duration = self._histogram("request_duration", "From a request's arrival to its last token.")

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"fusequant_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"fusequant_{name}_seconds", text, registry=self.registry, buckets=_SECONDS)

    def collect(self) -> Iterator[Metric]:
        scheduler = self.engine.scheduler
        for name, text, value in (
            ("requests_running", "Requests in the current step.", len(scheduler.running)),
            ("requests_waiting", "Requests in the queue.", len(scheduler.waiting)),
            ("cache_pages", "The cache's size, in pages of 64 tokens.", scheduler.runner.pages),
            ("cache_pages_used", "Pages that running requests hold.", self.engine.used_pages),
        ):
            yield GaugeMetricFamily(f"fusequant_{name}", text, value)
        yield CounterMetricFamily("fusequant_preemptions", "Requests that gave up their pages.", scheduler.preemptions)
