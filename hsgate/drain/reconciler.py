"""Finds out what became of a document's open operation, and brings the queue into line with it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.core.machine import Ended, Event, Idle, InDoubt, Running
from hsgate.core.outcome import Report, Status, Verdict, is_outage, judge, needs_document
from hsgate.core.text import clean
from hsgate.core.times import epoch
from hsgate.core.writes import Operation, Shape
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.store import operations, rows
from hsgate.store.database import Database
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer

_UNKNOWABLE = "Nothing shows whether all of this write reached the document. Look at it, then retry or drop the write."


class Unsent:
    """Hindsight has never heard of the operation."""


@dataclass(frozen=True)
class Reconciler:
    database: Database
    hindsight: Hindsight
    banks: Banks
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics
    tracer: Tracer
    _failing: set[tuple[str, str]] = field(default_factory=set)
    """Documents that have failed since the last success."""

    async def look(self, bank: str, document: str, report: Report | None = None) -> Event | Unsent:
        """`report` is for an end that the submit itself revealed."""
        operation = await self.database.read(rows.open_operation, bank, document)
        if operation is None:
            return Idle()
        try:
            report = report or await self._poll(operation)
            if report.status is Status.RUNNING:
                return Running(operation.overdue)
            # Asked before the bank is held, since it takes a call to the model.
            outage = report.status is Status.FAILED and await self._is_outage(operation, report)
            async with self.banks.lock(bank):
                current = await self.database.read(rows.open_operation, bank, document)  # A client may have amended it.
                return await self._settle(current, report, outage) if current and current.id == operation.id else Idle()
        except KeyRefused as refusal:
            await self.key_refused(bank, document, operation.caller, refusal)
            return Idle()

    async def key_refused(self, bank: str, document: str, caller: Caller, refusal: KeyRefused) -> None:
        reason = f"Hindsight refused the key (HTTP {refusal.reply.status}). Retry with a new one."
        count = await self.database.write(
            operations.refuse_key, bank, document, caller.id, reason, self.clock.seconds()
        )
        self.banks.forget(bank)  # So that this key's next retain is refused at the door.
        logs.warn("set_aside", bank=bank, document=document, writes=count, cause="key_refused")

    async def _poll(self, operation: Operation) -> Report:
        if operation.shape is Shape.SAME_ID_BATCH:  # Hindsight keeps no record of synchronous work.
            return Report(Status.DONE) if operation.acknowledged else Report(Status.MISSING, "The request was cut off.")
        report = await self.hindsight.operation(operation.caller, operation.bank, operation.id)
        if report.status is not Status.MISSING and not operation.acknowledged:
            self.metrics.submitted.inc()
            await self.database.write(operations.acknowledge, operation, 0)
        return report

    async def _is_outage(self, operation: Operation, report: Report) -> bool:
        self._failing.add((operation.bank, operation.document))
        deadline = self.settings().drain.op_deadline_seconds
        models_answer = await self.hindsight.models_answer(operation.caller, operation.bank, deadline)
        return is_outage(report.error, models_answer, len(self._failing))

    async def _settle(self, operation: Operation, report: Report, outage: bool) -> Event | Unsent:
        caller, bank, document = operation.caller, operation.bank, operation.document
        stored = (
            await self.hindsight.document(caller, bank, document) if needs_document(operation, report.status) else None
        )
        now, drain = self.clock.seconds(), self.settings().drain
        verdict = judge(operation, report.status, stored, now, drain)
        if verdict is Verdict.UNSENT:
            return Unsent()
        if verdict is Verdict.UNSURE:
            if operation.unsure_since is None:
                await self.database.write(operations.mark_in_doubt, operation, now)
                logs.warn("operation_unsure", id=operation.id, bank=bank, document=document)
            return InDoubt()

        await self._amend(operation, report, verdict)
        writes = set_aside = 0
        traceparent = await self.database.read(operations.traceparent, operation)
        match verdict:
            case Verdict.DELIVERED:
                errors = report.extraction_errors
                writes = await self.database.write(
                    operations.deliver, operation, now, errors, consolidate=drain.consolidate
                )
                self._failing.clear()
                self.metrics.drained.inc()
                self.metrics.coalesced.inc(writes - 1)
                self.metrics.extraction_errors.inc(errors)
            case Verdict.DISCARD:
                await self.database.write(operations.discard, operation, now)
            case Verdict.REPAIR:
                await self.database.write(operations.owe_repair, operation)
            case Verdict.UNKNOWABLE:
                set_aside = await self.database.write(operations.give_up, operation, _UNKNOWABLE, now)
            case Verdict.FAILED:
                error = clean(report.error[:2000])
                set_aside = await self.database.write(operations.fail, operation, error, now, drain, blamed=not outage)

        well = verdict in (Verdict.DELIVERED, Verdict.DISCARD)
        self.metrics.failed.inc(not well)
        outcome = verdict.name.lower()
        (logs.info if well and not report.extraction_errors else logs.warn)(
            "operation",
            id=operation.id,
            bank=bank,
            document=document,
            outcome=outcome,
            writes=writes or None,
            set_aside=set_aside or None,
            extraction_errors=report.extraction_errors or None,
            seconds=round(now - operation.opened_at, 3),
        )
        self.tracer.record("hsgate.drain", traceparent, operation.opened_at, now, bank=bank, outcome=outcome)
        if outage:
            raise Unavailable("its models do not answer")
        since = epoch(report.created_at) if report.created_at else operation.opened_at
        return Ended(caller, since, succeeded=verdict is Verdict.DELIVERED)

    async def _amend(self, operation: Operation, report: Report, verdict: Verdict) -> None:
        """Do again whatever the caller did to the document while the operation was under way."""
        caller, bank = operation.caller, operation.bank
        loose = operation.shape is Shape.NO_ID_BATCH
        # Sent again, items with no id make new documents, so those of a failed try must go.
        deletes = verdict is Verdict.DISCARD or (loose and verdict is Verdict.FAILED)
        if not (deletes or operation.patch):
            return
        for name in await self.hindsight.documents_made_by(caller, bank, report) if loose else [operation.document]:
            if deletes:
                await self.hindsight.delete_document(caller, bank, name)
            elif operation.patch:
                await self.hindsight.patch_document(caller, bank, name, operation.patch)
