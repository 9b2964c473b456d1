"""Adding the queue to the answer of a recall, to the context of a reflect, and to a request for a passage.

The queue is searched while Hindsight works. If a write is delivered meanwhile, Hindsight is asked again, so that
the write is in one or both.
Nothing that is found may be shown unless Hindsight then accepts the request.
"""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from hsgate.bank import tags
from hsgate.core import Component
from hsgate.drain.deletes import Deletes
from hsgate.drain.restores import Restores
from hsgate.errors import GateError, StoreUnavailable
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Forward, Unavailable, UpstreamError
from hsgate.queue.model import Caller, Json
from hsgate.recall import passages, queued, ranking, retagging, unconsolidated
from hsgate.recall.bank_index import BankIndex
from hsgate.recall.frequencies import Frequencies
from hsgate.recall.indexer import Indexer
from hsgate.recall.indexes import Indexes
from hsgate.recall.passages import Passage
from hsgate.recall.query import Query
from hsgate.recall.ranking import Match
from hsgate.telemetry import logs

T = TypeVar("T")
REFLECT_TOKENS = 1024
_TOKENS_PER_CANDIDATE = 32  # Most passages have over a hundred, so this leaves enough to choose from.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 20, 1000
_MOST_LISTED = 200
_INTRODUCTION = "Recent notes and conversation that are not yet among the stored memories:"


@dataclass(frozen=True, slots=True)
class _Bank:
    id: str
    settings: BankSettings


@dataclass(frozen=True, slots=True)
class _Found:
    query: Query
    matches: list[Match]
    max_tokens: int
    fact_type: str
    restored_documents: list[str]
    """The documents among the matches that have writes from a backup, which may be out of date."""


@dataclass(kw_only=True, eq=False)
class Recall(Component):
    hindsight: Hindsight
    aliases: Aliases
    banks: Banks
    deletes: Deletes
    restores: Restores
    indexes: Indexes
    indexer: Indexer

    def may_find(self, caller: Caller) -> bool:
        return self.settings().recall_queued and caller.id in self.database.banks_with_writes

    def may_add_to(self, caller: Caller) -> bool:
        return self.may_find(caller) or (self.settings().recall_queued and bool(self.database.banks_to_consolidate))

    async def answer(
        self, caller: Caller, name: str, request: Json, forward: Forward, type_field: str
    ) -> tuple[Json, int] | None:
        """Hindsight's answer as the gate changes it, and the number of passages in it. None if it is unchanged."""
        forward = partial(self._with_unconsolidated, caller, name, request, forward, type_field)
        if not (bank := await _or_none(self._bank(caller, name))):
            answer = await forward()
            return (answer, 0) if answer and _is_filled_in(answer) else None
        began = self.clock.wall()
        own, found = await _beside(forward, self._find(caller, bank, request))
        new_tags, delivered = await self._queue_after(caller, bank, own, began)
        if delivered:  # The answer may be from before a write that has just left the queue.
            own = await forward()
            new_tags, _ = await self._queue_after(caller, bank, own, began)
        if own is None:
            return None
        answer = own
        if new_tags:
            answer = retagging.retagged(own, new_tags, tags.filter_of(request), bank.settings.label_tags)
        merged: Sequence[Passage | Json] = answer["results"]
        if found:
            merged = ranking.merge(found.matches, answer["results"], found.query, found.max_tokens, tokens.count)
            results = [
                each.as_result(type_field, found.fact_type) if isinstance(each, Passage) else each for each in merged
            ]
            answer = answer | {"results": results}
        is_changed = answer != own or _is_filled_in(own)
        return (answer, sum(isinstance(each, Passage) for each in merged)) if is_changed else None

    async def _with_unconsolidated(
        self, caller: Caller, name: str, request: Json, forward: Forward, type_field: str
    ) -> Json | None:
        """Hindsight's answer, with the facts whose observations are still owed."""
        for_facts = unconsolidated.request_for_facts(request) if self.database.banks_to_consolidate else None
        bank = await _or_none(self.aliases.id_of(caller, name)) if for_facts else None
        if not (for_facts and bank and bank in self.database.banks_to_consolidate):
            return await forward()
        # The list comes first: a fact that is consolidated meanwhile is then shown twice, and not never.
        waiting = await _or_none(self.hindsight.unconsolidated_ids(caller, bank, _MOST_LISTED))
        if waiting is not None and not waiting:
            return await forward()
        recall = partial(self.hindsight.recall, caller, bank, for_facts)
        own, facts = await _beside(forward, self.deletes.read_without_deleted(caller, name, recall))
        if not (own and facts):
            return own
        results = unconsolidated.filled_in(request, own["results"], facts["results"], waiting, type_field, tokens.count)
        return own | {"results": results}

    async def context(self, caller: Caller, name: str, request: Json) -> str | None:
        """A reflect's `context`, with the best passages after it. None if there are none."""
        bank, own = await _or_none(self._bank(caller, name)), request.get("context") or ""
        if not bank or not isinstance(own, str):
            return None
        if not (found := await _or_none(self._find(caller, bank, request | {"max_tokens": REFLECT_TOKENS}))):
            return None
        chosen = ranking.merge(found.matches, [], found.query, REFLECT_TOKENS, tokens.count)
        dated = [f"({p.date[:10]})\n{p.text}" if p.date else p.text for p in chosen if isinstance(p, Passage)]
        return "\n\n".join(filter(None, [own, _INTRODUCTION, *dated]))

    async def passage(self, caller: Caller, name: str, passage_id: str) -> Json:
        """A passage as a fact, for a request that reads a fact and names a passage."""
        document = passages.document_of(passage_id) or ""
        await self.hindsight.get_document(caller, name, document)  # Hindsight judges the caller's access.
        bank, found = await self._bank(caller, name), None
        if bank:
            protections = bank.settings.protections
            found = await self.indexes.read(
                (bank.id, caller.id), lambda db, index: index.get(db, document, passage_id, protections)
            )
        if found is None:
            raise GateError(404, f"{passage_id} is no longer queued. It was {_about(document)}")
        return found.as_result("type", "world") | {"entities": [], "date": found.date or "", "state": "valid"}

    async def _bank(self, caller: Caller, name: str) -> _Bank | None:
        """The bank and its settings, or None unless the caller has writes queued there."""
        if not self.may_find(caller):
            return None
        bank = await self.aliases.id_of(caller, name)
        if not self.database.has_writes(caller.id, bank):
            return None
        return _Bank(bank, (await self.banks.find(caller, bank)).settings)

    async def _find(self, caller: Caller, bank: _Bank, request: Json) -> _Found | None:
        text, types = request.get("query"), request.get("types") or ["world"]
        allows, max_tokens = tags.filter_of(request, bank.settings.label_tags), str(request.get("max_tokens", 4096))
        floors = request.get("min_scores") or {}  # A passage has none of the scores that they are for.
        well_formed = isinstance(types, list) and isinstance(floors, dict) and max_tokens.isdecimal()
        if not (isinstance(text, str) and allows and well_formed) or any(floors.values()):
            return None
        protections = bank.settings.protections
        if not (protections.of_bank.shows_text or protections.by_strategy):  # Then there is no need for an index.
            return None
        most = min(max(int(max_tokens) // _TOKENS_PER_CANDIDATE, _FEWEST_CANDIDATES), _MOST_CANDIDATES)

        await deferLater(self.clock, 0)  # Hindsight is asked first, since the search competes for the interpreter.

        def search(db: Connection, index: BankIndex) -> _Found | None:
            query = Query.of(text, Frequencies)
            if not (matches := index.search(db, query, allows, protections, most, self.indexer.embedder)):
                return None
            tokens.count([])  # This loads the vocabulary. To count here would cost each thread a cache of 16 MB.
            restored = queued.with_restored_writes(db, bank.id, caller.id, {each.passage.document for each in matches})
            return _Found(query, matches, int(max_tokens), str(types[0]), restored)

        while (found := await self.indexes.read((bank.id, caller.id), search)) and found.restored_documents:
            if not await self.restores.set_aside_outdated(caller, bank.id, found.restored_documents):
                break
        return found

    async def _queue_after(
        self, caller: Caller, bank: _Bank, answer: Json | None, began: float
    ) -> tuple[dict[str, tags.Tags], bool]:
        """The future tags of the answer's documents, and whether a write has been delivered since `began`."""
        if answer is None:
            return {}, False
        names = retagging.documents_in(answer)
        return await self.database.scan(
            lambda db: (
                queued.tags_by_document(db, bank.id, caller.id, names),
                queued.any_delivered(db, bank.id, began),
            )
        )


def cannot_change_passage(passage_id: str) -> GateError:
    """The error for a request that would change a fact, or read its history, and names a passage."""
    return GateError(409, f"{passage_id} is not a fact. It is {_about(passages.document_of(passage_id) or '')}")


def _is_filled_in(answer: Json) -> bool:
    return any("unconsolidated" in result for result in answer["results"])


def _about(document: str) -> str:
    return (
        f"a passage of the document {document!r}. To forget it, delete that document, or retain it again without that "
        "text. Once the document has been delivered, its facts have ids of their own."
    )


async def _beside(forward: Forward, looking: Awaitable[T | None]) -> tuple[Json | None, T | None]:
    """Hindsight's answer, and the result of a look that is taken meanwhile."""
    meanwhile = Deferred.fromCoroutine(_or_none(looking))
    try:
        own = await forward()
    except Exception:
        meanwhile.addErrback(lambda _: None).cancel()
        raise
    return own, await meanwhile


async def _or_none(looking: Awaitable[T | None]) -> T | None:
    """The result of a look at the queue, or None if it fails. The request then goes on to Hindsight without it."""
    try:
        return await looking
    except CancelledError:
        raise
    except (UpstreamError, Unavailable, StoreUnavailable, KeyRefused):
        return None
    except Exception as error:
        logs.crash("search_error", error)
        return None
