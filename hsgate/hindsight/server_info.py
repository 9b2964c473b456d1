"""Hindsight's last good answer to `/version`. Clients turn features off when that route fails."""

import json
from contextlib import suppress

from hsgate.core.errors import StoreUnavailable
from hsgate.hindsight.client import Hindsight, Release
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.store import meta
from hsgate.store.database import Database
from hsgate.telemetry import logs

_TIMEOUT_SECONDS = 2  # Clients give up soon, and the last answer is nearly as good as a new one.


class ServerInfo:
    def __init__(self, hindsight: Hindsight, database: Database) -> None:
        self._hindsight = hindsight
        self._database = database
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

    def _note(self, reachable: bool, cause: str) -> None:
        if reachable != self.reachable:
            logs.info("hindsight_up") if reachable else logs.warn("hindsight_down", cause=cause)
        self.reachable = reachable
