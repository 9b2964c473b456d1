"""What Prometheus scrapes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_REQUEST_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_OPERATION_BUCKETS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class Metrics:
    """The counters that any package adds to. `Monitoring` serves them at `/metrics`."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        disable_created_metrics()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str, buckets: tuple[float, ...] = _REQUEST_BUCKETS) -> Histogram:
            return Histogram(name, text, labels, buckets=buckets, registry=registry)

        self.received = counter("hindsight_gate_retain_received_total", "Retains accepted, not counting replays.")
        self.refused = counter("hindsight_gate_retain_refused_total", "Retains refused, by status.", "status")
        self.coalesced = counter("hindsight_gate_coalesced_total", "Writes superseded, or delivered inside another.")
        self.submitted = counter("hindsight_gate_submitted_total", "Operations that Hindsight accepted.")
        self.drained = counter("hindsight_gate_drained_total", "Operations that completed.")
        self.failed = counter("hindsight_gate_drain_failed_total", "Operations that failed or were refused.")
        self.timed_out = counter("hindsight_gate_drain_timeout_total", "Operations that outlived their deadline.")
        self.extraction_errors = counter("hindsight_gate_extraction_errors_total", "Errors in completed operations.")
        self.no_facts = counter("hindsight_gate_documents_without_facts_total", "Delivered, and gave no facts.")
        self.consolidations = counter("hindsight_gate_consolidations_total", "Consolidations that the gate started.")
        self.accepted_bytes = counter("hindsight_gate_accepted_bytes_total", "Bytes of writes accepted.")
        self.submitted_bytes = counter("hindsight_gate_submitted_bytes_total", "Bytes of operations submitted.")
        self.draining = counter("hindsight_gate_draining_seconds_total", "Time in operations and follow-on work.")
        self.overrun = counter("hindsight_gate_overrun_seconds_total", "Time in operations after their window closed.")
        self.unpaced = counter("hindsight_gate_unpaced_requests_total", "Model work outside the drain.", "kind")
        self.retain_seconds = histogram("hindsight_gate_retain_duration_seconds", "Time to answer a retain.")
        self.passthrough_seconds = histogram(
            "hindsight_gate_passthrough_duration_seconds", "Time to answer any other request.", "method", "route"
        )
        self.operation_seconds = histogram(
            "hindsight_gate_operation_duration_seconds",
            "Submit to follow-on's end.",
            "kind",
            buckets=_OPERATION_BUCKETS,
        )

    def page(self, gauges: list["Gauge"]) -> bytes:
        return generate_latest(self._registry) + b"".join(map(generate_latest, gauges))


@dataclass(frozen=True)
class Gauge(Collector):
    """A value read at the moment of a scrape. With a `label`, there is a value for each of the label's values."""

    name: str
    text: str
    value: float | Mapping[str, float]
    label: str | None = None
    only_grows: bool = False

    def collect(self) -> Iterator[GaugeMetricFamily | CounterMetricFamily]:
        kind = CounterMetricFamily if self.only_grows else GaugeMetricFamily
        family = kind(self.name, self.text, labels=[self.label] if self.label else [])
        for key, value in self.value.items() if isinstance(self.value, Mapping) else [("", self.value)]:
            family.add_metric([key], value)
        yield family
