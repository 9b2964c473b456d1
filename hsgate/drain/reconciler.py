"""The second half of a delivery: judge an operation that is not running, and record that in the queue."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from sqlite3 import Connection

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core.failures import SetAside, after_failure, is_outage, is_permanent
from hsgate.core.machine import Ended, Event, Idle, InDoubt, Running
from hsgate.core.outcome import Report, Status, Verdict
from hsgate.core.text import clean
from hsgate.core.times import epoch
from hsgate.core.writes import Operation, Run
from hsgate.drain.kinds.retain import RetainKind
from hsgate.drain.revocations import Revocations
from hsgate.drain.telemetry import DrainTelemetry
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Unavailable
from hsgate.store import operations, pending_consolidations
from hsgate.store.database import Database
from hsgate.telemetry import logs

_UNKNOWABLE = "Nothing shows whether all of this write reached the document. Look at it, then retry or drop the write."


@dataclass(frozen=True, kw_only=True)
class Reconciler:
    database: Database
    hindsight: Hindsight
    banks: Banks
    revocations: Revocations
    settings: Callable[[], Settings]
    clock: Clock
    telemetry: DrainTelemetry
    _failing: set[tuple[str, str]] = field(default_factory=set)
    """Documents that have failed since the last success."""

    async def judge_and_record(self, polled: Operation, report: Report, kind: RetainKind) -> Event | None:
        """None if the operation is yet to be sent."""
        # Asked before the bank is locked, since it takes a call to the model.
        outage = report.status is Status.FAILED and await self._is_outage(polled, report)
        async with self.banks.lock(polled.bank):
            operation = await self.database.read(operations.load, polled.id)  # Its caller may have deleted or patched.
            if operation is None:
                return Idle()
            verdicts = await self._verify(operation, report, kind)
            if Verdict.UNSENT in verdicts:
                return None
            if report.status in (Status.FAILED, Status.STOPPING) and Verdict.IN_DOUBT not in verdicts:
                await self.database.write(operations.abandon, operation, clean(report.error[:2000]))
                if not await kind.abandon(operation, report):
                    return Running()
                # Until that moment, somebody could have run it again.
                verdicts = await self._verify(operation, replace(report, status=Status.FAILED), kind)
            for run, verdict in zip(operation.runs, verdicts, strict=True):
                if verdict is not Verdict.IN_DOUBT:
                    await self._repeat_changes(operation, run, report, kind)
                    set_aside = await self.database.write(self._record, operation, run, verdict, report, outage)
                    self.telemetry.run_ended(operation, run, verdict, report, set_aside=set_aside)
                elif operation.in_doubt_since is None:
                    await self.database.write(operations.mark_in_doubt, operation, self.clock.seconds())
                    logs.warn("operation_unsure", id=operation.id, bank=run.bank, document=run.document)
        if Verdict.IN_DOUBT in verdicts:
            return InDoubt()

        self.telemetry.operation_ended(operation, verdicts, report)
        if Verdict.DELIVERED in verdicts:
            self._failing.clear()
        if outage:
            raise Unavailable("its models do not answer")
        since = epoch(report.created_at) if report.created_at else self.clock.to_wall(operation.opened_at)
        return Ended(operation.caller, since, succeeded=set(verdicts) == {Verdict.DELIVERED})

    async def _verify(self, operation: Operation, report: Report, kind: RetainKind) -> list[Verdict]:
        return [await kind.verify(operation, run, report, self.clock.seconds()) for run in operation.runs]

    async def _is_outage(self, operation: Operation, report: Report) -> bool:
        if is_permanent(report.error):
            return False
        self._failing.add((operation.bank, operation.runs[0].document))
        deadline = self.settings().drain.op_deadline_seconds
        models_answer = await self.hindsight.models_answer(operation.caller, operation.bank, deadline)
        return is_outage(report.error, models_answer, len(self._failing))

    async def _repeat_changes(self, operation: Operation, run: Run, report: Report, kind: RetainKind) -> None:
        """Delete or patch again what the caller deleted or patched while the operation was under way."""
        if run.revoked:
            await self.revocations.delete_again(operation, run, report)
        elif run.patch:
            for name in await kind.documents(operation, run, report):
                await self.hindsight.patch_document(operation.caller, run.bank, name, run.patch)

    def _record(
        self, db: Connection, operation: Operation, run: Run, verdict: Verdict, report: Report, outage: bool
    ) -> bool:
        """Returns whether the run was set aside."""
        now, drain = self.clock.wall(), self.settings().drain
        match verdict:
            case Verdict.DELIVERED:
                size = operations.deliver(db, run, now, report.extraction_errors, report.carrier)
                if drain.consolidate:
                    pending_consolidations.add(db, run.bank, operation.caller, size, self.clock.seconds())
            case Verdict.DISCARD:
                operations.withdraw(db, [run], now)
            case Verdict.REPAIR:
                operations.require_repair(db, run, now)
            case Verdict.UNKNOWABLE:
                operations.give_up(db, run, _UNKNOWABLE, now)
            case Verdict.FAILED:
                choice = after_failure(run, report.error, drain, self.clock.seconds(), outage=outage)
                operations.fail(db, run, clean(report.error[:2000]), choice, now)
                return isinstance(choice, SetAside)
        return verdict is Verdict.UNKNOWABLE
