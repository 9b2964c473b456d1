"""Which bank a name stands for, whether it exists, and who is changing it right now."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from weakref import WeakValueDictionary

from twisted.internet.defer import DeferredLock
from twisted.internet.interfaces import IReactorTime

from hsgate.core.callers import Caller
from hsgate.core.outcome import Status
from hsgate.hindsight.client import Hindsight, KeyRefused, path_of
from hsgate.hindsight.http import Refused, Reply, Unavailable
from hsgate.store import caller_view
from hsgate.store.database import Database

_TIMEOUT_SECONDS = 2  # A client is waiting for its acknowledgement.
_COOLDOWN_AFTER_SILENCE = 10  # Seconds for which retains then go on without asking.
_COOLDOWN_AFTER_FAILURE = 0.5
_MOST_REMEMBERED = 50_000


class Banks:
    def __init__(self, hindsight: Hindsight, database: Database, clock: IReactorTime) -> None:
        self._hindsight = hindsight
        self._database = database
        self._clock = clock
        self._ids: dict[tuple[str, str], str] = {}
        self._locks: WeakValueDictionary[object, DeferredLock] = WeakValueDictionary()
        self._cooldown_until = -inf

    @asynccontextmanager
    async def lock(self, key: object) -> AsyncIterator[None]:
        """With a bank as its key, this keeps the drain and a client from changing that bank at the same time."""
        lock = self._locks.setdefault(key, DeferredLock())
        await lock.acquire()
        try:
            yield
        finally:
            if lock.waiting:  # Handing over at once would grow the stack with the length of the line.
                self._clock.callLater(0, lock.release)
            else:
                lock.release()

    def known(self, caller: Caller, name: str) -> str | None:
        return self._ids.get((caller.id, name))

    def forget(self, bank: str) -> None:
        self._ids = {key: found for key, found in self._ids.items() if bank not in (key[1], found)}

    async def ensure_bank(self, caller: Caller, name: str) -> str:
        """The bank's own id, once it exists. If Hindsight does not answer, the name will do."""
        key = (caller.id, name)
        if key in self._ids and key not in self._locks:
            return self._ids[key]
        async with self.lock(key):  # Retains that wait here go on in the order in which they came.
            if key not in self._ids and not self._cooling_down:
                await self._create(caller, name)
            return self._ids.get(key, name)

    async def resolve(self, caller: Caller, name: str) -> str:
        """The bank's own id, without creating it."""
        if bank := self.known(caller, name):
            return bank
        reply = await self._hindsight.call("GET", path_of(name, "aliases"), caller.headers)
        return await self._remember(caller, name, reply) if reply.ok else name

    async def id_of(self, caller: Caller, name: str) -> str:
        queued = name in self._database.banks_with_writes.get(caller.id, ())
        return name if queued else await self.resolve(caller, name)

    async def with_writes(self, caller: Caller, name: str) -> str | None:
        """The bank's own id, if the caller has writes queued in it. This does not read the database."""
        if caller.id not in self._database.banks_with_writes:
            return None
        bank = await self.id_of(caller, name)
        return bank if bank in self._database.banks_with_writes.get(caller.id, ()) else None

    async def has_operation(self, caller: Caller, bank: str, operation: str) -> bool:
        if self._cooling_down:
            return False
        try:
            report = await self._hindsight.operation(caller, bank, operation, _TIMEOUT_SECONDS)
        except Unavailable as failure:
            self._cool_down(failure.timed_out)
            return False
        except KeyRefused:
            return False
        return report.status is not Status.MISSING

    async def catch_up(self) -> None:
        """Create the banks of writes that were accepted while Hindsight was away, so that recall finds them."""
        for caller_id, name in [
            (who, name) for who, names in self._database.banks_with_writes.items() for name in names
        ]:
            if (caller_id, name) not in self._ids:
                async with self.lock(name):
                    caller = await self._database.read(caller_view.credentials, name, caller_id)
                    if caller:
                        await self.ensure_bank_of_queued(caller, name)

    async def ensure_bank_of_queued(self, caller: Caller, name: str) -> str:
        """As `ensure_bank`, for writes that it is too late to refuse. The drain will set them aside."""
        self._cooldown_until = -inf
        try:
            bank = await self.ensure_bank(caller, name)
        except Refused:
            return name
        await self._move_writes(caller, name, bank)  # A write may have been on its way to disk when the id was learnt.
        return bank

    @property
    def _cooling_down(self) -> bool:
        return 0 < self._cooldown_until - self._clock.seconds() <= _COOLDOWN_AFTER_SILENCE + 1

    def _cool_down(self, timed_out: bool) -> None:
        self._cooldown_until = self._clock.seconds() + (
            _COOLDOWN_AFTER_SILENCE if timed_out else _COOLDOWN_AFTER_FAILURE
        )

    async def _create(self, caller: Caller, name: str) -> None:
        try:
            reply = await self._hindsight.create_bank(caller, name, _TIMEOUT_SECONDS)
        except Unavailable as failure:
            self._cool_down(failure.timed_out)
            return
        if reply.status in (400, 401):
            raise Refused(reply)
        if reply.ok or reply.status == 403:  # A key may be allowed to retain, yet not to manage the bank.
            await self._remember(caller, name, reply)
        else:
            self._cool_down(timed_out=False)

    async def _remember(self, caller: Caller, name: str, reply: Reply) -> str:
        bank = str(reply.json().get("bank_id", name))
        await self._move_writes(caller, name, bank)
        if len(self._ids) >= _MOST_REMEMBERED:
            self._ids.clear()
        self._ids[caller.id, name] = self._ids[caller.id, bank] = bank
        return bank

    async def _move_writes(self, caller: Caller, name: str, bank: str) -> None:
        if bank != name and name in self._database.banks_with_writes.get(caller.id, ()):
            await self._database.write(caller_view.rename_bank, name, bank, caller.id)
