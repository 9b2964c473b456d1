"""A delivery, from top to bottom: prepare, commit, submit; poll, read, judge, record.

`queue/lifecycle.py` says why these steps store each write exactly once.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import Any
from zoneinfo import ZoneInfo

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain import consolidation, failures, ledger, no_facts, operations
from hsgate.drain.deletes import Deletes
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.judge import Outcome, Verdict, judge, needs_document, shows_lost_acceptance
from hsgate.drain.ledger import Entry, Line
from hsgate.drain.machine import Ended, Event, Idle, InDoubt, Running
from hsgate.drain.transports import CONVERSION, Transports
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import ModelUnavailable, ReplyKind, Unavailable
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import Report, Status
from hsgate.queue import merge
from hsgate.queue.database import Database
from hsgate.queue.lifecycle import Change, OperationState
from hsgate.queue.model import Json, Kind, Mode, Operation, RemoteDocument, Run, Write, dated
from hsgate.queue.text import text_of
from hsgate.schedule import batches
from hsgate.schedule.durations import size_together
from hsgate.schedule.policy import Work
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import epoch

Allowed = Callable[[], bool]
"""Whether the model may be used now. It is asked at the last moment, since a window can close at any."""

_BYTES_PER_TOKEN_AT_MOST = 128  # The longest token in either vocabulary.
_BYTES_PER_TOKEN_OF_PROSE = 6  # A little over the usual. It only bounds what is prepared for a batch.
_UNKNOWN = "Nothing shows whether all of this write reached the document. Look at it, then retry or drop the write."
_BANK_DELETED = "The bank was deleted after the backup was made. To store this write all the same, retry it."
_TURNED_AWAY = "A proxy in front of Hindsight answered that it was unavailable."
_SKIPPED = "Hindsight reported this write as completed, but the document did not change."


@dataclass(frozen=True, slots=True)
class _PreparedRun:
    writes: list[Write]
    submission: merge.Submission
    found_unchanged: bool
    """Its first write is back from being set aside or backed up, and the document has not changed since."""
    can_batch: bool

    @property
    def text(self) -> str:
        return text_of(self.submission.body["items"][0]["content"])


@dataclass(frozen=True, slots=True)
class _Request:
    operation: Operation
    runs: list[_PreparedRun] = field(repr=False)
    is_resend: bool

    @property
    def body(self) -> Json:
        bodies = [run.submission.body for run in self.runs]
        return bodies[0] | {"items": [item for body in bodies for item in body["items"]]}


@dataclass(kw_only=True)
class Delivery:
    database: Database
    hindsight: Hindsight
    transports: Transports
    aliases: Aliases
    banks: Banks
    monitor: Monitor
    deletes: Deletes
    scheduler: Scheduler
    telemetry: DrainTelemetry
    count_within_limit: tokens.CountWithinLimit
    new_id: Callable[[], str]
    settings: Callable[[], Settings]
    clock: Clock
    _recent_failures: failures.RecentFailures = field(default_factory=failures.RecentFailures)
    _held_seconds: float = 0
    _started: float = 0

    async def load(self) -> None:
        self._started = self.clock.seconds()
        await ledger.write_log(self.database)

    # The three things that the drain asks for.

    async def start(self, work: Work, allowed: Allowed) -> Event:
        return await self._unless_key_refused(work, self._start(work, allowed))

    async def poll(self, work: Work, allowed: Allowed) -> Event:
        return await self._unless_key_refused(work, self._resume(work, allowed))

    async def postpone(self, work: Work, until: float, *, overdue: bool = False) -> None:
        await self.database.write(operations.postpone, work.bank, work.document, until)

    async def _start(self, work: Work, allowed: Allowed) -> Event:
        await self.aliases.resolve_all()  # A document's writes must all be in one place before any of them goes.
        earlier = await self.database.read(operations.find, work.bank, work.document)
        if earlier and (event := await self._poll(earlier, allowed)):
            return event

        async with AsyncExitStack() as locked:
            await locked.enter_async_context(self.banks.lock(work.bank))
            request = await self._prepare(work)
            if request is None or not await self._commit(request):
                return Idle()
            if not allowed():
                await self._note_not_sent(request)
                return Idle()
            if request.operation.kind is Kind.MULTI_ITEM:  # It takes as long as the model, too long to hold the bank.
                await locked.aclose()
            report = await self._submit(request)
        return await self._follow(request.operation, report, allowed) or Idle()

    async def _resume(self, work: Work, allowed: Allowed) -> Event:
        operation = await self.database.read(operations.find, work.bank, work.document)
        if operation is None:
            return Idle()
        if event := await self._poll(operation, allowed):
            return event
        await self.postpone(work, self.clock.seconds())  # To send it again is a new start, which the policy must allow.
        return Idle()

    async def _unless_key_refused(self, work: Work, step: Coroutine[Any, Any, Event]) -> Event:
        try:
            return await step
        except KeyRefused as error:
            reason = f"{failures.KEY_REFUSED} (HTTP {error.reply.status}). Retry with a new one."
            change = Change.REFUSE_KEY if error.reply.kind is ReplyKind.BAD_KEY else Change.FORBID
            caller, now = error.caller.id, self.clock.wall()
            await self._set_aside(
                work.bank,
                work.document,
                "key_refused",
                lambda db: operations.refuse_key(db, work.bank, work.document, caller, change, reason, now),
            )
            return Idle()

    async def _set_aside(self, bank: str, document: str, cause: str, change: Callable[[Connection], int]) -> None:
        def record(db: Connection) -> None:
            count = change(db)
            fields = {"bank": bank, "document": document, "writes": count, "cause": cause}
            ledger.record(db, None, Entry(set_aside=count), Line("set_aside", fields, is_warning=True))

        await self.database.write(record)
        await ledger.write_log(self.database)

    # Prepare.

    async def _prepare(self, work: Work) -> _Request | None:
        """None if the queue has changed. An operation that Hindsight never got keeps its id and its writes."""
        bank, unsent = work.bank, await self.database.read(operations.find, work.bank, work.document)
        if unsent and unsent.state is not OperationState.PREPARED:
            return None
        if unsent:
            queued = [await self.database.read(operations.writes_of, run) for run in unsent.runs if not run.revoked]
        else:
            queued = [await self._first_writes(bank, work.document)]
        if not (queued and queued[0]):
            return None
        found = await self.aliases.resolve(queued[0][0].caller, bank)
        if found.id != bank:  # It was an alias, and the writes have just been moved to the bank's own id.
            return None

        prepared = []
        for writes in queued:
            if (run := await self._prepare_run(writes, found.settings, unsent)) is None:
                return None
            prepared.append(run)
        if work.others and not unsent:
            prepared = await self._fill_batch(prepared[0], work.others, found.settings)
        return _Request(await self._operation_for(prepared, unsent), prepared, is_resend=unsent is not None)

    async def _first_writes(self, bank: str, document: str) -> list[Write]:
        most_tokens = self.settings().drain.max_append_tokens
        return await self.database.read(operations.first_writes, bank, document, most_tokens)

    async def _prepare_run(
        self, writes: list[Write], bank: BankSettings, unsent: Operation | None
    ) -> _PreparedRun | None:
        """None if its first write would overwrite newer content or undo a delete, and has been set aside."""
        writes = [dated(write, ZoneInfo(bank.zone)) for write in writes]
        head, stored = writes[0], await self._document_before(writes[0])
        tried = [run for run in unsent.runs if run.document == head.document] if unsent else []
        conflict = merge.conflict(head, stored)
        if conflict or await self._is_for_a_bank_deleted_since_its_backup(head):
            await self.database.write(operations.requeue, tried, self.clock.wall())
            set_aside = operations.set_aside_overtaken if conflict else operations.set_aside_unsent
            reason, cause = (conflict, "newer_content") if conflict else (_BANK_DELETED, "bank_deleted")
            await self._set_aside(
                head.bank, head.document, cause, lambda db: set_aside(db, head, reason, self.clock.wall())
            )
            return None

        run = writes if unsent else merge.first_run(writes, stored)
        within_limit = len(run)
        if merge.is_plain_append(run):
            within_limit = await self._count_joined([write.texts[0] for write in run], merge.joins_as_lines(stored))
        if not unsent:
            run = run[: max(within_limit, 1)]
        submission = merge.compose(
            run,
            stored,
            oversized=within_limit < len(run),
            chunk_size=bank.chunk_size,
            joins_in_new_documents=self.monitor.capabilities.joins_in_new_documents,
        )
        if tried:
            submission = merge.sent_again(submission, tried[0].fingerprint)
        unchanged = head.absent_since is not None and not merge.has_changed_since(head, stored)
        protection = bank.protections.for_strategy(head.items[0].get("strategy"))
        can_batch = merge.can_batch(head, submission, stored, screened=not protection.shows_text)
        return _PreparedRun(run, submission, unchanged, can_batch)

    async def _is_for_a_bank_deleted_since_its_backup(self, write: Write) -> bool:
        if not write.restored or write.absent_since is None:
            return False
        created_at = await self.banks.created_at(write.caller, write.bank)
        return created_at is not None and (not created_at or epoch(created_at) > write.absent_since)

    async def _document_before(self, write: Write) -> RemoteDocument | None:
        """A new replace can go unread: a key may be allowed only to retain, or a proxy may refuse the id as a path."""
        try:
            return await self.hindsight.document(write.caller, write.bank, write.document)
        except (KeyRefused, Unavailable) as failure:
            refused = failure.reply is not None and not failure.reply.unavailable
            if refused and write.mode is Mode.REPLACE and write.absent_since is None:
                return None
            raise

    async def _count_joined(self, texts: Sequence[str], as_lines: bool) -> int:
        """How many of the first texts stay within the limit on tokens."""
        limit = self.settings().drain.max_append_tokens
        if len(merge.joined(texts, as_lines).encode()) <= limit:  # No token is shorter than a byte.
            return len(texts)
        if len(texts[0]) > limit * _BYTES_PER_TOKEN_AT_MOST:
            return 0
        return await self.count_within_limit(texts, as_lines, limit).addTimeout(tokens.TIMEOUT_SECONDS, self.clock)

    async def _fill_batch(self, first: _PreparedRun, others: Sequence[str], bank: BankSettings) -> list[_PreparedRun]:
        """With those of the other documents that can go in the same request."""
        head, batch = first.writes[0], [first]
        room = self.settings().drain.max_append_tokens * _BYTES_PER_TOKEN_OF_PROSE - len(first.text)
        for document in others:
            if room <= 0 or not first.can_batch:
                break
            writes = await self._first_writes(head.bank, document)
            if not writes or writes[0].operation or writes[0].caller.id != head.caller.id:
                continue
            run = await self._prepare_run(writes, bank, None)
            if run and run.can_batch and merge.common_part(run.submission) == merge.common_part(first.submission):
                batch.append(run)
                room -= len(run.text)
        if len(batch) == 1:
            return batch
        return batch[: max(await self._count_joined([run.text for run in batch], as_lines=True), 1)]

    async def _operation_for(self, prepared: Sequence[_PreparedRun], unsent: Operation | None) -> Operation:
        newest, now = prepared[-1].writes[-1], self.clock.seconds()
        name = unsent.id if unsent else self.new_id()
        runs = tuple(Run(name, newest.bank, run.writes[0].document, run.submission.fingerprint) for run in prepared)
        if unsent:  # Its earlier try may still be on the road.
            return replace(unsent, runs=runs, may_land_until=now + self.settings().drain.submit_timeout_seconds)
        operation = Operation(
            name, newest.kind, newest.bank, newest.caller, runs, now, newest.traceparent, len(runs) > 1
        )
        if newest.kind is not Kind.UPLOAD:
            return operation
        latest = await self.hindsight.operations_since(newest.caller, newest.bank, CONVERSION, None)
        return replace(operation, latest_upload=latest[0]["created_at"] if latest else None)

    # Commit, and submit.

    async def _commit(self, request: _Request) -> bool:
        writes = [write for run in request.runs for write in run.writes]
        unchanged = [run.writes[0] for run in request.runs if run.found_unchanged]
        return await self.database.write(operations.begin, request.operation, writes, unchanged)

    async def _submit(self, request: _Request) -> Report:
        operation = request.operation
        try:
            report = await self.transports.submit(operation, request.body)
        except KeyRefused:
            await self._note_not_sent(request)
            raise
        except Unavailable as failure:
            # A retain with an id just goes again under it. The others must not pay for Hindsight's being busy.
            busy = failure.reply if failure.reply and failure.reply.kind is ReplyKind.BUSY else None
            has_no_id = operation.kind is not Kind.RETAIN
            if failure.never_sent or (has_no_id and busy and "detail" in busy.json()):
                await self._note_not_sent(request)
            elif has_no_id and busy:  # A proxy's words, which leave open whether it passed the request on.
                await self.database.write(operations.mark_turned_away, operation)
            raise
        if report.submitted_bytes:
            await self._acknowledge(operation, report)
        elif report.status is Status.FAILED:  # Hindsight keeps no record of a synchronous request to poll again.
            await self.database.write(operations.mark_failed, operation, report, self.clock.seconds())
        return report

    async def _note_not_sent(self, request: _Request) -> None:
        runs = request.operation.runs
        if request.is_resend:  # The earlier try may still arrive, so the operation stays.
            await self.database.write(operations.postpone, runs[0].bank, runs[0].document, self.clock.seconds())
        else:
            await self.database.write(operations.requeue, runs, self.clock.wall())

    async def _acknowledge(self, operation: Operation, report: Report) -> None:
        self.telemetry.operation_accepted(report.submitted_bytes)
        await self.database.write(operations.acknowledge, operation, report)

    # Poll.

    async def _poll(self, operation: Operation, allowed: Allowed) -> Event | None:
        """None if it is to be sent again."""
        report = await self.transports.poll_and_cancel_retries(operation)
        if shows_lost_acceptance(operation, report):
            await self._acknowledge(operation, report)
        return await self._follow(operation, report, allowed)

    async def _follow(self, operation: Operation, report: Report, allowed: Allowed) -> Event | None:
        if report.status is Status.RUNNING:
            orphaned = await self.monitor.has_restarted_since(report.running_since)
            return Running(overdue_before=operation.state is OperationState.OVERDUE, orphaned=orphaned)
        if report.status in (Status.FAILED, Status.STOPPING) and operation.may_be_in_transit(self.clock.seconds()):
            return Running()  # To delete it from Hindsight now would free its id for that try.
        return await self._settle(operation, report, allowed)

    # Read, and judge.

    async def _settle(self, polled: Operation, report: Report, allowed: Allowed) -> Event | None:
        await self._allow_for_holds()
        outage = await self._is_outage(polled, report, allowed)  # It may call the model, so the bank is not yet locked.
        async with self.banks.lock(polled.bank):
            operation = await self.database.read(operations.load, polled.id)  # Its caller may have deleted or patched.
            if operation is None:
                return Idle()
            was_stopped, verdict = operation.has_stopped, await self._judge(operation, report)
            if Outcome.RESEND in verdict.outcomes:
                return None
            if verdict.deletes_record:
                operation = await self.database.write(operations.mark_failed, operation, report, verdict.may_land_until)
                if not await self.transports.delete_remote(operation, report):
                    return Running()
                # Until this moment, somebody could have run it again.
                report = replace(report, status=Status.FAILED, remote_id=None, children=())
                verdict = await self._judge(operation, report)
            if not was_stopped or Outcome.RETRY_WITHOUT_ATTEMPT in verdict.outcomes:
                self._adjust_batch_limit(verdict.outcomes, report)
            await self._record(operation, verdict, report, outage=outage)
        if not was_stopped:
            self.telemetry.runs_in_doubt(operation, verdict.outcomes)
        return await self._conclude(operation, verdict.outcomes, report, outage=outage)

    async def _allow_for_holds(self) -> None:
        """The other documents of a failed batch may have waited in the model proxy, or slept with the machine."""
        if (held := self.scheduler.seconds_not_at_work()) > self._held_seconds:
            await self.database.write(operations.prolong_doubts, held - self._held_seconds)
            self._held_seconds = held

    async def _judge(self, operation: Operation, report: Report) -> Verdict:
        documents = [
            await self.hindsight.document(operation.caller, run.bank, run.document)
            if needs_document(run, report.status)
            else None
            for run in operation.runs
        ]
        in_turn = self.monitor.capabilities.documents_in_turn
        return judge(
            operation, report, documents, now=self.clock.seconds(), drain=self.settings().drain, in_turn=in_turn
        )

    async def _is_outage(self, operation: Operation, report: Report, allowed: Allowed) -> bool:
        """Whether a failure is the models' and not the write's."""
        if report.status is not Status.FAILED or failures.is_permanent(report.error):
            return False
        if Outcome.FAILED not in (await self._judge(operation, report)).outcomes:
            return False
        if self.settings().model and operation.opened_at <= self._started and failures.is_transient(report.error):
            return True  # The gate's own restart has cut Hindsight off from its model.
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

    # Record.

    async def _record(self, operation: Operation, verdict: Verdict, report: Report, *, outage: bool) -> None:
        """In one transaction, since a batch's outcomes depend on which of its runs are left."""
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
                if run.patch:
                    operations.note_patch(db, run.bank, run.document, self.clock.wall())
                entry = self._record_run(db, operation, run, outcome, report, outage)
                ledger.record(
                    db, operation.period, entry, self.telemetry.line_for(operation, run, outcome, report, entry)
                )

        await self.database.write(record)
        self.telemetry.runs_ended(ended)
        await ledger.write_log(self.database)

    def _record_run(
        self, db: Connection, operation: Operation, run: Run, outcome: Outcome, report: Report, outage: bool
    ) -> Entry:
        now, drain = self.clock.wall(), self.settings().drain
        match outcome:
            case Outcome.DELIVERED:
                if drain.consolidate:
                    consolidation.call_for(db, run.bank, operation.caller, run.size, self.clock.seconds())
                return operations.deliver(db, run, now, report.extraction_errors, report.remote_id)
            case Outcome.DELETED:
                operations.requeue(db, [run], now)
            case Outcome.RETRY_WITHOUT_ATTEMPT if operation.state is OperationState.TURNED_AWAY:
                # Hindsight answers its polls, so only its own backoff keeps it from going round for ever.
                choice = failures.after_failure(run, _TURNED_AWAY, drain, self.clock.seconds(), outage=True)
                return operations.fail(db, run, _TURNED_AWAY, choice, now)
            case Outcome.RETRY_WITHOUT_ATTEMPT:
                operations.retry_at_once(db, run, now)
            case Outcome.REPAIR:
                operations.require_repair(db, run, now)
            case Outcome.NEEDS_OPERATOR:
                return Entry(set_aside=operations.set_aside(db, run, _UNKNOWN, now))
            case Outcome.FAILED:
                error = _SKIPPED if report.status is Status.DONE else report.error
                choice = failures.after_failure(run, error, drain, self.clock.seconds(), outage=outage)
                return operations.fail(db, run, error, choice, now)
        return Entry()

    async def _conclude(self, operation: Operation, outcomes: list[Outcome], report: Report, *, outage: bool) -> Event:
        delivered = [run for run, outcome in zip(operation.runs, outcomes, strict=True) if outcome is Outcome.DELIVERED]
        if delivered:
            self._recent_failures.note_success()
            if report.no_facts or operation.is_batch:  # Hindsight counts facts only for the whole operation.
                await self._note_documents_without_facts(operation, [run.document for run in delivered])
        if Outcome.MAY_STILL_LAND in outcomes:
            return InDoubt()

        self.telemetry.operation_ended(operation, outcomes, report)
        if outage:
            raise ModelUnavailable("its models do not answer")
        since = epoch(report.created_at) if report.created_at else self.clock.to_wall(operation.opened_at)
        succeeded = report.status is not Status.FAILED and len(delivered) == len(outcomes)
        size = size_together(run.size for run in operation.runs)
        has_new_text = any(run.fingerprint.appends or not run.fingerprint.revision_before for run in delivered)
        return Ended(operation.caller, since, succeeded, size, gave_facts=has_new_text and not report.no_facts)

    async def _note_documents_without_facts(self, operation: Operation, documents: list[str]) -> None:
        with suppress(Unavailable, KeyRefused):  # They have been delivered all the same.
            if empty := await self.hindsight.without_facts(operation.caller, operation.bank, documents):
                await self.database.write(no_facts.add, operation.bank, empty, self.clock.wall())
                self.telemetry.gave_no_facts(operation.bank, empty)
