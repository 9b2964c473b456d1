"""Runs transactions, one at a time, on the pool's only connection. Long reads have connections of their own."""

import sqlite3
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from twisted.enterprise.adbapi import ConnectionPool
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from hsgate.errors import QueueFull, StoreUnavailable
from hsgate.queue import file, intake, lifecycle, rows
from hsgate.queue.intake import Accepted, Arrival, Result
from hsgate.telemetry import logs

P = ParamSpec("P")
T = TypeVar("T")
Transaction = Callable[Concatenate[sqlite3.Connection, P], T]

_PAGES_FREED_AT_ONCE = 64  # For each, SQLite may search all the free pages, and retains wait meanwhile.
_ROOM_FOR_A_RETAIN = 64 << 10
_SHARES_OF_RESERVE = (1 / 16, 1 / 4, 1)


class Pool(Protocol):
    def runWithConnection(self, func: Callable[..., T]) -> Deferred[T]: ...


class Reserve(Protocol):
    def hold_reserve(self) -> bool: ...
    def spend_reserve(self, share: float) -> None: ...


def open_pool(path: Path, connections: int = 1) -> ConnectionPool:
    # With more than one connection that writes, or with sqlite3's implicit transactions, updates are silently lost.
    return ConnectionPool(
        "sqlite3",
        path,
        cp_min=1,
        cp_max=connections,
        cp_openfun=file.configure,
        isolation_level=None,
        check_same_thread=False,
    )


class _Group:
    """Retains that share a commit. More can join until the writer's thread takes it."""

    def __init__(self, arrival: Arrival, waiter: Deferred[Accepted]) -> None:
        self.arrivals, self.waiters = [arrival], [waiter]
        self._is_open = True
        self._lock = threading.Lock()

    def add(self, arrival: Arrival, waiter: Deferred[Accepted]) -> bool:
        with self._lock:
            if self._is_open:
                self.arrivals.append(arrival)
                self.waiters.append(waiter)
            return self._is_open

    def close(self) -> None:
        with self._lock:
            self._is_open = False


class Database:
    """The queue's SQLite file. Every package reads and changes the queue through it, by passing it a function.

    It runs those functions in threads, so that the reactor never waits for the disk. It also keeps a few facts in
    memory, such as which banks have writes, so that most requests need no look at the file.
    """

    def __init__(
        self,
        pool: Pool,
        *,
        readers: Pool,
        reserve: Reserve,
        max_bytes: Callable[[], int],
        on_damage: Callable[[], None],
    ) -> None:
        self._pool = pool
        self._readers = readers
        self._reserve = reserve
        self._max_bytes = max_bytes
        self._on_damage = on_damage
        self._group: _Group | None = None
        self._damaged = False
        self._reserved = False
        self._refusing = False
        self._needs_vacuum = True
        self._cleanups: list[Callable[[], Awaitable[None] | None]] = []
        self.on_garbage: Callable[[], None] = lambda: None
        """Called when something may have been deleted, so that there is work for `vacuum`."""
        self.banks_with_writes: dict[str, set[str]] = {}
        """For each caller, the banks in which it has writes. Requests elsewhere need no look at the database."""
        self.writers: dict[str, set[str]] = {}
        """For each bank, the callers that have writes in it."""
        self.banks_with_revoked: set[str] = set()
        self.banks_awaiting_key: set[str] = set()
        self.banks_to_consolidate: set[str] = set()
        self.on_writes_changed: Callable[[str, str], None] = lambda bank, caller: None
        self._counted: set[tuple[Any, ...]] = set()
        self.changes = 0
        """How many calls of `write` have ended."""
        self.newest_write = 0
        """The number of the newest write that has been acknowledged since the start."""

    async def load(self) -> None:
        self._note_use(await self._run(lambda db: self._with_reserve(db, _counters)))

    def has_writes(self, caller: str, bank: str) -> bool:
        return bank in self.banks_with_writes.get(caller, ())

    def read(self, query: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        return self._run(lambda db: query(db, *args, **kwargs))

    async def scan(self, query: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a read that may be long. It sees one moment of the queue, holds up no write, and stops when cancelled."""
        over = threading.Event()

        def run(db: sqlite3.Connection) -> T:
            db.set_progress_handler(over.is_set, 1000)
            try:
                db.execute("BEGIN")
                return query(db, *args, **kwargs)
            finally:
                db.set_progress_handler(None, 0)
                db.rollback()

        try:
            result: T = await self._run(run, pool=self._readers)
        finally:
            over.set()
        return result

    def write(self, change: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        """Commit any change but a new write. It may use the disk that was kept in reserve."""

        def attempt(db: sqlite3.Connection) -> tuple[T, list[sqlite3.Row]]:
            return _atomically(db, lambda: change(db, *args, **kwargs)), _counters(db)

        def done(result: tuple[T, list[sqlite3.Row]]) -> T:
            value, counters = result
            self._note_use(counters)
            self.changes += 1
            self.note_garbage()
            return value

        return self._run(lambda db: self._with_reserve(db, attempt), done)

    def add(self, size: int, change: Transaction[P, None], *args: P.args, **kwargs: P.kwargs) -> Deferred[None]:
        """Commit new content, which counts against the queue's limit and may not use the reserve."""

        def run(db: sqlite3.Connection) -> None:
            if size > self._room(db):
                raise QueueFull
            _atomically(db, lambda: change(db, *args, **kwargs))

        return self._run(run)

    def commit_retain(self, arrival: Arrival) -> Deferred[Accepted]:
        """Commit a retain. Retains that arrive during one commit share the next."""
        result: Deferred[Accepted] = Deferred()
        if not (self._group and self._group.add(arrival, result)):
            group = _Group(arrival, result)
            committing = self._commit_group(group)
            self._group = group
            committing.addBoth(self._answer, group)
        return result

    def can_accept(self) -> Deferred[bool]:
        def check(db: sqlite3.Connection) -> bool:
            if self._refusing:  # Find out whether the disk has room again.
                with suppress(sqlite3.OperationalError):
                    _atomically(db, lambda: _try_a_write(db))
                    self._refusing = False
            return not self._refusing and self._room(db) >= _ROOM_FOR_A_RETAIN

        return self._run(check)

    async def vacuum(self) -> None:
        """Give freed pages back to the disk, and empty the log, which still holds what was deleted."""

        def step(db: sqlite3.Connection) -> tuple[bool, bool]:
            db.executescript(f"PRAGMA incremental_vacuum({_PAGES_FREED_AT_ONCE})")
            blocked = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            return bool(blocked), bool(db.execute("PRAGMA freelist_count").fetchone()[0])

        for cleanup in self._cleanups:
            if unfinished := cleanup():
                await unfinished
        self._needs_vacuum, more = False, self._needs_vacuum
        while more and not self._needs_vacuum:  # It gives way to other changes, and goes on after them.
            blocked, more = await self._run(lambda db: self._with_reserve(db, step))
            if blocked:
                self.note_garbage()

    def before_vacuum(self, cleanup: Callable[[], Awaitable[None] | None]) -> None:
        """Register a step that drops what depended on deleted writes."""
        self._cleanups.append(cleanup)

    def note_garbage(self) -> None:
        self._needs_vacuum = True
        self.on_garbage()

    def _note_use(self, counters: list[sqlite3.Row]) -> None:
        self.banks_to_consolidate = {row["bank"] for row in counters if row["state"] is None}
        counters = [row for row in counters if row["state"] is not None]
        before, self._counted = self._counted, set(map(tuple, counters))
        for caller, bank in {row[:2] for row in before ^ self._counted}:
            self.on_writes_changed(bank, caller)
        self.banks_with_writes, self.writers = {}, {}
        for caller, bank, *_ in counters:
            self.banks_with_writes.setdefault(caller, set()).add(bank)
            self.writers.setdefault(bank, set()).add(caller)
        self.banks_with_revoked = {row["bank"] for row in counters if row["state"] in lifecycle.DELETED}
        self.banks_awaiting_key = {row["bank"] for row in counters if row["state"] in lifecycle.AWAITING_KEY}

    def _commit_group(self, group: _Group) -> Deferred[list[Accepted]]:
        arrivals = group.arrivals

        def store(db: sqlite3.Connection) -> list[Accepted]:
            group.close()
            try:
                room = self._room(db)
                results = _atomically(db, lambda: intake.store_retains(db, arrivals, room))
            except sqlite3.OperationalError as error:
                self._refusing = file.is_disk_fault(error)
                raise
            self._refusing = False
            return results

        def note(results: list[Accepted]) -> list[Accepted]:
            for arrival, accepted in zip(arrivals, results, strict=True):
                if accepted.superseded:
                    self.note_garbage()
                if accepted.result is Result.STORED:
                    self.newest_write = max(self.newest_write, accepted.newest_write)
                    self.banks_with_writes.setdefault(arrival.caller.id, set()).add(arrival.bank)
                    self.writers.setdefault(arrival.bank, set()).add(arrival.caller.id)
                    self._counted.add((arrival.caller.id, arrival.bank))  # So that the next count differs.
                    self.on_writes_changed(arrival.bank, arrival.caller.id)
            return results

        return self._run(store, note)

    def _answer(self, results: list[Accepted] | Failure, group: _Group) -> None:
        if self._group is group:  # It holds the bodies.
            self._group = None
        for index, waiter in enumerate(group.waiters):
            waiter.errback(results) if isinstance(results, Failure) else waiter.callback(results[index])

    def _room(self, db: sqlite3.Connection) -> int:
        return self._max_bytes() - rows.used_bytes(db) if self._hold_reserve(db) else 0

    def _hold_reserve(self, db: sqlite3.Connection) -> bool:
        if not self._reserved and self._reserve.hold_reserve():
            self._reserved = True
            db.execute("PRAGMA secure_delete = ON")
        return self._reserved

    def _with_reserve(self, db: sqlite3.Connection, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run work that may use the reserve. Another process may fill what is given up, so it is spent in steps."""
        try:
            for share in _SHARES_OF_RESERVE:
                try:
                    return work(db)
                except sqlite3.OperationalError as error:
                    if not file.is_disk_fault(error):
                        raise
                    self._make_room(db, share)
            return work(db)
        finally:
            self._hold_reserve(db)

    def _make_room(self, db: sqlite3.Connection, share: float) -> None:
        self._reserved = False
        self._reserve.spend_reserve(share)
        # Overwriting a large body would need as much room again in the log. `vacuum` cuts those pages off instead.
        db.execute("PRAGMA secure_delete = FAST")
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _run(
        self,
        work: Callable[[sqlite3.Connection], Any],
        then: Callable[[Any], Any] = lambda x: x,
        pool: Pool | None = None,
    ) -> Deferred[Any]:
        def guarded(db: sqlite3.Connection) -> Any:
            if self._damaged:
                raise StoreUnavailable
            try:
                return work(db)
            except sqlite3.DatabaseError as error:
                self._damaged = file.is_damage(error)
                raise

        def failed(failure: Failure) -> Failure:
            error = failure.value
            if not isinstance(error, sqlite3.Error) or not (self._damaged or file.is_disk_fault(error)):
                return failure
            logs.crash("queue_error", error)
            if self._damaged:
                self._on_damage()
            return Failure(StoreUnavailable())

        if pool is None:  # A later retain must not be stored before this.
            self._group = None
        # A Deferred of its own, so that a caller who gives up does not cut `then` off from a commit that goes on.
        result: Deferred[Any] = Deferred()
        (pool or self._pool).runWithConnection(guarded).addCallbacks(then, failed).addBoth(result.callback)
        return result


def _atomically(db: sqlite3.Connection, work: Callable[[], T]) -> T:
    db.execute("BEGIN IMMEDIATE")
    try:
        result = work()
        db.commit()
    except BaseException:
        db.rollback()
        raise
    return result


def _try_a_write(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO bodies VALUES (0, zeroblob(?))", (_ROOM_FOR_A_RETAIN,))
    db.execute("DELETE FROM bodies WHERE seq = 0")


def _counters(db: sqlite3.Connection) -> list[sqlite3.Row]:
    """The number of writes for each caller, bank and state. A row with no state stands for a pending consolidation."""
    query = """SELECT caller, bank, state, writes FROM counters
               UNION ALL SELECT caller, bank, NULL, 0 FROM pending_consolidations"""
    return db.execute(query).fetchall()
