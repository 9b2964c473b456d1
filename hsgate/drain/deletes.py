"""Deleting again what an operation stores after its caller has deleted the document."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hsgate.clock import Clock
from hsgate.drain import operations
from hsgate.drain.transports import RetainKind
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.database import Database
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Caller, Kind, Operation, Run


def _shows_no_end(operation: Operation, report: Report) -> bool:
    """Then a run's text, which is being deleted, is the only sign that will ever come of its having landed."""
    return report.status in (Status.MISSING, Status.STOPPING) or operation.state is OperationState.ABANDONED


@dataclass(kw_only=True)
class Revocations:
    database: Database
    hindsight: Hindsight
    banks: Banks
    kinds: Mapping[Kind, RetainKind]
    clock: Clock
    enforced: int = 0
    """Changes whenever a document is deleted again, so that a reader can tell whether it may have seen one."""

    async def delete_again(self, operation: Operation, run: Run, report: Report) -> bool:
        """Only what the run itself stored. The bank must be locked. Returns whether there was anything."""
        stored = await self.kinds[operation.kind].own_documents(operation, run, report)
        for name in stored:
            self.enforced += 1  # Before too, in case the reply is lost.
            await self.hindsight.delete_document(operation.caller, run.bank, name)
            self.enforced += 1
        return bool(stored)

    async def enforce(self, bank: str) -> None:
        """Do now what the drain would do at its next poll."""
        if bank not in self.database.banks_with_revoked:
            return
        async with self.banks.lock(bank):
            for operation in await self.database.read(operations.in_bank, bank):
                if revoked := [run for run in operation.runs if run.revoked]:
                    with suppress(KeyRefused):  # It is the drain's to deal with, and no fault of this reader's.
                        report = await self.kinds[operation.kind].poll(operation)
                        landed = [run for run in revoked if await self.delete_again(operation, run, report)]
                        if landed and _shows_no_end(operation, report):
                            await self.database.write(operations.withdraw, landed, self.clock.wall())

    async def ended_operations(self, caller: Caller, bank: str) -> list[str]:
        """The caller's operations in the bank that can store nothing more."""
        ended = []
        for operation in await self.database.read(operations.in_bank, bank):
            if operation.caller == caller and operation.state is not OperationState.PREPARED:
                with suppress(KeyRefused):
                    kind = self.kinds[operation.kind]
                    ended += [operation.id] if kind.is_over(await kind.poll(operation)) else []
        return ended

    async def discard(self, ended: Sequence[str]) -> None:
        for name in ended:
            if operation := await self.database.read(operations.load, name):
                revoked = [run for run in operation.runs if run.revoked]
                await self.database.write(operations.withdraw, revoked, self.clock.wall())
