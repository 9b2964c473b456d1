"""The banks' indexes, and their turns at the threads that read the queue."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

from twisted.internet.defer import Deferred, DeferredLock

from hsgate.clock import Clock
from hsgate.locks import Locks
from hsgate.queue.database import Database
from hsgate.recall.bank_index import SEARCHABLE_BYTES, BankIndex

T = TypeVar("T")
_KEPT_BYTES = 8 * SEARCHABLE_BYTES
"""The room for all indexes. Beyond it, the one used longest ago is dropped, until its bank's next recall."""


class Indexes:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._indexes: dict[tuple[str, str], BankIndex] = {}  # The one used longest ago first.
        self._using = Locks(clock)
        self._long_update = DeferredLock()
        """A lock under which long updates take one step each in turn, so that together they hold only one thread."""

    @property
    def any_full(self) -> bool:
        """Whether a recall has found more text in its bank than is searchable."""
        return any(index.is_full for key, index in self._indexes.items() if self._is_queued(key))

    def free_memory(self) -> None:
        self._indexes = {key: index for key, index in self._indexes.items() if self._is_queued(key)}
        while sum(index.size for index in self._indexes.values()) > _KEPT_BYTES:
            del self._indexes[next(iter(self._indexes))]

    def read(self, bank: str, caller: str, read: Callable[[Connection, BankIndex], T]) -> Deferred[T]:
        """Call `read` in a thread, with an index that is up to date. If the caller gives up, the update goes on."""
        result: Deferred[T] = Deferred()
        Deferred.fromCoroutine(self._read((bank, caller), read)).addBoth(result.callback)
        return result

    async def _read(self, key: tuple[str, str], read: Callable[[Connection, BankIndex], T]) -> T:
        async with self._using(key):
            index = self._indexes.pop(key, None) or BankIndex(*key)  # An update that fails leaves no index behind.
            size, changes = index.size, self._database.changes

            def step(db: Connection) -> list[T]:
                return [read(db, index)] if index.step(db, changes) else []

            found = await self._database.scan(step)
            while not found:
                async with self._long_update:
                    found = await self._database.scan(step)
            self._indexes[key] = index
            if index.size > size:
                self.free_memory()
            return found[0]

    def _is_queued(self, key: tuple[str, str]) -> bool:
        bank, caller = key
        return self._database.has_writes(caller, bank)
