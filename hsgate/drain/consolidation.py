"""Seeing to it that a bank's facts are consolidated.

Every delivery makes its bank's consolidation *pending*, and it stays so until Hindsight shows no fact that waits for
one. Hindsight mostly gets there by itself. The drain starts a consolidation if it has not: because `drain.consolidate`
leaves that to the gate, or because Hindsight's own has failed or is held.

One bank's name may stand for several tenants, so each caller has its own. A key leaves the disk with the last write
that was made with it, so none is saved here.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from hsgate.queue.model import ANYONE, Caller, Json, Scope
from hsgate.schedule.policy import Work
from hsgate.telemetry import logs
from hsgate.times import DAY, epoch

_KEY_RECHECK_SECONDS = 300
_OWN = "bank = ? AND caller = ?"


@dataclass(frozen=True, slots=True)
class _Pending:
    bank: str
    caller: Caller
    operation: str | None
    failures: int
    """How many consolidations the gate has started for it, without getting there."""
    changes: int
    covered: int
    size: int = 0
    """The bytes that have been delivered to the bank since its last consolidation."""


@dataclass(kw_only=True, eq=False)
class Consolidations(Component):
    """Records which banks need a consolidation, and has Hindsight run one when `Drain` starts that job."""

    hindsight: Hindsight
    aliases: Aliases
    keys: Keys
    follow_on: FollowOn
    _awaiting_key: set[tuple[str, str]] = field(default_factory=set)
    """The banks and callers whose wait for a key has been logged."""

    async def note_change(self, caller: Caller, name: str) -> None:
        """Call for a consolidation, after a request that changed the bank's facts without going through the queue.

        Such a change takes observations away. While a consolidation is pending, recall gives the facts in their place.
        With neither `drain.consolidate` nor the model proxy, Hindsight makes them again at once.
        """
        if self.settings().drain.consolidate or self.settings().model:
            with suppress(UpstreamError, Unavailable, StoreUnavailable):  # The bank's next delivery will call for one.
                bank = await self.aliases.id_of(caller, name)
                await self.database.write(call_for, bank, caller, 0, self.clock.seconds())

    async def clear_if_done(self, caller: Caller, bank: str) -> None:
        if pending := await self.database.read(_find, bank, caller.id):
            await self._is_owed(replace(pending, caller=caller))

    async def clear_those_that_hindsight_has_done(self) -> None:
        """Clear pending consolidations that no delivery has called for, once Hindsight has run them by itself."""
        if not self.settings().drain.consolidate:
            for pending in await self.database.read(_all_in, Scope()):
                if not (pending.size or pending.operation or pending.failures) and (own := self._with_key(pending)):
                    await self._is_owed(own)

    async def owed_in(self, scope: Scope) -> list[Json]:
        """The pending consolidations, each with whether it waits for its caller to show a key."""
        found = await self.database.read(_all_in, scope)
        return [{"bank": each.bank, "needs_key": self._with_key(each) is None} for each in found]

    async def start(self, work: Work, allowed: Allowed) -> Event:
        pending = await self._next(work)
        if pending is None or not await self._is_owed(pending) or not allowed():
            return Idle()
        caller, bank = pending.caller, pending.bank
        try:
            if await self.follow_on.is_blocked(caller, bank):
                await self._try_later(pending)
                return Idle()
            await self.follow_on.cancel_parked_consolidations(caller, bank)
            await self.hindsight.recover_failed_facts(caller, bank)
            # No id is committed first: a second consolidation finds nothing left to do.
            operation = await self.hindsight.consolidate(caller, bank)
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
        succeeded = report.status is Status.DONE
        await self._try_later(pending, has_run=succeeded)  # Unless the facts then turn out to be consolidated.
        log = logs.info if succeeded else logs.warn
        log("consolidation", id=pending.operation, bank=pending.bank, outcome=report.status.name.lower())
        return Ended(pending.caller, epoch(report.created_at) if report.created_at else self.clock.wall(), succeeded)

    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None:
        if pending := await self.database.read(_next_in, work.bank):
            if overdue:  # Another would only queue behind it.
                until += self.settings().drain.op_deadline_seconds
                with suppress(Unavailable):
                    await self.follow_on.mark_stuck((self._with_key(pending) or pending).caller, work.bank)
            await self.database.write(_postpone, pending, until, has_run=False)

    async def _is_owed(self, pending: _Pending) -> bool:
        """Whether the bank still needs a consolidation that is the gate's concern. If not, it stops being pending."""
        try:
            is_owed = await self._needs_one(pending)
        except KeyRefused:
            await self._drop(pending)
            return False
        if not is_owed:
            await self.database.write(_clear_unless_changed, pending)
        return is_owed

    async def _needs_one(self, pending: _Pending) -> bool:
        caller, bank, by_the_gate = pending.caller, pending.bank, self.settings().drain.consolidate
        settings = await self.hindsight.bank_settings(caller, bank)
        if settings is None or not settings.keeps_observations:
            return False
        if by_the_gate and not settings.consolidates_by_itself and pending.changes != pending.covered:
            return True
        is_left_to_its_owner = not (by_the_gate or settings.consolidates_by_itself)
        return not is_left_to_its_owner and await self.hindsight.has_unconsolidated_facts(caller, bank)

    async def _try_later(self, pending: _Pending, *, has_run: bool = False) -> None:
        """Back off steeply, since each try at a fact that always fails costs many model calls."""
        wait = min(self.settings().drain.retry_backoff_seconds * 4.0 ** min(pending.failures, 20), DAY)
        await self.database.write(_postpone, pending, self.clock.seconds() + wait, has_run=has_run)

    async def _next(self, work: Work) -> _Pending | None:
        """The bank's pending consolidation, with its caller's key. None until that key has been seen."""
        if (pending := await self.database.read(_next_in, work.bank)) is None:
            return None
        if with_key := self._with_key(pending):
            return with_key
        if (pending.bank, pending.caller.id) not in self._awaiting_key:
            self._awaiting_key.add((pending.bank, pending.caller.id))
            logs.warn("consolidation", bank=pending.bank, outcome="awaiting_key")
        await self.database.write(_await_key, pending, self.clock.seconds() + _KEY_RECHECK_SECONDS)
        return None

    def _with_key(self, pending: _Pending) -> _Pending | None:
        caller = pending.caller if pending.caller.id == ANYONE else self.keys.credentials(pending.caller.id)
        return replace(pending, caller=caller) if caller else None

    async def _drop(self, pending: _Pending) -> Idle:
        """Give up a consolidation whose key is refused. The bank's next delivery makes it pending again."""
        await self.database.write(clear, pending.bank, pending.caller.id)
        logs.warn("consolidation", bank=pending.bank, outcome="key_refused")
        return Idle()


def call_for(db: Connection, bank: str, caller: Caller, size: int, now: float) -> None:
    db.execute(
        """INSERT INTO pending_consolidations (bank, caller, size, first_at, last_at) VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (bank, caller) DO UPDATE
           SET size = size + excluded.size, last_at = excluded.last_at, changes = changes + 1, not_before = NULL""",
        (bank, caller.id, size, now, now),
    )


def _await_key(db: Connection, pending: _Pending, until: float) -> None:
    """Leave a consolidation until later, with no failure counted, since none has been tried."""
    query = f"UPDATE pending_consolidations SET operation = NULL, covered = 0, not_before = ? WHERE {_OWN}"
    db.execute(query, (until, pending.bank, pending.caller.id))


def clear(db: Connection, bank: str, caller: str) -> None:
    db.execute(f"DELETE FROM pending_consolidations WHERE {_OWN}", (bank, caller))


def _clear_unless_changed(db: Connection, pending: _Pending) -> None:
    query = f"DELETE FROM pending_consolidations WHERE {_OWN} AND changes = ?"
    db.execute(query, (pending.bank, pending.caller.id, pending.changes))


def _all_in(db: Connection, scope: Scope) -> list[_Pending]:
    query = """SELECT bank, caller, operation, failures, changes, covered, size FROM pending_consolidations
               WHERE bank = coalesce(?, bank) ORDER BY operation IS NULL, not_before"""
    return [_Pending(bank, Caller(caller, ()), *rest) for bank, caller, *rest in db.execute(query, (scope.bank,))]


def _next_in(db: Connection, bank: str) -> _Pending | None:
    return next(iter(_all_in(db, Scope(bank))), None)


def _find(db: Connection, bank: str, caller: str) -> _Pending | None:
    return next((each for each in _all_in(db, Scope(bank)) if each.caller.id == caller), None)


def _begin(db: Connection, pending: _Pending, operation: str) -> None:
    db.execute(
        f"UPDATE pending_consolidations SET operation = ?, covered = ? WHERE {_OWN}",
        (operation, pending.changes, pending.bank, pending.caller.id),
    )


def _postpone(db: Connection, pending: _Pending, until: float, *, has_run: bool) -> None:
    """Leave a consolidation until later. A change that came while one ran calls for another at once."""
    db.execute(
        """UPDATE pending_consolidations
           SET operation = NULL, failures = failures + 1, size = iif(:has_run, 0, size), covered = covered * :has_run,
               not_before = iif(:has_run AND changes != covered, NULL, :until)
           WHERE bank = :bank AND caller = :caller""",
        {"has_run": has_run, "until": until, "bank": pending.bank, "caller": pending.caller.id},
    )
