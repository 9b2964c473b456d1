"""The three ways in which an operation reaches Hindsight, and how each is asked about afterwards."""

from dataclasses import dataclass, replace

from pydantic_core import to_json

from hsgate.core import Component
from hsgate.drain.judge import with_noted_failure
from hsgate.hindsight.client import Hindsight, error_of
from hsgate.hindsight.http import ReplyKind, Unavailable
from hsgate.hindsight.multipart import MultipartBody
from hsgate.hindsight.reports import Report, Status, read_status
from hsgate.queue import chunks
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import CHOSE_THE_ID, Json, Kind, Operation
from hsgate.times import epoch

CONVERSION = "file_convert_retain"
_CUT_OFF = Report(Status.MISSING, "The request was cut off.")
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_TIME_TO_CANCEL = 0.25  # A child that a worker has taken up meanwhile would be in doubt for an hour.


@dataclass(frozen=True)
class AsyncRetain:
    """A retain under an id that the gate chose, which Hindsight takes only once."""

    hindsight: Hindsight

    async def submit(self, operation: Operation, body: Json) -> Report:
        request = to_json(body | {"async": True, "operation_id": operation.id})
        return await self.hindsight.submit(operation, request, Status.RUNNING)

    async def poll(self, operation: Operation) -> Report:
        return await self.hindsight.operation(operation.caller, operation.bank, operation.id)


@dataclass(kw_only=True, eq=False)
class SyncRetain(Component):
    """A synchronous retain, the only way to send items that share an id. Hindsight keeps no record of it."""

    hindsight: Hindsight

    async def submit(self, operation: Operation, body: Json) -> Report:
        request = {key: value for key, value in body.items() if key != CHOSE_THE_ID} | {"async": False}
        deadline = self.settings().drain.op_deadline_seconds
        try:
            return await self.hindsight.submit(operation, to_json(request), Status.DONE, deadline)
        except Unavailable as failure:
            if failure.reply and failure.reply.kind is ReplyKind.FAILED:  # As any failed extraction is answered.
                return Report(Status.FAILED, error_of(failure.reply).removeprefix("HTTP 500: "))
            raise

    async def poll(self, operation: Operation) -> Report:
        was_answered = operation.state in (OperationState.ACCEPTED, OperationState.OVERDUE)
        return Report(Status.DONE) if was_answered else _CUT_OFF


@dataclass(kw_only=True, eq=False)
class Upload(Component):
    """An upload. Hindsight converts the file in one operation and extracts it in a second, and picks both ids itself.

    If its answer is lost, a conversion of that document after the operation's `latest_upload` is the gate's own. The
    extraction is the retain that was created in the transaction that completed the conversion.
    """

    hindsight: Hindsight

    async def submit(self, operation: Operation, body: Json) -> Report:
        file, (item,) = body["file"], body["items"]
        options = {"files_metadata": [{key: value for key, value in item.items() if key != "content"}]}
        form = MultipartBody(operation.id, options, file, lambda n: self.database.read(chunks.read, file["id"], n))
        timeout = self.settings().drain.submit_timeout_seconds + file["size"] / _SLOWEST_BYTES_PER_SECOND
        return await self.hindsight.upload(operation, form, timeout)

    async def poll(self, operation: Operation) -> Report:
        name = operation.remote_id or await self._find_conversion(operation)
        if name is None:
            return _CUT_OFF
        conversion = await self.hindsight.get_operation(operation.caller, operation.bank, name)
        if conversion is None:
            return _CUT_OFF
        steps = [conversion]
        if conversion["status"] == "completed":
            extraction = await self._find_extraction(operation, conversion["completed_at"])
            if extraction is None:
                return Report(
                    Status.MISSING, "Its extraction is no longer among Hindsight's operations.", remote_id=name
                )
            steps.append(extraction)
        # Read as the children of one operation, they follow the same rules as a retain's.
        said = "pending" if steps[-1]["status"] == "processing" else steps[-1]["status"]
        whole = steps[-1] | {"status": said, "child_operations": steps, "created_at": conversion["created_at"]}
        return replace(read_status(whole), remote_id=name)

    async def _find_conversion(self, operation: Operation) -> str | None:
        caller, bank, latest = operation.caller, operation.bank, operation.latest_upload
        for listed in await self.hindsight.operations_since(caller, bank, CONVERSION, latest or "1970-01-01"):
            if listed["created_at"] != latest:
                found = await self.hindsight.get_operation(caller, bank, listed["id"]) or {}
                if (found.get("result_metadata") or {}).get("document_id") == operation.runs[0].document:
                    return str(listed["id"])
        return None

    async def _find_extraction(self, operation: Operation, converted_at: str) -> Json | None:
        for listed in await self.hindsight.operations_since(operation.caller, operation.bank, "retain", converted_at):
            if epoch(listed["created_at"]) == epoch(converted_at):
                return await self.hindsight.get_operation(operation.caller, operation.bank, listed["id"])
        return None


@dataclass(kw_only=True, eq=False)
class Transports(Component):
    """Picks an operation's transport, and does what is the same for all three."""

    hindsight: Hindsight

    def _for(self, operation: Operation) -> AsyncRetain | SyncRetain | Upload:
        if operation.kind is Kind.RETAIN:
            return AsyncRetain(self.hindsight)
        return (Upload if operation.kind is Kind.UPLOAD else SyncRetain)(self.core, hindsight=self.hindsight)

    async def submit(self, operation: Operation, body: Json) -> Report:
        return await self._for(operation).submit(operation, body)

    async def poll(self, operation: Operation) -> Report:
        return with_noted_failure(operation, await self._for(operation).poll(operation))

    async def poll_and_cancel_retries(self, operation: Operation) -> Report:
        """Poll, and cancel any retry that Hindsight has planned, which could come at any hour and over newer writes."""
        report = await self.poll(operation)
        soon = self.clock.wall() + _TIME_TO_CANCEL
        parked = [child for child, retry_at in report.parked.items() if retry_at > soon]
        for child in parked:
            await self.hindsight.cancel_operation(operation.caller, operation.bank, child)
        return await self.poll(operation) if parked else report

    async def delete_remote(self, operation: Operation, report: Report) -> bool:
        """Delete Hindsight's record of a failed operation, which anybody could run again. False if one just has."""
        caller, bank = operation.caller, operation.bank
        for child in reversed(report.children):
            if not await self.hindsight.delete_operation(caller, bank, child):
                return False
        name = report.remote_id
        if name and name not in report.children and not await self.hindsight.delete_operation(caller, bank, name):
            await self.hindsight.cancel_operation(caller, bank, name)  # Before 1.0, it may still be pending.
            await self.hindsight.delete_operation(caller, bank, name)
        return True
