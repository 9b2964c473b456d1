"""Finding out what answers at an address, and how it is. Status and `hsgate check` both go by this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hsgate.hindsight.capabilities import SAYS_UNHEALTHY, Condition, Observation
from hsgate.hindsight.client import path_of
from hsgate.hindsight.http import VIA, HttpClient, Reply, ReplyKind, Unavailable

NO_SUCH_OPERATION = path_of("hsgate", "operations", "00000000-0000-0000-0000-000000000000")
_MADE_UP_KEY = ("authorization", "Bearer hsgate-asks-whether-keys-are-checked")
_TIMEOUT_SECONDS = 5
_HEALTH_TIMEOUT_SECONDS = 10
_START_TIME = re.compile(rb"^process_start_time_seconds ([0-9.]+(e\+[0-9]+)?)$", re.MULTILINE)


@dataclass(frozen=True)
class Probe:
    """Questions to a server that change nothing on it."""

    http: HttpClient
    url: str

    async def observe(self, *, identify: bool = True) -> Observation:
        try:
            reply = await self.get("/version")
        except Unavailable as failure:
            return Observation(Condition.UNREACHABLE, failure.cause)
        if reply.kind in (ReplyKind.BUSY, ReplyKind.NO_BACKEND, ReplyKind.FAILED):
            return Observation(Condition.UNREACHABLE, f"HTTP {reply.status}")
        version = reply.body if is_version(reply) else None
        try:
            health = await self.get("/health", timeout=_HEALTH_TIMEOUT_SECONDS)
            if health.json().get("status") == "unhealthy":  # A proxy that does not route it says nothing against it.
                return Observation(Condition.UNHEALTHY, SAYS_UNHEALTHY, version=version)
            found = await self.identify() if identify else Observation(Condition.UP)
        except Unavailable as failure:
            hangs = failure.timed_out and version is not None and await self._still_answers()
            return Observation(Condition.UNHEALTHY if hangs else Condition.UNREACHABLE, failure.cause, version=version)
        return replace(found, version=version)

    async def identify(self, timeout: float = _TIMEOUT_SECONDS) -> Observation:
        """Whether it is Hindsight's API, and needs a key.

        `/version` alone does not tell: Hindsight also answers it under `/v1`, and a proxy may not route it at all.
        So this asks about an operation that no bank has, with no key and then with a made-up one. A server that
        takes no key but refuses a wrong one still tells callers apart.
        """
        for headers in ([], [_MADE_UP_KEY]):
            reply = await self.get(NO_SUCH_OPERATION, headers, timeout)
            if cause := await self._why_not_hindsight(reply, timeout):
                return Observation(Condition.NOT_HINDSIGHT, cause)
            if not reply.allowed:
                return Observation(Condition.UP, needs_key=True if reply.refuses_key else None)
        return Observation(Condition.UP, needs_key=False)

    async def has_stopped_listening(self) -> bool:
        try:
            return (await self.get("/version")).unavailable
        except Unavailable as failure:
            return not failure.timed_out

    async def uses_batch_api(self, headers: Sequence[tuple[str, str]], bank: str, timeout: float) -> bool | None:
        headers = [*headers, ("via", VIA), ("content-type", "application/json")]
        reply = await self.http.request("POST", self.url + path_of(bank, "memories"), timeout, headers, b'{"items":[]}')
        if b"RETAIN_BATCH_ENABLED" in reply.body:
            return True
        return False if reply.ok else None

    async def get(self, path: str, headers: Sequence[tuple[str, str]] = (), timeout: float = _TIMEOUT_SECONDS) -> Reply:
        return await self.http.request("GET", self.url + path, timeout, [*headers, ("via", VIA)])

    async def _still_answers(self) -> bool:
        """Whether `/version` still answers. If not, the whole process has frozen, and not just its database."""
        try:
            return is_version(await self.get("/version"))
        except Unavailable:
            return False

    async def _why_not_hindsight(self, reply: Reply, timeout: float) -> str | None:
        said = reply.json()
        if reply.kind is ReplyKind.LOOP:
            return "it is an hsgate"
        if said.get("status") == "not_found" or str(said.get("detail")).startswith("Authentication failed"):
            return None
        if reply.unavailable:
            return None
        if reply.ok:
            return f"it answers Hindsight's routes with HTTP {reply.status}, but not as Hindsight does"
        if reply.kind is not ReplyKind.FOREIGN:  # An extension or a proxy may refuse in its own words.
            version = await self.get("/version", timeout=timeout)
            if is_version(version) or version.refuses_key:
                return None
        return f"it answers Hindsight's routes with HTTP {reply.status}"


def start_time_in(metrics: bytes) -> float | None:
    found = _START_TIME.search(metrics)
    return float(found[1]) if found else None


def is_version(reply: Reply) -> bool:
    return reply.ok and "api_version" in reply.json()
