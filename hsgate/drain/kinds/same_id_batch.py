"""Items that share a document id. Hindsight takes them only synchronously, and keeps no record of the operation."""

from dataclasses import dataclass

from pydantic_core import to_json

from hsgate.core.lifecycle import OperationState
from hsgate.core.outcome import Outcome, Report, Status, has_date_of, judge
from hsgate.core.writes import Json, Operation, RemoteDocument, Run
from hsgate.drain.kinds.retain import RetainKind
from hsgate.hindsight.client import error_of
from hsgate.hindsight.http import Unavailable
from hsgate.store import operations
from hsgate.store.database import Database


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
            if failure.reply and failure.reply.status == 500:
                return Report(Status.FAILED, error_of(failure.reply).removeprefix("HTTP 500: "))
            if failure.reply and failure.reply.status in (429, 503) and "detail" in failure.reply.json():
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
