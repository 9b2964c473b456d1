"""When the drain may run.

A window is open whenever the clock on the wall reads a time inside it. That one rule settles
daylight saving: an hour that is skipped is never open, and an hour that repeats is open twice.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise
from math import inf

from hsgate.config.settings import Settings, Signal
from hsgate.config.window import MINUTES_PER_DAY, Window
from hsgate.times import DAY

_DAYS_AHEAD = 15  # A weekly window may fall in an hour that the clocks skip.


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of real time in which some window is open. It is endless if the windows never close."""

    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Schedule:
    windows: tuple[Window, ...]
    zone: tzinfo
    skew: float = 0
    """How far the wall clock is ahead of the monotonic times that are given and returned."""

    @staticmethod
    def of(settings: Settings, passing: Collection[Signal] = (), skew: float = 0) -> "Schedule":
        """The schedule in the settings. A window that waits for a signal is in it only if that signal is `passing`."""
        windows = tuple(window.times for window in settings.windows if not window.when or window.when in passing)
        return Schedule(windows, settings.zone, skew)

    def current(self, now: float) -> Span | None:
        first = next(self.spans_from(now), None)
        return first if first and first.start <= now else None

    def next_opening(self, now: float) -> float | None:
        return next((span.start for span in self.spans_from(now) if span.start > now), None)

    def longest(self, now: float) -> float:
        return max((span.end - span.start for span in self._on_the_wall_clock(now)), default=0)

    def spans_from(self, now: float) -> Iterator[Span]:
        """The open span, if any, and those of the next two weeks."""
        return (Span(span.start - self.skew, span.end - self.skew) for span in self._on_the_wall_clock(now))

    def _on_the_wall_clock(self, now: float) -> tuple[Span, ...]:
        spans = _spans_around(self.windows, self.zone, int((now + self.skew) // DAY))
        return spans[bisect_right(spans, now, key=lambda span: span.end - self.skew) :]


@lru_cache(maxsize=8)
def _spans_around(windows: tuple[Window, ...], zone: tzinfo, day: int) -> tuple[Span, ...]:
    minutes = {0, *(edge % MINUTES_PER_DAY for window in windows for edge in (window.start, window.end))}
    edges: set[float] = set()
    for number in range(day - 8, day + _DAYS_AHEAD + 1):
        today = date(1970, 1, 1) + timedelta(days=number)
        edges.update(
            datetime.combine(today, time(*divmod(minute, 60), fold=fold), zone).timestamp()
            for minute in minutes
            for fold in (0, 1)
        )
        edges.add(_clock_change(number * DAY, zone))

    ordered = sorted(edges)
    spans: list[Span] = []
    for start, end in pairwise(ordered):
        wall = datetime.fromtimestamp(start, zone)
        if any(window.contains(wall) for window in windows):
            spans.append(Span(spans.pop().start if spans and spans[-1].end == start else start, end))
    return (Span(-inf, inf),) if spans == [Span(ordered[0], ordered[-1])] else tuple(spans)


def _clock_change(start: int, zone: tzinfo) -> int:
    """The instant within a day of `start` at which the clocks change, or that day's end."""
    offset = datetime.fromtimestamp(start, zone).utcoffset()
    seconds = range(start, start + DAY)
    return start + bisect_left(seconds, True, key=lambda at: datetime.fromtimestamp(at, zone).utcoffset() != offset)
