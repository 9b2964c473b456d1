"""Where the drain's time goes, told to the log and the metrics."""

from collections.abc import Callable
from dataclasses import dataclass

from hsgate.config.settings import Settings
from hsgate.core.machine import AwaitingFollowOn, Event, Job, Postponing
from hsgate.core.policy import Trigger, Wait, WaitReason
from hsgate.core.times import iso
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics


@dataclass
class DrainTelemetry:
    metrics: Metrics
    settings: Callable[[], Settings]
    waiting: WaitReason | None = None

    def note(self, event: Event, job: Job | None) -> None:
        """Logs a line when the drain starts or stops waiting, or waits for another reason."""
        if isinstance(event, Wait) and event.reason not in (WaitReason.SPACING, self.waiting):
            self.waiting = event.reason
            logs.info("waiting", reason=event.reason, until=event.until and iso(round(event.until)))
        elif self.waiting and job:
            self.waiting = None
            logs.info("draining", why=job.trigger)

    def close(self, last: AwaitingFollowOn | Postponing, now: float) -> None:
        job, work = last.job, last.job.work
        seconds = max(now - job.started, 0)
        self.metrics.draining.inc(seconds)
        window = self.settings().schedule.current(job.started)
        if job.trigger is Trigger.WINDOW and window:
            self.metrics.overrun.inc(max(now - window.end, 0))
        if isinstance(last, AwaitingFollowOn):
            self.metrics.operation_seconds.labels(work.kind).observe(seconds)
        elif last.overdue:
            self.metrics.timed_out.inc(not last.again)
            logs.warn("overdue", bank=work.bank, document=work.document, until=iso(round(last.until)))
