"""Choosing the turns that are worth assessing, from the index's lists of the turns that hold each term."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from itertools import islice, product
from math import log

from hsgate.recall.periods import local
from hsgate.recall.query import THEN, Query
from hsgate.recall.turn_index import ROWS_PER_SEGMENT, TurnIndex

_MOST_HOLDERS = 1000
"""A term that more turns hold is common. Its list is read only as far as it is needed."""
_MOST_PHRASES = 200
_NEIGHBOURS = {-2: 0.3, -1: 0.5, 1: 0.2, 2: 0.3}
"""What a term counts for if a turn lacks it, and the turn at that distance holds it."""


class CandidateTurns:
    """The turns that hold some of a query's terms."""

    def __init__(self, index: TurnIndex, query: Query, terms: Sequence[str], zone: tzinfo) -> None:
        self._index, self._query = index, query
        self._phrases = {term: self._phrases_for(term) for term in terms if term != THEN}
        counts = {term: index.count_holders(phrases) for term, phrases in self._phrases.items()}
        self._common = [term for term, count in counts.items() if count > _MOST_HOLDERS]
        self._holders = {
            it: index.holders(self._phrases[it]) for it, count in counts.items() if 0 < count <= _MOST_HOLDERS
        }
        if THEN in terms and (rowids := self._told_in_period(zone)):
            self._holders[THEN], counts[THEN] = rowids, len(rowids)
        self.counts = {term: count for term, count in counts.items() if count}
        self.rarity = {term: log(1 + index.turns / count) for term, count in self.counts.items()}
        """For each term, a factor that is smaller where many turns hold it."""
        self._values = {term: query.weights[term] * rarity for term, rarity in self.rarity.items()}

    def likeliest(self, least: float, bonus: dict[int, float]) -> Iterator[int]:
        """The turns whose terms may weigh `least`, the most promising first. `bonus` is added to a turn's value."""
        least -= sum(self._query.weights[term] for term in self._common)
        yield from (first := self.with_rare_terms(least, bonus))
        if self._common and least <= 0:
            yield from self._with_common_terms(set(first))

    def with_rare_terms(self, least: float, bonus: dict[int, float]) -> list[int]:
        """As `likeliest`, by the terms that are not common."""
        weight_of: dict[int, float] = defaultdict(float)
        value_of: dict[int, float] = defaultdict(float)
        for term in self._holders:
            weight, value = self._query.weights[term], self._values[term]
            for rowid in self._holders[term]:
                weight_of[rowid] += weight
                value_of[rowid] += value
        # A segment's first turn is found by the title, which counts for all of its turns.
        enough = [
            rowid
            for rowid, weight in weight_of.items()
            if weight >= least or (rowid % ROWS_PER_SEGMENT and weight + weight_of.get(_first(rowid), 0) >= least)
        ]
        get = value_of.get
        return sorted(
            enough,
            key=lambda it: (
                value_of[it] + bonus.get(it, 0) + _NEIGHBOURS[-1] * max(get(it - 1, 0), get(it + 1, 0)),
                it,
            ),
            reverse=True,
        )

    def value_of_neighbours(self, rowid: int, held: Sequence[str]) -> float:
        """The value of the terms that a turn lacks and the turns around it hold, as when it answers a question."""
        return sum(
            value * max((share for at, share in _NEIGHBOURS.items() if rowid + at in self._holders[term]), default=0)
            for term, value in self._values.items()
            if term not in held and term in self._holders
        )

    def _with_common_terms(self, seen: set[int]) -> Iterator[int]:
        """The turns that hold all of the common terms, and then those that hold each."""
        common = sorted(self._common, key=self._values.__getitem__, reverse=True)
        for terms in [common, *([term] for term in common if len(common) > 1)]:
            for rowid in self._index.holders_of_all(self._phrases[term] for term in terms):
                if rowid not in seen:
                    seen.add(rowid)
                    yield rowid

    def _phrases_for(self, term: str) -> list[str]:
        """The ways in which the indexed text spells a term."""
        forms = self._query.forms

        def spellings(part: str) -> list[str]:
            words = {word for prefix in forms.prefixes.get(part, ()) for word in self._index.words_from(prefix)}
            return sorted((word for word in words if forms[word] == part), key=len) or [part]

        return list(map(" ".join, islice(product(*map(spellings, term.split(" "))), _MOST_PHRASES)))

    def _told_in_period(self, zone: tzinfo) -> set[int]:
        period = self._query.period
        return {
            rowid
            for segment in self._index.segments.values()
            for rowid in segment.rowids
            if period and (time := segment.time_of(rowid)) and period.holds(time if time.tzinfo else local(time, zone))
        }


def _first(rowid: int) -> int:
    return rowid - rowid % ROWS_PER_SEGMENT
