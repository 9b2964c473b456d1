"""How long a signal's page is left alone after it has been read."""

from hsgate.gpu.readings import Reading
from hsgate.times import DAY

_LIST_OF_SLOTS = 1800  # It holds the hours to come, and some public feeds allow only a hundred requests a day.
_WHILE_OPEN, _WHILE_SHUT = 60, 300
_FAILING_WINDOW, _FAILING_BUSY = 900, 60  # People are not noticed while a busy signal goes unread.
_SHARE_OF_ITS_AGE = 0.1


def rest_after(reading: Reading, *, for_window: bool, failures: int, unchanged_for: float, shortest: float) -> float:
    if reading.error and not (reading.too_slow and not for_window):
        backoff = min(shortest * 2.0 ** min(failures - 1, 40), _FAILING_WINDOW if for_window else _FAILING_BUSY)
        return max(backoff, min(reading.retry_after or 0, DAY), reading.signal.interval_seconds or 0)
    if reading.signal.interval_seconds:
        return reading.signal.interval_seconds
    if not for_window:
        return 0  # The scheduler reads it only when work could start.
    if reading.is_of_a_slot:
        return _LIST_OF_SLOTS
    return max(min(unchanged_for * _SHARE_OF_ITS_AGE, _WHILE_OPEN if reading.passes else _WHILE_SHUT), shortest)
