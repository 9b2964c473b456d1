"""Work that Hindsight does not finish: naming it, and releasing it on the operator's word."""

from collections.abc import Sequence
from dataclasses import dataclass

from hsgate import prose
from hsgate.core import Component
from hsgate.drain import operations
from hsgate.drain.follow_on import FollowOn, StuckTask
from hsgate.drain.transports import Transports
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.model import Json, Operation, Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs

_MAY_BE_RUNNING = (
    "A worker of Hindsight's may still be storing it, and would then double it or overwrite a newer write. "
    "Restart all of Hindsight's workers, and then release it again, saying that you have (`--workers-restarted`)."
)
_RESUMED = "Hindsight has been at it since it restarted, and may still be storing it."
_CANNOT_CANCEL = (
    "This Hindsight cannot cancel running work. Start it under its old HINDSIGHT_API_WORKER_ID, "
    "or run `hindsight-admin decommission-worker` with that id, and it will finish the work."
)


@dataclass(kw_only=True, eq=False)
class Stuck(Component):
    hindsight: Hindsight
    monitor: Monitor
    banks: Banks
    transports: Transports
    follow_on: FollowOn

    def describe(self, held: Sequence[Operation]) -> list[Json]:
        """The stuck work: the operations that will not clear by themselves, and stuck follow-on tasks."""
        stuck = [self._describe(operation) for operation in held if not operation.clears_by_itself]
        return [*stuck, *map(self._describe_task, self.follow_on.stuck.values())]

    async def release(self, scope: Scope, *, workers_restarted: bool) -> list[Json]:
        """Release the stuck work in `scope`. Returns each piece, with why it was `left` if it could not be released."""
        done = []
        for operation in await self.database.read(operations.blocking):
            is_meant = workers_restarted or not operation.clears_by_itself
            if is_meant and any(scope.covers(run.bank, run.document) for run in operation.runs):
                async with self.banks.lock(operation.bank):
                    left = await self._release(operation.id, workers_restarted=workers_restarted)
                done.append(self._describe(operation) | {"left": left})
        for task in list(self.follow_on.stuck.values()):
            if scope.document is None and scope.covers(task.bank, None):
                await self.hindsight.cancel_operation(task.caller, task.bank, task.id)
                await self.follow_on.forget_ended(task.bank)
                done.append(
                    self._describe_task(task) | {"left": _CANNOT_CANCEL if task.id in self.follow_on.stuck else None}
                )
        await self.database.write(backlog.clear_backoff, scope)
        logs.info(
            "released", released=sum(not each["left"] for each in done), left=sum(bool(each["left"]) for each in done)
        )
        return done

    async def _release(self, name: str, *, workers_restarted: bool) -> str | None:
        """Release one operation, or return why not. It must be cancelled, and its worker known to be gone."""
        if (operation := await self.database.read(operations.load, name)) is None:
            return None
        report = await self.transports.poll_and_cancel_retries(operation)
        if report.status is Status.DONE and not report.ran_again:  # The drain's next poll delivers it.
            return None
        if not workers_restarted:
            return _MAY_BE_RUNNING
        if await self._has_been_resumed(operation, report):
            return _RESUMED
        if report.status is Status.RUNNING:
            for each in report.children or (operation.id,):
                await self.hindsight.cancel_operation(operation.caller, operation.bank, each)
            report = await self.transports.poll(operation)
        if report.status is Status.RUNNING:
            return _CANNOT_CANCEL
        await self.database.write(operations.mark_cannot_land, operation, report, self.clock.seconds())
        return None

    async def _has_been_resumed(self, operation: Operation, report: Report) -> bool:
        """Whether a worker has taken the operation up again since a restart, as one that keeps its id does."""
        last_sign = report.running_since or report.changed_at
        if last_sign is None or not await self.monitor.has_restarted_since(self.clock.to_wall(operation.opened_at)):
            return False
        return not await self.monitor.has_restarted_since(last_sign)

    def _describe(self, operation: Operation) -> Json:
        documents, since = [run.document for run in operation.runs], self.clock.to_wall(operation.opened_at)
        return self._entry(operation.id, operation.kind.label, operation.bank, documents, since)

    def _describe_task(self, task: StuckTask) -> Json:
        return self._entry(task.id, task.task, task.bank, [], task.since)

    def _entry(self, name: str, kind: str, bank: str, documents: list[str], since: float) -> Json:
        age = prose.duration(self.clock.wall() - since)
        text = f"{kind.replace('_', ' ')} of {prose.place(bank, documents)}, which began {age} ago"
        return {"id": name, "kind": kind, "bank": bank, "documents": documents, "since": since, "text": text}
