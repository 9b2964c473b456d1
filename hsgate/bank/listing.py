"""A page of a bank's documents, with the caller's queued documents in their places.

The queue is read before Hindsight is, so a document that is delivered meanwhile is in one or both.

To count the documents, each queued one must be compared with what Hindsight holds. That is remembered for as long as
the queue has only had retains, and Hindsight's own listing begins as it did. Each listing then compares only the
documents that have been written to since the last, and costs the same however much is queued. A search that finds few
documents compares only those, and is not remembered.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import TypeVar

from cachetools import TTLCache
from twisted.internet.defer import Deferred, DeferredSemaphore, FirstError, gatherResults

from hsgate.bank import caller_view
from hsgate.bank.comparison import Comparison, Head, Stored
from hsgate.bank.documents import Documents
from hsgate.bank.overlay import Filter, Listed
from hsgate.bank.trigrams import MOST_BYTES, Trigrams
from hsgate.core import Component
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import Protections
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.capabilities import Capabilities
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Forward, forward_beside
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import rows
from hsgate.queue.model import Caller, Json
from hsgate.times import epoch

_ROWS_PER_CALL = 10_000
_MOST_READS = 8
"""The most documents that are read from Hindsight one by one, side by side."""
_FEW_MATCHES, _WRITES_WORTH_AN_INDEX = 500, 1000
_DOCUMENTS_REMEMBERED, _LEAST_COST, _SECONDS_REMEMBERED = 100_000, 1000, 600

Query = list[tuple[str, str]]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Page:
    answer: Json
    has_unsearched_text: bool
    """Whether some documents were matched by their ids alone, since only Hindsight knows what their text will be."""


@dataclass(frozen=True, slots=True)
class _Remembered:
    protections: Protections
    changes: int
    newest_write: int = 0
    comparison: Comparison = field(default_factory=Comparison)
    rows: dict[str, Json] = field(default_factory=dict)
    """The rows of the queued documents on the last page that was shown."""

    def cost(self) -> int:
        return min(max(len(self.comparison.queued), 10 * len(self.rows), _LEAST_COST), _DOCUMENTS_REMEMBERED)


@dataclass(frozen=True, slots=True)
class _StoredIds:
    """The ids of all of a bank's documents in Hindsight. They hold while its whole listing begins as it did."""

    head: Head
    ids: frozenset[str]

    def cost(self) -> int:
        return max(len(self.ids), _LEAST_COST)


@dataclass(kw_only=True, eq=False)
class Listing(Component):
    """Merges queued documents into Hindsight's list of documents. `Pipeline` calls it for a listing or a search."""

    aliases: Aliases
    banks: Banks
    hindsight: Hindsight
    monitor: Monitor
    documents: Documents
    index_soon: Callable[[], None] = lambda: None
    _trigrams: Trigrams | None = None
    _searched_at: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._remembered: TTLCache[object, _Remembered] = TTLCache(
            _DOCUMENTS_REMEMBERED, _SECONDS_REMEMBERED, self.clock.seconds, _Remembered.cost
        )
        self._stored_ids: TTLCache[object, _StoredIds] = TTLCache(
            _DOCUMENTS_REMEMBERED, _SECONDS_REMEMBERED, self.clock.seconds, _StoredIds.cost
        )

    async def index(self) -> None:
        """Bring the trigrams up to date for the next search, or drop them if there has been none for long."""
        if self.clock.seconds() > self._searched_at + _SECONDS_REMEMBERED:
            self._trigrams = None
        while (
            (trigrams := self._trigrams) and trigrams.size < MOST_BYTES and await self.database.scan(trigrams.add_next)
        ):
            pass

    def free_memory(self) -> None:
        self._trigrams = self._trigrams if self.database.banks_with_writes else None
        for key, known in list(self._remembered.items()):
            if known.changes != self.database.changes:
                self._remembered.pop(key, None)

    async def page(self, caller: Caller, bank: str, query: Query, forward: Forward) -> Page | None:
        """One page of the listing. It delivers nothing, since a listing must not start the model."""
        conditions = [pair for pair in query if pair[0] not in ("limit", "offset")]
        protections = (await self.banks.find(caller, bank)).settings.protections
        key = (caller.id, bank, tuple(conditions), self.monitor.capabilities)
        known = self._remembered.get(key)
        if not known or (known.protections, known.changes) != (protections, self.database.changes):
            known = _Remembered(protections, self.database.changes)

        search = dict(query).get("q", "") if self.monitor.capabilities.searches_text else ""
        written: dict[str, Listed] = {}
        newest_write, few = known.newest_write, None
        if [name for name, _ in conditions] == ["q"] and not newest_write and protections == Protections():
            few = await self._few_matches(caller, bank, conditions[0][1], search, forward)
        if few:
            answer, written = few
        else:
            if not newest_write or newest_write < self.database.newest_write:
                written, newest_write = await self.database.scan(
                    caller_view.listing, bank, caller.id, search, protections, after=newest_write
                )
            if not (answer := await self._ask_hindsight(caller, bank, forward)):
                return None
        release = self.monitor.capabilities
        merge = _Merge(
            self.core,
            self.hindsight,
            self.documents,
            release,
            caller,
            bank,
            conditions,
            _filter(query, release),
            answer,
            self._stored_ids.get((caller.id, bank)),
        )
        written |= await merge.with_tags([entry for entry in written.values() if not entry.tags_are_known])
        comparison, rows = await merge.compare(known.comparison, written, known.rows)
        items, rows = await merge.items(comparison, rows)
        if merge.stored_ids and merge.stored_ids.cost() <= _DOCUMENTS_REMEMBERED:
            self._stored_ids[caller.id, bank] = merge.stored_ids
        if not few:
            self._remembered[key] = replace(known, newest_write=newest_write, comparison=comparison, rows=rows)
        has_unsearched_text = merge.filter.searches_text and bool(merge.filter.search) and comparison.has_unknown_text
        return Page(answer | {"items": items, "total": comparison.total}, has_unsearched_text)

    async def _few_matches(
        self, caller: Caller, bank: str, search: str, search_in_text: str, forward: Forward
    ) -> tuple[Json, dict[str, Listed]] | None:
        """Hindsight's answer to a search, and the queued documents that bear on it, if both are few."""
        changes, trigrams = self.database.changes, self._trigrams

        def listed(db: Connection, names: list[str]) -> dict[str, Listed]:
            return (
                caller_view.listing(db, bank, caller.id, search_in_text, Protections(), among=names)[0] if names else {}
            )

        def in_the_queue(db: Connection) -> tuple[list[str] | None, dict[str, Listed], int]:
            names = caller_view.may_match(db, bank, caller.id, search, _FEW_MATCHES, trigrams)
            return names, listed(db, names or []), caller_view.count(db, bank, caller.id)

        searching = Deferred.fromCoroutine(self.database.scan(in_the_queue))
        answer = await forward_beside(forward, searching)
        names, written, writes = await searching
        if writes > _WRITES_WORTH_AN_INDEX:
            self._trigrams, self._searched_at = self._trigrams or Trigrams(), self.clock.seconds()
            self.index_soon()
        if names is None or answer is None or answer["total"] > len(answer["items"]):
            return None
        if not {row["id"] for row in answer["items"]}.issubset(names):
            written = await self.database.scan(listed, [*names, *(row["id"] for row in answer["items"])])
        return (answer, written) if changes == self.database.changes else None  # Some may have been delivered.

    async def _ask_hindsight(self, caller: Caller, bank: str, forward: Forward) -> Json:
        """Hindsight's answer, which checks the query too. It is empty if there is no such bank."""
        answer = await forward()
        if answer is None and await self._make_bank(caller, bank):
            answer = await forward()
        return answer or {}

    async def _make_bank(self, caller: Caller, bank: str) -> bool:
        """Make the bank for writes that were accepted while Hindsight was away. False if there are none."""
        async with self.banks.lock(bank):
            if has_writes := bool(await self.database.read(rows.credentials, bank, caller.id)):
                await self.aliases.resolve(caller, bank)
        return has_writes


@dataclass(slots=True)
class _Scan:
    """What a listing of Hindsight's holds."""

    head: Head
    queued: dict[str, Json] = field(default_factory=dict)
    """The listing's rows for queued documents."""
    first: list[Json] = field(default_factory=list)
    """The listing's first rows for other documents."""
    others: int = 0


@dataclass
class _Merge(Component):
    """One request's calls to Hindsight and reads of the queue."""

    hindsight: Hindsight
    documents: Documents
    release: Capabilities
    caller: Caller
    bank: str
    conditions: Query
    filter: Filter
    answer: Json
    """Hindsight's answer to the client's own request."""
    stored_ids: _StoredIds | None
    _first_others: list[Json] | None = None

    @property
    def _wanted(self) -> int:
        return int(self.answer["offset"] + self.answer["limit"])

    async def with_tags(self, entries: Sequence[Listed]) -> dict[str, Listed]:
        read = await _each([entry.document for entry in entries], self._overlay)
        return {
            entry.document: replace(entry, tags=document["tags"])
            for entry in entries
            if (document := read[entry.document])
        }

    async def compare(
        self, known: Comparison, written: dict[str, Listed], rows: dict[str, Json]
    ) -> tuple[Comparison, dict[str, Json]]:
        """Update an earlier comparison for the newly `written` documents.

        It also returns those of the cached `rows` that are still valid.
        """
        is_first_page = self.answer["limit"] and not self.answer["offset"]
        head = Head.of(self.answer) if is_first_page else await self._head()
        if is_first_page and not (self.conditions or head.agrees_with(known.head)):
            known = known.with_new_rows(self.answer) or known
        if not head.agrees_with(known.head):
            known, written, rows = Comparison(head, others=head.total), known.queued_with(written), {}
        if not written:
            return known, rows
        if (stored := await self._read_few([name for name in written if name not in known.queued], head)) is None:
            return await self._compare_all(known.queued_with(written)), {}
        return known.updated(written, stored, self.filter), {name: rows[name] for name in rows.keys() - written.keys()}

    async def _read_few(self, names: list[str], head: Head) -> dict[str, Stored] | None:
        """Read the named documents from Hindsight one by one. None if reading its whole listing is the better way."""
        if names and self.stored_ids:
            whole = Head.of(await self._list([], 1, 0)) if self.conditions else head
            if whole.agrees_with(self.stored_ids.head):
                names = [name for name in names if name in self.stored_ids.ids]
        if len(names) > _MOST_READS or (names and self._has_whole_listing and not self.conditions):
            return None
        found = {
            name: self.filter.row(document) for name, document in (await _each(names, self._get)).items() if document
        }
        if found and not head.agrees_with(await self._head()):  # An operation has landed, so the calls do not add up.
            return None
        return {
            name: Stored(row, self.filter.includes(row), "original_text" in row["matched_fields"])
            for name, row in found.items()
        }

    async def _compare_all(self, queued: dict[str, Listed]) -> Comparison:
        matches = await self._scan(self.conditions, queued, self.answer if self._has_whole_listing else None)
        rows = (await self._scan([], queued)).queued if self.conditions else matches.queued
        searched = matches.queued
        if self.filter.search and not self.filter.needs_only_search:  # Its stored text counts under its new tags.
            searched = (await self._scan([("q", self.filter.search)], queued)).queued
        stored = {
            name: Stored(
                row, name in matches.queued, "original_text" in searched.get(name, {}).get("matched_fields", ())
            )
            for name, row in (matches.queued | rows).items()
        }
        self._first_others = matches.first
        empty = Comparison(matches.head, others=matches.others + len(matches.queued))
        return await self.offload(lambda: empty.updated(queued, stored, self.filter))

    @property
    def _has_whole_listing(self) -> bool:
        return bool(self.answer["total"] <= len(self.answer["items"]))

    async def items(self, comparison: Comparison, rows: dict[str, Json]) -> tuple[list[Json], dict[str, Json]]:
        """The rows of the requested page, and those of its rows that are queued documents, by name.

        `rows` are rows of queued documents that an earlier request has built.
        """
        others = await self._others(comparison, comparison.others_needed(self._wanted, self.filter))
        chosen = comparison.page(others, self.answer["offset"], self._wanted, self.filter)
        names = [entry for entry in chosen if isinstance(entry, str)]
        if missing := [name for name in names if name not in rows]:
            rows = rows | await self._rows(missing, comparison)
        items = [rows.get(entry) if isinstance(entry, str) else entry for entry in chosen]
        return [item for item in items if item], {name: rows[name] for name in names if name in rows}

    async def _others(self, comparison: Comparison, count: int) -> list[Json]:
        """Hindsight's first rows for documents that have no queued write: `count` of them or more."""
        if self._first_others is not None:
            return self._first_others
        first = [] if self.answer["offset"] else self.answer["items"]
        others = [row for row in first if row["id"] not in comparison.queued]
        if len(others) >= count:
            return others
        enough = count + comparison.head.total - comparison.others
        return (await self._scan(self.conditions, comparison.queued, most=enough)).first

    async def _scan(
        self, conditions: Query, queued: Collection[str], page: Json | None = None, most: int | None = None
    ) -> _Scan:
        """Read Hindsight's listing, page by page. A document that lands meanwhile makes some rows come twice."""
        limit = min(most or _ROWS_PER_CALL, _ROWS_PER_CALL)
        page = page or await self._list(conditions, limit, 0)
        scan, seen, offset = _Scan(Head.of(page)), set(), 0
        while True:
            for row in page["items"]:
                if row["id"] in queued:
                    scan.queued[row["id"]] = row
                elif row["id"] not in seen:
                    seen.add(row["id"])
                    if len(seen) <= self._wanted:
                        scan.first.append(row)
            offset, scan.others = offset + len(page["items"]), len(seen)
            if not page["items"] or offset >= min(page["total"], most or page["total"]):
                if not conditions and len(seen) + len(scan.queued) == scan.head.total == page["total"]:
                    self.stored_ids = _StoredIds(scan.head, frozenset([*seen, *scan.queued]))
                return scan
            page = await self._list(conditions, limit, offset)

    async def _rows(self, names: list[str], comparison: Comparison) -> dict[str, Json]:
        """Build the rows of queued documents.

        The exact row of an appended document needs its stored text, so only the first few are exact.
        """
        queued = comparison.queued
        stored = {name: comparison.stored[name].row for name in names if name in comparison.stored}
        exact = [name for name in stored if queued[name].appends][:_MOST_READS]
        others = [queued[name] for name in names if name not in exact and queued[name].tags_are_known]
        rows = await self.database.scan(
            caller_view.listed_rows, self.bank, self.caller.id, others, stored, self.release
        )
        read = await _each([name for name in names if name not in rows], self._overlay)  # Also those just delivered.
        rows |= {name: self.filter.row(document) for name, document in read.items() if document}
        return {name: comparison.as_shown(name, row) for name, row in rows.items()}

    async def _overlay(self, name: str) -> Json | None:
        return await self.documents.overlay(self.caller, self.bank, name, lambda: self._get(name))

    async def _head(self) -> Head:
        return Head.of(await self._list(self.conditions, 1, 0))

    async def _get(self, name: str) -> Json | None:
        return await self.hindsight.get_document(self.caller, self.bank, name)

    async def _list(self, conditions: Query, limit: int, offset: int) -> Json:
        query = [*conditions, ("limit", str(limit)), ("offset", str(offset))]
        return await self.hindsight.list_documents(self.caller, self.bank, query) or {"items": [], "total": 0}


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
