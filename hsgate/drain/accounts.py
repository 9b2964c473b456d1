"""Where the drain's time goes, told to the log and the metrics."""

from collections.abc import Callable
from dataclasses import dataclass

from hsgate import logs
from hsgate.core.machine import Event, Following, Job, Parking
from hsgate.core.policy import Reason, Wait, Why
from hsgate.core.times import iso
from hsgate.metrics import Metrics
from hsgate.settings import Settings


@dataclass
class Accounts:
    metrics: Metrics
    settings: Callable[[], Settings]
    waiting: Reason | None = None

    def note(self, event: Event, job: Job | None) -> None:
        """Logs a line when the drain starts or stops waiting, or waits for another reason."""
        if isinstance(event, Wait) and event.reason not in (Reason.SPACING, self.waiting):
            self.waiting = event.reason
            logs.info("waiting", reason=event.reason, until=event.until and iso(round(event.until)))
        elif self.waiting and job:
            self.waiting = None
            logs.info("draining", why=job.why)

    def close(self, last: Following | Parking, now: float) -> None:
        job, work = last.job, last.job.work
        seconds = max(now - job.started, 0)
        self.metrics.draining.inc(seconds)
        window = self.settings().schedule.current(job.started)
        if job.why is Why.WINDOW and window:
            self.metrics.overrun.inc(max(now - window.end, 0))
        if isinstance(last, Following):
            self.metrics.operation_seconds.labels(work.kind).observe(seconds)
        elif last.overdue:
            self.metrics.timed_out.inc(not last.again)
            logs.warn("overdue", bank=work.bank, document=work.document, until=iso(round(last.until)))
