"""Settling an operation that Hindsight has been asked about: read its documents, judge it, and record the outcome."""

from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

from hsgate.core import Component
from hsgate.drain import consolidation, failures, ledger, operations
from hsgate.drain.deletes import Deletes
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.failures import Fault
from hsgate.drain.judge import Outcome, Verdict, is_plain_failure, judge, latest_landing, needs_document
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


class _Judged(NamedTuple):
    """An operation and Hindsight's report, as they were when the verdict was given."""

    operation: Operation
    report: Report
    verdict: Verdict
    is_first_stop: bool
    """Whether the gate had not seen the operation stopped before."""


@dataclass(kw_only=True, eq=False)
class Settlement(Component):
    """Finds what became of an operation, and records that in the queue. `Delivery` calls it with each report.

    It reads the operation's documents from Hindsight, and `judge` decides from them.
    """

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
        async with self.banks.lock(polled.bank):
            found = await self.database.read(operations.load, polled.id)  # Its caller may have deleted or patched.
            if found is None:
                return Idle()
            if (judged := await self._close_and_judge(found, report)) is None:
                return Running()
            if Outcome.RESEND in judged.verdict.outcomes:
                return NeverArrived()
            if fault := self._evident_fault(report, judged.verdict):
                await self._record(judged, fault)
        operation, outcomes = judged.operation, judged.verdict.outcomes
        if fault is None:  # A trial calls the model, which takes too long to do with the bank locked.
            fault = await self._fault_by_trial(operation, report, allowed)
            async with self.banks.lock(operation.bank):
                if await self.database.read(operations.load, operation.id) != operation:
                    return Running()  # Its caller has deleted or patched meanwhile, so the next poll judges afresh.
                await self._record(judged, fault)
        if judged.is_first_stop:
            self.telemetry.runs_in_doubt(operation, outcomes)
        return await self._conclude(operation, outcomes, judged.report, outage=fault is Fault.MODELS)

    async def _close_and_judge(self, operation: Operation, report: Report) -> _Judged | None:
        """Judge an operation. None if somebody has just started it again.

        Anybody can run a failed operation again for as long as Hindsight has its record, so the record is deleted
        first. But the documents of a cancelled or repeated operation must show whether its record is still needed.
        """
        is_first_stop = not operation.has_stopped
        if not is_plain_failure(operation, report):
            verdict = await self._judge(operation, report)
            if not verdict.deletes_record:
                return _Judged(operation, report, verdict, is_first_stop)
        until = latest_landing(operation, report, self.clock.seconds(), self.settings().drain)
        operation = await self.database.write(operations.mark_failed, operation, report, until)
        if not await self.transports.delete_remote(operation, report):
            return None
        report = replace(report, status=Status.FAILED, remote_id=None, children=())
        return _Judged(operation, report, await self._judge(operation, report), is_first_stop)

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

    def _evident_fault(self, report: Report, verdict: Verdict) -> Fault | None:
        """Whose fault an operation's end is. None if a write would spend an attempt, and only a trial can tell."""
        if report.status is Status.FAILED and self.usage.calls.last_try_failed:
            return Fault.MODELS
        if failures.is_permanent(report.error):
            return Fault.TEXT
        return None if report.status is Status.FAILED and Outcome.FAILED in verdict.outcomes else Fault.WRITE

    async def _fault_by_trial(self, operation: Operation, report: Report, allowed: Allowed) -> Fault:
        """Find whose fault a failure is, by having Hindsight extract a harmless text, and then the write's text."""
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

    async def _record(self, judged: _Judged, fault: Fault) -> None:
        """Record the outcomes in one transaction, since a batch's outcomes depend on which of its runs are left."""
        operation, report, verdict, is_first_stop = judged
        is_news = is_first_stop or Outcome.RETRY_WITHOUT_ATTEMPT in verdict.outcomes
        if is_news and not (self._was_cut_off(operation) and report.status is Status.FAILED):
            self._adjust_batch_limit(verdict.outcomes, report)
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
            ledger.add_without_facts(db, operation.bank, empty, self.clock.wall())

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
