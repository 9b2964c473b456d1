"""The gate's state, as the admin API and the metrics show it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite

from hsgate.config.settings import Settings, Signal
from hsgate.core.machine import AwaitingFollowOn
from hsgate.core.policy import Situation, Wait, WaitReason, decide
from hsgate.core.windows import DAY
from hsgate.core.writes import Json
from hsgate.drain.loop import Drain
from hsgate.drain.scheduler import Scheduler
from hsgate.drain.signals import Reading
from hsgate.drain.stuck import Stuck
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import backlog, meta, no_facts, reports, search
from hsgate.store.database import Database
from hsgate.telemetry.metrics import Gauge
from hsgate.telemetry.unpaced import Unpaced

_BANKS_SHOWN = 50
EXPLANATIONS = {
    WaitReason.EMPTY: "Nothing is waiting.",
    WaitReason.PAUSED: "The drain is paused.",
    WaitReason.OUTAGE: "Hindsight or its model is failing, so the drain is backing off.",
    WaitReason.RETRY: "What is left has failed or is overdue, and will be tried again.",
    WaitReason.COOLDOWN: "Three operations in a row outlived their deadline, so the drain is resting.",
    WaitReason.OUTSIDE_WINDOW: "No window is open.",
    WaitReason.DOES_NOT_FIT: "What is left would not finish before the window closes.",
    WaitReason.BUSY: "The busy signals have not yet shown a quiet GPU for long enough.",
    WaitReason.RECALL: "Someone is using recall or reflect.",
    WaitReason.SPACING: "The drain is between two operations.",
}


@dataclass(frozen=True, kw_only=True)
class Status:
    database: Database
    drain: Drain
    scheduler: Scheduler
    stuck: Stuck
    server: ServerInfo
    unpaced: Unpaced
    settings: Callable[[], Settings]

    async def report(self, *, with_names: bool) -> Json:
        """Without names, it holds nothing that says whose memories are queued."""
        counts, savings, text_bytes = await self.database.read(
            lambda db: (reports.counts(db), reports.savings(db), search.text_bytes(db))
        )
        situation = await self.drain.situation()
        now, schedule, wait = situation.now, situation.schedule, await self._wait(situation)
        spans = schedule.upcoming(now)
        seconds = self._seconds_to_drain(counts)
        room = spans[0].end - max(spans[0].start, now) if spans else None
        report: Json = {
            "now": self._wall(now),
            "timezone": str(schedule.zone),
            "state": "paused" if wait and wait.reason is WaitReason.PAUSED else "waiting" if wait else "draining",
            "reason": wait and wait.reason,
            "explanation": EXPLANATIONS[wait.reason] if wait else "An operation is under way.",
            "until": self._wall(wait.until if wait else None),
            "paused": self.scheduler.controls.paused,
            "flushing": bool(self.scheduler.controls.flushes),
            "hindsight_reachable": self.server.reachable,
            "in_window": schedule.current(now) is not None,
            "next_window": self._wall(schedule.next_opening(now)),
            "windows": [
                {"start": self._wall(max(span.start, now - DAY)), "end": self._wall(min(span.end, now + DAY))}
                for span in schedule.upcoming(now - DAY / 4)
                if span.start < now + DAY
            ],
            "counts": {
                "documents": counts.documents,
                "writes": counts.writes,
                "inflight": counts.inflight,
                "set_aside": counts.set_aside,
                "consolidations": counts.consolidations,
                "bytes": counts.size,
            },
            "oldest_write_at": self._wall(counts.oldest_at),
            "estimated_seconds": seconds,
            "fits_next_window": None if seconds is None or room is None else seconds <= room,
            "savings": savings,
            "searchable": {
                "limit_bytes": search.SEARCHABLE_BYTES,
                "exceeded": self.settings().recall_queued and text_bytes > search.SEARCHABLE_BYTES,
            },
            "unpaced": self.unpaced.report(),
        }
        if not with_names:
            return report
        return report | {
            "running": self._running(),
            "banks": await self.database.read(reports.banks, _BANKS_SHOWN),
            "probes": [each.summary(for_window=False) for each in self.scheduler.readings(self.settings().busy)],
            "window_signals": [
                each.summary(for_window=True) for each in self.scheduler.readings(self.settings().window_signals)
            ],
            "stuck": await self.stuck.report(),
            "no_facts": await self.database.read(no_facts.get),
        }

    async def waits(self, documents: list[Json]) -> list[Json]:
        """Each document of a page with why it is waiting."""
        works = await self.database.read(
            lambda db: [backlog.work_of(db, row["bank"], row["document"]) for row in documents]
        )
        situation = await self.drain.situation()
        answers = [decide(work, situation) if work else None for work in works]
        waits = [answer if isinstance(answer, Wait) else None for answer in answers]
        return [
            row
            | {
                "reason": w and w.reason,
                "until": self._wall(w.until if w else None),
                "first_at": self._wall(row["first_at"]),
            }
            for row, w in zip(documents, waits, strict=True)
        ]

    async def gauges(self) -> list[Gauge]:
        settings, situation = self.settings(), await self.drain.situation()
        labelled = settings.monitoring.bank_labels
        counts, banks, last_drain = await self.database.read(
            lambda db: (reports.counts(db), reports.banks(db) if labelled else [], meta.get(db, "last_drain", 0))
        )
        now, wait = situation.now, await self._wait(situation)
        schedule, probes = situation.schedule, self._by_label(settings.busy)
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
                self._wall(counts.oldest_at),
            ),
            "hindsight_gate_next_window_timestamp_seconds": (
                "Next opening, or 0.",
                self._wall(schedule.next_opening(now)),
            ),
            "hindsight_gate_last_drain_timestamp_seconds": ("End of the last completed operation, or 0.", last_drain),
            "hindsight_gate_last_tick_timestamp_seconds": ("Last tick of the drain.", self._wall(self.drain.last_tick)),
            "hindsight_gate_stuck": ("Operations and follow-on work that are stuck.", len(await self.stuck.report())),
            "hindsight_gate_paused": ("Whether the drain is paused.", self.scheduler.controls.paused),
            "hindsight_gate_in_window": ("Whether a window is open.", schedule.current(now) is not None),
            "hindsight_gate_upstream_up": ("Whether Hindsight answered when last asked.", self.server.reachable),
        }
        waiting = {reason.value: bool(wait and wait.reason is reason) for reason in WaitReason}
        up = {label: not reading.error for label, reading in probes.items()}
        up |= {f"window {label}": not reading.error for label, reading in window_signals.items()}
        busy = {label: reading.busy for label, reading in probes.items()}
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
        return {f"{n}:{reading.signal.name}": reading for n, reading in enumerate(self.scheduler.readings(signals))}

    async def _wait(self, situation: Situation) -> Wait | None:
        if self.drain.job:
            return Wait(WaitReason.OUTAGE, situation.outage_until) if situation.outage_until > situation.now else None
        answer = await self.scheduler.explain(situation)
        if isinstance(answer, Wait) and answer.reason is WaitReason.EMPTY and self.scheduler.controls.paused:
            until = self.scheduler.controls.paused_until
            return Wait(WaitReason.PAUSED, until if isfinite(until) else None)
        return answer if isinstance(answer, Wait) and answer.reason is not WaitReason.SPACING else None

    def _seconds_to_drain(self, counts: reports.Counts) -> float | None:
        forecast = self.scheduler.forecasts["retain"]
        if counts.documents and not forecast.weight:
            return None
        return (
            forecast.expected(counts.size, counts.documents) + counts.documents * self.settings().drain.spacing_seconds
        )

    def _wall(self, seconds: float | None) -> float | None:
        return None if seconds is None else self.drain.clock.to_wall(seconds)

    def _running(self) -> Json | None:
        job = self.drain.job
        if job is None:
            return None
        following = isinstance(self.drain.machine.state, AwaitingFollowOn)
        return {
            "kind": "follow_on" if following else job.work.kind.label,
            "bank": job.work.bank,
            "document": job.work.document or None,
            "why": job.trigger,
            "since": self._wall(job.started),
        }
