"""The gate's state, as the admin API and the metrics show it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

from twisted.internet.interfaces import IReactorTime

from hsgate.core.machine import Following
from hsgate.core.policy import Reason, Wait
from hsgate.core.windows import DAY
from hsgate.core.writes import Json
from hsgate.drain.controls import Controls
from hsgate.drain.loop import Drain
from hsgate.drain.planner import Planner
from hsgate.metrics import Snapshot
from hsgate.settings import Settings
from hsgate.store import backlog, reports, rows
from hsgate.store.queue import Queue
from hsgate.version import Version

_BANKS_SHOWN = 50
EXPLANATIONS = {
    Reason.EMPTY: "Nothing is waiting.",
    Reason.PAUSED: "The drain is paused.",
    Reason.OUTAGE: "Hindsight or its model is failing, so the drain is backing off.",
    Reason.RETRY: "What is left has failed or is overdue, and will be tried again.",
    Reason.RESTING: "Three operations in a row outlived their deadline, so the drain is resting.",
    Reason.OUTSIDE_WINDOW: "No window is open.",
    Reason.DOES_NOT_FIT: "What is left would not finish before the window closes.",
    Reason.BUSY: "The probes have not yet shown a quiet GPU for long enough.",
    Reason.RECALL: "Someone is using recall or reflect.",
    Reason.SPACING: "The drain is between two operations.",
}


@dataclass(frozen=True)
class Status:
    queue: Queue
    drain: Drain
    planner: Planner
    controls: Controls
    version: Version
    settings: Callable[[], Settings]
    clock: IReactorTime

    async def report(self, *, with_names: bool) -> Json:
        """Without names, it holds nothing that says whose memories are queued."""
        counts, savings = await self.queue.read(lambda db: (reports.counts(db), reports.savings(db)))
        now, schedule = self.clock.seconds(), self.settings().schedule
        wait = await self._wait()
        spans = schedule.upcoming(now)
        seconds = self._seconds_to_drain(counts)
        room = spans[0].end - max(spans[0].start, now) if spans else None
        report: Json = {
            "now": now,
            "timezone": str(schedule.zone),
            "state": "paused" if wait and wait.reason is Reason.PAUSED else "waiting" if wait else "draining",
            "reason": wait and wait.reason,
            "explanation": EXPLANATIONS[wait.reason] if wait else "An operation is under way.",
            "until": wait and wait.until,
            "paused": self.controls.paused,
            "flushing": bool(self.controls.flushes),
            "hindsight_reachable": self.version.reachable,
            "in_window": schedule.current(now) is not None,
            "next_window": schedule.next_opening(now),
            "windows": [
                {"start": max(span.start, now - DAY), "end": min(span.end, now + DAY)}
                for span in schedule.upcoming(now - DAY / 4)
                if span.start < now + DAY
            ],
            "counts": {
                "documents": counts.documents,
                "writes": counts.writes,
                "inflight": counts.inflight,
                "set_aside": counts.dead,
                "consolidations": counts.consolidations,
                "bytes": counts.size,
            },
            "oldest_write_at": counts.oldest_at,
            "estimated_seconds": seconds,
            "fits_next_window": None if seconds is None or room is None else seconds <= room,
            "savings": savings,
        }
        if not with_names:
            return report
        return report | {
            "running": self._running(),
            "banks": await self.queue.read(reports.banks, _BANKS_SHOWN),
            "probes": [reading.summary() for reading in self.planner.readings],
        }

    async def waits(self, documents: list[Json]) -> list[Json]:
        """Each document of a page with why it is waiting."""
        works = await self.queue.read(
            lambda db: [backlog.work_of(db, row["bank"], row["document"]) for row in documents]
        )
        answers = [self.drain.prospects(work) if work else None for work in works]
        return [
            row
            | (
                {"reason": answer.reason, "until": answer.until}
                if isinstance(answer, Wait)
                else {"reason": None, "until": None}
            )
            for row, answer in zip(documents, answers, strict=True)
        ]

    async def snapshot(self) -> Snapshot:
        settings, now = self.settings(), self.clock.seconds()
        labelled = settings.monitoring.bank_labels
        counts, banks, last_drain = await self.queue.read(
            lambda db: (reports.counts(db), reports.banks(db) if labelled else [], rows.fact(db, "last_drain", 0))
        )
        wait = await self._wait()
        return Snapshot(
            counts=counts,
            limit=settings.limits.queue_bytes,
            banks=banks,
            paused=self.controls.paused,
            in_window=settings.schedule.current(now) is not None,
            next_window=settings.schedule.next_opening(now),
            waiting=wait.reason if wait else None,
            last_drain=last_drain,
            last_tick=self.drain.last_tick,
            upstream_up=bool(self.version.reachable),
            readings=self.planner.readings,
        )

    async def _wait(self) -> Wait | None:
        machine = self.drain.machine
        if self.drain.job:
            return Wait(Reason.OUTAGE, machine.outage_until) if machine.outage_until > self.clock.seconds() else None
        answer = await self.planner.explain(machine)
        if isinstance(answer, Wait) and answer.reason is Reason.EMPTY and self.controls.paused:
            until = self.controls.paused_until
            return Wait(Reason.PAUSED, until if isfinite(until) else None)
        return answer if isinstance(answer, Wait) and answer.reason is not Reason.SPACING else None

    def _seconds_to_drain(self, counts: reports.Counts) -> float | None:
        forecast = self.planner.forecasts["retain"]
        if counts.documents and not forecast.weight:
            return None
        return (
            forecast.expected(counts.size, counts.documents) + counts.documents * self.settings().drain.spacing_seconds
        )

    def _running(self) -> Json | None:
        job = self.drain.job
        if job is None:
            return None
        following = isinstance(self.drain.machine.state, Following)
        return {
            "kind": "follow_on" if following else job.work.kind,
            "bank": job.work.bank,
            "document": job.work.document,
            "why": job.why,
            "since": job.started,
        }
