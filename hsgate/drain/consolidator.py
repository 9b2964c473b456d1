"""Starts the one consolidation that a bank is owed, and sees it to its end."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core.machine import Ended, Event, Idle, Running
from hsgate.core.outcome import Status
from hsgate.core.policy import Work
from hsgate.core.times import epoch
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.store import pending_consolidations
from hsgate.store.database import Database
from hsgate.store.pending_consolidations import Debt
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics


@dataclass(frozen=True)
class Consolidator:
    database: Database
    hindsight: Hindsight
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics

    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        debt = await self.database.read(pending_consolidations.next_in, work.bank)
        if debt is None:
            return Idle()
        try:
            wanted = self.settings().drain.consolidate
            if not (wanted and await self.hindsight.leaves_consolidation_to_others(debt.caller, debt.bank)):
                await self.database.write(pending_consolidations.clear, debt.bank, debt.caller)
                return Idle()
            if not allowed():
                return Idle()
            # No id is committed first: a second consolidation finds nothing left to do.
            operation = await self.hindsight.consolidate(debt.caller, debt.bank)
        except KeyRefused:
            return await self._abandon(debt)
        self.metrics.consolidations.inc()
        await self.database.write(pending_consolidations.begin, debt, operation)
        return Running()

    async def check(self, work: Work) -> Event:
        debt = await self.database.read(pending_consolidations.next_in, work.bank)
        if debt is None or debt.operation is None:
            return Idle()
        try:
            report = await self.hindsight.operation(debt.caller, debt.bank, debt.operation)
        except KeyRefused:
            return await self._abandon(debt)
        if report.status is Status.RUNNING:
            return Running()

        now, done = self.clock.seconds(), report.status is Status.DONE
        if done:
            await self.database.write(pending_consolidations.clear, debt.bank, debt.caller)
        else:
            await self.database.write(
                pending_consolidations.postpone, debt, now + self.settings().drain.retry_wait(debt.failures + 1)
            )
        outcome = report.status.name.lower()
        (logs.info if done else logs.warn)("consolidation", id=debt.operation, bank=debt.bank, outcome=outcome)
        return Ended(debt.caller, epoch(report.created_at) if report.created_at else now, succeeded=done)

    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None:
        if debt := await self.database.read(pending_consolidations.next_in, work.bank):
            await self.database.write(pending_consolidations.postpone, debt, until)

    async def _abandon(self, debt: Debt) -> Idle:
        """The bank's next delivery, under a key that works, makes it owed again."""
        await self.database.write(pending_consolidations.clear, debt.bank, debt.caller)
        logs.warn("consolidation", bank=debt.bank, outcome="key_refused")
        return Idle()
