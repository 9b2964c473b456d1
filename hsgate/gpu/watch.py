"""The last reading of each signal, and when its page may be asked for again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hsgate.config.settings import Signal
from hsgate.core import Component
from hsgate.gpu import signals
from hsgate.gpu.readings import Reading, reading_from, rest_after
from hsgate.hindsight.http import HttpClient
from hsgate.telemetry import logs


@dataclass(frozen=True, slots=True)
class _Known:
    reading: Reading
    failures: int
    changed_at: float
    rest_until: float


@dataclass(kw_only=True, eq=False)
class SignalWatch(Component):
    """Reads the busy signals, or the windows' signals, for `Scheduler` and `Dispatcher`. It keeps each last reading."""

    for_window: bool
    http: HttpClient
    _known: list[_Known] = field(default_factory=list)

    @property
    def readings(self) -> list[Reading]:
        """The last reading of each signal that has been read."""
        return [known.reading for signal in self._signals if (known := self._find(signal))]

    async def read(self, *, unless_within: float = 0) -> list[Reading]:
        """Read each signal that is due, unless it was read in the last `unless_within` seconds."""
        await self._read(lambda known: self.clock.seconds() >= known.reading.at + unless_within)
        return self.readings

    async def read_new_and_failing(self) -> None:
        """Read the signals that are new or failing, so that status shows a fault, and its end."""
        await self._read(lambda known: bool(known.reading.error) and not known.reading.too_slow)

    @property
    def _signals(self) -> Sequence[Signal]:
        return self.settings().window_signals if self.for_window else self.settings().busy

    def _find(self, signal: Signal) -> _Known | None:
        return next((known for known in self._known if known.reading.signal == signal), None)

    async def _read(self, is_wanted: Callable[[_Known], bool]) -> None:
        def is_due(known: _Known | None) -> bool:
            return known is None or (self.clock.seconds() >= known.rest_until and is_wanted(known))

        self._known = [self._at_present(known) for known in self._known if known.reading.signal in self._signals]
        if due := [signal for signal in self._signals if is_due(self._find(signal))]:
            zone = self.settings().zone
            for reading in await signals.read_all(self.http, due, self.clock.wall, zone, for_window=self.for_window):
                self._note(replace(reading, at=self.clock.seconds()))

    def _at_present(self, known: _Known) -> _Known:
        """A reading with the value of the present slot. A list of slots that has run out is asked for again."""
        last = known.reading
        if not last.is_of_a_slot:
            return known
        reading = reading_from(last.page, last.signal, self.clock.wall(), self.settings().zone, self.for_window)
        return replace(known, reading=replace(reading, at=last.at), rest_until=0 if reading.error else known.rest_until)

    def _note(self, reading: Reading) -> None:
        before, now = self._find(reading.signal), reading.at
        if reading.error != (before.reading.error if before else None):
            logs.warn(
                "probe_failed" if reading.error else "probe_back", metric=reading.signal.name, cause=reading.error
            )
        failures = (before.failures if before else 0) + 1 if reading.error else 0
        changed_at = before.changed_at if before and before.reading.value == reading.value else now
        rest = rest_after(
            reading,
            for_window=self.for_window,
            failures=failures,
            unchanged_for=now - changed_at,
            shortest=self.settings().drain.poll_interval_seconds,
        )
        others = [known for known in self._known if known is not before]
        self._known = [*others, _Known(reading, failures, changed_at, now + rest)]
