"""A caller's queued documents beside one listing of Hindsight's: which it will hold, how many, and in what order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import islice
from math import inf
from operator import itemgetter
from typing import NamedTuple

from hsgate.bank.overlay import Filter, Listed
from hsgate.queue.model import Json
from hsgate.times import epoch

_ROWS_IN_A_HEAD = 100


class Head(NamedTuple):
    """How a listing begins. A document that enters or leaves it changes this."""

    total: int = -1
    first: Sequence[tuple[str, str]] = ()

    @staticmethod
    def of(page: Json) -> "Head":
        return Head(page["total"], [(row["id"], row["updated_at"]) for row in page["items"][:_ROWS_IN_A_HEAD]])

    def agrees_with(self, other: "Head") -> bool:
        shared = min(len(self.first), len(other.first))
        return self.total == other.total and self.first[:shared] == other.first[:shared]


class Stored(NamedTuple):
    """What Hindsight has of a queued document."""

    row: Json
    is_listed: bool
    has_text: bool
    """Whether its stored text holds what was searched for."""


class _Shown(NamedTuple):
    created_at: float
    matched_fields: list[str]


@dataclass(frozen=True, slots=True)
class Comparison:
    """What Hindsight holds of each queued document. `Listing` keeps one for each bank, to place and count its rows."""

    head: Head = field(default_factory=Head)
    others: int = 0
    """How many documents of Hindsight's listing are not queued."""
    queued: dict[str, Listed] = field(default_factory=dict)
    """The queued documents by name. Here and in `shown`, the one written last comes last."""
    stored: dict[str, Stored] = field(default_factory=dict)
    shown: dict[str, _Shown] = field(default_factory=dict)
    unknown_text: frozenset[str] = frozenset()

    @property
    def total(self) -> int:
        return self.others + len(self.shown)

    @property
    def has_unknown_text(self) -> bool:
        return bool(self.unknown_text)

    def queued_with(self, written: Mapping[str, Listed]) -> dict[str, Listed]:
        queued = self.queued.copy()
        for name, entry in written.items():
            queued.pop(name, None)
            queued[name] = entry
        return queued

    def updated(self, written: Mapping[str, Listed], found: dict[str, Stored], filter: Filter) -> "Comparison":
        """The comparison after more writes. `found` has what Hindsight holds of the documents that are newly queued."""
        stored, shown = self.stored | found, self.shown.copy()
        for name, entry in written.items():
            shown.pop(name, None)
            if place := _shown(entry, stored.get(name), filter):
                shown[name] = place
        unknown = {name for name, entry in written.items() if not (entry.text_is_known or entry.deleted)}
        return replace(
            self,
            others=self.others - sum(each.is_listed for each in found.values()),
            queued=self.queued_with(written),
            stored=stored,
            shown=shown,
            unknown_text=self.unknown_text.difference(written) | unknown,
        )

    def with_new_rows(self, page: Json) -> "Comparison | None":
        """The comparison, updated for documents that have been stored around the queue since it was made.

        None unless `page`, the first page of the unfiltered listing, shows all of those documents.
        """
        newest = max((epoch(updated_at) for _, updated_at in self.head.first), default=inf)
        changed = {row["id"]: row for row in page["items"] if epoch(row["updated_at"]) > newest}
        added = sum(epoch(row["created_at"]) > newest for row in changed.values())
        before = Head(self.head.total + added, [pair for pair in self.head.first if pair[0] not in changed])
        rest = Head.of(page | {"items": page["items"][len(changed) :]})
        if not (changed and before.first and rest.first and rest.agrees_with(before)) or changed.keys() & self.queued:
            return None
        return replace(self, head=Head.of(page), others=self.others + added)

    def others_needed(self, end: int, filter: Filter) -> int:
        """How many of the listing's first `end` rows can be documents that have no queued write."""
        return min(end if filter.time_field == "created_at" else end - len(self.shown), self.others)

    def page(self, others: Sequence[Json], start: int, end: int, filter: Filter) -> list[str | Json]:
        """One page of the listing: queued documents by name, and the others as their rows.

        A queued document is newer than any stored one, but by creation it keeps the place that it has.
        """
        if filter.time_field != "created_at":
            newest: list[str | Json] = [*islice(reversed(self.shown), min(end, len(self.shown))), *others]
            return newest[start:end]
        dated: list[tuple[float, str | Json]] = [(each.created_at, name) for name, each in reversed(self.shown.items())]
        dated += [(epoch(row["created_at"]), row) for row in others]
        return [entry for _, entry in nlargest(end, dated, key=itemgetter(0))[start:]]

    def as_shown(self, name: str, row: Json) -> Json:
        """A queued document's row, without what it would tell of text that is hidden."""
        entry, row = self.queued[name], row | {"matched_fields": self.shown[name].matched_fields}
        if not entry.text_is_known:
            row["content_hash"] = None
        if not entry.text_is_kept:
            row["text_length"] = 0
        return row


def _shown(entry: Listed, stored: Stored | None, filter: Filter) -> _Shown | None:
    """A queued document's place in the listing, or None if the listing does not hold it."""
    created_at = epoch(stored.row["created_at"]) if stored and not entry.recreated else entry.first_at
    moment = created_at if filter.time_field == "created_at" else entry.last_at
    if entry.deleted or not filter.admits(entry.tags, moment):
        return None
    in_stored_text = entry.appends and stored is not None and stored.has_text
    fields = filter.matched_fields(entry.document, in_text=entry.has_text or in_stored_text)
    return _Shown(created_at, fields) if fields or not filter.search else None
