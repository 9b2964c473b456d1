"""The second half of a delivery: judge an operation that is not running, and record that in the queue."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from sqlite3 import Connection

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain import no_facts, operations, pending_consolidations
from hsgate.drain.deletes import Revocations
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.failures import SetAside, after_failure, is_outage, is_permanent
from hsgate.drain.judge import Outcome, next_limit
from hsgate.drain.machine import Ended, Event, Idle, InDoubt, Running
from hsgate.drain.transports import RetainKind
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import ModelUnavailable, Unavailable
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.database import Database
from hsgate.queue.model import Kind, Operation, Run
from hsgate.queue.text import clean
from hsgate.schedule.durations import size_together
from hsgate.schedule.scheduler import Scheduler
from hsgate.telemetry import logs
from hsgate.times import epoch

_UNKNOWABLE = "Nothing shows whether all of this write reached the document. Look at it, then retry or drop the write."
_SKIPPED = "Hindsight reported this write as completed, but the document did not change."


@dataclass(frozen=True, kw_only=True)
class Reconciler:
    database: Database
    hindsight: Hindsight
    banks: Banks
    revocations: Revocations
    settings: Callable[[], Settings]
    clock: Clock
    telemetry: DrainTelemetry
    scheduler: Scheduler
    _failing: set[tuple[str, str]] = field(default_factory=set)
    """Documents that have failed since the last success."""

    async def judge_and_record(
        self, polled: Operation, report: Report, kind: RetainKind, allowed: Callable[[], bool]
    ) -> Event | None:
        """None if the operation is yet to be sent. The model is asked nothing unless that is `allowed`."""
        report, outage = await self._allow_for_a_rerun(polled, report), False
        if report.status is Status.FAILED and Outcome.FAILED in await self._verify(polled, report, kind):
            outage = await self._is_outage(polled, report, allowed)  # The bank is not locked for a call to the model.
        async with self.banks.lock(polled.bank):
            operation = await self.database.read(operations.load, polled.id)  # Its caller may have deleted or patched.
            if operation is None:
                return Idle()
            outcomes = await self._verify(operation, report, kind)
            if Outcome.UNSENT in outcomes:
                return None
            # A record that shows more than that it failed is kept for as long as anything is in doubt.
            needed = Outcome.IN_DOUBT in outcomes and (report.status is Status.STOPPING or report.ran_again)
            if report.status in (Status.FAILED, Status.STOPPING) and not needed:
                await self.database.write(operations.abandon, operation, clean(report.error[:2000]))
                if not await kind.abandon(operation, report):
                    return Running()
                # Until that moment, somebody could have run it again. Hindsight no longer knows it by its id.
                report = replace(report, carrier=None)
                outcomes = await self._verify(operation, replace(report, status=Status.FAILED), kind)
            if operation.in_doubt_since is None or Outcome.BLAMELESS in outcomes:
                self.scheduler.batch_limit = next_limit(self.scheduler.batch_limit, outcomes, report)
            await self._settle(operation, outcomes, report, kind, outage)
        await self._count_without_facts(operation, outcomes, report)
        if Outcome.DELIVERED in outcomes:
            self._failing.clear()
        if Outcome.IN_DOUBT in outcomes:
            return InDoubt(operation.seconds_in_doubt(self.clock.seconds()))

        self.telemetry.operation_ended(operation, outcomes, report)
        if outage:
            raise ModelUnavailable("its models do not answer")
        since = epoch(report.created_at) if report.created_at else self.clock.to_wall(operation.opened_at)
        succeeded = report.status is not Status.FAILED and set(outcomes) == {Outcome.DELIVERED}
        return Ended(operation.caller, since, succeeded, size_together(run.size for run in operation.runs))

    async def _allow_for_a_rerun(self, operation: Operation, report: Report) -> Report:
        """Anyone can retry an operation that is in doubt, which resets its count of retries. The wait starts over."""
        if changed := operation.has_changed_in_doubt(report.changed_at):
            await self.database.write(operations.renew_doubt, operation, self.clock.seconds(), report.changed_at)
        return replace(report, ran_again=True) if changed or operation.remote.get("ran_again") else report

    async def _verify(self, operation: Operation, report: Report, kind: RetainKind) -> list[Outcome]:
        outcomes = await kind.verify_all(operation, report, self.clock.seconds())
        return [Outcome.BLAMELESS if operation.released and each is Outcome.FAILED else each for each in outcomes]

    async def _is_outage(self, operation: Operation, report: Report, allowed: Callable[[], bool]) -> bool:
        if is_permanent(report.error):
            return False
        self._failing.add((operation.bank, operation.runs[0].document))
        deadline, models_answer = self.settings().drain.op_deadline_seconds, None
        if allowed():
            models_answer = await self.hindsight.models_answer(operation.caller, operation.bank, deadline)
        return is_outage(report.error, models_answer, len(self._failing))

    async def _settle(
        self, operation: Operation, outcomes: Sequence[Outcome], report: Report, kind: RetainKind, outage: bool
    ) -> None:
        """In one transaction, since a batch's outcomes depend on which of its runs are left."""
        settled = [pair for pair in zip(operation.runs, outcomes, strict=True) if pair[1] is not Outcome.IN_DOUBT]
        for run, _ in settled:
            await self._repeat_changes(operation, run, report, kind)

        def record(db: Connection) -> list[bool]:
            if len(settled) < len(outcomes):
                operations.mark_in_doubt(db, operation, self.clock.seconds(), report.changed_at)
            return [self._record(db, operation, run, outcome, report, outage) for run, outcome in settled]

        if settled or operation.in_doubt_since is None:
            for (run, outcome), set_aside in zip(settled, await self.database.write(record), strict=True):
                self.telemetry.run_ended(operation, run, outcome, report, set_aside=set_aside)
        for run, outcome in zip(operation.runs, outcomes, strict=True):
            if outcome is Outcome.IN_DOUBT and operation.in_doubt_since is None:
                logs.warn("operation_unsure", id=operation.id, bank=run.bank, document=run.document)

    async def _count_without_facts(self, operation: Operation, outcomes: Sequence[Outcome], report: Report) -> None:
        names = [run.document for run, each in zip(operation.runs, outcomes, strict=True) if each is Outcome.DELIVERED]
        if not (report.no_facts or operation.kind is Kind.BATCH):  # Hindsight counts facts only for the whole.
            return
        with suppress(Unavailable, KeyRefused):  # They have been delivered all the same.
            if empty := await self.hindsight.without_facts(operation.caller, operation.bank, names):
                await self.database.write(no_facts.add, operation.bank, empty, self.clock.wall())
                self.telemetry.gave_no_facts(operation.bank, empty)

    async def _repeat_changes(self, operation: Operation, run: Run, report: Report, kind: RetainKind) -> None:
        """Delete or patch again what the caller deleted or patched while the operation was under way."""
        if run.revoked:
            await self.revocations.delete_again(operation, run, report)
        elif run.patch:
            for name in await kind.documents(operation, run, report):
                await self.hindsight.patch_document(operation.caller, run.bank, name, run.patch)

    def _record(
        self, db: Connection, operation: Operation, run: Run, outcome: Outcome, report: Report, outage: bool
    ) -> bool:
        """Returns whether the run was set aside."""
        now, drain = self.clock.wall(), self.settings().drain
        match outcome:
            case Outcome.DELIVERED:
                size = operations.deliver(db, run, now, report.extraction_errors, report.carrier)
                if drain.consolidate:
                    pending_consolidations.add(db, run.bank, operation.caller, size, self.clock.seconds())
            case Outcome.DISCARD:
                operations.withdraw(db, [run], now)
            case Outcome.BLAMELESS:
                operations.requeue(db, run, now)
            case Outcome.REPAIR:
                operations.require_repair(db, run, now)
            case Outcome.UNKNOWABLE:
                operations.give_up(db, run, _UNKNOWABLE, now)
            case Outcome.FAILED:
                error = _SKIPPED if report.status is Status.DONE else report.error
                choice = after_failure(run, error, drain, self.clock.seconds(), outage=outage)
                operations.fail(db, run, clean(error[:2000]), choice, now)
                return isinstance(choice, SetAside)
        return outcome is Outcome.UNKNOWABLE
