"""Whether Hindsight answers at its address and needs a key, and its last good answer to `/version`.

Clients turn features off when that route fails.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from urllib.parse import quote, unquote, urlsplit

from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.internet.task import deferLater

from hsgate.errors import StoreUnavailable
from hsgate.hindsight import probe
from hsgate.hindsight.capabilities import Release
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import LOOP_DETECTED, Reply, Unavailable
from hsgate.hindsight.probe import is_healthy, started_at
from hsgate.queue import meta, rows
from hsgate.queue.database import Database
from hsgate.queue.model import ANYONE
from hsgate.telemetry import logs

_CHECKS_BETWEEN_REFUSALS = 20
_MOST_BASE_PATHS = 8
_HEALTH_SECONDS, _HEALTH_TIMEOUT_SECONDS, _WAIT_FOR_HEALTH = 3, 10, 1
_START_REMEMBERED_SECONDS = 10
_TIMEOUT_SECONDS = 2  # Clients give up soon, and the last answer is nearly as good as a new one.


class ServerInfo:
    def __init__(self, hindsight: Hindsight, database: Database, *, one_caller: bool) -> None:
        """`one_caller` says that no identity header tells callers apart."""
        self._hindsight = hindsight
        self._database = database
        self._one_caller = one_caller
        self._base_paths = {"", unquote(urlsplit(hindsight.base_url).path)}
        self._checks = 0
        self._started_at = self._started_asked = -inf
        self.last_good: bytes | None = None
        self.release = Release()
        self.wrong_server: str | None = None
        """Why what answers at Hindsight's address is taken for something else."""
        self.healthy = True
        self._answers: bool | None = None
        self._health_asked = -inf

    @property
    def reachable(self) -> bool | None:
        return False if self.wrong_server else self._answers

    async def load(self) -> None:
        self._base_paths.update(await self._database.read(meta.get, "base_paths", []))
        if text := await self._database.read(meta.get, "version"):
            self.last_good, self.release = text.encode(), Release.of(json.loads(text))
        # At the first start. A request that came before the answer would be taken for a caller of its own.
        await self.needs_key()

    async def ask(self, path: str = "/version", headers: Sequence[tuple[str, str]] = ()) -> Reply:
        try:
            reply = await self._hindsight.call(
                "GET", path, headers, timeout=_TIMEOUT_SECONDS if self.last_good else None
            )
        except Unavailable as failure:
            self.wrong_server = None
            self._note(False, failure.cause)
            raise
        self._note(reply.status < 500, f"HTTP {reply.status}")
        if reply.ok and reply.body != self.last_good and "api_version" in reply.json():
            self.last_good, self.release = reply.body, Release.of(reply.json())
            with suppress(StoreUnavailable):
                await self._database.write(meta.put, "version", reply.body.decode())
        return reply

    async def refresh_health(self) -> None:
        """`/version` answers even when Hindsight's database is down. This waits only briefly for `/health`."""
        clock = self._hindsight.clock
        if clock.seconds() >= self._health_asked + _HEALTH_SECONDS:
            self._health_asked = clock.seconds()
            pause: Deferred[None] = deferLater(clock, _WAIT_FOR_HEALTH)
            Deferred.fromCoroutine(self._ask_health()).addBoth(lambda _: pause.cancel())
            with suppress(CancelledError):
                await pause

    async def _ask_health(self) -> None:
        try:
            reply = await self._hindsight.call("GET", "/health", timeout=_HEALTH_TIMEOUT_SECONDS)
        except Unavailable as failure:
            self.healthy = not failure.timed_out
            if not failure.timed_out:
                self._note(False, failure.cause)
        else:
            self.healthy = is_healthy(reply)
            self._note(reply.status < 500 or not self.healthy, f"HTTP {reply.status}")
            if self.wrong_server:
                with suppress(Unavailable, StoreUnavailable):
                    await self._try_without_a_key()

    async def has_restarted_since(self, moment: float | None) -> bool:
        """`moment` is by Hindsight's clock. False where its metrics do not say."""
        now = self._hindsight.clock.seconds()
        if moment is None:
            return False
        if now >= self._started_asked + _START_REMEMBERED_SECONDS:
            self._started_asked = now
            with suppress(Unavailable):
                metrics = await self._hindsight.call("GET", "/metrics", timeout=_TIMEOUT_SECONDS)
                self._started_at = started_at(metrics) or self._started_at
        return moment < self._started_at

    def is_base_path(self, prefix: str) -> bool:
        return prefix in self._base_paths

    async def try_base_path(self, prefix: str) -> bool:
        """With `HINDSIGHT_API_BASE_PATH`, Hindsight answers both with that path and without it."""
        if not re.fullmatch(r"(/[\w-][\w.-]*){1,8}", prefix) or len(self._base_paths) > _MOST_BASE_PATHS:
            return False
        version = await self._hindsight.call("GET", f"{quote(prefix)}/version")
        if "api_version" not in version.json():
            return False
        reply = await self._hindsight.call("GET", quote(prefix) + probe.NO_SUCH_OPERATION)
        if await probe.wrong_server(reply, lambda: succeed(version)):
            return False
        self._base_paths.add(prefix)
        await self._database.write(meta.put, "base_paths", sorted(self._base_paths))
        return True

    async def check(self) -> bool:
        was_reachable = self.reachable
        if (status := (await self.ask()).status) >= 500 and status != LOOP_DETECTED:
            self.wrong_server = None
            return False
        # Where keys are needed each try is a 401, which a firewall may count, so it is made seldom.
        self._checks += 1
        if not (self._hindsight.keys.needed and was_reachable and self._checks % _CHECKS_BETWEEN_REFUSALS):
            await self._try_without_a_key()
        return bool(self.reachable)

    async def needs_key(self) -> bool:
        if self._hindsight.keys.needed is None:
            with suppress(Unavailable):
                await self._try_without_a_key()
        return bool(self._hindsight.keys.needed)

    async def _try_without_a_key(self) -> None:
        """And with a made-up one: a server that takes no key but refuses a wrong one still tells callers apart."""
        keys = self._hindsight.keys
        for headers in ([], [("authorization", "Bearer hsgate-asks-whether-keys-are-checked")]):
            reply = await self._hindsight.call("GET", probe.NO_SUCH_OPERATION, headers, timeout=_TIMEOUT_SECONDS)
            if await self._is_wrong_server(reply):
                return
            if not reply.allowed:
                keys.set_needed(reply.status in (401, 403) or keys.needed)
                return
        if self._one_caller and (keys.needed is not False or set(self._database.banks_with_writes) - {ANYONE}):
            await self._database.write(rows.merge_callers)
        keys.set_needed(False)

    async def _is_wrong_server(self, reply: Reply) -> bool:
        cause = await probe.wrong_server(reply, self.ask)
        if cause != self.wrong_server:
            logs.warn("not_hindsight", cause=cause) if cause else logs.info("hindsight_up")
        self.wrong_server = cause
        return bool(cause)

    def _note(self, answers: bool, cause: str) -> None:
        if answers != self._answers and not self.wrong_server:
            logs.info("hindsight_up") if answers else logs.warn("hindsight_down", cause=cause)
        self._answers = answers
