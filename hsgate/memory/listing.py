"""A page of a bank's documents, with the caller's queued documents in their places."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from math import inf

from hsgate.core.callers import Caller
from hsgate.core.filters import Filter
from hsgate.core.overlay import document_after
from hsgate.core.times import epoch
from hsgate.core.writes import Json
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, Release
from hsgate.hindsight.server_info import ServerInfo
from hsgate.memory import Forward
from hsgate.store import caller_view
from hsgate.store.database import Database

_TRIES = 2  # An operation lands once. Anything more is other people's writing, which any listing races with.
_ROWS_PER_PAGE = 2000
_ROWS_PER_READ = 50  # Listing this many rows costs Hindsight about as much as reading one document.

Query = list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Listing:
    database: Database
    banks: Banks
    hindsight: Hindsight
    server: ServerInfo

    async def page(self, caller: Caller, bank: str, query: Query, forward: Forward) -> Json | None:
        async with self.banks.lock(bank):
            answer = await forward()  # Hindsight checks the query too.
            queued = await self.database.read(caller_view.credentials, bank, caller.id)
            if answer is None and queued:
                # The writes were accepted while Hindsight was away, and their bank is yet to be made.
                await self.banks.ensure_bank_of_queued(caller, bank)
                answer = await forward()
            merge = _Merge(self.database, self.hindsight, caller, bank, _filter(query, self.server.release))
            return answer and await merge.page(query, answer)


@dataclass(frozen=True)
class _Merge:
    database: Database
    hindsight: Hindsight
    caller: Caller
    bank: str
    filter: Filter

    async def page(self, query: Query, own_answer: Json) -> Json:
        offset, limit = own_answer["offset"], own_answer["limit"]
        queued = await self.database.read(caller_view.listing, self.bank, self.caller.id)
        names = [entry.document for entry in queued if entry.tags is not None and self.filter.admits_tags(entry.tags)]
        if not self.filter.needs_only_tags:
            names = [name for name in names if (view := await self._view(name)) and self.filter.admits(view)]
        stored, total = await self._stored(query, own_answer, {entry.document for entry in queued})

        # A queued document is newer than any stored one, but by creation it keeps the place that it has.
        merged: list[str | Json] = [*names, *stored]
        if self.filter.time_field == "created_at":
            created = {row["id"]: epoch(row["created_at"]) async for rows in self._pages([]) for row in rows}
            merged.sort(key=lambda entry: -created.get(entry if isinstance(entry, str) else entry["id"], inf))
        items = []
        for entry in merged[offset : offset + limit]:
            if not isinstance(entry, str):
                items.append(entry)
            elif view := await self._view(entry):
                items.append(self.filter.row(view))
        return own_answer | {"items": items, "total": total + len(names)}

    async def _stored(self, query: Query, own_answer: Json, queued: set[str]) -> tuple[list[Json], int]:
        """The first of Hindsight's matches that are not queued, enough for the page, and the number of all of them."""
        if own_answer["total"] <= len(own_answer["items"]):
            rows = [row for row in own_answer["items"] if row["id"] not in queued]
            return rows, len(rows)
        # It takes several requests, between which the operation in flight may land and shift the rows.
        after = await self._list(query, 1, 0)
        for _ in range(_TRIES):
            before = after
            found = await self._scan(query, before["total"], own_answer["offset"] + own_answer["limit"], queued)
            if (after := await self._list(query, 1, 0)) == before:
                break
        return found

    async def _scan(self, query: Query, total: int, wanted: int, queued: set[str]) -> tuple[list[Json], int]:
        rows: list[Json] = []
        seen, unseen = 0, set(queued)
        async for page in self._pages(query, min(wanted + len(queued), _ROWS_PER_PAGE)):
            rows += [row for row in page if row["id"] not in queued][: wanted - len(rows)]
            unseen -= {row["id"] for row in page}
            seen += len(page)
            if len(rows) >= wanted and len(unseen) * _ROWS_PER_READ < total - seen:
                # For the total, it is quicker to ask after the remaining few than to list the rest.
                for name in list(unseen):
                    if (document := await self._read(name)) and self.filter.admits(document):
                        unseen.remove(name)
                break
        return rows, total - (len(queued) - len(unseen))

    async def _pages(self, query: Query, first: int = _ROWS_PER_PAGE) -> AsyncIterator[list[Json]]:
        offset, limit = 0, first
        while True:
            page = await self._list(query, limit, offset)
            yield page["items"]
            offset, limit = offset + len(page["items"]), _ROWS_PER_PAGE
            if not page["items"] or offset >= page["total"]:
                return

    async def _list(self, query: Query, limit: int, offset: int) -> Json:
        paged = {"limit": str(limit), "offset": str(offset)}
        conditions = [pair for pair in query if pair[0] not in paged]
        found = await self.hindsight.list_documents(self.caller, self.bank, [*conditions, *paged.items()])
        return found or {"items": [], "total": 0}

    async def _read(self, name: str) -> Json | None:
        return await self.hindsight.get_document(self.caller, self.bank, name)

    async def _view(self, name: str) -> Json | None:
        stored = await self._read(name)
        return document_after(stored, *await self.database.read(caller_view.document, self.bank, name, self.caller.id))


def _filter(query: Query, release: Release) -> Filter:
    given = {key: value for key, value in query if release.lists_by_time or key in ("q", "tags_match")}
    start, end = (epoch(given[key]) if given.get(key) else None for key in ("start_date", "end_date"))
    return Filter(
        tags=frozenset(value for key, value in query if key == "tags"),
        tags_match=given.get("tags_match", "any_strict"),
        search=given.get("q", ""),
        searches_text=release.searches_text,
        time_field=given.get("time_field", "updated_at" if release.lists_by_update else "created_at"),
        start=start,
        end=end,
    )
