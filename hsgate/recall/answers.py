"""Adding the queue to the answer of a recall, to the context of a reflect, and to a request for a passage.

The queue is searched while Hindsight works. If a write is delivered meanwhile, Hindsight is asked again, so that
the write is in one or both. Nothing that is found may be shown unless Hindsight then accepts the request.

The search has a deadline. Once Hindsight has answered and `_SECONDS_TO_UPDATE` have passed, the index is searched as
it is. If even that takes too long, the recall is answered without it. Either way the answer says so. Only the
loading of a language's word lists is waited for, which happens once.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import TypeVar

from twisted.internet.defer import CancelledError, Deferred, TimeoutError
from twisted.internet.task import deferLater
from twisted.python.failure import Failure

from hsgate.bank import tags
from hsgate.clock import Clock
from hsgate.core import Component
from hsgate.drain.deletes import Deletes
from hsgate.drain.restores import Restores
from hsgate.errors import GateError, StoreUnavailable
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Forward, Unavailable, UpstreamError, forward_beside
from hsgate.queue.model import Caller, Json
from hsgate.recall import passages, queued, ranking, retagging, unconsolidated
from hsgate.recall.bank_index import BankIndex
from hsgate.recall.follow_ups import FollowUps
from hsgate.recall.indexer import Indexer
from hsgate.recall.meaning import Embedder
from hsgate.recall.passages import Match, Passage
from hsgate.recall.quotes import Asked, Quotes
from hsgate.recall.request import RecallRequest, best_fact, scores_of
from hsgate.recall.search import Search
from hsgate.telemetry import logs

T = TypeVar("T")
Find = Callable[[Quotes, Embedder | None], list[Match]]
REFLECT_TOKENS = 1024
_SECONDS_TO_UPDATE, _SECONDS_TO_SEARCH = 0.25, 0.25
_MOST_LISTED = 200
_INTRODUCTION = "Recent notes and conversation that are not yet among the stored memories:"


@dataclass(frozen=True, slots=True)
class _Bank:
    id: str
    settings: BankSettings


@dataclass(frozen=True, slots=True)
class Answer:
    changed: Json | None = None
    """Hindsight's answer as the gate has changed it. None if it stands."""
    passages: int = 0
    is_complete: bool = True
    """False if some queued text was not searched in time."""


class _Deadline:
    """One request's time for the queue. It begins when the query has been read, and lasts while Hindsight works."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._late_at = clock, inf
        self._began: Deferred[float] = Deferred()
        self.was_missed = False

    def begin(self) -> None:
        if not self._began.called:
            self._began.callback(self._clock.seconds())

    def is_late(self) -> bool:
        return self._clock.seconds() >= self._late_at

    async def wait_for(self, search: Deferred[T | None]) -> T | None:
        """The search's result, or None if it comes too late. Call this once Hindsight has answered."""

        def ended(result: T | Failure | None) -> T | Failure | None:
            self.begin()  # The search may have ended before it read the query.
            return result

        if self._late_at == inf:
            search.addBoth(ended)
            self._late_at = max(await self._began + _SECONDS_TO_UPDATE, self._clock.seconds())
        seconds = max(self._late_at - self._clock.seconds(), 0) + _SECONDS_TO_SEARCH
        try:
            return await search.addTimeout(seconds, self._clock)
        except TimeoutError:
            self.was_missed = True
            return None


@dataclass(kw_only=True, eq=False)
class Recall(Component):
    """The pipeline calls this for recalls, reflects, and requests that name a passage."""

    hindsight: Hindsight
    aliases: Aliases
    banks: Banks
    deletes: Deletes
    restores: Restores
    indexer: Indexer

    def may_find(self, caller: Caller) -> bool:
        return self.settings().recall_queued and caller.id in self.database.banks_with_writes

    def may_add_to(self, caller: Caller) -> bool:
        return self.may_find(caller) or (self.settings().recall_queued and bool(self.database.banks_to_consolidate))

    async def answer(self, caller: Caller, name: str, body: Json, forward: Forward, type_field: str) -> Answer:
        forward = partial(self._with_unconsolidated, caller, name, body, forward, type_field)
        if not (bank := await _or_none(self._bank(caller, name))):
            own = await forward()
            return Answer(own if own and _is_filled_in(own) else None)
        began, deadline = self.clock.wall(), _Deadline(self.clock)
        request = RecallRequest.of(body, bank.settings, began)
        searching = _in_the_background(self._find(caller, bank, request, deadline))
        own = await forward_beside(forward, searching)
        found = await deadline.wait_for(searching)
        new_tags, delivered = await self._queue_after(caller, bank, own, began)
        if delivered:  # The answer may be from before a write that has just left the queue.
            own = await forward()
            new_tags, _ = await self._queue_after(caller, bank, own, began)
        if own is None:
            return Answer()
        answer = own
        if new_tags:
            answer = retagging.retagged(own, new_tags, tags.filter_of(body), bank.settings.label_tags)
        merged: Sequence[Passage | Json] = answer["results"]
        if request and found:
            merged = await self._merge(caller, bank, *found, answer["results"], request.max_tokens, deadline)
            results = [it.as_result(type_field, request.fact_type) if isinstance(it, Passage) else it for it in merged]
            answer = answer | {"results": results}
        changed = answer if answer != own or _is_filled_in(own) else None
        return Answer(changed, sum(isinstance(each, Passage) for each in merged), not deadline.was_missed)

    async def _merge(
        self,
        caller: Caller,
        bank: _Bank,
        asked: Asked,
        matches: list[Match],
        results: list[Json],
        max_tokens: int,
        deadline: _Deadline,
    ) -> Sequence[Passage | Json]:
        """Hindsight's results with the matches, and with the queued statements that bear on its best result."""
        if fact := best_fact(results, asked):
            beside = self._search(
                caller, bank, asked, deadline, lambda quotes, embedder: FollowUps(quotes, embedder).matches_beside(fact)
            )
            matches = ranking.with_those_beside(matches, await deadline.wait_for(_in_the_background(beside)) or [])
        return (
            ranking.merge(matches, results, scores_of(results, asked), max_tokens, tokens.count) if matches else results
        )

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
        recalling = _in_the_background(self.deletes.read_without_deleted(caller, name, recall))
        own, facts = await forward_beside(forward, recalling), await recalling
        if not (own and facts):
            return own
        results = unconsolidated.filled_in(request, own["results"], facts["results"], waiting, type_field, tokens.count)
        return own | {"results": results}

    async def context(self, caller: Caller, name: str, body: Json) -> tuple[str | None, bool]:
        """A reflect's `context` with the best passages after it, if there are any, and whether all was searched."""
        bank, own = await _or_none(self._bank(caller, name)), body.get("context") or ""
        request = bank and RecallRequest.of(body | {"max_tokens": REFLECT_TOKENS}, bank.settings, self.clock.wall())
        if not (bank and request and isinstance(own, str)):
            return None, True
        deadline = _Deadline(self.clock)
        found = await deadline.wait_for(_in_the_background(self._find(caller, bank, request, deadline)))
        texts = [
            passage.text for passage, _ in passages.assemble(found[1] if found else [], REFLECT_TOKENS, tokens.count)
        ]
        return "\n\n".join(filter(None, [own, _INTRODUCTION, *texts])) if texts else None, not deadline.was_missed

    async def passage(self, caller: Caller, name: str, passage_id: str) -> Json:
        """A passage as a fact, for a request that reads a fact and names a passage."""
        document = passages.document_of(passage_id) or ""
        await self.hindsight.get_document(caller, name, document)  # Hindsight judges the caller's access.
        bank, found = await self._bank(caller, name), None
        if bank and (request := RecallRequest.of({"query": ""}, bank.settings, self.clock.wall())):
            found = await self.indexer.read(
                (bank.id, caller.id),
                lambda db, index: Quotes(db, index, request.read_query()).passage(document, passage_id),
                is_late=lambda: False,
            )
        if found is None:
            raise GateError(404, f"{passage_id} is no longer queued. It was {_about(document)}")
        fact = found.as_result("type", "world")
        return fact | {"entities": [], "date": fact["mentioned_at"] or "", "state": "valid"}

    async def _bank(self, caller: Caller, name: str) -> _Bank | None:
        """The bank and its settings, or None unless the caller has writes queued there."""
        if not self.may_find(caller):
            return None
        bank = await self.aliases.id_of(caller, name)
        if not self.database.has_writes(caller.id, bank):
            return None
        return _Bank(bank, (await self.banks.find(caller, bank)).settings)

    async def _find(
        self, caller: Caller, bank: _Bank, request: RecallRequest | None, deadline: _Deadline
    ) -> tuple[Asked, list[Match]] | None:
        if request is None:
            return None
        await deferLater(self.clock, 0)  # Hindsight is asked first, since the search competes for the interpreter.
        await self.indexer.load_word_lists()
        asked = await self.offload(request.read_query)
        deadline.begin()
        return asked, await self._search(
            caller, bank, asked, deadline, lambda quotes, embedder: Search(quotes, embedder).matches(request.max_tokens)
        )

    async def _search(self, caller: Caller, bank: _Bank, asked: Asked, deadline: _Deadline, find: Find) -> list[Match]:
        """What `find` finds, without any write from a backup that has since been superseded."""

        def read(db: Connection, index: BankIndex) -> tuple[list[Match], list[str], bool]:
            matches = find(Quotes(db, index, asked), self.indexer.embedder)
            documents = {quote.document for it in matches for run in (it.quotes, *it.follow_ups) for quote in run}
            return matches, queued.with_restored_writes(db, bank.id, caller.id, documents), index.is_current

        while True:
            matches, restored, is_current = await self.indexer.read((bank.id, caller.id), read, deadline.is_late)
            if not (restored and await self.restores.set_aside_outdated(caller, bank.id, restored)):
                deadline.was_missed |= not is_current
                return matches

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


def _in_the_background(looking: Awaitable[T | None]) -> Deferred[T | None]:
    return Deferred.fromCoroutine(_or_none(looking))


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
