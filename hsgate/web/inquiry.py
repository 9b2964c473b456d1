"""What the queue-aware routes share: finding the caller's bank, and putting its request to Hindsight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, path_of
from hsgate.hindsight.http import Reply
from hsgate.store.database import Database
from hsgate.web.exchange import headers_to_ask_with
from hsgate.web.site import GateRequest

_LONGEST_READ = 120  # The drain may be waiting for the bank meanwhile.


@dataclass(frozen=True)
class Inquiry:
    """Hindsight is the judge of access: nothing queued is shown or removed until it has accepted the request."""

    database: Database
    banks: Banks
    hindsight: Hindsight
    settings: Callable[[], Settings]

    async def bank_of(self, request: GateRequest, caller: Caller) -> str:
        name = request.target.bank
        if name in self.database.banks_with_writes.get(caller.id, ()):
            return name
        return await self.banks.resolve(caller, name)

    async def occupied_bank(self, request: GateRequest, caller: Caller) -> str | None:
        """The request's bank, if the caller has writes queued in it. This does not read the database."""
        if caller.id not in self.database.banks_with_writes:
            return None
        bank = await self.bank_of(request, caller)
        return bank if bank in self.database.banks_with_writes.get(caller.id, ()) else None

    async def ask(
        self, request: GateRequest, *rest: str, query: Sequence[tuple[str, str]] = (), body: bytes | None = None
    ) -> Reply:
        """The client's request, with its headers, for a path inside its bank."""
        method, timeout = request.method.decode(), self.settings().proxy_timeout_seconds
        path = path_of(request.target.bank, *rest, query=query)
        timeout = min(timeout, _LONGEST_READ) if method == "GET" else timeout
        return await self.hindsight.call(method, path, headers_to_ask_with(request), body, timeout)
