"""The rule of order: which queued writes must be delivered before a request may go to Hindsight.

An overlay covers a caller's own writes. Another key's cannot be shown or changed, yet may be to the
same bank, so they are delivered first. So are all writes that a request with no overlay touches.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hsgate.core.callers import Caller
from hsgate.core.writes import Scope
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Refused
from hsgate.memory.deliver_first import DeliverFirst
from hsgate.store import caller_view
from hsgate.store.database import Database


@dataclass(frozen=True, kw_only=True)
class Order:
    database: Database
    banks: Banks
    hindsight: Hindsight
    deliver_first: DeliverFirst

    @property
    def anything_queued(self) -> bool:
        return bool(self.database.banks_with_writes)

    async def overlaid(self, caller: Caller, name: str, document: str | None = None) -> str | None:
        """Deliver other keys' writes. Returns the bank's id if the caller has writes of its own there to overlay."""
        if not self.anything_queued:
            return None
        scope = Scope(await self.banks.id_of(caller, name), document)
        await self._deliver(caller, scope, own=False)
        if scope.bank not in self.database.banks_with_writes.get(caller.id, ()):
            return None
        return scope.bank if await self.database.read(caller_view.holds, scope, caller.id) else None

    async def deliver(self, caller: Caller, name: str, documents: Sequence[str] | None = None) -> None:
        """To some documents, or to the whole bank."""
        if self.anything_queued:
            bank = await self.banks.id_of(caller, name)
            for scope in [Scope(bank)] if documents is None else [Scope(bank, document) for document in documents]:
                await self._deliver(caller, scope, own=True)

    async def deliver_for_fact(self, caller: Caller, name: str, fact: str) -> None:
        if self.anything_queued and (document := await self.hindsight.document_of_fact(caller, name, fact)):
            await self.deliver(caller, name, [document])

    async def deliver_all(self, name: str | None, document: str | None) -> None:
        """For a request about which the gate cannot ask Hindsight: every write that it may touch."""
        await self.banks.resolve_queued()
        for caller_id, banks in [(who, set(banks)) for who, banks in self.database.banks_with_writes.items()]:
            for bank in banks if name is None else banks & await self._meanings(name, caller_id, banks):
                await self.deliver_first.deliver(Scope(bank, document), [caller_id])

    async def _meanings(self, name: str, caller_id: str, banks: set[str]) -> set[str]:
        """It may be an alias, which a caller that has queued writes can look up."""
        for bank in banks:
            if writer := await self.database.read(caller_view.credentials, bank, caller_id):
                with suppress(Refused):
                    return {name, (await self.banks.find(writer, name)).id}
        return {name}

    async def _deliver(self, caller: Caller, scope: Scope, *, own: bool) -> None:
        callers = [caller.id] if own else []
        for other in self.database.writers.get(scope.bank or "", set()) - {caller.id}:
            if await self.database.read(caller_view.holds, scope, other) and await self._may_share(
                caller, other, scope
            ):
                callers.append(other)
        if callers:
            await self.deliver_first.deliver(scope, callers)

    async def _may_share(self, caller: Caller, other: str, scope: Scope) -> bool:
        """Two keys may be two tenants, each with a bank of that name. Those were made at different times."""
        assert scope.bank
        await self.banks.find(caller, scope.bank)  # A wrong key is refused here, and sets nothing off.
        writer = await self.database.read(caller_view.credentials, scope.bank, other)
        theirs = writer and await self.banks.created_at(writer, scope.bank)
        return not theirs or await self.banks.created_at(caller, scope.bank) in (None, theirs)
