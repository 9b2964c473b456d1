"""What the gate remembers, briefly, of each caller's banks: that they exist, their own ids, and their settings."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from urllib.parse import urlencode

from hsgate.core import Component
from hsgate.errors import GateError, StoreUnavailable
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.bank_settings import UNREADABLE, BankSettings, changes_protections
from hsgate.hindsight.client import Hindsight, KeyRefused, path_of
from hsgate.hindsight.http import Reply, ReplyKind, Unavailable, UpstreamError
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.reports import Status
from hsgate.locks import Locks
from hsgate.queue import tenants
from hsgate.queue.model import ANYONE, Caller, Json

FRESH_SECONDS = 30  # Also how long a revoked key may go on being acknowledged.
_TIMEOUT_SECONDS = 2  # A client is waiting for its acknowledgement.
_TIMEOUT_FOR_A_NEW_KEY = 10  # With no answer, that client gets no acknowledgement at all.
_MOST_REMEMBERED = 50_000


@dataclass(frozen=True, slots=True)
class Bank:
    id: str
    """The bank's own id, even if it was called by an alias."""
    settings: BankSettings = UNREADABLE
    fresh_until: float = -inf
    checked: bool = False
    """Whether Hindsight has given this id. Otherwise it is the name that the client used, and may be an alias."""
    protections: str | None = None
    """Its protections as a write keeps them, or None if they are not known."""


@dataclass(kw_only=True, eq=False)
class Banks(Component):
    """A short-lived cache of each caller's banks, with their ids and settings. Retains, overlays and the drain ask it.

    It also has the lock that keeps the drain and a client from changing one bank at the same time.
    """

    hindsight: Hindsight
    keys: Keys
    backoff: Backoff

    def __post_init__(self) -> None:
        super().__post_init__()
        self._known: dict[tuple[str, str], Bank] = {}
        self._created: dict[tuple[str, str], tuple[float, str | None]] = {}
        self._asking = Locks(self.clock)
        self.lock = Locks(self.clock)
        """A lock for each bank's id. It keeps the drain and a client from changing that bank at the same time."""

    def forget(self, name: str | None, accepted_updates: Json | None = None) -> None:
        """Mark what is cached of the named bank as old, or of every bank if `name` is None.

        `accepted_updates` are changes to the bank's settings that Hindsight has just accepted. They are applied to the
        cached settings, which a retain uses if Hindsight cannot be asked.
        """
        self._created.clear()
        ids = {name} | {bank.id for (_, alias), bank in self._known.items() if alias == name}
        for key, bank in self._known.items():
            if bank.id in ids and accepted_updates and bank.protections is not None:
                settings = bank.settings.updated(accepted_updates)
                bank = replace(bank, settings=settings, protections=settings.protections.as_text())
            if name is None or bank.id in ids:
                self._known[key] = replace(bank, fresh_until=-inf)

    async def ensure_bank(self, caller: Caller, name: str, *, create: bool = True) -> Bank:
        """The bank for a retain, made if need be. If Hindsight does not answer, what is remembered will do."""
        key = (caller.id, name)
        if key not in self._asking and (bank := self._fresh(caller, name)):
            return bank
        async with self._asking(key):
            accepted = self.keys.accepts(caller)
            if not self._fresh(caller, name) and (not accepted or self._may_ask()):
                try:
                    timeout = _TIMEOUT_SECONDS if accepted else _TIMEOUT_FOR_A_NEW_KEY
                    return await self._ask(caller, name, timeout, create=create)
                except Unavailable as failure:
                    self._note_unanswered(failure)
            if not self.keys.accepts(caller):
                raise GateError(503, "Hindsight does not answer, and has not accepted this key before.", 30)
            return self._known.get(key) or Bank(name)

    async def ensure_bank_now(self, caller: Caller, name: str) -> Bank:
        """The bank for the drain, made if need be. It fails if Hindsight does not answer."""
        return self._fresh(caller, name) or await self._ask(caller, name, None)

    async def find(self, caller: Caller, name: str) -> Bank:
        """The bank's id and settings. It makes no bank."""
        if bank := self._fresh(caller, name):
            return bank
        reply = await self._call(caller, "GET", path_of(name, "config"), None)
        if reply.ok:
            return self._remember(caller, name, reply, BankSettings.of(reply.json()))
        if reply.kind is ReplyKind.FORBIDDEN:  # A key may be allowed to retain, yet not to read the settings.
            aliases = await self._call(caller, "GET", path_of(name, "aliases"), None, optional=True)
            return self._remember(caller, name, aliases, UNREADABLE)
        return Bank(name, BankSettings())

    async def aliases_of(self, caller: Caller, name: str) -> list[str] | None:
        """The bank's other names, or None if the key may not read them."""
        reply = await self._call(caller, "GET", path_of(name, "aliases"), None, optional=True)
        if reply.kind is ReplyKind.FORBIDDEN:
            return None
        return [each["alias"] for each in reply.json().get("aliases", ())] if reply.ok else []

    async def refresh(self, caller: Caller, name: str) -> None:
        """Read the bank's settings again if they are old, and if Hindsight answers soon."""
        if not self._fresh(caller, name) and self._may_ask():
            try:
                if (
                    reply := await self.hindsight.call_as(
                        caller, "GET", path_of(name, "config"), None, _TIMEOUT_SECONDS
                    )
                ).ok:
                    self._remember(caller, name, reply, BankSettings.of(reply.json()))
            except Unavailable as failure:
                self._note_unanswered(failure)

    def last_protections(self, caller_id: str, name: str) -> str | None:
        return self._known.get((caller_id, name), Bank(name)).protections

    def last_seen(self, caller: Caller, name: str) -> BankSettings:
        return self._known.get((caller.id, name), Bank(name)).settings

    async def would_change_protections(self, caller: Caller, name: str, updates: Json) -> bool:
        """Whether the updates change the bank's present protections. True if the key may not read them."""
        reply = await self._call(caller, "GET", path_of(name, "config"), None)
        return reply.kind is ReplyKind.FORBIDDEN or changes_protections(reply.json(), updates)

    async def created_at(self, caller: Caller, bank: str, timeout: float | None = None) -> str | None:
        """When the caller's bank was made: empty if there is no such bank, and None if Hindsight does not say."""
        fresh_until, created = self._created.get((caller.id, bank), (-inf, None))
        if self.clock.seconds() < fresh_until:
            return created
        path = f"/v1/default/banks?{urlencode({'q': bank})}"
        page = (await self.hindsight.call_as(caller, "GET", path, timeout=timeout)).json()
        whole = "banks" in page and page.get("total", 0) <= len(page["banks"])
        found = (each["created_at"] for each in page.get("banks", ()) if each["bank_id"] == bank)
        if created := next(found, "" if whole else None):
            with suppress(StoreUnavailable):
                await self.database.write(tenants.note, bank, caller.id, created)
                self._created[caller.id, bank] = (self.clock.seconds() + FRESH_SECONDS, created)
        return created

    async def note_identity(
        self, caller: Caller, bank: str, timeout: float | None = None, *, is_new: bool = False
    ) -> None:
        """Record when the caller's bank was made, by which `queue/tenants.py` tells two banks of one name apart."""
        if caller.id != ANYONE and (is_new or not await self.database.read(tenants.created_at, bank, caller.id)):
            self._created.pop((caller.id, bank), None)
            await self.created_at(caller, bank, timeout)

    async def is_shared(self, caller: Caller, other: str, writer: Caller | None, bank: str) -> bool | None:
        """Whether `caller` and the caller with the id `other` mean the same bank. None if that is not known.

        `writer` has the other caller's credentials, if the queue still holds them.
        """
        theirs = await self.created_at(writer, bank) if writer else None
        if theirs is None:
            theirs = await self.database.read(tenants.created_at, bank, other)
        if not theirs:
            return None
        mine = await self.created_at(caller, bank)
        mine = mine or await self.database.read(tenants.created_at, bank, caller.id) or mine
        return None if mine is None else mine == theirs

    async def refuses_key(self, caller: Caller, bank: str) -> bool:
        """Whether Hindsight, asked now, no longer knows the caller's key."""
        return (await self.hindsight.call_as(caller, "GET", path_of(bank, "config"))).kind is ReplyKind.BAD_KEY

    async def has_operation(self, caller: Caller, bank: str, operation: str) -> bool | None:
        """Whether Hindsight has the operation, or None if it does not say soon enough for a waiting retain."""
        if not self._may_ask():
            return None
        try:
            report = await self.hindsight.operation(caller, bank, operation, _TIMEOUT_SECONDS)
        except Unavailable as failure:
            self._note_unanswered(failure)
            return None
        except KeyRefused:
            return None
        return report.status is not Status.MISSING

    def _fresh(self, caller: Caller, name: str) -> Bank | None:
        bank = self._known.get((caller.id, name))
        return bank if bank and self.clock.seconds() < bank.fresh_until and self.keys.accepts(caller) else None

    def _may_ask(self) -> bool:
        return self.backoff.allows_questions(self.clock.seconds())

    def _note_unanswered(self, failure: Unavailable) -> None:
        self.backoff.note_unanswered_question(self.clock.seconds(), timed_out=failure.timed_out)

    async def _ask(self, caller: Caller, name: str, timeout: float | None, *, create: bool = True) -> Bank:
        config = await self._call(caller, "GET", path_of(name, "config"), timeout)
        if not create and config.absent and "not found" in str(config.json()["detail"]):
            raise UpstreamError(config)
        named, is_new = config, config.absent
        if not (config.ok and self._known.get((caller.id, name), Bank(name)).checked):
            if config.ok:  # If the next call gets no answer, a write still keeps the protections that were just read.
                seen = BankSettings.of(config.json())
                self._known[caller.id, name] = Bank(name, seen, protections=seen.protections.as_text())
            named = await self._call(caller, "PUT", path_of(name), timeout, b"{}")  # It leaves a bank that exists.
            # A key may be allowed to retain, yet not to manage the bank.
            if named.kind not in (ReplyKind.OK, ReplyKind.FORBIDDEN):
                raise Unavailable(f"HTTP {named.status}", reply=named)
            if config.absent:
                config = await self._call(caller, "GET", path_of(name, "config"), timeout)
        # Before 1.0, the route can be switched off. Banks then have no settings of their own.
        settings = BankSettings.of(config.json()) if config.allowed else UNREADABLE
        bank = self._remember(caller, name, config if config.ok else named, settings)
        with suppress(Unavailable):
            await self.note_identity(caller, bank.id, timeout, is_new=is_new)
        return bank

    async def _call(
        self,
        caller: Caller,
        method: str,
        path: str,
        timeout: float | None,
        body: bytes | None = None,
        *,
        optional: bool = False,
    ) -> Reply:
        """Ask about a bank, and raise unless Hindsight answers. An `optional` route is one that older releases lack."""
        reply = await self.hindsight.call_as(caller, method, path, body, timeout)
        if reply.kind in (ReplyKind.REJECTED, ReplyKind.BAD_KEY):
            raise UpstreamError(reply)
        if not (reply.allowed or reply.refuses_key or (optional and reply.kind is ReplyKind.FOREIGN)):
            raise Unavailable(f"HTTP {reply.status}", reply=reply, retry_after=reply.retry_after(self.clock.wall()))
        if reply.kind is ReplyKind.FORBIDDEN:
            self.keys.note(caller, ReplyKind.OK)
        return reply

    def _remember(self, caller: Caller, name: str, reply: Reply, settings: BankSettings) -> Bank:
        protections = None if settings is UNREADABLE else settings.protections.as_text()
        fresh_until = self.clock.seconds() + FRESH_SECONDS
        bank = Bank(str(reply.json().get("bank_id", name)), settings, fresh_until, True, protections)
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[caller.id, name] = self._known[caller.id, bank.id] = bank
        return bank
