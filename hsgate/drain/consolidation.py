"""A bank's pending consolidation, which the gate starts once the bank's queue is done.

One bank's name may stand for several tenants, so each caller has its own. A key leaves the disk with the last write
that was made with it, so none is saved here.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from sqlite3 import Connection

from hsgate.core import Component
from hsgate.drain.follow_on import FollowOn
from hsgate.drain.machine import Allowed, Ended, Event, Idle, Running
from hsgate.errors import StoreUnavailable
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable, UpstreamError
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.reports import Status
from hsgate.queue.model import ANYONE, Caller
from hsgate.schedule.policy import Work
from hsgate.telemetry import logs
from hsgate.times import epoch

_KEY_RECHECK_SECONDS = 300
_OWN = "bank = ? AND caller = ?"


@dataclass(frozen=True, slots=True)
class _Pending:
    bank: str
    caller: Caller
    operation: str | None
    failures: int
    changes: int


@dataclass(kw_only=True, eq=False)
class Consolidations(Component):
    hindsight: Hindsight
    aliases: Aliases
    keys: Keys
    follow_on: FollowOn

    async def note_change(self, caller: Caller, name: str) -> None:
        """Call for a consolidation, after a request that changed the bank's facts without going through the queue."""
        if self.settings().drain.consolidate:
            with suppress(UpstreamError, Unavailable, StoreUnavailable):  # The bank's next delivery will call for one.
                bank = await self.aliases.id_of(caller, name)
                await self.database.write(call_for, bank, caller, 0, self.clock.seconds())

    async def start(self, work: Work, allowed: Allowed) -> Event:
        pending = await self._next(work)
        if pending is None:
            return Idle()
        try:
            wanted = self.settings().drain.consolidate
            if not (wanted and await self.hindsight.needs_consolidating(pending.caller, pending.bank)):
                await self.database.write(clear, pending.bank, pending.caller.id)
                return Idle()
            if not allowed():
                return Idle()
            # No id is committed first: a second consolidation finds nothing left to do.
            operation = await self.hindsight.consolidate(pending.caller, pending.bank)
        except KeyRefused:
            return await self._drop(pending)
        self.metrics.consolidations.inc()
        await self.database.write(_begin, pending, operation)
        return Running()

    async def poll(self, work: Work, allowed: Allowed) -> Event:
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
            return await self._drop(pending)

        fields = {"id": pending.operation, "bank": pending.bank, "outcome": report.status.name.lower()}
        if report.status is Status.DONE:
            await self.database.write(_finish, pending)
            logs.info("consolidation", **fields)
        else:
            wait = self.settings().drain.retry_wait(pending.failures + 1)
            await self.database.write(_postpone, pending, self.clock.seconds() + wait)
            logs.warn("consolidation", **fields)
        since = epoch(report.created_at) if report.created_at else self.clock.wall()
        return Ended(pending.caller, since, succeeded=report.status is Status.DONE)

    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None:
        if pending := await self.database.read(_next_in, work.bank):
            if overdue:  # Another would only queue behind it.
                until += self.settings().drain.op_deadline_seconds
                with suppress(Unavailable):
                    caller = self.keys.credentials(pending.caller.id) or pending.caller
                    await self.follow_on.mark_stuck(caller, work.bank)
            await self.database.write(_postpone, pending, until)

    async def _next(self, work: Work) -> _Pending | None:
        """The bank's pending consolidation, with its caller's key. None until that key has been seen."""
        pending = await self.database.read(_next_in, work.bank)
        if pending is None or pending.caller.id == ANYONE:
            return pending
        if caller := self.keys.credentials(pending.caller.id):
            return replace(pending, caller=caller)
        if not pending.failures:
            logs.warn("consolidation", bank=pending.bank, outcome="awaiting_key")
        await self.database.write(_postpone, pending, self.clock.seconds() + _KEY_RECHECK_SECONDS)
        return None

    async def _drop(self, pending: _Pending) -> Idle:
        """Give up a consolidation whose key is refused. The bank's next delivery makes it pending again."""
        await self.database.write(clear, pending.bank, pending.caller.id)
        logs.warn("consolidation", bank=pending.bank, outcome="key_refused")
        return Idle()


def call_for(db: Connection, bank: str, caller: Caller, size: int, now: float) -> None:
    db.execute(
        """INSERT INTO pending_consolidations (bank, caller, size, first_at, last_at) VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (bank, caller) DO UPDATE
           SET size = size + excluded.size, last_at = excluded.last_at, changes = changes + 1""",
        (bank, caller.id, size, now, now),
    )


def clear(db: Connection, bank: str, caller: str) -> None:
    db.execute(f"DELETE FROM pending_consolidations WHERE {_OWN}", (bank, caller))


def _next_in(db: Connection, bank: str) -> _Pending | None:
    row = db.execute(
        "SELECT * FROM pending_consolidations WHERE bank = ? ORDER BY operation IS NULL, not_before LIMIT 1", (bank,)
    ).fetchone()
    if row is None:
        return None
    return _Pending(bank, Caller(row["caller"], ()), row["operation"], row["failures"], row["changes"])


def _begin(db: Connection, pending: _Pending, operation: str) -> None:
    db.execute(
        f"UPDATE pending_consolidations SET operation = ?, covered = ? WHERE {_OWN}",
        (operation, pending.changes, pending.bank, pending.caller.id),
    )


def _finish(db: Connection, pending: _Pending) -> None:
    """Record that a consolidation has ended. A change that came while it ran calls for another."""
    key = (pending.bank, pending.caller.id)
    db.execute(f"DELETE FROM pending_consolidations WHERE {_OWN} AND changes = covered", key)
    db.execute(f"UPDATE pending_consolidations SET operation = NULL, size = 0, failures = 0 WHERE {_OWN}", key)


def _postpone(db: Connection, pending: _Pending, until: float) -> None:
    db.execute(
        f"UPDATE pending_consolidations SET operation = NULL, not_before = ?, failures = failures + 1 WHERE {_OWN}",
        (until, pending.bank, pending.caller.id),
    )
