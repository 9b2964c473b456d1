"""`current(list, &start, &end)`, a JMESPath function that picks the slot which holds the present moment."""

from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

from jmespath.functions import Functions, signature

_MILLISECONDS_FROM = 1e11  # As seconds, that is the year 5138.


class SlotFunctions(Functions):
    def __init__(self, now: float, zone: tzinfo) -> None:
        self._now, self._zone = now, zone
        self.were_used = False

    @signature({"types": ["array"]}, {"types": ["expref"], "variadic": True})
    def _func_current(self, slots: list[Any], start: Any, end: Any = None) -> Any:
        """The present slot. Without `end`, a slot lasts until the next, and the last as long as the one before."""
        self.were_used = True
        timed = sorted(((self._time_of(slot, start), slot) for slot in slots), key=lambda pair: pair[0])
        starts = [begins for begins, _ in timed]
        if end is not None:
            ends = [self._time_of(slot, end) for _, slot in timed]
        else:
            ends = [*starts[1:], 2 * starts[-1] - starts[-2]] if len(starts) > 1 else starts
        for (begins, slot), until in zip(timed, ends, strict=True):
            if begins <= self._now < until:
                return slot
        raise ValueError("no slot in the list holds the present moment")

    def _time_of(self, slot: Any, field: Any) -> float:
        """A slot's time in epoch seconds. A time with no offset is in the gate's zone."""
        text = str(field.visit(field.expression, slot))
        with suppress(ValueError):
            number = float(text)
            return number / 1000 if number >= _MILLISECONDS_FROM else number
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError("a slot's time is neither ISO 8601 nor an epoch number") from None
        return (moment if moment.tzinfo else moment.replace(tzinfo=self._zone)).timestamp()
