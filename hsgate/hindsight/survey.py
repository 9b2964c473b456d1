"""What `hsgate check` learns of the server at an address, without changing anything there."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from hsgate.core.advice import Findings
from hsgate.core.bank_settings import BankSettings
from hsgate.core.writes import Json
from hsgate.hindsight import identity
from hsgate.hindsight.about import Release, is_healthy, started_at
from hsgate.hindsight.client import path_of
from hsgate.hindsight.http import VIA, HttpClient, Reply, Unavailable

_TIMEOUT_SECONDS = 5
_MOST_BANKS = 20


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
        reply = await self._get(identity.NO_SUCH_OPERATION)
        cause = await identity.wrong_server(reply, lambda: self._get("/version"))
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
