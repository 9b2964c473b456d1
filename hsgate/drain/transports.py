"""An asynchronous retain, under an operation id that the gate chose. Hindsight takes an id only once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic_core import to_json

from hsgate.config.settings import Settings
from hsgate.drain import operations
from hsgate.drain.judge import Outcome, judge, judge_each, needs_document
from hsgate.drain.judge import patience as patience_with
from hsgate.hindsight.client import Hindsight, error_of
from hsgate.hindsight.http import ReplyKind, Unavailable
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.multipart import MultipartBody
from hsgate.hindsight.reports import Report, Status, read_status
from hsgate.queue import chunks
from hsgate.queue.database import Database
from hsgate.queue.fingerprints import has_date_of, is_stored_by
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Json, Operation, RemoteDocument, Run
from hsgate.times import epoch

_TIME_TO_CANCEL = 0.25  # A child that a worker has taken up meanwhile would be in doubt for an hour.

_CONVERSION = "file_convert_retain"
_SLOWEST_BYTES_PER_SECOND = 1 << 20


@dataclass(frozen=True)
class RetainKind:
    """The other kinds of write override what they do differently."""

    hindsight: Hindsight
    settings: Callable[[], Settings]
    synchronous: ClassVar[bool] = False

    async def submit(self, operation: Operation, body: Json) -> Report:
        request = to_json(body | {"async": True, "operation_id": operation.id})
        return await self.hindsight.submit(operation, request, Status.RUNNING)

    async def poll(self, operation: Operation) -> Report:
        report = await self.hindsight.operation(operation.caller, operation.bank, operation.id)
        if await self._cancel_retries(operation, report):
            report = await self.hindsight.operation(operation.caller, operation.bank, operation.id)
        return self._as_abandoned(operation, report)

    async def abandon(self, operation: Operation, report: Report) -> bool:
        """Delete a failed operation, which anyone could run again. False if somebody just has."""
        caller, bank = operation.caller, operation.bank
        for child in reversed(report.children):
            if not await self.hindsight.delete_operation(caller, bank, child):
                return False
        if not await self.hindsight.delete_operation(caller, bank, operation.id):
            # Before 1.0, it may still be pending.
            await self.hindsight.cancel_operation(caller, bank, operation.id)
            await self.hindsight.delete_operation(caller, bank, operation.id)
        return True

    async def verify_all(self, operation: Operation, report: Report, now: float) -> list[Outcome]:
        return [await self.verify(operation, run, report, now) for run in operation.runs]

    def is_over(self, report: Report) -> bool:
        """Whether it can store nothing more."""
        return report.status in (Status.DONE, Status.FAILED)

    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Outcome:
        return self._judge(operation, run, report, await self._read(operation, run, report), now)

    async def documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """The ids under which Hindsight stores the run."""
        return [run.document]

    async def own_documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """Those of them that hold what the run stored, and nothing that anyone has written since."""
        stored = await self.hindsight.document(operation.caller, run.bank, run.document)
        return [run.document] if is_stored_by(stored, run.fingerprint) else []

    async def _cancel_retries(self, operation: Operation, report: Report) -> bool:
        """Hindsight would retry a failure at any hour, and over newer writes. The gate retries it instead."""
        soon = self.hindsight.clock.wall() + _TIME_TO_CANCEL
        parked = [child for child, retry_at in report.parked.items() if retry_at > soon]
        for child in parked:
            await self.hindsight.cancel_operation(operation.caller, operation.bank, child)
        return bool(parked)

    def _as_abandoned(self, operation: Operation, report: Report) -> Report:
        """If deleting it from Hindsight was cut short, what is left there no longer shows that it failed."""
        running_again = report.status is Status.RUNNING and report.children
        if operation.state is OperationState.ABANDONED and not running_again:
            return replace(report, status=Status.FAILED, error=operation.error)
        return report

    async def _read(self, operation: Operation, run: Run, report: Report) -> RemoteDocument | None:
        wanted = needs_document(run, report.status)
        return await self.hindsight.document(operation.caller, run.bank, run.document) if wanted else None

    def _judge(
        self, operation: Operation, run: Run, report: Report, stored: RemoteDocument | None, now: float
    ) -> Outcome:
        patient = operation.seconds_in_doubt(now) < self.settings().drain.op_deadline_seconds
        arrived = operation.state is not OperationState.PREPARED
        return judge(run, report.status, stored, arrived=arrived, patient=patient)


@dataclass(frozen=True)
class BatchKind(RetainKind):
    monitor: Monitor

    async def verify_all(self, operation: Operation, report: Report, now: float) -> list[Outcome]:
        drain, ended = self.settings().drain, report.status in (Status.FAILED, Status.DONE)
        patience = patience_with(operation, drain, now) if ended else drain.op_deadline_seconds
        return judge_each(
            operation.runs,
            [await self._read(operation, run, report) for run in operation.runs],
            report,
            sent_at=self.hindsight.clock.to_wall(operation.opened_at),
            arrived=operation.state is not OperationState.PREPARED,
            patient=not operation.released and operation.seconds_in_doubt(now) < patience,
            in_turn=self.monitor.release.documents_in_turn,
        )

    def is_over(self, report: Report) -> bool:
        return report.status is Status.DONE and not report.ran_again


@dataclass(frozen=True)
class SameIdBatchKind(RetainKind):
    database: Database
    synchronous = True

    async def submit(self, operation: Operation, body: Json) -> Report:
        deadline, (run,) = self.settings().drain.op_deadline_seconds, operation.runs
        try:
            stored = await self.hindsight.document(operation.caller, run.bank, run.document)
        except Unavailable as failure:
            failure.never_sent = True
            raise
        await self.database.write(operations.note_remote, operation, {"updated_at": stored.updated_at if stored else 0})
        try:
            return await self.hindsight.submit(operation, to_json(body | {"async": False}), Status.DONE, deadline)
        except Unavailable as failure:
            # Any failed extraction gives a 500, so that is no sign of an outage.
            if failure.reply and failure.reply.kind is ReplyKind.FAILED:
                return Report(Status.FAILED, error_of(failure.reply).removeprefix("HTTP 500: "))
            if failure.reply and failure.reply.kind is ReplyKind.BUSY and "detail" in failure.reply.json():
                failure.never_sent = True  # Hindsight itself turned it away.
            raise

    async def poll(self, operation: Operation) -> Report:
        if operation.state is OperationState.ABANDONED:
            return Report(Status.FAILED, operation.error)
        answered = operation.state is OperationState.ACCEPTED
        return Report(Status.DONE) if answered else Report(Status.MISSING, "The request was cut off.")

    async def abandon(self, operation: Operation, report: Report) -> bool:
        return True

    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Outcome:
        drain = self.settings().drain
        # Hindsight drops synchronous work with its connection, and a replace does no harm twice.
        patience = drain.submit_timeout_seconds if run.fingerprint.before is None else drain.op_deadline_seconds
        stored = await self._read(operation, run, report)
        outcome = judge(run, report.status, stored, arrived=True, patient=operation.seconds_in_doubt(now) < patience)
        if report.status is Status.MISSING and not run.revoked and stored and self._is_whole(operation, run, stored):
            return Outcome.DELIVERED  # Only the reply was lost.
        if outcome is Outcome.REPAIR:  # A repair is one item, and would give every fact the same tags.
            return Outcome.UNKNOWABLE if report.status is Status.FAILED else Outcome.DELIVERED
        return outcome

    def _is_whole(self, operation: Operation, run: Run, stored: RemoteDocument) -> bool:
        """Within its limit on tokens, Hindsight stores a text and its facts together or not at all."""
        text, limit = stored.text or "", self.settings().drain.max_append_tokens
        rewritten = stored.updated_at != operation.remote.get("updated_at", stored.updated_at)
        ours = stored.digest == run.fingerprint.after and has_date_of(stored, run.fingerprint)
        return rewritten and ours and len(text.encode()) <= limit


class NoIdBatchKind(RetainKind):
    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Outcome:
        outcome = self._judge(operation, run, report, None, now)
        if outcome is Outcome.FAILED and report.status is Status.MISSING:
            return Outcome.UNKNOWABLE
        if outcome in (Outcome.FAILED, Outcome.DISCARD):
            # Sent again, the items make new documents, so those of this try must go.
            for name in await self.documents(operation, run, report):
                await self.hindsight.delete_document(operation.caller, run.bank, name)
        return outcome

    async def documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        return await self.hindsight.documents_made_by(operation.caller, run.bank, report)

    own_documents = documents


@dataclass(frozen=True)
class UploadKind(RetainKind):
    database: Database

    async def submit(self, operation: Operation, body: Json) -> Report:
        newest = await self.hindsight.operations_since(operation.caller, operation.bank, _CONVERSION, None)
        remote = {"after": newest[0]["created_at"] if newest else None}
        await self.database.write(operations.note_remote, operation, remote)

        file, (item,) = body["file"], body["items"]
        options = {"files_metadata": [{key: value for key, value in item.items() if key != "content"}]}
        form = MultipartBody(operation.id, options, file, lambda n: self.database.read(chunks.read, file["id"], n))
        timeout = self.settings().drain.submit_timeout_seconds + file["size"] / _SLOWEST_BYTES_PER_SECOND
        report = await self.hindsight.upload(operation, form, timeout)
        if report.carrier:
            await self.database.write(operations.note_remote, operation, remote | {"id": report.carrier})
        return report

    async def poll(self, operation: Operation) -> Report:
        report = await self._poll(operation)
        if await self._cancel_retries(operation, report):
            report = await self._poll(operation)
        return self._as_abandoned(operation, report)

    async def verify(self, operation: Operation, run: Run, report: Report, now: float) -> Outcome:
        drain = self.settings().drain
        # A request that Hindsight has read becomes an operation at once. One that it has not is dropped.
        unsent = report.status is Status.MISSING and "id" not in operation.remote
        patience = drain.submit_timeout_seconds if unsent else drain.op_deadline_seconds
        uncertain = report.status in (Status.MISSING, Status.STOPPING) and not await self.own_documents(
            operation, run, report
        )
        if uncertain and operation.seconds_in_doubt(now) < patience:
            return Outcome.IN_DOUBT
        if run.revoked:
            return Outcome.DISCARD
        return await super().verify(operation, run, report, now) if report.status is Status.DONE else Outcome.FAILED

    async def own_documents(self, operation: Operation, run: Run, report: Report) -> list[str]:
        """The gate never sees the file's text, so it goes by the timestamp."""
        stored = await self.hindsight.document(operation.caller, run.bank, run.document)
        return [run.document] if has_date_of(stored, run.fingerprint) else []

    async def _poll(self, operation: Operation) -> Report:
        caller, bank = operation.caller, operation.bank
        name = operation.remote.get("id") or await self._find(operation)
        conversion = name and await self.hindsight.get_operation(caller, bank, name)
        if not (name and conversion):
            return Report(Status.MISSING, "The request was cut off.")
        steps = [conversion]
        if conversion["status"] == "completed":
            ended = conversion["completed_at"]
            later = await self.hindsight.operations_since(caller, bank, "retain", ended)
            made = next((each["id"] for each in later if epoch(each["created_at"]) == epoch(ended)), None)
            if not (extraction := made and await self.hindsight.get_operation(caller, bank, made)):
                return Report(
                    Status.MISSING, "Its extraction is no longer among Hindsight's operations.", children=(name,)
                )
            steps.append(extraction)
        # Read as the children of one operation, they follow the same rules as a retain's.
        said = "pending" if steps[-1]["status"] == "processing" else steps[-1]["status"]
        report = read_status(
            {**steps[-1], "status": said, "child_operations": steps, "created_at": conversion["created_at"]}
        )
        return replace(report, carrier=name)

    async def _find(self, operation: Operation) -> str | None:
        if "after" not in operation.remote or operation.state is OperationState.ABANDONED:
            return None
        caller, bank, after = operation.caller, operation.bank, operation.remote["after"]
        for listed in await self.hindsight.operations_since(caller, bank, _CONVERSION, after or "1970-01-01"):
            found = listed["created_at"] != after and await self.hindsight.get_operation(caller, bank, listed["id"])
            if found and (found.get("result_metadata") or {}).get("document_id") == operation.runs[0].document:
                await self.database.write(operations.note_remote, operation, operation.remote | {"id": listed["id"]})
                return str(listed["id"])
        return None
