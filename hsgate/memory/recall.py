"""Recall and reflect over what is still queued. It matches words, and needs no model.

The queue is searched before Hindsight is asked, so a write that is delivered meanwhile is in one or both.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from sqlite3 import Connection

from twisted.internet.defer import CancelledError

from hsgate.config.settings import Settings
from hsgate.core import recall, tags, terms
from hsgate.core.callers import Caller
from hsgate.core.errors import StoreUnavailable
from hsgate.core.recall import CountTokens, Passage
from hsgate.core.writes import Json
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Refused, Unavailable
from hsgate.memory import Forward
from hsgate.memory.documents import Documents
from hsgate.store.database import Database
from hsgate.store.search import Search
from hsgate.telemetry import logs

REFLECT_TOKENS = 1024
_TOKENS_PER_CANDIDATE = 40  # Most passages have over a hundred, so this leaves enough to choose from.
_MOST_CANDIDATES = 1000
_INTRODUCTION = "Recent notes and conversation that are not yet among the stored memories:"


@dataclass(frozen=True, slots=True)
class Found:
    passages: list[Passage]
    terms: list[str] = field(repr=False)
    max_tokens: int
    fact_type: str


@dataclass(frozen=True, kw_only=True)
class Recall:
    database: Database
    banks: Banks
    documents: Documents
    count_tokens: CountTokens
    settings: Callable[[], Settings]
    _search: Search = field(default_factory=Search)

    def may_find(self, caller: Caller) -> bool:
        return self.settings().recall_queued and caller.id in self.database.banks_with_writes

    def free_memory(self) -> None:
        self._search.keep_only(self.database.banks_with_writes)

    async def answer(
        self, caller: Caller, name: str, request: Json, forward: Forward, type_field: str
    ) -> tuple[Json, int] | None:
        """Hindsight's answer with passages before its results, and their number. None if there are none to add."""
        if not (found := await self._find(caller, name, request)):
            await self.documents.hide_deleted(caller, name, forward)
            return None
        answer = await self.documents.read(caller, name, forward)
        return self._merge(found, answer, type_field) if answer else None

    async def _find(self, caller: Caller, name: str, request: Json) -> Found | None:
        """Nothing that it finds may be shown unless Hindsight then accepts the request."""
        try:
            return await self._search_for(caller, name, request)
        except CancelledError:
            raise
        except (Refused, Unavailable, StoreUnavailable):
            return None
        except Exception as error:  # The request itself goes on.
            logs.crash("search_error", error)
            return None

    def _merge(self, found: Found, answer: Json, type_field: str) -> tuple[Json, int] | None:
        passages, results = recall.share(
            found.passages, answer["results"], found.max_tokens, found.terms, self.count_tokens
        )
        queued = [
            {
                **dict.fromkeys(
                    ["entities", "occurred_start", "occurred_end", "chunk_id", "source_fact_ids", "scores"]
                ),
                "id": passage.id,
                "text": passage.text,
                type_field: found.fact_type,
                "context": passage.context,
                "mentioned_at": passage.date,
                "document_id": passage.document,
                "metadata": passage.metadata or {},
                "tags": passage.tags,
                "queued": True,
            }
            for passage in passages
        ]
        return (answer | {"results": [*queued, *results]}, len(queued)) if queued else None

    async def context(self, caller: Caller, name: str, request: Json) -> str | None:
        """A reflect's `context`, with the best passages after it. None if there are none."""
        found = await self._find(caller, name, request | {"max_tokens": REFLECT_TOKENS})
        if not found or not isinstance(own := request.get("context") or "", str):
            return None
        passages, _ = recall.within(found.passages, REFLECT_TOKENS, found.terms, self.count_tokens)
        dated = [f"({passage.date[:10]})\n{passage.text}" if passage.date else passage.text for passage in passages]
        return "\n\n".join(filter(None, [own, _INTRODUCTION, *dated]))

    async def _search_for(self, caller: Caller, name: str, request: Json) -> Found | None:
        query, allows, types = request.get("query"), tags.filter_of(request), request.get("types") or ["world"]
        max_tokens = str(request.get("max_tokens", 4096))
        floors = request.get("min_scores") or {}  # A passage has none of the scores that they are for.
        if not (self.may_find(caller) and isinstance(query, str) and allows and max_tokens.isdecimal()):
            return None
        if not (isinstance(types, list) and isinstance(floors, dict)) or any(floors.values()):
            return None
        bank, words = await self.banks.id_of(caller, name), terms.terms_of(query)
        if not words or bank not in self.database.banks_with_writes.get(caller.id, ()):
            return None
        if (await self.banks.find(caller, bank)).settings.screens_secrets:
            return None

        most = min(int(max_tokens) // _TOKENS_PER_CANDIDATE + 1, _MOST_CANDIDATES)

        def search(db: Connection, changes: int) -> list[Passage]:
            passages = self._search.find(db, bank, caller.id, words, allows, most=most, changes=changes)
            if passages:  # This loads the vocabulary. To count here would cost each thread a cache of 16 MB.
                self.count_tokens([])
            return passages

        passages = await self.database.scan(search, self.database.changes)
        return Found(passages, words, int(max_tokens), str(types[0])) if passages else None
