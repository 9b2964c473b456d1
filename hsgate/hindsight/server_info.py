"""Whether Hindsight answers and needs a key, and its last good answer to `/version`.

Clients turn features off when that route fails.
"""

import json
import uuid
from contextlib import suppress

from hsgate.core.errors import StoreUnavailable
from hsgate.hindsight.client import Hindsight, Release, path_of
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.store import meta
from hsgate.store.database import Database
from hsgate.telemetry import logs

_CHECKS_BETWEEN_REFUSALS = 20
_TIMEOUT_SECONDS = 2  # Clients give up soon, and the last answer is nearly as good as a new one.


class ServerInfo:
    def __init__(self, hindsight: Hindsight, database: Database) -> None:
        self._hindsight = hindsight
        self._database = database
        self._checks = 0
        self.last_good: bytes | None = None
        self.release = Release()
        self.reachable: bool | None = None

    async def load(self) -> None:
        if text := await self._database.read(meta.get, "version"):
            self.last_good, self.release = text.encode(), Release.of(json.loads(text))

    async def ask(self, headers: list[tuple[str, str]] | None = None) -> Reply:
        try:
            reply = await self._hindsight.call(
                "GET", "/version", headers or (), timeout=_TIMEOUT_SECONDS if self.last_good else None
            )
        except Unavailable as failure:
            self._note(False, failure.cause)
            raise
        self._note(reply.status < 500, f"HTTP {reply.status}")
        if reply.ok and reply.body != self.last_good and reply.json():
            self.last_good, self.release = reply.body, Release.of(reply.json())
            with suppress(StoreUnavailable):
                await self._database.write(meta.put, "version", reply.body.decode())
        return reply

    async def check(self) -> bool:
        was_reachable = self.reachable
        if not (await self.ask()).ok:
            return False
        # Where keys are needed each try is a 401, which a firewall may count, so it is made seldom.
        self._checks += 1
        if not (self._hindsight.keys.needed and was_reachable and self._checks % _CHECKS_BETWEEN_REFUSALS):
            await self._try_without_a_key()
        return True

    async def needs_key(self) -> bool:
        if self._hindsight.keys.needed is None:
            with suppress(Unavailable):
                await self._try_without_a_key()
        return bool(self._hindsight.keys.needed)

    async def _try_without_a_key(self) -> None:
        path = path_of("hsgate", "operations", str(uuid.UUID(int=0)))
        reply = await self._hindsight.call("GET", path, timeout=_TIMEOUT_SECONDS)
        if reply.allowed or reply.status in (401, 403):
            self._hindsight.keys.set_needed(not reply.allowed)

    def _note(self, reachable: bool, cause: str) -> None:
        if reachable != self.reachable:
            logs.info("hindsight_up") if reachable else logs.warn("hindsight_down", cause=cause)
        self.reachable = reachable
