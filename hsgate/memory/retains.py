"""Accepting a retain: check it, commit it, and only then answer."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core import parsing
from hsgate.core.callers import Caller
from hsgate.core.errors import Refusal
from hsgate.core.parsing import Retain, Rules
from hsgate.core.windows import DAY
from hsgate.core.writes import Mode
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.server_info import ServerInfo
from hsgate.memory.failed_reads import GUARD_SECONDS, FailedReads
from hsgate.memory.urgency import Urgency
from hsgate.store import meta
from hsgate.store.database import Database
from hsgate.store.intake import Arrival, Result
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer

Offload = Callable[[Callable[[], Retain]], Awaitable[Retain]]

_PARSED_IN_PLACE_UP_TO = 256 << 10


@dataclass(frozen=True, slots=True)
class Acknowledgement:
    outcome: str
    """`queued`, `applied`, `replay` or `empty`."""
    bank: str
    items_count: int
    asynchronous: bool
    receipts: list[str]


@dataclass(kw_only=True)
class Retains:
    database: Database
    banks: Banks
    server: ServerInfo
    failed_reads: FailedReads
    urgency: Urgency
    offload: Offload
    new_id: Callable[[], str]
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics
    tracer: Tracer
    _first_started: float = 0

    async def load(self) -> None:
        self._first_started = await self.database.read(meta.get, "first_started", 0)
        if not self._first_started:
            self._first_started = self.clock.seconds()
            await self.database.write(meta.put, "first_started", self._first_started)

    async def accept(
        self, caller: Caller, name: str, body: bytes, media_type: str, traceparent: str | None
    ) -> Acknowledgement:
        """`body` is a retain in Hindsight's JSON, which is also how the queue keeps it."""
        now = self.clock.seconds()
        retain = await self._parse(body, media_type, now)
        if not retain.writes:
            return _acknowledge(retain, name, 0, "empty")
        if any(
            w.mode is Mode.REPLACE and self.failed_reads.just_failed(caller, name, w.document) for w in retain.writes
        ):
            raise Refusal(
                503, "Reading this document has just failed. Read it again before replacing it.", GUARD_SECONDS
            )
        bank = await self.banks.ensure_bank(caller, name)
        if await self._sent_directly(retain, caller, bank):
            return _acknowledge(retain, bank, retain.items_count, "replay")

        arrival = Arrival(retain, bank, caller, now, traceparent, self.urgency.documents_in(retain, bank))
        accepted = await self.database.accept(arrival)
        match accepted.result:
            case Result.NO_ROOM:
                raise Refusal(503, "hsgate's queue or its disk is full. Nothing was stored.", 60)
            case Result.ID_IN_USE:
                raise Refusal(409, f"operation_id {retain.chosen_id} is already in use")
            case Result.REPLAY:
                return _acknowledge(retain, bank, accepted.items_count, "replay")

        self.metrics.received.inc()
        self.metrics.accepted_bytes.inc(arrival.size)
        if accepted.superseded:
            self.metrics.coalesced.inc(accepted.superseded)
        self.tracer.record("hsgate.accept", traceparent, now, self.clock.seconds(), bank=bank, items=retain.items_count)
        applied = await self.urgency.deliver(arrival)
        return _acknowledge(retain, bank, retain.items_count, "applied" if applied else "queued")

    async def _parse(self, body: bytes, media_type: str, now: float) -> Retain:
        limits, release = self.settings().limits, self.server.release
        rules = Rules(
            limits.json_depth, limits.retain_items, limits.retain_body_bytes, release.shared_ids, release.content_blocks
        )
        if len(body) <= _PARSED_IN_PLACE_UP_TO:
            return parsing.parse_retain(body, media_type, rules, now, self.new_id)
        return await self.offload(lambda: parsing.parse_retain(body, media_type, rules, now, self.new_id))

    async def _sent_directly(self, retain: Retain, caller: Caller, bank: str) -> bool:
        """Clients replay their ids for hours, so at first a replay's original may have gone straight to Hindsight."""
        if not (retain.chosen_id and retain.asynchronous and self.clock.seconds() < self._first_started + DAY):
            return False
        return await self.banks.has_operation(caller, bank, retain.chosen_id)


def _acknowledge(retain: Retain, bank: str, items_count: int, outcome: str) -> Acknowledgement:
    return Acknowledgement(outcome, bank, items_count, retain.asynchronous, retain.receipts)
