"""Reading turns for one request. Every turn that a recall shows has passed the checks here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import islice
from sqlite3 import Connection

from hsgate.bank.tags import TagFilter, Tags
from hsgate.hindsight.bank_settings import Protections
from hsgate.recall import queued
from hsgate.recall.bank_index import BankIndex
from hsgate.recall.passages import Order, Passage, Quote, Source, order_of
from hsgate.recall.periods import local
from hsgate.recall.query import Query
from hsgate.recall.transcripts import LONGEST_TURN

_MOST_TURNS_READ = 200


@dataclass(frozen=True, slots=True)
class Asked:
    """What a search is for, and what it may show."""

    query: Query
    allows: TagFilter
    protections: Protections
    zone: tzinfo


class Quotes:
    """The turns of a bank's index that one request may see. It lasts for one read of the queue, in a thread."""

    def __init__(self, queue: Connection, bank: BankIndex, asked: Asked) -> None:
        self.queue, self.bank, self.index, self.asked = queue, bank, bank.turns, asked
        self._tags: dict[str, Tags | None] = {}
        self._quotes: dict[int, Quote | None] = {}

    def passage(self, document: str, passage_id: str) -> Passage | None:
        """The turn that has that id, with as many of the turns around it as fit."""
        quotes = list(self.of_document(document, most=None))
        if (at := next((at for at, quote in enumerate(quotes) if quote.id == passage_id), None)) is None:
            return None
        chosen, room = {at}, LONGEST_TURN
        for step in (1, -1):
            beside = at + step
            while 0 <= beside < len(quotes) and quotes[at].goes_with(quotes[beside]):
                if (size := len(quotes[beside].turn.text)) > room:
                    break
                chosen.add(beside)
                room, beside = room - size, beside + step
        return Passage.of([quotes[each] for each in sorted(chosen)], quotes[at])

    def of_document(self, document: str, most: int | None = _MOST_TURNS_READ) -> Iterator[Quote]:
        return self.of_rows((rowid for each in self.bank.segments_of(document) for rowid in each.rowids), most)

    def after(self, quote: Quote) -> Iterator[Quote]:
        def rowids() -> Iterator[int]:
            segment = self.index.segment_of(quote.rowid)
            yield from range(quote.rowid + 1, segment.rowids.stop)
            for later in self.bank.segments_after(segment):
                yield from later.rowids

        return self.of_rows(rowids(), _MOST_TURNS_READ)

    def order_of(self, rowid: int) -> Order:
        time = (segment := self.index.segment_of(rowid)).time_of(rowid)
        return order_of(time and local(time, self.asked.zone), segment.source_of(rowid).seq, rowid)

    def of_rows(self, rowids: Iterable[int], most: int | None) -> Iterator[Quote]:
        return filter(None, map(self.get, islice(rowids, most)))

    def get(self, rowid: int) -> Quote | None:
        """A turn, or None if the bank's protections or the request's filter forbid it."""
        if rowid not in self._quotes:
            segment, self._quotes[rowid] = self.index.segment_of(rowid), None
            if (tags := self._tags_if_allowed(segment.document, source := segment.source_of(rowid))) is not None:
                turn, words = self.index.turn(rowid)
                turn = turn._replace(time=turn.time and local(turn.time, self.asked.zone))
                self._quotes[rowid] = Quote(rowid, turn, words, segment.document, source, tags)
        return self._quotes[rowid]

    def _tags_if_allowed(self, document: str, source: Source) -> Sequence[str] | None:
        if not self.asked.protections.for_strategy(source.strategy).shows_text:
            return None
        if not (self.bank.is_current or queued.is_shown(self.queue, source.seq)):
            return None
        if document not in self._tags:
            self._tags[document] = self.bank.tags_of(self.queue, document)
        possible = known.possible(source.seq, source.number) if (known := self._tags[document]) else []
        return possible[0] if possible and all(map(self.asked.allows, possible)) else None
