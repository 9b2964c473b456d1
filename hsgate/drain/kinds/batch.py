"""A retain of several documents. It is sent and polled as any retain, and each document is settled by itself."""

from dataclasses import dataclass

from hsgate.core import batches
from hsgate.core.lifecycle import OperationState
from hsgate.core.outcome import Outcome, Report, Status
from hsgate.core.writes import Operation
from hsgate.drain.kinds.retain import RetainKind
from hsgate.hindsight.server_info import ServerInfo


@dataclass(frozen=True)
class BatchKind(RetainKind):
    server: ServerInfo

    async def verify_all(self, operation: Operation, report: Report, now: float) -> list[Outcome]:
        drain, ended = self.settings().drain, report.status in (Status.FAILED, Status.DONE)
        patience = batches.patience(operation, drain, now) if ended else drain.op_deadline_seconds
        return batches.judge_each(
            operation.runs,
            [await self._read(operation, run, report) for run in operation.runs],
            report,
            sent_at=self.hindsight.clock.to_wall(operation.opened_at),
            arrived=operation.state is not OperationState.PREPARED,
            patient=not operation.released and operation.seconds_in_doubt(now) < patience,
            in_turn=self.server.release.documents_in_turn,
        )

    def is_over(self, report: Report) -> bool:
        return report.status is Status.DONE and not report.ran_again
