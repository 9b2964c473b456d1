"""The banks' indexes, their shares of memory, and their turns at the threads that read the queue."""

from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import TypeVar

from twisted.internet.defer import Deferred, DeferredLock

from hsgate.clock import Clock
from hsgate.locks import Locks
from hsgate.queue.database import Database
from hsgate.recall import bank_index
from hsgate.recall.bank_index import BankIndex

T = TypeVar("T")
Key = tuple[str, str]
"""A bank and a caller."""
_BYTES_FOR_ALL = 12 * bank_index.SEARCHABLE_BYTES
_BYTES_BEFORE_A_RECALL = 1_000_000
_VECTORS_FOR_ALL, _VECTORS_FOR_ONE = 32_768, 4096


class Indexes:
    """No index is dropped for room, which would have it built again at its next recall. The largest shrink instead."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._indexes: dict[Key, BankIndex] = {}
        self._recalled: set[Key] = set()
        self._using = Locks(clock)
        self._long_update = DeferredLock()
        """A lock under which long updates take one step each in turn, so that together they hold only one thread."""

    @property
    def exceeded_bytes(self) -> int | None:
        """The least room of any bank in which a recall has found more text than that."""
        recalled = (index for key, index in self._indexes.items() if key in self._recalled and self._is_queued(key))
        return min((index.room for index in recalled if index.is_full), default=None)

    def free_memory(self) -> None:
        self._indexes = {key: index for key, index in self._indexes.items() if self._is_queued(key)}
        self._recalled &= self._indexes.keys()

    def read(self, key: Key, read: Callable[[Connection, BankIndex], T]) -> Deferred[T]:
        """Call `read` in a thread, with an index that is up to date. If the caller gives up, the update goes on."""
        result: Deferred[T] = Deferred()
        Deferred.fromCoroutine(self._read(key, read)).addBoth(result.callback)
        return result

    async def prepare(self, key: Key, then: Callable[[BankIndex], T]) -> T | None:
        """Take one step of an index's update. If that leaves it up to date, call `then` in the same thread."""
        async with self._using(key), self._long_update:
            return next(iter(await self._step(key, lambda _, index: then(index))), None)

    async def _read(self, key: Key, read: Callable[[Connection, BankIndex], T]) -> T:
        async with self._using(key):
            self._recalled.add(key)
            found = await self._step(key, read)
            while not found:
                async with self._long_update:
                    found = await self._step(key, read)
            return found[0]

    async def _step(self, key: Key, read: Callable[[Connection, BankIndex], T]) -> list[T]:
        index = self._indexes[key] = self._indexes.get(key) or BankIndex(*key)
        state = bank_index.State(self._database.changes, self._database.newest_write, *self._room_for(key))
        try:
            return await self._database.scan(lambda db: [read(db, index)] if index.step(db, state) else [])
        except BaseException:
            self._indexes.pop(key, None)  # It may be half updated.
            raise

    def _room_for(self, key: Key) -> tuple[int, int]:
        """An index's room for bytes of text, and for vectors."""

        def most_bytes(key: Key) -> int:
            most = bank_index.SEARCHABLE_BYTES
            return most if key in self._recalled else min(most, _BYTES_BEFORE_A_RECALL)

        indexes = self._indexes.items()
        text = [most_bytes(each) if index.is_full else index.size for each, index in indexes]
        statements = [min(index.statements, _VECTORS_FOR_ONE) for _, index in indexes]
        return (
            fair_share(text, _BYTES_FOR_ALL, most_bytes(key)),
            fair_share(statements, _VECTORS_FOR_ALL, _VECTORS_FOR_ONE),
        )

    def _is_queued(self, key: Key) -> bool:
        bank, caller = key
        return self._database.has_writes(caller, bank)


def fair_share(needs: Sequence[int], total: int, most: int) -> int:
    """The most that any one may have, so that all fit. Those that need less leave the rest to the others."""
    for number, need in enumerate(sorted(needs)):
        if need > (share := total // (len(needs) - number)):
            return min(share, most)
        total -= need
    return most
