"""What the gate does in the background, apart from draining."""

from collections.abc import Awaitable, Callable

from twisted.application.internet import TimerService
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime

from hsgate.core.errors import StoreUnavailable
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import receipts
from hsgate.store.database import Database
from hsgate.telemetry import logs


class Periodic(TimerService):
    """Outlives its task's errors, and cancels the task when it is stopped."""

    def __init__(self, seconds: float, task: Callable[[], Awaitable[None]], clock: IReactorTime) -> None:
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


def services(database: Database, server: ServerInfo, banks: Banks, clock: IReactorTime) -> list[Periodic]:
    async def check_hindsight() -> None:
        if (await server.ask()).ok:
            await banks.catch_up()

    async def expire_receipts() -> None:
        while await database.write(receipts.expire, clock.seconds()):
            pass

    return [
        Periodic(2, database.vacuum, clock),
        Periodic(30, check_hindsight, clock),
        Periodic(600, expire_receipts, clock),
    ]
