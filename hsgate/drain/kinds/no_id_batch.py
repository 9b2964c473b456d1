"""Items with no document id, as queue format 1 kept them.

Hindsight names their documents, and only its record of the operation has the names.
"""

from hsgate.core.outcome import Outcome, Report, Status
from hsgate.core.writes import Operation, Run
from hsgate.drain.kinds.retain import RetainKind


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
