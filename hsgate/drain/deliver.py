"""A delivery, from top to bottom: prepare, commit, submit, poll and settle.

`queue/lifecycle.py` says why these steps store each write exactly once.
"""

from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from hsgate.core import Component
from hsgate.drain import failures, ledger, operations
from hsgate.drain.judge import shows_lost_acceptance
from hsgate.drain.machine import Allowed, Event, Idle
from hsgate.drain.prepare import Preparation, PreparedRequest
from hsgate.drain.settle import NeverArrived, Settlement
from hsgate.drain.transports import Transports
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import KeyRefused
from hsgate.hindsight.http import ReplyKind, Unavailable
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.lifecycle import Change
from hsgate.queue.model import Kind, Operation
from hsgate.schedule.policy import Work


@dataclass(kw_only=True, eq=False)
class Delivery(Component):
    """Sends a document's writes to Hindsight, and polls their operation. `Drain` calls it for each step of a job."""

    preparation: Preparation
    settlement: Settlement
    transports: Transports
    aliases: Aliases
    banks: Banks

    async def start(self, work: Work, allowed: Allowed) -> Event:
        return await self._unless_key_refused(work, self._start(work, allowed))

    async def poll(self, work: Work, allowed: Allowed) -> Event:
        return await self._unless_key_refused(work, self._resume(work, allowed))

    async def postpone(self, work: Work, until: float, *, overdue: bool = False) -> None:
        await self.database.write(operations.postpone, work.bank, work.document, until, overdue)

    async def _start(self, work: Work, allowed: Allowed) -> Event:
        await self.aliases.resolve_all()  # A document's writes must all be in one place before any of them goes.
        earlier = await self.database.read(operations.find, work.bank, work.document)
        if earlier and not isinstance(event := await self._poll(earlier, allowed), NeverArrived):
            return event

        async with AsyncExitStack() as locked:
            await locked.enter_async_context(self.banks.lock(work.bank))
            request = await self.preparation.prepare(work)
            if request is None or not await self._commit(request):
                return Idle()
            if not allowed():
                await self._note_not_sent(request)
                return Idle()
            if request.operation.kind is Kind.MULTI_ITEM:  # It takes as long as the model, too long to hold the bank.
                await locked.aclose()
            report = await self._submit(request)
        event = await self.settlement.follow(request.operation, report, allowed)
        return Idle() if isinstance(event, NeverArrived) else event

    async def _resume(self, work: Work, allowed: Allowed) -> Event:
        operation = await self.database.read(operations.find, work.bank, work.document)
        if operation is None:
            return Idle()
        if not isinstance(event := await self._poll(operation, allowed), NeverArrived):
            return event
        await self.postpone(work, self.clock.seconds())  # To send it again is a new start, which the policy must allow.
        return Idle()

    async def _unless_key_refused(self, work: Work, step: Coroutine[Any, Any, Event]) -> Event:
        try:
            return await step
        except KeyRefused as error:
            reason = f"{failures.KEY_REFUSED} (HTTP {error.reply.status}). Retry with a new one."
            change = Change.REFUSE_KEY if error.reply.kind is ReplyKind.BAD_KEY else Change.FORBID
            caller, now = error.caller.id, self.clock.wall()
            await ledger.set_aside(
                self.database,
                work.bank,
                work.document,
                "key_refused",
                lambda db: operations.refuse_key(db, work.bank, work.document, caller, change, reason, now),
            )
            return Idle()

    async def _commit(self, request: PreparedRequest) -> bool:
        writes = [write for run in request.runs for write in run.writes]
        unchanged = [run.writes[0] for run in request.runs if run.found_unchanged]
        return await self.database.write(operations.begin, request.operation, writes, unchanged)

    async def _submit(self, request: PreparedRequest) -> Report:
        operation = request.operation
        try:
            report = await self.transports.submit(operation, request.body)
        except KeyRefused:
            await self._note_not_sent(request)
            raise
        except Unavailable as failure:
            # A retain with an id just goes again under it. The others must not pay for Hindsight's being busy.
            busy = failure.reply if failure.reply and failure.reply.kind is ReplyKind.BUSY else None
            has_no_id = operation.kind is not Kind.RETAIN
            if failure.never_sent or (has_no_id and busy and "detail" in busy.json()):
                await self._note_not_sent(request)
            elif has_no_id and busy:  # A proxy's words, which leave open whether it passed the request on.
                await self.database.write(operations.mark_turned_away, operation)
            raise
        if report.submitted_bytes:
            await self._acknowledge(operation, report)
        elif report.status is Status.FAILED:  # Hindsight keeps no record of a synchronous request to poll again.
            await self.database.write(operations.mark_failed, operation, report, self.clock.seconds())
        return report

    async def _note_not_sent(self, request: PreparedRequest) -> None:
        runs = request.operation.runs
        if request.is_resend:  # The earlier try may still arrive, so the operation stays.
            await self.database.write(operations.postpone, runs[0].bank, runs[0].document, self.clock.seconds())
        else:
            await self.database.write(operations.requeue, runs, self.clock.wall())

    async def _acknowledge(self, operation: Operation, report: Report) -> None:
        self.metrics.submitted.inc()
        self.metrics.submitted_bytes.inc(report.submitted_bytes)
        await self.database.write(operations.acknowledge, operation, report)

    async def _poll(self, operation: Operation, allowed: Allowed) -> Event | NeverArrived:
        report = await self.transports.poll_and_cancel_retries(operation)
        if shows_lost_acceptance(operation, report):
            await self._acknowledge(operation, report)
        return await self.settlement.follow(operation, report, allowed)
