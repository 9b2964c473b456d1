"""Which of Hindsight's extraction calls are for the drain's own operations.

Only those may be refused, since only those would be sent again. A call names no operation, but it has its item's
timestamp. Where many items may share that, its text must match too.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, time

from cachetools import LRUCache

from hsgate.hindsight.jobs import Marks
from hsgate.queue.model import Json
from hsgate.queue.schema import parse_timestamp

_MOST_OPERATIONS = 16
_SAMPLE_CHARACTERS = 60


@dataclass(frozen=True, slots=True)
class OwnOperation:
    id: str
    may_be_refused: bool
    texts_by_date: dict[datetime | None, list[str]] = field(repr=False)
    batch: Sequence[Json] = field(repr=False)
    """Its items, if it has more than one."""

    def document_of(self, marks: Marks) -> str | None:
        """The document of a batch that the call is for, if only one fits."""
        dates, sample = _spellings_of(marks), _sample_of(marks)
        fitting = {
            item.get("document_id")
            for item in self.batch
            if _date_of(item.get("timestamp")) in dates and sample in str(item["content"])
        }
        return fitting.pop() if len(fitting) == 1 else None


class OwnOperations:
    def __init__(self) -> None:
        self._open: LRUCache[str, OwnOperation] = LRUCache(_MOST_OPERATIONS)
        self._cut_off: LRUCache[str, dict[bytes, str | None]] = LRUCache(64 * _MOST_OPERATIONS)
        """For each operation, the document of each call that is unanswered."""

    def __contains__(self, operation: str) -> bool:
        return operation in self._open

    def expect(self, operation: str, items: Sequence[Json], *, may_be_refused: bool) -> None:
        texts: dict[datetime | None, list[str]] = {}
        for item in items:
            date = _date_of(item.get("timestamp"))
            texts.setdefault(date, []).extend([str(item["content"])] if _is_common(date) else [])
        self._open[operation] = OwnOperation(operation, may_be_refused, texts, items if len(items) > 1 else ())

    def forget(self, operation: str) -> None:
        self._open.pop(operation, None)

    def find(self, marks: Marks) -> OwnOperation | None:
        spellings, sample = _spellings_of(marks), _sample_of(marks)
        for operation in reversed(list(self._open.values())):
            for spelling in operation.texts_by_date.keys() & spellings:
                if not _is_common(spelling) or any(sample in text for text in operation.texts_by_date[spelling]):
                    return operation
        return None

    def note_cut_off(self, operation: str, call: bytes, document: str | None) -> None:
        """Note that one of its calls was refused, or timed out in the proxy. That is no fault of its writes."""
        self._cut_off.setdefault(operation, {})[call] = document

    def note_arrival(self, operation: str, call: bytes) -> None:
        self._cut_off.get(operation, {}).pop(call, None)

    def unanswered(self, operation: str) -> set[str]:
        """The documents with a call that was cut off, and that Hindsight has not tried again."""
        return {document for document in self._cut_off.get(operation, {}).values() if document}

    def was_cut_off(self, operation: str) -> bool:
        return operation in self._cut_off


def _spellings_of(marks: Marks) -> list[datetime | None]:
    date = _date_of(marks.event_date)
    return [date, date.replace(tzinfo=None)] if date else [None]  # Hindsight adds a zone where there is none.


def _sample_of(marks: Marks) -> str:
    """Hindsight may spell a conversation's JSON anew, which leaves runs of words as they are."""
    runs: list[str] = re.findall(r"[\w ]*", marks.first_line)
    return max(runs, key=len)[:_SAMPLE_CHARACTERS].strip()


def _date_of(timestamp: object) -> datetime | None:
    try:
        date = parse_timestamp(timestamp)
    except ValueError:
        return None
    return date if isinstance(date, datetime) else None


def _is_common(date: datetime | None) -> bool:
    return date is None or date.time() == time()
