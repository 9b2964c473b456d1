"""An asynchronous retain, under an operation id that the gate chose. Hindsight takes an id only once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from pydantic_core import to_json

from hsgate.config.settings import Settings
from hsgate.core.lifecycle import OperationState
from hsgate.core.outcome import Report, Status, Verdict, judge, needs_document
from hsgate.core.writes import Json, Operation, RemoteDocument, Run
from hsgate.hindsight.client import Hindsight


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
        return await self.hindsight.operation(operation.caller, operation.bank, operation.id)

    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Verdict:
        return self._judge(operation, run, report, await self._read(operation, run, report), now)

    async def documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """The ids under which Hindsight stored the run."""
        return [run.document]

    async def _read(self, operation: Operation, run: Run, report: Report) -> RemoteDocument | None:
        wanted = needs_document(run, report.status)
        return await self.hindsight.document(operation.caller, run.bank, run.document) if wanted else None

    def _judge(
        self, operation: Operation, run: Run, report: Report, stored: RemoteDocument | None, now: float
    ) -> Verdict:
        patient = operation.seconds_in_doubt(now) < self.settings().drain.op_deadline_seconds
        arrived = operation.state is not OperationState.PREPARED
        return judge(run, report.status, stored, arrived=arrived, patient=patient)
