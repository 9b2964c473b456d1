"""What the gate does in the background, apart from draining."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import LoopingCall

from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import receipts
from hsgate.store.database import Database, StoreUnavailable
from hsgate.telemetry import logs

_TIDY_SECONDS = 2
_CHECK_SECONDS = 30
_EXPIRE_SECONDS = 600


@dataclass(frozen=True)
class Maintenance:
    database: Database
    version: ServerInfo
    banks: Banks
    clock: IReactorTime
    _loops: list[LoopingCall] = field(default_factory=list)

    def start(self) -> None:
        self._every(_TIDY_SECONDS, self._tidy, now=False)
        self._every(_CHECK_SECONDS, self._check_hindsight, now=True)
        self._every(_EXPIRE_SECONDS, self._expire_receipts, now=False)

    def stop(self) -> None:
        while self._loops:
            self._loops.pop().stop()

    def _every(self, seconds: float, chore: Callable[[], Awaitable[None]], *, now: bool) -> None:
        async def guarded() -> None:
            try:
                with suppress(StoreUnavailable, Unavailable):  # Both are logged where they arise.
                    await chore()
            except Exception as error:  # It would stop the loop for good.
                logs.crash("chore_error", error)

        loop = LoopingCall(lambda: Deferred.fromCoroutine(guarded()))
        loop.clock = self.clock
        self._loops.append(loop)
        loop.start(seconds, now)

    async def _tidy(self) -> None:
        if self.database.untidy:
            await self.database.tidy()

    async def _check_hindsight(self) -> None:
        if (await self.version.ask()).ok:
            await self.banks.catch_up()

    async def _expire_receipts(self) -> None:
        while await self.database.write(receipts.expire, self.clock.seconds()):
            pass
