"""Takes a document's next run of writes to Hindsight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic_core import to_json
from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core import coalesce
from hsgate.core.machine import Event, Idle, Running
from hsgate.core.outcome import Report, Status
from hsgate.core.policy import Work
from hsgate.core.writes import Mode, Operation, RemoteDocument, Shape, Write
from hsgate.drain.reconciler import Reconciler, Unsent
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused, error_of
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.tokens import CountWithinLimit
from hsgate.store import operations, rows
from hsgate.store.database import Database
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics

_BYTES_PER_TOKEN_AT_MOST = 128  # The longest token in either vocabulary.


@dataclass(frozen=True, slots=True)
class _Parcel:
    operation: Operation
    body: bytes
    traceparent: str | None
    first_try: bool


@dataclass(frozen=True)
class Submitter:
    database: Database
    hindsight: Hindsight
    banks: Banks
    reconciler: Reconciler
    count_within_limit: CountWithinLimit
    new_id: Callable[[], str]
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics

    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event:
        """`allowed` is asked at the last moment, since a window can close while the request is being made up."""
        assert work.document is not None
        looked = await self.reconciler.look(work.bank, work.document)
        if not isinstance(looked, Unsent | Idle):
            return looked

        async with self.banks.lock(work.bank):
            parcel = await self._pack(work.bank, work.document)
            if parcel is None:
                return Idle()
            operation = parcel.operation
            if not allowed():
                await self._take_back(parcel)
                return Idle()
            if operation.shape is not Shape.SAME_ID_BATCH:
                report = await self._send(parcel, None)
        if (
            operation.shape is Shape.SAME_ID_BATCH
        ):  # It takes as long as the model does, so the bank is not held for it.
            report = await self._send(parcel, self.settings().drain.op_deadline_seconds)

        if report is None:
            return Idle()
        if report.status is Status.RUNNING:
            return Running()
        settled = await self.reconciler.look(work.bank, work.document, report)
        return Idle() if isinstance(settled, Unsent) else settled

    async def check(self, work: Work) -> Event:
        assert work.document is not None
        looked = await self.reconciler.look(work.bank, work.document)
        if not isinstance(looked, Unsent):
            return looked
        # Sending it is a new start, which the policy must allow. Other documents get their turn first.
        await self.postpone(work, self.clock.seconds(), overdue=False)
        return Idle()

    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None:
        assert work.document is not None
        await self.database.write(operations.postpone, work.bank, work.document, until, overdue=overdue)

    async def _pack(self, bank: str, document: str) -> _Parcel | None:
        """Make up the request, and commit its operation."""
        unsent = await self.database.read(rows.open_operation, bank, document)
        if unsent:
            writes = await self.database.read(operations.writes_of, unsent)
        else:
            limit = self.settings().drain.max_append_tokens
            writes = await self.database.read(operations.first_writes, bank, document, limit)
        if not writes or (unsent and unsent.revoked):
            return None
        head = writes[0]
        if await self.banks.ensure_bank_of_queued(head.caller, bank) != bank:
            return None  # It was an alias, and the writes have just been moved.

        stored = None
        if head.mode is Mode.APPEND or head.absent_since is not None:
            try:
                stored = await self.hindsight.document(head.caller, bank, document)
            except KeyRefused as refusal:
                await self.reconciler.key_refused(bank, document, head.caller, refusal)
                return None
        if objection := coalesce.objection(head, stored):
            if unsent:
                await self.database.write(operations.withdraw, unsent)
            await self.database.write(operations.hold_back, head, objection, self.clock.seconds())
            logs.warn("set_aside", bank=bank, document=document, writes=1, cause="newer_content")
            return None

        run = writes if unsent else coalesce.first_run(writes, stored, self.settings().schedule.zone)
        fitting = await self._fitting(run, stored)
        if not unsent:
            run = run[: max(fitting, 1)]
        submission = coalesce.compose(run, stored, oversized=fitting < len(run))

        if unsent:
            operation = replace(unsent, fingerprint=submission.fingerprint)
        else:
            now = self.clock.seconds()
            operation = Operation(
                self.new_id(), bank, document, run[-1].caller, head.shape, submission.fingerprint, now
            )
        if not await self.database.write(
            operations.begin, operation, run, moved_on=coalesce.has_moved_on(head, stored)
        ):
            return None
        how = {"async": False} if head.shape is Shape.SAME_ID_BATCH else {"async": True, "operation_id": operation.id}
        return _Parcel(operation, to_json(submission.body | how), run[-1].traceparent, first_try=not unsent)

    async def _fitting(self, run: Sequence[Write], stored: RemoteDocument | None) -> int:
        """How many of the run's writes stay within the limit on an append's tokens."""
        if not coalesce.is_plain_append(run):
            return len(run)
        limit = self.settings().drain.max_append_tokens
        texts, as_lines = [write.texts[0] for write in run], coalesce.joins_as_lines(stored)
        if len(coalesce.joined(texts, as_lines).encode()) <= limit:  # No token is shorter than a byte.
            return len(run)
        return (
            0
            if len(texts[0]) > limit * _BYTES_PER_TOKEN_AT_MOST
            else await self.count_within_limit(texts, as_lines, limit)
        )

    async def _send(self, parcel: _Parcel, timeout: float | None) -> Report | None:
        operation = parcel.operation
        synchronous = operation.shape is Shape.SAME_ID_BATCH
        try:
            reply = await self.hindsight.submit(
                operation.caller, operation.bank, parcel.body, parcel.traceparent, timeout
            )
        except KeyRefused as refusal:
            await self._take_back(parcel)
            await self.reconciler.key_refused(operation.bank, operation.document, operation.caller, refusal)
            return None
        except Unavailable as failure:
            if synchronous and failure.reply and failure.reply.status == 500:  # This is how extraction fails.
                return Report(Status.FAILED, error_of(failure.reply))
            shed = failure.reply and failure.reply.status in (429, 503) and "detail" in failure.reply.json()
            if failure.never_sent or (synchronous and shed):  # With an id, even that is settled by asking.
                await self._take_back(parcel)
            raise
        if not reply.ok:
            return Report(Status.REFUSED, error_of(reply))
        self.metrics.submitted.inc()
        self.metrics.submitted_bytes.inc(len(parcel.body))
        await self.database.write(operations.acknowledge, operation, len(parcel.body))
        return Report(Status.DONE if synchronous else Status.RUNNING)

    async def _take_back(self, parcel: _Parcel) -> None:
        """For a request that was not sent. An earlier try at the same operation may still be on its way."""
        operation = parcel.operation
        if parcel.first_try:
            await self.database.write(operations.withdraw_unsent, operation, self.clock.seconds())
        else:
            await self.database.write(operations.postpone, operation.bank, operation.document, self.clock.seconds())
