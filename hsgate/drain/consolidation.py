"""A bank's pending consolidation, which the gate starts once the bank's queue is done."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain import pending_consolidations
from hsgate.drain.follow_on import FollowOn
from hsgate.drain.machine import Ended, Event, Idle, Running
from hsgate.drain.pending_consolidations import Consolidation
from hsgate.errors import StoreUnavailable
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Refused, Unavailable
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.reports import Status
from hsgate.queue.database import Database
from hsgate.queue.model import ANYONE, Caller
from hsgate.schedule.policy import Work
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics
from hsgate.times import epoch

_KEY_RECHECK_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class ConsolidationKind:
    database: Database
    hindsight: Hindsight
    aliases: Aliases
    keys: Keys
    follow_on: FollowOn
    settings: Callable[[], Settings]
    clock: Clock
    metrics: Metrics

    async def add(self, caller: Caller, name: str) -> None:
        """After a change to the bank's facts that did not go through the queue."""
        if self.settings().drain.consolidate:
            with suppress(Refused, Unavailable, StoreUnavailable):  # The bank's next delivery will call for one.
                bank = await self.aliases.id_of(caller, name)
                await self.database.write(pending_consolidations.add, bank, caller, 0, self.clock.seconds())

    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        pending = await self._next(work)
        if pending is None:
            return Idle()
        try:
            wanted = self.settings().drain.consolidate
            if not (wanted and await self.hindsight.needs_consolidating(pending.caller, pending.bank)):
                await self.database.write(pending_consolidations.clear, pending.bank, pending.caller.id)
                return Idle()
            if not allowed():
                return Idle()
            # No id is committed first: a second consolidation finds nothing left to do.
            operation = await self.hindsight.consolidate(pending.caller, pending.bank)
        except KeyRefused:
            return await self._abandon(pending)
        self.metrics.consolidations.inc()
        await self.database.write(pending_consolidations.begin, pending, operation)
        return Running()

    async def poll(self, work: Work, allowed: Callable[[], bool]) -> Event:
        pending = await self._next(work)
        if pending is None or pending.operation is None:
            return Idle()
        try:
            report = await self.hindsight.operation(pending.caller, pending.bank, pending.operation)
            if report.parked:  # Hindsight would retry it for ever, at any hour.
                await self.hindsight.cancel_operation(pending.caller, pending.bank, pending.operation)
                return Running()
            if report.status is Status.RUNNING:
                return Running(orphaned=await self.follow_on.is_blocked(pending.caller, pending.bank))
        except KeyRefused:
            return await self._abandon(pending)

        now, done = self.clock.seconds(), report.status is Status.DONE
        if done:
            await self.database.write(pending_consolidations.clear, pending.bank, pending.caller.id)
        else:
            await self.database.write(
                pending_consolidations.postpone, pending, now + self.settings().drain.retry_wait(pending.failures + 1)
            )
        outcome = report.status.name.lower()
        (logs.info if done else logs.warn)("consolidation", id=pending.operation, bank=pending.bank, outcome=outcome)
        return Ended(
            pending.caller, epoch(report.created_at) if report.created_at else self.clock.wall(), succeeded=done
        )

    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None:
        if pending := await self.database.read(pending_consolidations.next_in, work.bank):
            if overdue:  # Another would only queue behind it.
                until += self.settings().drain.op_deadline_seconds
                with suppress(Unavailable):
                    await self.follow_on.mark_stuck(
                        self.keys.credentials(pending.caller.id) or pending.caller, work.bank
                    )
            await self.database.write(pending_consolidations.postpone, pending, until)

    async def _next(self, work: Work) -> Consolidation | None:
        """With its caller's key. After a restart, it waits until that caller has made any request."""
        pending = await self.database.read(pending_consolidations.next_in, work.bank)
        if pending is None or pending.caller.headers or pending.caller.id == ANYONE:
            return pending
        if caller := self.keys.credentials(pending.caller.id):
            return replace(pending, caller=caller)
        if not pending.failures:
            logs.warn("consolidation", bank=pending.bank, outcome="awaiting_key")
        await self.database.write(pending_consolidations.postpone, pending, self.clock.seconds() + _KEY_RECHECK_SECONDS)
        return None

    async def _abandon(self, pending: Consolidation) -> Idle:
        """The bank's next delivery, under a key that works, makes it pending again."""
        await self.database.write(pending_consolidations.clear, pending.bank, pending.caller.id)
        logs.warn("consolidation", bank=pending.bank, outcome="key_refused")
        return Idle()
