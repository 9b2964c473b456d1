"""Two kinds of time: monotonic for timers, and the wall clock for windows and stamps."""

from collections.abc import Callable
from typing import Any

from twisted.internet.interfaces import IDelayedCall, IReactorTime
from zope.interface import implementer

_SMALLEST_STEP = 0.05


@implementer(IReactorTime)
class Clock:
    """The gate's clock. `seconds` never steps: it is the wall clock at the queue's first start, plus the time that has
    passed, so timers can be stored. `skew` is how far the wall clock has been stepped since.
    """

    def __init__(self, monotonic: IReactorTime, wall: Callable[[], float], asleep: Callable[[], float]) -> None:
        self._asleep = asleep
        self._asleep_before = asleep()
        self._monotonic = monotonic
        self.wall = wall
        self.on_step: Callable[[], None] = lambda: None
        """Called when a step of the wall clock is noticed."""
        self.resume(skew=0)

    def resume(self, skew: float) -> None:
        """Go on from the skew that the last run saved. No timer may be running."""
        self._skew = skew
        self._origin = self.wall() - skew - self._monotonic.seconds()

    def seconds(self) -> float:
        return self._origin + self._monotonic.seconds()

    def seconds_asleep(self) -> float:
        """The whole seconds, since the gate started, for which the machine has been suspended."""
        return round(self._asleep() - self._asleep_before)

    def seconds_awake(self) -> float:
        """As `seconds`, but it stands still while the machine is suspended."""
        return self.seconds() - self.seconds_asleep()

    @property
    def skew(self) -> float:
        self.notice_step()
        return self._skew

    def notice_step(self) -> None:
        if abs((skew := self.wall() - self.seconds()) - self._skew) > _SMALLEST_STEP:
            self._skew = skew
            self.on_step()

    def to_wall(self, seconds: float) -> float:
        return seconds + self.skew

    def callLater(self, delay: float, callable: Callable[..., Any], *args: object, **kwargs: object) -> IDelayedCall:
        return self._monotonic.callLater(delay, callable, *args, **kwargs)

    def getDelayedCalls(self) -> Any:
        return self._monotonic.getDelayedCalls()
