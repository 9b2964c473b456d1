"""Filing queued writes under their bank's own id.

A client may call a bank by an alias. The gate asks Hindsight for the id before it queues a write. If Hindsight is away,
the write is queued under the name that the client used, and is moved once that name has been looked up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hsgate.core import Component
from hsgate.hindsight.banks import Bank, Banks
from hsgate.hindsight.http import ReplyKind, Unavailable, UpstreamError
from hsgate.queue import rows
from hsgate.queue.model import Caller

_NEVER_A_BANK = (ReplyKind.FAILED, ReplyKind.FOREIGN)


@dataclass(kw_only=True, eq=False)
class Aliases(Component):
    """Turns a bank's name, which may be an alias, into the id under which the queue files the bank's writes.

    Requests ask it before they read the queue, and `Delivery` has it move writes that were filed under an alias.
    """

    banks: Banks
    _unchecked: set[str] = field(default_factory=set)
    """Names under which writes were queued without Hindsight being asked. Any may be an alias."""

    async def load(self) -> None:
        self._unchecked = set(self.database.writers)

    def note_unchecked(self, name: str) -> None:
        self._unchecked.add(name)

    async def id_of(self, caller: Caller, name: str) -> str:
        """The name under which the queue has the bank's writes."""
        if self._unchecked:
            bank = await self.banks.find(caller, name)  # A wrong key is refused here, and sets nothing off.
            names = {name, bank.id}
            aliases = await self.banks.aliases_of(caller, name) if self._unchecked - names else []
            await self._resolve_each(self._unchecked if aliases is None else [*names, *aliases])
        queued = self.database.has_writes(caller.id, name)
        return name if queued else (await self.banks.find(caller, name)).id

    async def resolve_all(self) -> None:
        """Look up each unchecked name, and make its bank. One that Hindsight will not answer for holds up no other."""
        await self._resolve_each(self._unchecked)

    async def _resolve_each(self, names: Iterable[str]) -> None:
        for name in [each for each in names if each in self._unchecked]:
            async with self.banks.lock(name):
                if name in self._unchecked:
                    await self._resolve_for_every_writer(name)

    async def resolve(self, caller: Caller, name: str) -> Bank:
        """Make the bank if need be, and move the caller's writes to its own id. `name` must be locked."""
        try:
            if (
                await self.database.read(rows.are_all_restored, name, caller.id)
                and await self.banks.created_at(caller, name) == ""
            ):
                return Bank(name)  # It has been deleted since the backup, and the drain will set the writes aside.
            bank = await self.banks.ensure_bank_now(caller, name)
        except UpstreamError:  # The drain will be refused too, and set them aside.
            return Bank(name)
        if bank.id != name and self.database.has_writes(caller.id, name):
            await self.database.write(rows.rename_bank, name, bank.id, caller.id)
        return bank

    async def _resolve_for_every_writer(self, name: str) -> None:
        try:
            for writer in list(self.database.writers.get(name, ())):
                if caller := await self.database.read(rows.credentials, name, writer):
                    await self.resolve(caller, name)
        except Unavailable as failure:
            if failure.reply is None or failure.reply.kind is ReplyKind.NO_BACKEND:
                raise
            if failure.reply.kind not in _NEVER_A_BANK:
                return
        self._unchecked.discard(name)
