"""Work that Hindsight does not finish: naming it, and releasing it on the operator's word."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from hsgate import prose
from hsgate.core import Component
from hsgate.drain import operations
from hsgate.drain.follow_on import FollowOn, StuckTask
from hsgate.drain.judge import can_store_nothing_more
from hsgate.drain.transports import Transports
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.model import Json, Operation, Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs
from hsgate.times import epoch


class ReleaseResult(StrEnum):
    """What became of a piece of work that the operator asked to release."""

    RELEASED = auto()
    FINISHED = auto()
    MAY_BE_RUNNING = auto()
    NOT_RESTARTED = auto()
    CANNOT_CANCEL = auto()
    UNKNOWN = auto()


_WHY_LEFT = {
    ReleaseResult.MAY_BE_RUNNING: (
        "A worker of Hindsight's may still be storing it, and would then double it or overwrite a newer write. "
        "Restart all of Hindsight's workers, and then release it again, saying that you have."
    ),
    ReleaseResult.NOT_RESTARTED: "Hindsight has worked on it since its last restart, and may still be storing it.",
    ReleaseResult.CANNOT_CANCEL: (
        "This Hindsight cannot cancel running work. Start it under its old HINDSIGHT_API_WORKER_ID, "
        "or run `hindsight-admin decommission-worker` with that id, and it will finish the work."
    ),
    ReleaseResult.UNKNOWN: "Hindsight did not answer, or refused the key, so whether it has been cancelled is unknown.",
}


@dataclass(kw_only=True, eq=False)
class Stuck(Component):
    """Lists the operations that Hindsight does not finish, for status. The admin API has it release them."""

    hindsight: Hindsight
    monitor: Monitor
    banks: Banks
    transports: Transports
    follow_on: FollowOn

    def describe(self, blocking: Sequence[Operation]) -> list[Json]:
        """The stuck work: the operations that will not clear by themselves, and stuck follow-on tasks."""
        stuck = [self._describe(operation) for operation in blocking if not operation.clears_by_itself]
        return [*stuck, *map(self._describe_task, self.follow_on.stuck.values())]

    async def find(self, scope: Scope, ids: Collection[str] | None = None) -> list[Json]:
        """The stuck work in `scope`. With `ids`, only that which has one of them."""
        return [
            work
            for work in self.describe(await self.database.read(operations.blocking))
            if (ids is None or work["id"] in ids)
            and scope.covers(work["bank"], None)
            and scope.document in (None, *work["documents"])
        ]

    async def release(self, found: Sequence[Json], *, workers_restarted: bool) -> list[Json]:
        """Release the stuck work in `found`. Returns each piece with its `outcome`, and why it is `left`, if so."""
        done = []
        for work in found:
            try:
                if task := self.follow_on.stuck.get(work["id"]):
                    outcome = await self._release_task(task)
                else:
                    async with self.banks.lock(work["bank"]):
                        outcome = await self._release(work["id"], workers_restarted=workers_restarted)
            except (Unavailable, KeyRefused):
                outcome = ReleaseResult.UNKNOWN
            for document in work["documents"] or [""]:  # No document has the empty name, so that is its consolidation.
                await self.database.write(backlog.clear_backoff, Scope(work["bank"], document))
            done.append(work | {"outcome": outcome, "left": _WHY_LEFT.get(outcome)})
        left = sum(bool(work["left"]) for work in done)
        logs.info("released", released=len(done) - left, left=left)
        return done

    async def _release_task(self, task: StuckTask) -> ReleaseResult:
        await self.hindsight.cancel_operation(task.caller, task.bank, task.id)
        await self.follow_on.forget_ended(task.bank)
        return ReleaseResult.CANNOT_CANCEL if task.id in self.follow_on.stuck else ReleaseResult.RELEASED

    async def _release(self, name: str, *, workers_restarted: bool) -> ReleaseResult:
        """Release one operation. Its writes go again only once it is cancelled, and its worker is known to be gone."""
        if (operation := await self.database.read(operations.load, name)) is None:
            return ReleaseResult.FINISHED
        report = await self.transports.poll_and_cancel_retries(operation)
        if can_store_nothing_more(operation, report):  # The drain's next poll delivers it, or counts its failure.
            return ReleaseResult.FINISHED
        if not workers_restarted:
            return ReleaseResult.MAY_BE_RUNNING
        started_at = await self.monitor.worker_started_at()
        if started_at is not None and started_at <= self._last_sign_of(operation, report):
            return ReleaseResult.NOT_RESTARTED
        if report.status is Status.RUNNING:
            for each in report.children or (operation.id,):
                await self.hindsight.cancel_operation(operation.caller, operation.bank, each)
            report = await self.transports.poll(operation)
        if report.status is Status.RUNNING:
            return ReleaseResult.CANNOT_CANCEL
        await self.database.write(operations.mark_cannot_land, operation, report, self.clock.seconds())
        return ReleaseResult.RELEASED

    def _last_sign_of(self, operation: Operation, report: Report) -> float:
        """The latest time at which a worker is known to have had the operation, by Hindsight's clock."""
        began = epoch(report.created_at) if report.created_at else self.monitor.on_its_clock(operation.opened_at)
        return max(began, report.running_since or report.changed_at or operation.record_changed_at or 0)

    def _describe(self, operation: Operation) -> Json:
        documents, since = [run.document for run in operation.runs], self.clock.to_wall(operation.opened_at)
        return self._entry(operation.id, operation.kind.label, operation.bank, documents, since)

    def _describe_task(self, task: StuckTask) -> Json:
        return self._entry(task.id, task.task, task.bank, [], task.since)

    def _entry(self, name: str, kind: str, bank: str, documents: list[str], since: float) -> Json:
        age = prose.duration(self.clock.wall() - since)
        text = f"{kind.replace('_', ' ')} of {prose.place(bank, documents)}, which began {age} ago"
        return {"id": name, "kind": kind, "bank": bank, "documents": documents, "since": since, "text": text}
