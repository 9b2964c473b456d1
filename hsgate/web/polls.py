"""Polling and cancelling the operation ids that the gate gave out, of which Hindsight knows nothing."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.core.policy import Wait, Work
from hsgate.core.times import iso
from hsgate.drain.loop import Drain
from hsgate.hindsight.http import Reply
from hsgate.store import backlog, receipts
from hsgate.store.database import Database
from hsgate.store.receipts import Receipt
from hsgate.web.exchange import json_reply, query_of
from hsgate.web.inquiry import Inquiry
from hsgate.web.site import GateRequest

_SET_ASIDE = "hsgate could not deliver this write and has set it aside. Its operator can see why, and retry it."
_ASK_AGAIN_SECONDS = 60


@dataclass(frozen=True)
class Polls:
    database: Database
    inquiry: Inquiry
    drain: Drain
    settings: Callable[[], Settings]
    clock: IReactorTime

    async def status(self, request: GateRequest, caller: Caller) -> Reply:
        reply = await self.inquiry.ask(request, "operations", request.target.name, query=query_of(request))
        unknown = reply.absent or reply.json().get("status") == "not_found"
        found = await self._receipt(request, caller) if unknown else None
        if found is None:
            return reply
        receipt_id, bank, receipt = found
        hurried = receipt.status == "pending" and self.settings().report_queued_as_completed
        ended_at = receipt.created_at if hurried else receipt.ended_at
        return json_reply(
            {
                "operation_id": receipt_id,
                "id": receipt_id,
                "status": "completed" if hurried else receipt.status,
                "operation_type": "batch_retain",
                "task_type": "batch_retain",
                "created_at": iso(receipt.created_at),
                "updated_at": iso(ended_at or receipt.created_at),
                "completed_at": iso(ended_at) if ended_at else None,
                "error_message": _SET_ASIDE if receipt.status == "failed" else None,
                "retry_count": 0,
                "next_retry_at": None if ended_at else iso(await self._due(bank, receipt)),
                "result_metadata": {
                    "items_count": receipt.items_count,
                    "extraction_errors_count": receipt.extraction_errors,
                },
            }
        )

    async def cancel(self, request: GateRequest, caller: Caller) -> Reply:
        reply = await self.inquiry.ask(request, "operations", request.target.name)
        found = await self._receipt(request, caller) if reply.absent else None
        if found is None:
            return reply
        receipt_id, bank, receipt = found
        if await self.database.write(receipts.cancel, receipt_id, bank, caller.id, self.clock.seconds()):
            return json_reply(
                {"success": True, "message": f"Operation {receipt_id} cancelled", "operation_id": receipt_id}
            )
        pending = "it has been submitted, or has replaced or been replaced by another write"
        why = pending if receipt.status == "pending" else f"status is '{receipt.status}'"
        return json_reply({"detail": f"Operation {receipt_id} cannot be cancelled: {why}"}, 409)

    async def _receipt(self, request: GateRequest, caller: Caller) -> tuple[str, str, Receipt] | None:
        try:
            receipt_id = str(uuid.UUID(request.target.name))
        except ValueError:
            return None
        bank = await self.inquiry.bank_of(request, caller)
        receipt = await self.database.read(receipts.find, receipt_id, bank, caller.id)
        return (receipt_id, bank, receipt) if receipt else None

    async def _due(self, bank: str, receipt: Receipt) -> float:
        now = self.clock.seconds()
        work = await self.database.read(backlog.work_of, bank, receipt.document) if receipt.document else None
        answer = self.drain.prospects(work or Work(bank, "", first_at=now, last_at=now))
        return (answer.until or now + _ASK_AGAIN_SECONDS) if isinstance(answer, Wait) else now
