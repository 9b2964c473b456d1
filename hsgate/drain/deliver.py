"""A document's way to Hindsight, whatever the kind of its writes: prepare, commit, submit, poll, judge, record."""

from collections.abc import Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from hsgate.clock import Clock
from hsgate.drain import operations
from hsgate.drain.failures import KEY_REFUSED
from hsgate.drain.machine import Event, Idle, Running
from hsgate.drain.reconciler import Reconciler
from hsgate.drain.resends import Resends
from hsgate.drain.submitter import Submitter
from hsgate.drain.transports import RetainKind
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import KeyRefused
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.database import Database
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Kind, Operation
from hsgate.schedule.policy import Work
from hsgate.telemetry import logs


@dataclass(frozen=True, kw_only=True)
class Delivery:
    database: Database
    aliases: Aliases
    banks: Banks
    kinds: Mapping[Kind, RetainKind]
    submitter: Submitter
    resends: Resends
    reconciler: Reconciler
    monitor: Monitor
    clock: Clock

    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        """`allowed` is asked at the last moment, since a window can close while the request is being prepared."""
        return await self._unless_key_refused(work, self._start(work, allowed))

    async def poll(self, work: Work, allowed: Callable[[], bool]) -> Event:
        return await self._unless_key_refused(work, self._resume(work, allowed))

    async def postpone(self, work: Work, until: float, *, overdue: bool = False) -> None:
        await self.database.write(operations.postpone, work.bank, work.document, until, overdue=overdue)

    async def _start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        await self.aliases.resolve_all()  # A document's writes must all be in one place before any of them goes.
        earlier = await self.database.read(operations.find, work.bank, work.document)
        if earlier and (event := await self._poll(earlier, allowed)):
            return event

        async with AsyncExitStack() as locked:
            await locked.enter_async_context(self.banks.lock(work.bank))
            request = await self.submitter.prepare(work)
            if request is None or not await self.submitter.commit(request):
                return Idle()
            if not allowed():
                await self.submitter.take_back(request)
                return Idle()
            kind = self.kinds[request.operation.kind]
            if kind.synchronous:  # It takes as long as the model does, which is too long to hold the bank.
                await locked.aclose()
            report = await self.submitter.submit(request, kind)
        return await self._judge(request.operation, report, allowed) or Idle()

    async def _resume(self, work: Work, allowed: Callable[[], bool]) -> Event:
        operation = await self.database.read(operations.find, work.bank, work.document)
        if operation and (event := await self._poll(operation, allowed)):
            return event
        if operation:  # Sending it is a new start, which the policy must allow.
            await self.postpone(work, self.clock.seconds())
        return Idle()

    async def _poll(self, operation: Operation, allowed: Callable[[], bool]) -> Event | None:
        """None if Hindsight has never heard of the operation."""
        report = await self.kinds[operation.kind].poll(operation)
        if report.status is not Status.MISSING and operation.state is OperationState.PREPARED:
            await self.submitter.acknowledge(operation, 0)  # The reply to its submit was lost.
        return await self._judge(operation, report, allowed)

    async def _judge(self, operation: Operation, report: Report, allowed: Callable[[], bool]) -> Event | None:
        if report.status is Status.RUNNING:
            orphaned = await self.monitor.has_restarted_since(report.running_since)
            return Running(overdue_before=operation.state is OperationState.OVERDUE, orphaned=orphaned)
        failed = report.status in (Status.FAILED, Status.STOPPING) and report.carrier == operation.id
        if failed and self.resends.may_be_in_transit(operation):  # Deleting it would free its id for that try.
            return Running()
        return await self.reconciler.judge_and_record(operation, report, self.kinds[operation.kind], allowed)

    async def _unless_key_refused(self, work: Work, step: Coroutine[Any, Any, Event]) -> Event:
        try:
            return await step
        except KeyRefused as refusal:
            reason = f"{KEY_REFUSED} (HTTP {refusal.reply.status}). Retry with a new one."
            count = await self.database.write(
                operations.refuse_key, work.bank, work.document, refusal.caller.id, reason, self.clock.wall()
            )
            logs.warn("set_aside", bank=work.bank, document=work.document, writes=count, cause="key_refused")
            return Idle()
