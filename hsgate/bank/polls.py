"""The operation ids that the gate gave out, of which Hindsight knows nothing."""

import uuid
from dataclasses import dataclass

from hsgate.bank import caller_view
from hsgate.core import Component
from hsgate.drain.deletes import Deletes
from hsgate.drain.loop import Drain
from hsgate.drain.restores import Restores
from hsgate.errors import GateError
from hsgate.gpu.waits import Wait
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Forward
from hsgate.queue import dead_letters, delete_log, receipts
from hsgate.queue.model import Caller, Json, Kind
from hsgate.queue.receipts import Receipt
from hsgate.schedule import backlog
from hsgate.schedule.policy import Work, decide
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import iso

_SET_ASIDE = "hsgate could not deliver this write and has set it aside. Its operator can see why, and retry it."
_ASK_AGAIN_SECONDS = 60


@dataclass(kw_only=True, eq=False)
class Operations(Component):
    """Polls, cancels, retries and deletes by operation id. Each gives None if the id is not one of the gate's."""

    aliases: Aliases
    banks: Banks
    drain: Drain
    scheduler: Scheduler
    deletes: Deletes
    restores: Restores

    async def poll(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        known = await forward()
        if (known and known.get("status") != "not_found") or not (receipt := await self._find(caller, name, operation)):
            return None
        status = self._shown(receipt)
        ended_at = receipt.ended_at if status == receipt.status else receipt.created_at
        return {
            "operation_id": receipt.id,
            "id": receipt.id,
            "status": status,
            **dict.fromkeys(
                ["operation_type", "task_type"], "file_convert_retain" if receipt.uploaded else "batch_retain"
            ),
            "created_at": iso(receipt.created_at),
            "updated_at": iso(ended_at or receipt.created_at),
            "completed_at": iso(ended_at) if ended_at else None,
            "error_message": _SET_ASIDE if receipt.status == "failed" else None,
            "retry_count": 0,
            "next_retry_at": None if ended_at else iso(self.clock.to_wall(await self._due(receipt))),
            "result_metadata": {
                "items_count": receipt.items_count,
                "extraction_errors_count": receipt.extraction_errors,
                **({"queued": True} if receipt.status == "pending" else {}),
                **({"document_id": receipt.uploaded} if receipt.uploaded else {}),
            },
        }

    async def cancel(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        if await forward() is not None or not (receipt := await self._find(caller, name, operation)):
            return None
        if cancelled := await self.database.write(receipts.cancel, receipt, self.clock.wall()):
            await self.restores.note_removed_writes(map(delete_log.subject_of_write, cancelled))
            return _done(receipt, "cancelled")
        pending = "it has been submitted, or has taken the place of earlier writes"
        raise _conflict(receipt, "cancelled", pending if receipt.status == "pending" else None)

    async def retry(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        if await forward() is not None or not (receipt := await self._find(caller, name, operation)):
            return None
        writes = await self.database.read(receipts.set_aside_writes, receipt, own_only=False)
        done = await self.database.write(dead_letters.retry, writes, None, self.clock.wall())
        if done.changed or done.superseded:
            self.drain.wake()
            return _done(receipt, "queued for retry")
        why = {"failed": "the document has newer content", "cancelled": "its content has been removed; send it again"}
        raise _conflict(receipt, "retried", why.get(receipt.status))

    async def delete(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        """Delete an operation. As in Hindsight, the content of a failed one goes with it."""
        known = await self.deletes.delete_operation(await self.aliases.id_of(caller, name), forward)
        if known is not None or not (receipt := await self._find(caller, name, operation)):
            return None
        if self._shown(receipt) == "pending":
            raise _conflict(receipt, "deleted")
        writes = await self.database.read(receipts.set_aside_writes, receipt, own_only=True)
        _, dropped = await self.database.write(dead_letters.drop, writes, self.clock.wall())
        await self.restores.note_removed_writes(dropped)
        await self.database.write(receipts.delete, receipt)
        return _done(receipt, "deleted")

    async def stats(self, caller: Caller, name: str, forward: Forward) -> Json | None:
        """The bank's statistics, with the queued writes as pending operations. With none, it does not `forward`."""
        if self.settings().report_queued_as_completed or caller.id not in self.database.banks_with_writes:
            return None
        bank = await self.aliases.id_of(caller, name)
        if not self.database.has_writes(caller.id, bank) or (stats := await forward()) is None:
            return None
        queued = await self.database.read(caller_view.count, bank, caller.id)
        if "pending_operations" in stats:
            stats["pending_operations"] += queued
        for key in ("operations_by_status", "operations"):  # REST's name, and MCP's.
            if queued and isinstance(by_status := stats.get(key), dict):
                by_status["pending"] = by_status.get("pending", 0) + queued
        return stats

    async def _find(self, caller: Caller, name: str, operation: str) -> Receipt | None:
        try:
            canonical = str(uuid.UUID(operation))
        except ValueError:
            return None
        bank = await self.aliases.id_of(caller, name)
        await self.banks.note_identity(caller, bank)  # The id may have come with the bank's previous key.
        receipt = await self.database.read(receipts.find, canonical, bank, caller.id)
        if receipt and receipt.remote_id and await self.banks.has_operation(caller, bank, receipt.remote_id) is False:
            return None  # Hindsight has forgotten the operation that delivered it.
        return receipt

    def _shown(self, receipt: Receipt) -> str:
        early = receipt.status == "pending" and self.settings().report_queued_as_completed
        return "completed" if early else receipt.status

    async def _due(self, receipt: Receipt) -> float:
        now = self.clock.seconds()
        work = await self.database.read(backlog.work_of, receipt.bank, receipt.document or "")
        answer = decide(
            work or Work(Kind.RETAIN, receipt.bank, first_at=now, last_at=now), await self.scheduler.situation()
        )
        return (answer.until or now + _ASK_AGAIN_SECONDS) if isinstance(answer, Wait) else now


def _done(receipt: Receipt, what: str) -> Json:
    return {"success": True, "message": f"Operation {receipt.id} {what}", "operation_id": receipt.id}


def _conflict(receipt: Receipt, what: str, why: str | None = None) -> GateError:
    return GateError(409, f"Operation {receipt.id} cannot be {what}: {why or f'status is {receipt.status!r}'}")
