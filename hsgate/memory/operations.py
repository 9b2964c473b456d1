"""The operation ids that the gate gave out, of which Hindsight knows nothing."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.core.errors import Refusal
from hsgate.core.policy import Wait, Work, decide
from hsgate.core.times import iso
from hsgate.core.writes import Json, Kind
from hsgate.drain.loop import Drain
from hsgate.hindsight.banks import Banks
from hsgate.memory import Forward
from hsgate.store import backlog, caller_view, receipts
from hsgate.store.database import Database
from hsgate.store.receipts import Receipt

_SET_ASIDE = "hsgate could not deliver this write and has set it aside. Its operator can see why, and retry it."
_ASK_AGAIN_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Operations:
    """`poll` and `cancel` give None for an id that is not the gate's."""

    database: Database
    banks: Banks
    drain: Drain
    settings: Callable[[], Settings]
    clock: IReactorTime

    async def poll(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        known = await forward()
        if (known and known.get("status") != "not_found") or not (receipt := await self._find(caller, name, operation)):
            return None
        early = receipt.status == "pending" and self.settings().report_queued_as_completed
        ended_at = receipt.created_at if early else receipt.ended_at
        return {
            "operation_id": receipt.id,
            "id": receipt.id,
            "status": "completed" if early else receipt.status,
            "operation_type": "batch_retain",
            "task_type": "batch_retain",
            "created_at": iso(receipt.created_at),
            "updated_at": iso(ended_at or receipt.created_at),
            "completed_at": iso(ended_at) if ended_at else None,
            "error_message": _SET_ASIDE if receipt.status == "failed" else None,
            "retry_count": 0,
            "next_retry_at": None if ended_at else iso(await self._due(receipt)),
            "result_metadata": {
                "items_count": receipt.items_count,
                "extraction_errors_count": receipt.extraction_errors,
            },
        }

    async def cancel(self, caller: Caller, name: str, operation: str, forward: Forward) -> Json | None:
        if await forward() is not None or not (receipt := await self._find(caller, name, operation)):
            return None
        if await self.database.write(receipts.cancel, receipt.id, receipt.bank, caller.id, self.clock.seconds()):
            return {"success": True, "message": f"Operation {receipt.id} cancelled", "operation_id": receipt.id}
        pending = "it has been submitted, or has replaced or been replaced by another write"
        why = pending if receipt.status == "pending" else f"status is '{receipt.status}'"
        raise Refusal(409, f"Operation {receipt.id} cannot be cancelled: {why}")

    async def stats(self, caller: Caller, bank: str, forward: Forward) -> Json | None:
        """The bank's statistics, with its queued writes among the pending operations."""
        if (stats := await forward()) is None:
            return None
        queued = await self.database.read(caller_view.count, bank, caller.id)
        stats["pending_operations"] = stats.get("pending_operations", 0) + queued
        if queued and isinstance(by_status := stats.get("operations_by_status"), dict):
            by_status["pending"] = by_status.get("pending", 0) + queued
        return stats

    async def _find(self, caller: Caller, name: str, operation: str) -> Receipt | None:
        try:
            canonical = str(uuid.UUID(operation))
        except ValueError:
            return None
        return await self.database.read(receipts.find, canonical, await self.banks.id_of(caller, name), caller.id)

    async def _due(self, receipt: Receipt) -> float:
        now = self.clock.seconds()
        work = await self.database.read(backlog.work_of, receipt.bank, receipt.document or "")
        answer = decide(
            work or Work(Kind.RETAIN, receipt.bank, first_at=now, last_at=now), await self.drain.situation()
        )
        return (answer.until or now + _ASK_AGAIN_SECONDS) if isinstance(answer, Wait) else now
