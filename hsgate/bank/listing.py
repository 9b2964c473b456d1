"""A page of a bank's documents, with the caller's queued documents in their places.

It takes no lock, and a few calls to Hindsight however much is queued. The queue is read before Hindsight is,
so a document that is delivered meanwhile is in one or both, and never in neither.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from twisted.internet.defer import Deferred, DeferredSemaphore, FirstError, gatherResults

from hsgate.bank import caller_view
from hsgate.bank.caller_view import Listed
from hsgate.bank.documents import Documents
from hsgate.bank.overlay import Filter
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.capabilities import Capabilities
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Forward
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import rows
from hsgate.queue.database import Database
from hsgate.queue.model import Caller, Json
from hsgate.times import epoch

_ROWS_PER_CALL = 10_000
_MOST_READS = 8
"""Up to this many documents are read from Hindsight one by one, side by side."""

Query = list[tuple[str, str]]
T = TypeVar("T")


@dataclass(slots=True)
class _Rows:
    """What a listing of Hindsight's holds, apart from the queued documents."""

    first: list[Json] = field(default_factory=list)
    total: int = 0
    queued: dict[str, Json] = field(default_factory=dict)
    """The rows that it has for queued documents."""


@dataclass(frozen=True, slots=True)
class Page:
    answer: Json
    has_unsearched_text: bool
    """Only Hindsight knows what some queued text will be, so those documents were matched by their ids alone."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    database: Database
    aliases: Aliases
    banks: Banks
    hindsight: Hindsight
    monitor: Monitor
    documents: Documents

    async def page(self, caller: Caller, bank: str, query: Query, forward: Forward) -> Page | None:
        """It delivers nothing, since a listing must not start the model."""
        search = dict(query).get("q", "") if self.monitor.capabilities.searches_text else ""
        protections = (await self.banks.find(caller, bank)).settings.protections
        queued = await self.database.scan(caller_view.listing, bank, caller.id, search, protections)
        answer = await forward()  # Hindsight checks the query too.
        if answer is None and any(not entry.deleted for entry in queued.values()):
            # The writes were accepted while Hindsight was away, and their bank is yet to be made.
            async with self.banks.lock(bank):
                if await self.database.read(rows.credentials, bank, caller.id):
                    await self.aliases.resolve(caller, bank)
            answer = await forward()
        if answer is None:
            return None

        merge = _Merge(self, caller, bank, _filter(query, self.monitor.capabilities), queued)
        page = await merge.page([pair for pair in query if pair[0] not in ("limit", "offset")], answer)
        items = [_without_hidden_text(row, queued.get(row["id"])) for row in page["items"]]
        unsearched = any(not (entry.text_is_known or entry.deleted) for entry in queued.values())
        return Page(page | {"items": items}, has_unsearched_text=bool(search) and unsearched)


def _without_hidden_text(row: Json, entry: Listed | None) -> Json:
    if entry and not entry.text_is_known:
        row = row | {"content_hash": None}
    if entry and not entry.text_is_kept:
        row = row | {"text_length": 0}
    return row


@dataclass(frozen=True)
class _Merge:
    listing: Listing
    caller: Caller
    bank: str
    filter: Filter
    queued: dict[str, Listed]

    async def page(self, conditions: Query, answer: Json) -> Json:
        offset, wanted = answer["offset"], answer["offset"] + answer["limit"]
        matches, stored = await self._stored(conditions, answer, wanted)
        shown = {
            name: fields
            for name, entry in self.queued.items()
            if (fields := self._matched_fields(entry, stored.get(name), matches.queued.get(name))) is not None
        }
        # A queued document is newer than any stored one, but by creation it keeps the place that it has.
        merged: list[str | Json] = [*shown, *matches.first]
        if self.filter.time_field == "created_at":
            merged.sort(reverse=True, key=lambda entry: self._created(entry, stored))
        chosen = merged[offset:wanted]
        rows = await self._rows([entry for entry in chosen if isinstance(entry, str)], stored)
        items = [
            rows[entry] | {"matched_fields": shown[entry]} if isinstance(entry, str) else entry
            for entry in chosen
            if not isinstance(entry, str) or entry in rows
        ]
        return answer | {"items": items, "total": matches.total + len(shown)}

    def _matched_fields(self, entry: Listed, stored: Json | None, match: Json | None) -> list[str] | None:
        """None if the listing does not hold the queued document."""
        created_at = epoch(stored["created_at"]) if stored and not entry.recreated else entry.first_at
        moment = created_at if self.filter.time_field == "created_at" else entry.last_at
        if entry.deleted or not self.filter.admits(entry.tags, moment):
            return None
        in_stored_text = entry.appends and "original_text" in (match or {}).get("matched_fields", ())
        fields = self.filter.matched_fields(entry.document, in_text=entry.has_text or in_stored_text)
        return fields if fields or not self.filter.search else None

    def _created(self, entry: str | Json, stored: dict[str, Json]) -> float:
        if not isinstance(entry, str):
            return epoch(entry["created_at"])
        known = entry in stored and not self.queued[entry].recreated
        return epoch(stored[entry]["created_at"]) if known else self.queued[entry].first_at

    async def _stored(self, conditions: Query, answer: Json, wanted: int) -> tuple[_Rows, dict[str, Json]]:
        """Hindsight's matches, and its rows for the queued documents, whether or not they match."""
        whole = answer["total"] <= len(answer["items"])
        if len(self.queued) > _MOST_READS:
            matches = await self._scan(conditions, wanted, answer if whole else None)
            stored = (await self._scan([], 0)).queued if conditions else matches.queued
            if self.filter.search and not self.filter.needs_only_search:  # Its stored text counts under its new tags.
                matches.queued = (await self._scan([("q", self.filter.search)], 0)).queued
            return matches, stored

        first = answer if whole else await self._list(conditions, wanted + len(self.queued), 0)
        found = await _each(self.queued, lambda name: self.listing.hindsight.get_document(self.caller, self.bank, name))
        stored = {name: self.filter.row(document) for name, document in found.items() if document}
        if first["total"] <= len(first["items"]):
            matches = await self._scan(conditions, wanted, first)
        elif (await self._list(conditions, 1, 0)) == first | {"limit": 1, "items": first["items"][:1]}:
            rows = [row for row in first["items"] if row["id"] not in self.queued]
            matches = _Rows(rows, first["total"] - sum(map(self.filter.includes, stored.values())))
        else:  # An operation landed between those calls, so they do not add up.
            matches = await self._scan(conditions, wanted)
        matches.queued = stored
        return matches, stored

    async def _scan(self, conditions: Query, wanted: int, page: Json | None = None) -> _Rows:
        """A document that lands between two pages pushes rows down, so that some come twice."""
        rows, seen, offset = _Rows(), set(), 0
        while True:
            page = page or await self._list(conditions, _ROWS_PER_CALL, offset)
            for row in page["items"]:
                if row["id"] in self.queued:
                    rows.queued[row["id"]] = row
                elif row["id"] not in seen:
                    seen.add(row["id"])
                    rows.first += [row] if len(seen) <= wanted else []
            offset, rows.total = offset + len(page["items"]), len(seen)
            if not page["items"] or offset >= page["total"]:
                return rows
            page = None

    async def _rows(self, names: list[str], stored: dict[str, Json]) -> dict[str, Json]:
        """Appends to a stored document need its text, which a listing does not give. Past a few, they are estimated."""
        exact = [name for name in names if self.queued[name].appends and name in stored][:_MOST_READS]
        others = [self.queued[name] for name in names if name not in exact]
        rows = await self.listing.database.scan(caller_view.listed_rows, self.bank, self.caller.id, others, stored)

        async def overlay(name: str) -> Json | None:
            return await self.listing.documents.overlay(
                self.caller, self.bank, name, lambda: self.listing.hindsight.get_document(self.caller, self.bank, name)
            )

        documents = await _each([name for name in names if name not in rows], overlay)  # Also those just delivered.
        return rows | {name: self.filter.row(document) for name, document in documents.items() if document}

    async def _list(self, conditions: Query, limit: int, offset: int) -> Json:
        query = [*conditions, ("limit", str(limit)), ("offset", str(offset))]
        return await self.listing.hindsight.list_documents(self.caller, self.bank, query) or {"items": [], "total": 0}


async def _each(names: Collection[str], read: Callable[[str], Awaitable[T]]) -> dict[str, T]:
    turns = DeferredSemaphore(_MOST_READS)

    async def in_turn(name: str) -> T:
        async with turns:
            return await read(name)

    reading: Sequence[Deferred[T]] = [Deferred.fromCoroutine(in_turn(name)) for name in names]
    try:
        return dict(zip(names, await gatherResults(reading, consumeErrors=True), strict=True))
    except FirstError as error:
        for each in reversed(reading):
            each.cancel()
        error.subFailure.raiseException()


def _filter(query: Query, capabilities: Capabilities) -> Filter:
    given = {key: value for key, value in query if capabilities.lists_by_time or key in ("q", "tags_match")}
    start, end = (epoch(given[key]) if given.get(key) else None for key in ("start_date", "end_date"))
    return Filter(
        tags=frozenset(value for key, value in query if key == "tags"),
        tags_match=given.get("tags_match", "any_strict"),
        search=given.get("q", ""),
        searches_text=capabilities.searches_text,
        time_field=given.get("time_field", "updated_at" if capabilities.lists_by_update else "created_at"),
        start=start,
        end=end,
    )
