"""What Hindsight says about itself, at `/version`, `/health` and `/metrics`."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.capabilities import Release
from hsgate.hindsight.client import path_of
from hsgate.hindsight.http import LOOP_DETECTED, VIA, HttpClient, Reply, Unavailable
from hsgate.queue.model import Json

NO_SUCH_OPERATION = path_of("hsgate", "operations", "00000000-0000-0000-0000-000000000000")

_TIMEOUT_SECONDS = 5
_MOST_BANKS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    unreachable: str | None = None
    wrong_server: str | None = None
    found_at: str | None = None
    """A shorter form of a wrong address, at which Hindsight did answer."""
    version: str | None = None
    supported: bool = True
    healthy: bool = True
    has_worker: bool = True
    shows_restarts: bool = True
    needs_key: bool = False
    """Its banks could not be read for want of one."""
    consolidating: Mapping[str, bool] = field(default_factory=dict)
    """For each bank that keeps observations, whether Hindsight consolidates it after every retain."""


def is_healthy(health: Reply) -> bool:
    """A reverse proxy that does not route `/health` says nothing against it."""
    return health.json().get("status") != "unhealthy"


def started_at(metrics: Reply) -> float | None:
    found = re.search(rb"^process_start_time_seconds ([0-9.]+(e\+[0-9]+)?)$", metrics.body, re.MULTILINE)
    return float(found[1]) if found else None


async def wrong_server(reply: Reply, ask_version: Callable[[], Awaitable[Reply]]) -> str | None:
    """Why this reply to `NO_SUCH_OPERATION` is not Hindsight's. None if it may be."""
    said = reply.json()
    if reply.status == LOOP_DETECTED:
        return "it is an hsgate"
    if said.get("status") == "not_found" or str(said.get("detail")).startswith("Authentication failed"):
        return None
    if reply.unavailable:
        return None
    if reply.absent or reply.status in (400, 401, 403, 422):  # An extension or a proxy may refuse in its own words.
        version = await ask_version()
        if "api_version" in version.json() or version.status in (401, 403):
            return None
    return f"it answers Hindsight's routes with HTTP {reply.status}" + (", but not as Hindsight does" * reply.ok)


@dataclass(frozen=True)
class Survey:
    http: HttpClient
    url: str
    key: str | None = None

    async def findings(self) -> Findings:
        version: Json = {}
        try:
            version = (await self._get("/version")).json()
            if cause := await self._wrong_server():
                return Findings(wrong_server=cause, found_at=await self._found_at())
            return await self._of_hindsight(version)
        except Unavailable as failure:
            if "api_version" in version:  # That route needs no database, and without one the others hang.
                return replace(_from_version(version), healthy=False)
            return Findings(unreachable=failure.cause)

    async def _wrong_server(self) -> str | None:
        reply = await self._get(NO_SUCH_OPERATION)
        cause = await wrong_server(reply, lambda: self._get("/version"))
        if not cause and reply.status >= 500 and not (await self._get("/version")).ok:
            raise Unavailable(f"HTTP {reply.status}")
        return cause

    async def _found_at(self) -> str | None:
        for shorter in _with_shorter_paths(self.url):
            with suppress(Unavailable):
                if not await replace(self, url=shorter)._wrong_server():
                    return shorter
        return None

    async def _of_hindsight(self, version: Json) -> Findings:
        key = [("authorization", f"Bearer {self.key}")] if self.key else []
        listing = await self._get("/v1/default/banks", key)
        consolidating = {}
        for bank in [each["bank_id"] for each in listing.json().get("banks", ())][:_MOST_BANKS]:
            settings = BankSettings.of((await self._get(path_of(bank, "config"), key)).json())
            if settings.keeps_observations and settings.consolidates_by_itself is not None:
                consolidating[bank] = settings.consolidates_by_itself
        return replace(
            _from_version(version),
            healthy=is_healthy(await self._get("/health")),
            shows_restarts=started_at(await self._get("/metrics")) is not None,
            needs_key=listing.status in (401, 403),
            consolidating=consolidating,
        )

    async def _get(self, path: str, headers: Sequence[tuple[str, str]] = ()) -> Reply:
        return await self.http.request("GET", self.url + path, _TIMEOUT_SECONDS, [*headers, ("via", VIA)])


def _from_version(version: Json) -> Findings:
    has_worker = (version.get("features") or {}).get("worker") is not False
    return Findings(version=version.get("api_version"), supported=Release.of(version).supported, has_worker=has_worker)


def _with_shorter_paths(url: str) -> Iterator[str]:
    while urlsplit(url).path:
        yield (url := url.rpartition("/")[0])
