"""What Prometheus scrapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hsgate.core.policy import Reason
from hsgate.core.writes import Json
from hsgate.store.reports import Counts
from hsgate.upstream.probes import Reading

_PREFIX = "hindsight_gate_"
_REQUEST_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_OPERATION_BUCKETS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        disable_created_metrics()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(_PREFIX + name, text, labels, buckets=buckets, registry=registry)

        self.received = counter("retain_received", "Retains accepted, not counting replays.")
        self.refused = counter("retain_refused", "Retains refused, by status.", "status")
        self.coalesced = counter("coalesced", "Writes superseded by a replace, or delivered inside another.")
        self.submitted = counter("submitted", "Operations that Hindsight accepted.")
        self.drained = counter("drained", "Operations that completed.")
        self.failed = counter("drain_failed", "Operations that failed or were refused.")
        self.timed_out = counter("drain_timeout", "Operations that outlived their deadline.")
        self.extraction_errors = counter("extraction_errors", "Extraction errors in operations that completed.")
        self.consolidations = counter("consolidations", "Consolidations that the gate started.")
        self.accepted_bytes = counter("accepted_bytes", "Bytes of writes accepted.")
        self.submitted_bytes = counter("submitted_bytes", "Bytes of operations submitted.")
        self.draining = counter("draining_seconds", "Time in operations, follow-on work included.")
        self.overrun = counter("overrun_seconds", "Time in operations after the window that they began in closed.")
        self.unpaced = counter("unpaced_requests", "Requests passed through that may start model work.", "kind")
        self.retain_seconds = histogram("retain_duration_seconds", "Time to answer a retain.", _REQUEST_BUCKETS)
        self.passthrough_seconds = histogram(
            "passthrough_duration_seconds", "Time to answer any other request.", _REQUEST_BUCKETS, "method", "route"
        )
        self.operation_seconds = histogram(
            "operation_duration_seconds", "Time from submit to the end of follow-on work.", _OPERATION_BUCKETS, "kind"
        )

    def page(self, snapshot: "Snapshot") -> bytes:
        return generate_latest(self._registry) + generate_latest(snapshot)


@dataclass(frozen=True)
class Snapshot(Collector):
    """The gauges, read at the moment of a scrape."""

    counts: Counts
    limit: int
    banks: Sequence[Json]
    paused: bool
    in_window: bool
    next_window: float | None
    waiting: Reason | None
    last_drain: float
    last_tick: float
    upstream_up: bool
    readings: Sequence[Reading]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = self.counts
        for name, text, value in (
            ("queue_depth", "Documents waiting plus operations in flight.", counts.pending + counts.inflight),
            ("queue_pending", "Documents with a write waiting.", counts.pending),
            ("queue_inflight", "Operations submitted and not yet settled.", counts.inflight),
            ("queue_writes", "Writes waiting or in flight.", counts.writes),
            ("queue_dead", "Writes set aside.", counts.dead),
            ("queue_bytes", "Bytes in use in the queue's file.", counts.file_size),
            ("queue_limit_bytes", "Size at which retains are refused.", self.limit),
            ("consolidations_owed", "Banks owed a consolidation.", counts.consolidations),
            ("oldest_write_timestamp_seconds", "Arrival of the oldest write, or 0.", counts.oldest_at or 0),
            ("next_window_timestamp_seconds", "Next opening of a window, or 0.", self.next_window or 0),
            ("last_drain_timestamp_seconds", "End of the last completed operation, or 0.", self.last_drain),
            ("last_tick_timestamp_seconds", "Last tick of the drain.", self.last_tick),
            ("paused", "Whether the drain is paused.", self.paused),
            ("in_window", "Whether a window is open.", self.in_window),
            ("upstream_up", "Whether Hindsight answered when last asked for its version.", self.upstream_up),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)

        yield _family("waiting", "Why the drain is waiting.", "reason", {r.value: r is self.waiting for r in Reason})
        probes = {f"{index}:{reading.probe.metric}": reading for index, reading in enumerate(self.readings)}
        yield _family(
            "probe_up", "Whether a probe last answered.", "probe", {n: not r.error for n, r in probes.items()}
        )
        yield _family("probe_busy", "Whether a probe last said busy.", "probe", {n: r.busy for n, r in probes.items()})
        for field in ("documents", "set_aside", "bytes"):
            values = {bank["bank"]: bank[field] for bank in self.banks}
            yield _family(f"bank_{field}", f"A bank's queued {field.replace('_', ' ')}.", "bank_id", values)


def _family(name: str, text: str, label: str, values: dict[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(_PREFIX + name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
