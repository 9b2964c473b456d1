"""Accepting a retain or an upload: check it, commit it, and only then answer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import IO

from twisted.internet.defer import DeferredLock
from twisted.internet.interfaces import IReactorTime

from hsgate.bank.order import Order
from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.errors import GateError, QueueFull
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.banks import FRESH_SECONDS, Bank, Banks
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import chunks, receipts
from hsgate.queue.intake import Accepted, Arrival, Result
from hsgate.queue.model import Caller, Kind, Mode
from hsgate.queue.parse import LARGE_BODY, File, ParseRules, Retain, parse_retain, parse_upload

GUARD_SECONDS = 15


_NO_TEXT = (
    "update_mode='append' is not supported when document text storage (store_document_text) is disabled: "
    "there is no stored text to append to. Use update_mode='replace' instead."
)


class FailedReads:
    """The documents that a client has just failed to read. `Recorder` notes them, and `Retains` refuses a replace.

    A client that reads a document, adds to it and replaces it may take a failed read for an empty document.
    """

    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._failed_at: dict[tuple[str, str, str], float] = {}  # Oldest first.

    def note(self, caller: Caller, bank: str, document: str, *, failed: bool) -> None:
        now = self._clock.seconds()
        self._failed_at.pop((caller.id, bank, document), None)
        while self._failed_at and now - self._failed_at[oldest := next(iter(self._failed_at))] > GUARD_SECONDS:
            del self._failed_at[oldest]
        if failed:
            self._failed_at[caller.id, bank, document] = now

    def just_failed(self, caller: Caller, bank: str, document: str) -> bool:
        failed_at = self._failed_at.get((caller.id, bank, document))
        return failed_at is not None and self._clock.seconds() - failed_at <= GUARD_SECONDS


@dataclass(frozen=True, slots=True)
class Body:
    """A retain in Hindsight's JSON, which is also how the queue keeps it. It is read only when its turn comes."""

    size: int
    read: Callable[[], bytes]
    media_type: str = "application/json"


class Disposition(StrEnum):
    """What became of a retain. All but the last are values of the `X-Hindsight-Gate` header."""

    QUEUED = auto()
    APPLIED = auto()
    REPLAY = auto()
    EMPTY = auto()
    FORWARD = auto()
    """It was not stored, because Hindsight must judge it."""


@dataclass(frozen=True, slots=True)
class Acknowledgement:
    outcome: Disposition
    bank: str
    items_count: int
    asynchronous: bool
    receipts: list[str]
    due: frozenset[str] = frozenset()
    """The documents that must be delivered before it is answered."""


@dataclass(kw_only=True, eq=False)
class Retains(Component):
    """Checks a retain and commits it to the queue. `Pipeline` calls it for REST and MCP alike."""

    aliases: Aliases
    banks: Banks
    monitor: Monitor
    failed_reads: FailedReads
    order: Order
    drain: Drain
    large: DeferredLock = field(default_factory=DeferredLock)
    """Held for each large retain, which takes several times its size in memory until it is on disk."""

    async def accept(self, caller: Caller, name: str, body: Body, traceparent: str | None) -> Acknowledgement:
        async with self.large if body.size > LARGE_BODY else nullcontext():
            done = await self._check_and_enqueue(caller, name, body, traceparent)
        if done.outcome is Disposition.FORWARD:
            await self.order.deliver(caller, done.bank, sorted(done.due))
        elif done.due:
            with suppress(GateError):  # On an error, the client would send again what is already queued.
                await self.order.deliver(caller, done.bank, sorted(done.due))
                receipt = await self.database.read(receipts.find, done.receipts[0], done.bank, caller.id)
                return replace(done, outcome=Disposition.APPLIED) if receipt and receipt.status == "completed" else done
        return done

    async def _check_and_enqueue(
        self, caller: Caller, name: str, body: Body, traceparent: str | None
    ) -> Acknowledgement:
        now = self.clock.wall()
        retain = await self._parse(body, now)
        has_shared_id = any(write.kind is Kind.MULTI_ITEM for write in retain.writes)  # That can only go synchronously.
        if has_shared_id and await self.monitor.uses_batch_api(caller, name, within=FRESH_SECONDS):
            retain = await self._parse(body, now, may_share_ids=False)

        def answer(outcome: Disposition, bank: str, count: int, due: frozenset[str] = frozenset()) -> Acknowledgement:
            return Acknowledgement(outcome, bank, count, retain.asynchronous, retain.receipts, due)

        if not retain.writes:
            return answer(Disposition.EMPTY, name, 0)
        replaced = (write.document for write in retain.writes if write.mode is Mode.REPLACE)
        if any(self.failed_reads.just_failed(caller, name, document) for document in replaced):
            raise GateError(
                503, "Reading this document has just failed. Read it again before replacing it.", GUARD_SECONDS
            )
        bank = await self.banks.ensure_bank(caller, name)
        if _must_be_judged(retain, bank.settings):
            return answer(Disposition.FORWARD, bank.id, 0, frozenset(write.document for write in retain.writes))
        if await self._sent_directly(retain, caller, bank.id):
            return answer(Disposition.REPLAY, bank.id, retain.items_count)

        accepted, urgent = await self.enqueue(retain, caller, bank, now, traceparent)
        if accepted.result is Result.REPLAY:
            return answer(Disposition.REPLAY, bank.id, accepted.items_count)
        return answer(Disposition.QUEUED, bank.id, retain.items_count, frozenset() if retain.asynchronous else urgent)

    async def enqueue(
        self, retain: Retain, caller: Caller, bank: Bank, now: float, traceparent: str | None
    ) -> tuple[Accepted, frozenset[str]]:
        """Commit a checked retain, count it, and tell the drain. Also returns the documents that are now urgent."""
        urgent = frozenset(
            write.document
            for rule in self.settings().urgent
            for write in retain.writes
            if rule.matches(bank.id, write.tags, not retain.asynchronous)
        )
        accepted = await self._commit_once(
            Arrival(retain, bank.id, caller, now, self.clock.seconds(), traceparent, urgent, bank.protections)
        )
        if accepted.result is Result.STORED:
            if not bank.checked:
                self.aliases.note_unchecked(bank.id)
            self.metrics.received.inc()
            self.metrics.accepted_bytes.inc(sum(len(write.body) + write.extra_size for write in retain.writes))
            if accepted.superseded:
                self.metrics.coalesced.inc(accepted.superseded)
            self.tracer.record(
                "hsgate.accept", traceparent, now, self.clock.wall(), bank=bank.id, items=retain.items_count
            )
            self.drain.writes_arrived(bank.id, retain.writes, urgent=bool(urgent))
        return accepted, urgent

    async def _commit_once(self, arrival: Arrival) -> Accepted:
        """Commit the retain, unless it is a replay of one that Hindsight still remembers."""
        accepted = await self.database.commit_retain(arrival)
        earlier = accepted.earlier
        # Hindsight forgets an id with its operation, as when a bank is deleted by another key or around the gate.
        if (
            earlier
            and earlier.remote_id
            and await self.banks.has_operation(arrival.caller, earlier.bank, earlier.remote_id) is False
        ):
            await self.database.write(receipts.delete, earlier)
            accepted = await self.database.commit_retain(arrival)
        if accepted.result is Result.NO_ROOM:
            raise QueueFull
        if accepted.result is Result.ID_IN_USE:
            raise GateError(409, f"operation_id {arrival.retain.chosen_id} is already in use")
        return accepted

    async def _parse(self, body: Body, now: float, *, may_share_ids: bool = True) -> Retain:
        limits, capabilities = self.settings().limits, self.monitor.capabilities
        rules = ParseRules(
            max_depth=limits.json_depth,
            max_items=limits.retain_items,
            max_bytes=limits.retain_body_bytes,
            shared_ids=may_share_ids and capabilities.shared_ids,
            content_blocks=capabilities.content_blocks,
        )
        content = [body.read()]  # `parse_retain` gets the only reference to the bytes, so that it can free them early.

        def parse() -> Retain:
            return parse_retain(content.pop(), body.media_type, rules, now, self.new_id)

        return parse() if body.size <= LARGE_BODY else await self.offload(parse)

    async def _sent_directly(self, retain: Retain, caller: Caller, bank: str) -> bool:
        """Whether Hindsight already has the retain's id, because its original went around the gate."""
        if not (retain.chosen_id and retain.asynchronous):
            return False
        return bool(await self.banks.has_operation(caller, bank, retain.chosen_id))


def _must_be_judged(retain: Retain, bank: BankSettings) -> bool:
    """Whether the bank may block the retain, which only Hindsight can judge. Raises if its settings refuse it."""
    protections = bank.protections
    if not protections.of_bank.stores_text and any(write.mode is Mode.APPEND for write in retain.writes):
        raise GateError(400, _NO_TEXT)
    may_block = any(each.blocks_secrets for each in (protections.of_bank, *protections.by_strategy.values()))
    if retain.asynchronous or not may_block:  # An asynchronous retain is acknowledged either way, and fails later.
        return False
    return any(protections.for_strategy(each).blocks_secrets for each in retain.strategies_that_may_meet_a_secret())


@dataclass(kw_only=True, eq=False)
class Uploads(Component):
    """Stores an upload's files in the queue, chunk by chunk, and then commits its writes. `Pipeline` calls it."""

    banks: Banks
    monitor: Monitor
    retains: Retains
    order: Order
    _arriving: set[str] = field(default_factory=set)

    async def accept(
        self, caller: Caller, name: str, options: str, sent: Sequence[tuple[File, IO[bytes]]], traceparent: str | None
    ) -> list[str] | None:
        """Queue an upload, and return an id for each file. None if Hindsight must judge it; it is then next."""
        if not self.monitor.capabilities.uploads:
            return None
        now = self.clock.wall()
        upload = parse_upload(options, [file for file, _ in sent], now, self.new_id)
        if not isinstance(upload, Retain):
            await self.order.deliver(caller, name, upload)
            return None
        bank = await self.banks.ensure_bank(caller, name, create=False)
        self._arriving.update(upload.receipts)
        try:
            for write, (_, stream) in zip(upload.writes, sent, strict=True):
                number = 0
                while data := stream.read(chunks.CHUNK_BYTES):
                    await self.database.add(len(data), chunks.add, write.receipt, number, data)
                    number += 1
            await self.retains.enqueue(upload, caller, bank, now, traceparent)
        finally:
            self._arriving.difference_update(upload.receipts)
            self.database.note_garbage()
        return upload.receipts

    async def remove_unused(self) -> None:
        for chunk in await self.database.read(chunks.unused, list(self._arriving)):
            await self.database.write(chunks.remove, chunk)
