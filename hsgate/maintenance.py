"""What the gate does in the background, apart from draining."""

from collections.abc import Awaitable, Callable

from twisted.application.internet import TimerService
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core.errors import StoreUnavailable
from hsgate.core.windows import DAY
from hsgate.drain.follow_on import FollowOn
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.server_info import ServerInfo
from hsgate.memory.bank import Memory
from hsgate.recall.search import Search
from hsgate.store import file, meta, receipts
from hsgate.store.database import Database
from hsgate.telemetry import logs

_QUEUE_BYTES_PER_RECEIPT = 4096  # So that receipts take about a twentieth of the queue at most.
_FIRST_CHECK_SECONDS = 60  # The requests that waited through a restart go first.


class Periodic(TimerService):
    """Outlives its task's errors, and cancels the task when it is stopped."""

    def __init__(self, seconds: float, task: Callable[[], Awaitable[None]], clock: Clock) -> None:
        super().__init__(seconds, self._begin, task)
        self.clock = clock

    def stopService(self) -> Deferred[None]:
        stopped: Deferred[None] = super().stopService()
        self._running.cancel()
        return stopped

    def _begin(self, task: Callable[[], Awaitable[None]]) -> Deferred[None]:
        async def guarded() -> None:
            try:
                await task()
            except (CancelledError, StoreUnavailable, Unavailable):  # The last two are logged where they arise.
                pass
            except Exception as error:
                logs.crash("maintenance_error", error)

        self._running = Deferred.fromCoroutine(guarded())
        return self._running


def services(
    *,
    database: Database,
    server: ServerInfo,
    banks: Banks,
    memory: Memory,
    search: Search,
    follow_on: FollowOn,
    settings: Callable[[], Settings],
    clock: Clock,
) -> list[Periodic]:
    saved_skew = clock.skew

    async def vacuum() -> None:
        if database.needs_vacuum:
            search.free_memory()
            await memory.uploads.remove_unused()
            await database.vacuum()

    async def save_skew() -> None:
        nonlocal saved_skew
        if (skew := clock.skew) != saved_skew:
            await database.write(meta.put, "skew", skew)
            saved_skew = skew

    async def check_hindsight() -> None:
        if await server.check():
            await banks.resolve_queued()
            await follow_on.forget_ended()

    async def expire_receipts() -> None:
        kept = settings().limits.queue_bytes // _QUEUE_BYTES_PER_RECEIPT
        while await database.write(receipts.expire, clock.wall(), kept):
            pass

    async def check_queue() -> None:
        """Damage stops the gate, as it would when met, and before more writes are entrusted to that file."""
        await deferLater(clock, _FIRST_CHECK_SECONDS)
        await database.scan(file.verify)

    tasks = ((2, vacuum), (2, save_skew), (30, check_hindsight), (600, expire_receipts), (DAY, check_queue))
    return [Periodic(seconds, task, clock) for seconds, task in tasks]
