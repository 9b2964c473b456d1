"""Work that the gate does in the background, apart from draining."""

from collections.abc import Awaitable, Callable

from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall

from hsgate.clock import Clock
from hsgate.errors import Outage, StoreUnavailable
from hsgate.telemetry import logs

_GATHERING_SECONDS = 2  # What wakes a task tends to come in bursts.


class Task(Service):
    """Work that runs at the start, every `every` seconds, and soon after it is woken. It outlives its errors."""

    def __init__(
        self,
        run: Callable[[], Awaitable[None]],
        clock: Clock,
        *,
        every: float | None = None,
        gathering: float = _GATHERING_SECONDS,
    ) -> None:
        self._run, self._clock, self._every, self._gathering = run, clock, every, gathering
        self._timer: IDelayedCall | None = None
        self._running: Deferred[None] | None = None
        self._woken = False

    def startService(self) -> None:
        super().startService()
        self._begin()

    def stopService(self) -> None:
        super().stopService()
        if self._timer and self._timer.active():
            self._timer.cancel()
        if self._running:
            self._running.cancel()

    def wake(self) -> None:
        if not self._woken and self._every and self._timer and self._timer.active():
            self._timer.cancel()  # It was set for the next regular run.
        self._woken = True
        self._schedule()

    def _begin(self) -> None:
        self._woken = False
        self._running = running = Deferred.fromCoroutine(self._guarded())
        running.addBoth(self._ended)

    def _ended(self, _: object) -> None:
        self._running = None
        self._schedule()

    def _schedule(self) -> None:
        wait = self._gathering if self._woken else self._every
        if self.running and wait and not self._running and not (self._timer and self._timer.active()):
            self._timer = self._clock.callLater(wait, self._begin)

    async def _guarded(self) -> None:
        try:
            await self._run()
        except StoreUnavailable:  # It is logged where it arises, and may pass.
            self._woken = self._every is None
        except (CancelledError, Outage):
            pass
        except Exception as error:
            logs.crash("maintenance_error", error)
