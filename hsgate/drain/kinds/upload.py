"""A file upload. Hindsight converts it in one operation and extracts it in a second, and picks both ids itself.

So the gate notes the bank's newest conversion before it submits, and a later one for the same document is
its own. The extraction is the retain that was created in the transaction that completed the conversion.
"""

from dataclasses import dataclass, replace

from hsgate.core.lifecycle import OperationState
from hsgate.core.outcome import Outcome, Report, Status, has_date_of, read_status
from hsgate.core.times import epoch
from hsgate.core.writes import Json, Operation, Run
from hsgate.drain.kinds.retain import RetainKind
from hsgate.hindsight.multipart import MultipartBody
from hsgate.store import files, operations
from hsgate.store.database import Database

_CONVERSION = "file_convert_retain"
_SLOWEST_BYTES_PER_SECOND = 1 << 20


@dataclass(frozen=True)
class UploadKind(RetainKind):
    database: Database

    async def submit(self, operation: Operation, body: Json) -> Report:
        newest = await self.hindsight.operations_since(operation.caller, operation.bank, _CONVERSION, None)
        remote = {"after": newest[0]["created_at"] if newest else None}
        await self.database.write(operations.note_remote, operation, remote)

        file, (item,) = body["file"], body["items"]
        options = {"files_metadata": [{key: value for key, value in item.items() if key != "content"}]}
        form = MultipartBody(operation.id, options, file, lambda n: self.database.read(files.read, file["id"], n))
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
