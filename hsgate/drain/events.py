"""What the drain does, told to the log, the metrics and the traces."""

from collections.abc import Sequence
from dataclasses import dataclass

from hsgate.core import Component
from hsgate.drain.judge import Outcome
from hsgate.drain.ledger import Entry, LogLine
from hsgate.drain.machine import AwaitingFollowOn, Event, Postponing
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.reports import Report
from hsgate.queue.model import Operation, Run
from hsgate.schedule.policy import Job, Trigger
from hsgate.schedule.windows import Span
from hsgate.telemetry import logs
from hsgate.times import iso

_GOOD = {Outcome.DELIVERED, Outcome.DELETED, Outcome.PADDED, Outcome.PUT_OFF}


@dataclass(kw_only=True, eq=False)
class DrainTelemetry(Component):
    """Writes the drain's log lines, metrics and traces. `Drain` and `Settlement` tell it what has happened."""

    _logged_wait: WaitReason | None = None

    def stepped(self, event: Event, job: Job | None) -> None:
        """Logs a line when the drain starts or stops waiting, or waits for another reason."""
        if isinstance(event, Wait) and event.reason not in (WaitReason.SPACING, self._logged_wait):
            self._logged_wait = event.reason
            until = iso(round(self.clock.to_wall(event.until))) if event.until else None
            logs.info("waiting", reason=event.reason, until=until)
        elif self._logged_wait and job and job.trigger is not Trigger.RESUMED:
            self._logged_wait = None
            logs.info("draining", why=job.trigger)

    def runs_in_doubt(self, operation: Operation, outcomes: Sequence[Outcome]) -> None:
        for run, outcome in zip(operation.runs, outcomes, strict=True):
            if outcome is Outcome.MAY_STILL_LAND:
                logs.warn("operation_unsure", id=operation.id, bank=run.bank, document=run.document)

    def line_for(self, operation: Operation, run: Run, outcome: Outcome, report: Report, entry: Entry) -> LogLine:
        fields = {
            "id": operation.id,
            "bank": run.bank,
            "document": run.document,
            "outcome": outcome.name.lower(),
            "writes": entry.delivered or None,
            "superseded": entry.superseded or None,
            "set_aside": entry.set_aside or None,
            "extraction_errors": report.extraction_errors or None,
            "seconds": round(self.clock.seconds() - operation.opened_at, 3),
        }
        return LogLine("operation", fields, is_warning=outcome not in _GOOD or bool(report.extraction_errors))

    def runs_ended(self, ended: Sequence[tuple[Run, Outcome]]) -> None:
        self.metrics.coalesced.inc(sum(run.writes - 1 for run, outcome in ended if outcome is Outcome.DELIVERED))

    def operation_ended(self, operation: Operation, outcomes: Sequence[Outcome], report: Report) -> None:
        worst = min(outcomes, key=lambda outcome: (outcome in _GOOD, outcome is not Outcome.PUT_OFF))
        self.metrics.failed.inc(worst not in _GOOD)
        if worst is Outcome.DELIVERED:
            self.metrics.drained.inc()
            self.metrics.extraction_errors.inc(report.extraction_errors)
        began, now, outcome = self.clock.to_wall(operation.opened_at), self.clock.wall(), worst.name.lower()
        self.tracer.record("hsgate.drain", operation.traceparent, began, now, bank=operation.bank, outcome=outcome)

    def gave_no_facts(self, bank: str, documents: Sequence[str]) -> None:
        self.metrics.no_facts.inc(len(documents))
        for document in documents:
            logs.info("no_facts", bank=bank, document=document)

    def job_ended(self, last: AwaitingFollowOn | Postponing, window: Span | None) -> None:
        """Count a job's time. `window` is the one in which it started."""
        job, work, now = last.job, last.job.work, self.clock.seconds()
        seconds = job.seconds_of_work(now)
        self.metrics.draining.inc(seconds)
        if job.trigger is Trigger.WINDOW and window:
            self.metrics.overrun.inc(max(now - window.end, 0))
        if isinstance(last, AwaitingFollowOn):
            self.metrics.operation_seconds.labels(work.kind.label).observe(seconds)
        elif last.overdue and not last.again:
            self.metrics.timed_out.inc()
            logs.warn("overdue", bank=work.bank, document=work.document or None)
