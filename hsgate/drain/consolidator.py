"""Starts the one consolidation that a bank is owed, and sees it to its end."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate import logs
from hsgate.core.machine import Clear, Ended, Event, Running
from hsgate.core.outcome import Status
from hsgate.core.policy import Work
from hsgate.core.times import epoch
from hsgate.metrics import Metrics
from hsgate.settings import Settings
from hsgate.store import debts
from hsgate.store.debts import Debt
from hsgate.store.queue import Queue
from hsgate.upstream.hindsight import Hindsight, KeyRefused


@dataclass(frozen=True)
class Consolidator:
    queue: Queue
    hindsight: Hindsight
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics

    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        debt = await self.queue.read(debts.next_in, work.bank)
        if debt is None:
            return Clear()
        try:
            wanted = self.settings().drain.consolidate
            if not (wanted and await self.hindsight.leaves_consolidation_to_others(debt.caller, debt.bank)):
                await self.queue.write(debts.clear, debt.bank, debt.caller)
                return Clear()
            if not allowed():
                return Clear()
            # No id is committed first: a second consolidation finds nothing left to do.
            operation = await self.hindsight.consolidate(debt.caller, debt.bank)
        except KeyRefused:
            return await self._abandon(debt)
        self.metrics.consolidations.inc()
        await self.queue.write(debts.begin, debt, operation)
        return Running()

    async def check(self, work: Work) -> Event:
        debt = await self.queue.read(debts.next_in, work.bank)
        if debt is None or debt.operation is None:
            return Clear()
        try:
            report = await self.hindsight.operation(debt.caller, debt.bank, debt.operation)
        except KeyRefused:
            return await self._abandon(debt)
        if report.status is Status.RUNNING:
            return Running()

        now, done = self.clock.seconds(), report.status is Status.DONE
        if done:
            await self.queue.write(debts.clear, debt.bank, debt.caller)
        else:
            await self.queue.write(debts.put_off, debt, now + self.settings().drain.retry_wait(debt.failures + 1))
        outcome = report.status.name.lower()
        (logs.info if done else logs.warn)("consolidation", id=debt.operation, bank=debt.bank, outcome=outcome)
        return Ended(debt.caller, epoch(report.created_at) if report.created_at else now, succeeded=done)

    async def put_off(self, work: Work, until: float, *, overdue: bool) -> None:
        if debt := await self.queue.read(debts.next_in, work.bank):
            await self.queue.write(debts.put_off, debt, until)

    async def _abandon(self, debt: Debt) -> Clear:
        """The bank's next delivery, under a key that works, makes it owed again."""
        await self.queue.write(debts.clear, debt.bank, debt.caller)
        logs.warn("consolidation", bank=debt.bank, outcome="key_refused")
        return Clear()
