"""Accepting a retain: check it, commit it, and only then answer."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core import parsing
from hsgate.core.callers import Caller
from hsgate.core.parsing import Refusal, Retain, Rules
from hsgate.core.windows import DAY
from hsgate.core.writes import Json, Mode
from hsgate.hindsight.banks import BankRefused, Banks
from hsgate.hindsight.http import Reply
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import rows
from hsgate.store.database import Database
from hsgate.store.intake import Arrival, Fate
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer
from hsgate.web.exchange import header, json_reply, traceparent_of
from hsgate.web.failed_reads import WARY_SECONDS, FailedReads
from hsgate.web.site import GateRequest
from hsgate.web.urgency import Urgency

Offload = Callable[[Callable[[], Retain]], Awaitable[Retain]]

_PARSED_IN_PLACE_UP_TO = 256 << 10
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


@dataclass
class Retains:
    database: Database
    banks: Banks
    version: ServerInfo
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
        self._first_started = await self.database.read(rows.meta, "first_started", 0)
        if not self._first_started:
            self._first_started = self.clock.seconds()
            await self.database.write(rows.set_meta, "first_started", self._first_started)

    async def accept(self, request: GateRequest, caller: Caller) -> Reply:
        now, name, traceparent = self.clock.seconds(), request.target.bank, traceparent_of(request)
        retain = await self._parse(request, now)
        if not retain.writes:
            return _acknowledge(retain, name, 0, "empty")
        if any(
            w.mode is Mode.REPLACE and self.failed_reads.just_failed(caller, name, w.document) for w in retain.writes
        ):
            raise Refusal(
                503, "Reading this document has just failed. Read it again before replacing it.", WARY_SECONDS
            )
        try:
            bank = await self.banks.ensure_bank(caller, name)
        except BankRefused as refusal:
            return refusal.reply
        if await self._sent_directly(retain, caller, bank):
            return _acknowledge(retain, bank, retain.items_count, "replay")

        arrival = Arrival(retain, bank, caller, now, traceparent, self.urgency.documents_in(retain, bank))
        accepted = await self.database.accept(arrival)
        match accepted.fate:
            case Fate.NO_ROOM:
                raise Refusal(503, "hsgate's queue or its disk is full. Nothing was stored.", 60)
            case Fate.ID_IN_USE:
                raise Refusal(409, f"operation_id {retain.chosen_id} is already in use")
            case Fate.REPLAY:
                return _acknowledge(retain, bank, accepted.items_count, "replay")

        self.metrics.received.inc()
        self.metrics.accepted_bytes.inc(arrival.size)
        if accepted.superseded:
            self.metrics.coalesced.inc(accepted.superseded)
        self.tracer.record("hsgate.accept", traceparent, now, self.clock.seconds(), bank=bank, items=retain.items_count)
        applied = await self.urgency.hand_over(arrival)
        return _acknowledge(retain, bank, retain.items_count, "applied" if applied else "queued")

    async def _parse(self, request: GateRequest, now: float) -> Retain:
        limits, release = self.settings().limits, self.version.release
        rules = Rules(
            limits.json_depth, limits.retain_items, limits.retain_body_bytes, release.shared_ids, release.content_blocks
        )
        body, content_type = request.content.read(), header(request, b"content-type")
        if len(body) <= _PARSED_IN_PLACE_UP_TO:
            return parsing.parse_retain(body, content_type, rules, now, self.new_id)
        return await self.offload(lambda: parsing.parse_retain(body, content_type, rules, now, self.new_id))

    async def _sent_directly(self, retain: Retain, caller: Caller, bank: str) -> bool:
        """Clients replay their ids for hours, so at first a replay's original may have gone straight to Hindsight."""
        if not (retain.chosen_id and retain.asynchronous and self.clock.seconds() < self._first_started + DAY):
            return False
        return await self.banks.has_operation(caller, bank, retain.chosen_id)


def _acknowledge(retain: Retain, bank: str, items_count: int, outcome: str) -> Reply:
    ids = retain.receipts
    body: Json = {
        "success": True,
        "bank_id": bank,
        "items_count": items_count,
        "async": retain.asynchronous,
        "operation_id": ids[0] if ids else None,
        "operation_ids": ids if len(ids) > 1 else None,
        "usage": None if retain.asynchronous else _NO_USAGE,
    }
    return json_reply(body, x_hindsight_gate=outcome)
