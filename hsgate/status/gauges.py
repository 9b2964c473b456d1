"""The gate's state, as Prometheus scrapes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hsgate.config.settings import Settings, Signal
from hsgate.drain.loop import Drain
from hsgate.drain.stuck import Stuck
from hsgate.gpu.signals import Reading
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import meta
from hsgate.queue.database import Database
from hsgate.schedule.policy import WaitReason
from hsgate.status import queries
from hsgate.status.snapshot import Status
from hsgate.telemetry.metrics import Gauge


@dataclass(frozen=True, kw_only=True)
class Gauges:
    database: Database
    drain: Drain
    status: Status
    stuck: Stuck
    monitor: Monitor
    settings: Callable[[], Settings]

    async def read(self) -> list[Gauge]:
        settings, situation = self.settings(), await self.drain.situation()
        labelled, stamp = settings.monitoring.bank_labels, self.drain.clock.stamp
        counts, banks, last_drain = await self.database.read(
            lambda db: (queries.counts(db), queries.banks(db) if labelled else [], meta.get(db, "last_drain", 0))
        )
        now, wait = situation.now, (await self.status.activity(situation)).wait
        schedule, busy_signals = situation.schedule, self._by_label(settings.busy)
        window_signals = self._by_label(settings.window_signals)
        gauges = {
            "hindsight_gate_queue_depth": ("Documents waiting plus operations out.", counts.pending + counts.inflight),
            "hindsight_gate_queue_pending": ("Documents with a write waiting.", counts.pending),
            "hindsight_gate_queue_inflight": ("Operations submitted and not yet settled.", counts.inflight),
            "hindsight_gate_queue_writes": ("Writes waiting or in flight.", counts.writes),
            "hindsight_gate_queue_dead": ("Writes set aside.", counts.set_aside),
            "hindsight_gate_queue_bytes": ("Bytes in use in the queue's file.", counts.file_size),
            "hindsight_gate_queue_limit_bytes": ("Size at which retains are refused.", settings.limits.queue_bytes),
            "hindsight_gate_consolidations_owed": ("Banks with a pending consolidation.", counts.consolidations),
            "hindsight_gate_oldest_write_timestamp_seconds": (
                "Arrival of the oldest write, or 0.",
                stamp(counts.oldest_at),
            ),
            "hindsight_gate_next_window_timestamp_seconds": (
                "Next opening, or 0.",
                stamp(schedule.next_opening(now)),
            ),
            "hindsight_gate_last_drain_timestamp_seconds": ("End of the last completed operation, or 0.", last_drain),
            "hindsight_gate_last_tick_timestamp_seconds": ("Last tick of the drain.", stamp(self.drain.last_tick)),
            "hindsight_gate_stuck": ("Operations and follow-on work that are stuck.", len(await self.stuck.report())),
            "hindsight_gate_paused": ("Whether the drain is paused.", self.drain.scheduler.controls.paused),
            "hindsight_gate_in_window": ("Whether a window is open.", schedule.current(now) is not None),
            "hindsight_gate_upstream_up": ("Whether Hindsight answered when last asked.", self.monitor.reachable),
        }
        waiting = {reason.value: bool(wait and wait.reason is reason) for reason in WaitReason}
        up = {label: not reading.error for label, reading in busy_signals.items()}
        up |= {f"window {label}": not reading.error for label, reading in window_signals.items()}
        busy = {label: reading.busy for label, reading in busy_signals.items()}
        documents, set_aside, size = ({b["bank"]: b[key] for b in banks} for key in ("documents", "set_aside", "bytes"))
        return [
            *(Gauge(name, text, value or 0) for name, (text, value) in gauges.items()),
            Gauge("hindsight_gate_waiting", "Why the drain is waiting.", waiting, "reason"),
            Gauge("hindsight_gate_probe_up", "Whether a signal last answered.", up, "probe"),
            Gauge("hindsight_gate_probe_busy", "Whether a busy signal last said busy.", busy, "probe"),
            Gauge("hindsight_gate_bank_documents", "A bank's queued documents.", documents, "bank_id"),
            Gauge("hindsight_gate_bank_set_aside", "A bank's set-aside writes.", set_aside, "bank_id"),
            Gauge("hindsight_gate_bank_bytes", "A bank's queued bytes.", size, "bank_id"),
        ]

    def _by_label(self, signals: Sequence[Signal]) -> dict[str, Reading]:
        return {
            f"{n}:{reading.signal.name}": reading for n, reading in enumerate(self.drain.scheduler.readings(signals))
        }
