"""Settling an operation that Hindsight has been asked about: read its documents, judge it, and record the outcome."""

from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import TypeVar

from hsgate.core import Component
from hsgate.drain import consolidation, failures, ledger, no_facts, operations
from hsgate.drain.deletes import Deletes
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.failures import Fault
from hsgate.drain.judge import Outcome, Verdict, judge, needs_document
from hsgate.drain.ledger import Entry
from hsgate.drain.machine import Allowed, Ended, Event, Idle, InDoubt, Running
from hsgate.drain.transports import Transports
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import ModelUnavailable, Unavailable
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import Report, Status
from hsgate.queue import fates, long_texts
from hsgate.queue.bodies import common_prefix
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Kind, Operation, RemoteDocument, Run
from hsgate.schedule import batches
from hsgate.schedule.durations import size_together
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import epoch

T = TypeVar("T")
_UNKNOWN = "Nothing shows whether all of this write reached the document. Look at it, then retry or drop the write."
_TURNED_AWAY = "A proxy in front of Hindsight answered that it was unavailable."
_SKIPPED = "Hindsight reported this write as completed, but the document did not change."


class NeverArrived:
    """Hindsight has not seen the operation, so it is to be sent again under the same id."""


@dataclass(kw_only=True, eq=False)
class Settlement(Component):
    hindsight: Hindsight
    transports: Transports
    banks: Banks
    monitor: Monitor
    deletes: Deletes
    scheduler: Scheduler
    telemetry: DrainTelemetry
    usage: ModelUsage
    _recent_failures: failures.RecentFailures = field(default_factory=failures.RecentFailures)
    _started: float = 0

    async def load(self) -> None:
        self._started = self.clock.seconds()
        await ledger.write_log(self.database)

    async def follow(self, operation: Operation, report: Report, allowed: Allowed) -> Event | NeverArrived:
        if report.status is Status.RUNNING:
            orphaned = await self.monitor.has_restarted_since(report.running_since)
            return Running(overdue_before=operation.state is OperationState.OVERDUE, orphaned=orphaned)
        if report.status in (Status.FAILED, Status.STOPPING) and operation.may_be_in_transit(self.clock.seconds()):
            return Running()  # To delete it from Hindsight now would free its id for that try.
        return await self._settle(operation, report, allowed)

    async def _settle(self, polled: Operation, report: Report, allowed: Allowed) -> Event | NeverArrived:
        # Finding whose fault a failure is may call the model, which takes too long to do with the bank locked.
        fault = await self._find_fault(polled, report, allowed)
        async with self.banks.lock(polled.bank):
            operation = await self.database.read(operations.load, polled.id)  # Its caller may have deleted or patched.
            if operation is None:
                return Idle()
            was_stopped, verdict = operation.has_stopped, await self._judge(operation, report)
            if Outcome.RESEND in verdict.outcomes:
                return NeverArrived()
            if verdict.deletes_record:
                operation = await self.database.write(operations.mark_failed, operation, report, verdict.may_land_until)
                if not await self.transports.delete_remote(operation, report):
                    return Running()
                # Until this moment, somebody could have run it again.
                report = replace(report, status=Status.FAILED, remote_id=None, children=())
                verdict = await self._judge(operation, report)
            is_news = not was_stopped or Outcome.RETRY_WITHOUT_ATTEMPT in verdict.outcomes
            if is_news and not (self._was_cut_off(operation) and report.status is Status.FAILED):
                self._adjust_batch_limit(verdict.outcomes, report)
            await self._record(operation, verdict, report, fault)
        if not was_stopped:
            self.telemetry.runs_in_doubt(operation, verdict.outcomes)
        return await self._conclude(operation, verdict.outcomes, report, outage=fault is Fault.MODELS)

    async def _judge(self, operation: Operation, report: Report) -> Verdict:
        documents = [
            await self.hindsight.document(operation.caller, run.bank, run.document)
            if needs_document(run, report.status)
            else None
            for run in operation.runs
        ]
        first, has_gap = operation.runs[0], False
        if report.status is Status.DONE and first.fingerprint.is_sliced and not first.fingerprint.padding:
            documents[0], has_gap = await self._look_for_a_gap(operation, documents[0])
        is_unsure = operation.is_batch and (
            report.status is not Status.DONE or report.ran_again or operation.has_stopped
        )
        covered = await self._covered(operation, documents) if is_unsure else []
        return judge(
            operation,
            report,
            documents,
            now=self.clock.seconds(),
            drain=self.settings().drain,
            in_turn=self.monitor.capabilities.documents_in_turn,
            was_cut_off=self._was_cut_off(operation),
            has_gap=has_gap,
            covered=covered,
        )

    async def _look_for_a_gap(
        self, operation: Operation, document: RemoteDocument | None
    ) -> tuple[RemoteDocument | None, bool]:
        """The document of a sliced run, and whether it is seen to have a gap."""
        caller, bank, name = operation.caller, operation.bank, operation.runs[0].document
        document = document or await _unless_refused(self.hindsight.document(caller, bank, name))
        if not (document and (text := document.text)):
            return document, False
        chunks = await _unless_refused(self.hindsight.chunks(caller, bank, name)) or []
        return document, await self.offload(lambda: long_texts.has_gap(text, chunks))

    async def _covered(self, batch: Operation, documents: Sequence[RemoteDocument | None]) -> list[str]:
        """The batch's long documents that are stored with every chunk. To send one again would repeat its webhook."""
        covered = []
        for run, document in zip(batch.runs, documents, strict=True):
            if document and document.digest == run.fingerprint.digest_after and not run.fingerprint.is_one_chunk:
                chunks = await _unless_refused(self.hindsight.chunks(batch.caller, run.bank, run.document)) or []
                covered += [run.document] if long_texts.is_whole(document.text or "", chunks) else []
        return covered

    def _was_cut_off(self, operation: Operation) -> bool:
        """Whether a restart of the gate, and so of the model proxy, may have cut off one of its calls."""
        return bool(self.settings().model) and operation.opened_at < self._started

    async def _find_fault(self, operation: Operation, report: Report, allowed: Allowed) -> Fault:
        """Whose fault it is, if the operation has failed in a way that costs a write an attempt."""
        if report.status is Status.FAILED and self.usage.calls.last_try_failed:
            return Fault.MODELS
        if failures.is_permanent(report.error):
            return Fault.TEXT
        if report.status is not Status.FAILED or Outcome.FAILED not in (await self._judge(operation, report)).outcomes:
            return Fault.WRITE
        if await self._is_outage(operation, report, allowed):
            return Fault.MODELS
        return Fault.TEXT if allowed() and await self._text_fails_alone(operation) else Fault.WRITE

    async def _text_fails_alone(self, operation: Operation) -> bool:
        """Whether what a version adds to its document fails with no other field. It is tried only in a search."""
        write = None if operation.is_batch else await self.database.read(operations.version_on_trial, operation.runs[0])
        if write is None:
            return False
        stored = await self.hindsight.document(write.caller, write.bank, write.document)
        text, deadline = write.texts[0].encode(), self.settings().drain.op_deadline_seconds
        known = text[: common_prefix(text, ((stored and stored.text) or "").encode())]
        added = text[max(known.rfind(b"\n"), known.rfind(b" "), 0) :].decode()
        return await self.hindsight.fails_to_extract(write.caller, write.bank, added, deadline)

    async def _is_outage(self, operation: Operation, report: Report, allowed: Allowed) -> bool:
        """Whether a failure is the models' and not the write's."""
        others_succeed = self._recent_failures.note(operation.bank, operation.runs[0].document)
        models_answer = None
        if allowed():
            deadline = self.settings().drain.op_deadline_seconds
            models_answer = await self.hindsight.models_answer(operation.caller, operation.bank, deadline)
        return failures.is_outage(
            report.error, models_answer, self._recent_failures.documents, others_succeed=others_succeed
        )

    def _adjust_batch_limit(self, outcomes: Sequence[Outcome], report: Report) -> None:
        self.scheduler.batch_limit = batches.next_limit(
            self.scheduler.batch_limit,
            len(outcomes),
            completed=report.status is Status.DONE,
            overloaded=failures.is_transient(report.error),
            unexplained=outcomes.count(Outcome.RETRY_WITHOUT_ATTEMPT),
        )

    async def _record(self, operation: Operation, verdict: Verdict, report: Report, fault: Fault) -> None:
        """Record the outcomes in one transaction, since a batch's outcomes depend on which of its runs are left."""
        pairs = zip(operation.runs, verdict.outcomes, strict=True)
        ended = [(run, outcome) for run, outcome in pairs if outcome is not Outcome.MAY_STILL_LAND]
        if not ended and operation.has_stopped and operation.may_land_until == verdict.may_land_until:
            return
        for run, _ in ended:  # Do again what its caller did while the operation was under way.
            if run.revoked:
                await self.deletes.delete_again(operation, run)
            elif run.patch:
                await self.hindsight.patch_document(operation.caller, run.bank, run.document, run.patch)

        def record(db: Connection) -> None:
            if len(ended) < len(operation.runs):
                operations.mark_in_doubt(db, operation, report, verdict.may_land_until, ran_again=verdict.ran_again)
            for run, outcome in ended:
                if run.patch or run.document in verdict.replaced:
                    operations.note_own_change(db, run.bank, run.document, self.clock.wall())
                entry = self._record_run(db, operation, run, outcome, report, fault)
                ledger.record(
                    db, operation.period, entry, self.telemetry.line_for(operation, run, outcome, report, entry)
                )

        await self.database.write(record)
        self.telemetry.runs_ended(ended)
        await ledger.write_log(self.database)

    def _record_run(
        self, db: Connection, operation: Operation, run: Run, outcome: Outcome, report: Report, fault: Fault
    ) -> Entry:
        now, drain = self.clock.wall(), self.settings().drain
        match outcome:
            case Outcome.DELIVERED:
                consolidation.call_for(db, run.bank, operation.caller, run.size, self.clock.seconds())
                entry = operations.deliver(db, run, now, report.extraction_errors, report.remote_id)
                if facts := _new_facts(operation, report):
                    fates.note_new_facts(db, run.bank, run.document, operation.id, facts)
                return entry
            case Outcome.DELETED:
                operations.requeue(db, [run], now)
            case Outcome.RETRY_WITHOUT_ATTEMPT if operation.state is OperationState.TURNED_AWAY:
                # Hindsight answers its polls, so only its own backoff keeps it from going round for ever.
                choice = failures.after_failure(run, Fault.MODELS, drain, self.clock.seconds())
                return operations.fail(db, run, _TURNED_AWAY, choice, now)
            case Outcome.RETRY_WITHOUT_ATTEMPT:
                operations.retry_at_once(db, run, now)
            case Outcome.PUT_OFF:
                operations.put_off(db, run, now)
            case Outcome.PADDED if operation.kind is Kind.MULTI_ITEM:  # A repair is one item, so these go as they came.
                operations.retry_at_once(db, run, now)
            case Outcome.REPAIR | Outcome.PADDED:
                operations.require_repair(db, run, run.fingerprint, now)
            case Outcome.GAP:
                operations.require_repair(db, run, replace(run.fingerprint, mends_gaps=True), now)
            case Outcome.NEEDS_OPERATOR:
                return Entry(set_aside=operations.set_aside(db, run, _UNKNOWN, now), error=_UNKNOWN)
            case Outcome.FAILED:
                error = _SKIPPED if report.status is Status.DONE else report.error
                choice = failures.after_failure(run, fault, drain, self.clock.seconds())
                return operations.fail(db, run, error, choice, now)
        return Entry()

    async def _conclude(self, operation: Operation, outcomes: list[Outcome], report: Report, *, outage: bool) -> Event:
        delivered = [run for run, outcome in zip(operation.runs, outcomes, strict=True) if outcome is Outcome.DELIVERED]
        if delivered:
            self._recent_failures.note_success()
            if not _new_facts(operation, report):
                await self._count_facts(operation, [run.document for run in delivered])
        if Outcome.MAY_STILL_LAND in outcomes:
            return InDoubt()

        self.monitor.note_work_in(operation.caller, operation.bank)
        self.telemetry.operation_ended(operation, outcomes, report)
        if outage:
            raise ModelUnavailable("its models do not answer")
        since = epoch(report.created_at) if report.created_at else self.clock.to_wall(operation.opened_at)
        # A repair extracts only a part of its text or none, so its time says nothing of other operations.
        is_whole = all(outcome in (Outcome.DELIVERED, Outcome.PADDED) for outcome in outcomes)
        succeeded = report.status is not Status.FAILED and is_whole and not operation.runs[0].repair
        size = size_together(run.size for run in operation.runs)
        has_new_text = any(run.fingerprint.appends or not run.fingerprint.revision_before for run in delivered)
        extracts = self.banks.last_seen(operation.caller, operation.bank).always_extracts
        return Ended(
            operation.caller, since, succeeded, size, gave_facts=has_new_text and extracts and report.facts != 0
        )

    async def _count_facts(self, operation: Operation, documents: list[str]) -> None:
        def record(db: Connection) -> None:
            fates.note_document_facts(db, operation.bank, operation.id, counts)
            no_facts.add(db, operation.bank, empty, self.clock.wall())

        with suppress(Unavailable, KeyRefused):  # They have been delivered all the same.
            counts = await self.hindsight.fact_counts(operation.caller, operation.bank, documents)
            empty = [document for document, count in counts.items() if not count]
            await self.database.write(record)
            self.telemetry.gave_no_facts(operation.bank, empty)


def _new_facts(operation: Operation, report: Report) -> int | None:
    """The facts that an operation's one document has gained. Hindsight counts only for a whole operation."""
    return None if operation.is_batch or operation.runs[0].repair else report.facts


async def _unless_refused(reading: Awaitable[T]) -> T | None:
    """The result of a read, or None if Hindsight refuses it. A key may be allowed only to retain."""
    try:
        return await reading
    except (KeyRefused, Unavailable) as failure:
        if failure.reply is None or failure.reply.unavailable:
            raise
        return None
