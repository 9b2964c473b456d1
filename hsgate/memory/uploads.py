"""Accepting a file upload: its bytes go to disk a chunk at a time, and then it is committed as any retain is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO

from hsgate.clock import Clock
from hsgate.core.callers import Caller
from hsgate.core.parsing import Retain
from hsgate.core.uploads import File, parse_upload
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.server_info import ServerInfo
from hsgate.memory.order import Order
from hsgate.memory.retains import Retains
from hsgate.store import files
from hsgate.store.database import Database


@dataclass(frozen=True, kw_only=True)
class Uploads:
    database: Database
    banks: Banks
    server: ServerInfo
    retains: Retains
    order: Order
    new_id: Callable[[], str]
    clock: Clock
    _arriving: set[str] = field(default_factory=set)

    async def accept(
        self, caller: Caller, name: str, options: str, sent: Sequence[tuple[File, IO[bytes]]], traceparent: str | None
    ) -> list[str] | None:
        """An operation id for each file, or None if Hindsight must judge the upload. It is then next in order."""
        if not self.server.release.uploads:
            return None
        now = self.clock.wall()
        upload = parse_upload(options, [file for file, _ in sent], now, self.new_id)
        if not isinstance(upload, Retain):
            await self.order.deliver(caller, name, upload)
            return None
        bank = await self.banks.ensure_bank(caller, name, create=False)
        self._arriving.update(upload.receipts)
        try:
            for write, (_, stream) in zip(upload.writes, sent, strict=True):
                number = 0
                while data := stream.read(files.CHUNK_BYTES):
                    await self.database.add(len(data), files.add, write.receipt, number, data)
                    number += 1
            await self.retains.commit(upload, caller, bank.id, now, traceparent)
        finally:
            self._arriving.difference_update(upload.receipts)
            self.database.note_garbage()
        return upload.receipts

    async def remove_unused(self) -> None:
        for chunk in await self.database.read(files.unused, list(self._arriving)):
            await self.database.write(files.remove, chunk)
