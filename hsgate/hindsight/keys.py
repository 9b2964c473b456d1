"""Whether Hindsight needs a key, and which keys it has accepted. That decides who is acknowledged while it is down."""

from collections.abc import Iterable
from contextlib import suppress
from sqlite3 import Connection

from twisted.internet.defer import Deferred

from hsgate.errors import StoreUnavailable
from hsgate.hindsight.http import ReplyKind
from hsgate.queue import meta
from hsgate.queue.database import Database
from hsgate.queue.model import ANYONE, Caller

_MOST_IN_MEMORY = 10_000


class Keys:
    """Knows which keys Hindsight has accepted.

    `Banks` asks it whether a retain may be acknowledged while Hindsight is down.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._accepted: set[str] = set()
        self._seen: dict[str, Caller] = {}
        self.needed: bool | None = None
        """Whether Hindsight needs a key. None until it has first answered."""

    async def load(self) -> None:
        self.needed = await self._database.read(meta.get, "needs_key")
        self._accepted = await self._database.read(load)

    def accepts(self, caller: Caller) -> bool:
        """Whether Hindsight accepts the caller's key, as far as the gate knows."""
        return not self.needed or caller.id in self._accepted

    def caller_with(self, headers: Iterable[tuple[str, str]], *, has_identity_headers: bool) -> Caller:
        """The caller that sends those credentials. All are the same caller where Hindsight tells none apart."""
        caller = Caller.of(headers)
        return caller if has_identity_headers or self.needed is not False else Caller(ANYONE, caller.headers)

    def credentials(self, caller_id: str) -> Caller | None:
        """The credentials of a caller that has been seen since the start. They are kept in memory alone."""
        return self._seen.get(caller_id)

    def note(self, caller: Caller, kind: ReplyKind) -> None:
        """Learn from Hindsight's answer to a request inside a bank."""
        if kind is ReplyKind.BAD_KEY:
            self._seen.pop(caller.id, None)
            self.set_needed(True)
            self._set_accepted(caller, False)
        elif kind is ReplyKind.OK:
            if caller.id not in self._seen and len(self._seen) >= _MOST_IN_MEMORY:
                del self._seen[next(iter(self._seen))]
            self._seen[caller.id] = caller
            if self.needed:  # A server with no keys accepts anything, which says nothing of the day when it has some.
                self._set_accepted(caller, True)

    def set_needed(self, needed: bool | None) -> None:
        if needed != self.needed:
            self.needed = needed
            self._save(self._database.write(meta.put, "needs_key", needed))

    def _set_accepted(self, caller: Caller, accepted: bool) -> None:
        if accepted != (caller.id in self._accepted):
            self._accepted ^= {caller.id}
            self._save(self._database.write(put, caller.id, accepted))

    def _save(self, writing: Deferred[None]) -> None:
        """Let a write finish unawaited. Transactions run in order, so it comes before any retain that needs it."""

        async def wait() -> None:
            with suppress(StoreUnavailable):
                await writing

        Deferred.fromCoroutine(wait())


def load(db: Connection) -> set[str]:
    return {row[0] for row in db.execute("SELECT caller FROM accepted_keys")}


def put(db: Connection, caller: str, accepted: bool) -> None:
    change = (
        "INSERT OR IGNORE INTO accepted_keys VALUES (?)" if accepted else "DELETE FROM accepted_keys WHERE caller = ?"
    )
    db.execute(change, (caller,))
