"""Ways to take turns: locks by name, and threads."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

from twisted.internet.defer import DeferredLock
from twisted.internet.interfaces import IReactorTime

T = TypeVar("T")


class Locks:
    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._locks: WeakValueDictionary[object, DeferredLock] = WeakValueDictionary()

    def __contains__(self, key: object) -> bool:
        return key in self._locks and self._locks[key].locked

    @asynccontextmanager
    async def __call__(self, key: object) -> AsyncIterator[None]:
        """Hold the lock of that name. Those who wait go on in the order in which they came."""
        lock = self._locks.setdefault(key, DeferredLock())
        await lock.acquire()
        try:
            yield
        finally:
            if lock.waiting:  # Handing over at once would grow the stack with the length of the line.
                self._clock.callLater(0, lock.release)
            else:
                lock.release()


class Offload(Protocol):
    """Runs work in a thread."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...
