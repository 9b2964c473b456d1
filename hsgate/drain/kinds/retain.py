"""An asynchronous retain, under an operation id that the gate chose. Hindsight takes an id only once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic_core import to_json

from hsgate.config.settings import Settings
from hsgate.core.lifecycle import OperationState
from hsgate.core.outcome import Outcome, Report, Status, is_stored_by, judge, needs_document
from hsgate.core.writes import Json, Operation, RemoteDocument, Run
from hsgate.hindsight.client import Hindsight

_TIME_TO_CANCEL = 0.25  # A child that a worker has taken up meanwhile would be in doubt for an hour.


@dataclass(frozen=True)
class RetainKind:
    """The other kinds of write override what they do differently."""

    hindsight: Hindsight
    settings: Callable[[], Settings]
    synchronous: ClassVar[bool] = False

    async def submit(self, operation: Operation, body: Json) -> Report:
        request = to_json(body | {"async": True, "operation_id": operation.id})
        return await self.hindsight.submit(operation, request, Status.RUNNING)

    async def poll(self, operation: Operation) -> Report:
        report = await self.hindsight.operation(operation.caller, operation.bank, operation.id)
        if await self._cancel_retries(operation, report):
            report = await self.hindsight.operation(operation.caller, operation.bank, operation.id)
        return self._as_abandoned(operation, report)

    async def abandon(self, operation: Operation, report: Report) -> bool:
        """Delete a failed operation, which anyone could run again. False if somebody just has."""
        caller, bank = operation.caller, operation.bank
        for child in reversed(report.children):
            if not await self.hindsight.delete_operation(caller, bank, child):
                return False
        if not await self.hindsight.delete_operation(caller, bank, operation.id):
            # Before 1.0, it may still be pending.
            await self.hindsight.cancel_operation(caller, bank, operation.id)
            await self.hindsight.delete_operation(caller, bank, operation.id)
        return True

    async def verify_all(self, operation: Operation, report: Report, now: float) -> list[Outcome]:
        return [await self.verify(operation, run, report, now) for run in operation.runs]

    def is_over(self, report: Report) -> bool:
        """Whether it can store nothing more."""
        return report.status in (Status.DONE, Status.FAILED)

    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Outcome:
        return self._judge(operation, run, report, await self._read(operation, run, report), now)

    async def documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """The ids under which Hindsight stores the run."""
        return [run.document]

    async def own_documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """Those of them that hold what the run stored, and nothing that anyone has written since."""
        stored = await self.hindsight.document(operation.caller, run.bank, run.document)
        return [run.document] if is_stored_by(stored, run.fingerprint) else []

    async def _cancel_retries(self, operation: Operation, report: Report) -> bool:
        """Hindsight would retry a failure at any hour, and over newer writes. The gate retries it instead."""
        soon = self.hindsight.clock.wall() + _TIME_TO_CANCEL
        parked = [child for child, retry_at in report.parked.items() if retry_at > soon]
        for child in parked:
            await self.hindsight.cancel_operation(operation.caller, operation.bank, child)
        return bool(parked)

    def _as_abandoned(self, operation: Operation, report: Report) -> Report:
        """If deleting it from Hindsight was cut short, what is left there no longer shows that it failed."""
        running_again = report.status is Status.RUNNING and report.children
        if operation.state is OperationState.ABANDONED and not running_again:
            return replace(report, status=Status.FAILED, error=operation.error)
        return report

    async def _read(self, operation: Operation, run: Run, report: Report) -> RemoteDocument | None:
        wanted = needs_document(run, report.status)
        return await self.hindsight.document(operation.caller, run.bank, run.document) if wanted else None

    def _judge(
        self, operation: Operation, run: Run, report: Report, stored: RemoteDocument | None, now: float
    ) -> Outcome:
        patient = operation.seconds_in_doubt(now) < self.settings().drain.op_deadline_seconds
        arrived = operation.state is not OperationState.PREPARED
        return judge(run, report.status, stored, arrived=arrived, patient=patient)
