"""What the running gate knows of the server behind it: the probe's last observation, and what follows from that."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from urllib.parse import quote, unquote, urlsplit

from cachetools import LRUCache
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.errors import StoreUnavailable
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.capabilities import Capabilities, Condition, Observation
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.probe import Probe, is_version, start_time_in
from hsgate.queue import meta, rows
from hsgate.queue.model import ANYONE, Caller
from hsgate.telemetry import logs

OBSERVE_EVERY_SECONDS = 30
_IDENTIFY_WITH_KEYS_SECONDS = 600  # Each try is then a 401, which a firewall may count.
_FRESH_FOR_STATUS_SECONDS, _STATUS_WAITS_SECONDS = 3, 1
_START_REMEMBERED_SECONDS = 10
_BRIEF_TIMEOUT_SECONDS = 2  # Somebody is waiting.
_DATE_LAGS_SECONDS = 2
_MOST_BASE_PATHS = 8
_BANKS_WATCHED = 4


@dataclass(kw_only=True, eq=False)
class Monitor(Component):
    """Probes Hindsight at intervals. The other packages ask it whether Hindsight is up, and what its release can do."""

    probe: Probe
    keys: Keys
    backoff: Backoff
    observation: Observation | None = None
    back_at: float = -inf
    """When Hindsight was last seen to be up again."""
    capabilities: Capabilities = field(default_factory=Capabilities)
    last_version: bytes | None = None
    """Hindsight's last good answer to `/version`. Clients turn features off when that route fails."""
    banks_at_work: LRUCache[tuple[str, str], tuple[Caller, str]] = field(
        default_factory=lambda: LRUCache(_BANKS_WATCHED)
    )
    """The banks in which an operation was last started through the gate, each with the caller that did so."""
    _uses_batch_api: bool | None = None
    _batch_api_asked_at: float = -inf
    _base_paths: set[str] = field(default_factory=set)
    _observed_at: float = -inf
    _identified_at: float = -inf
    _started_at: float = -inf
    _start_asked_at: float = -inf
    _clock_lead: float = 0
    """The most by which Hindsight's clock was ahead of the gate's, when its start was last asked for."""

    @property
    def reachable(self) -> bool | None:
        return self.observation.condition in (Condition.UP, Condition.UNHEALTHY) if self.observation else None

    async def load(self) -> None:
        saved_paths = await self.database.read(meta.get, "base_paths", [])
        self._base_paths = {"", unquote(urlsplit(self.probe.url).path), *saved_paths}
        if text := await self.database.read(meta.get, "version"):
            self.last_version, self.capabilities = text.encode(), Capabilities.of(json.loads(text))
        # At the first start, these decide who a request's caller is and what its items become.
        await self.needs_key()
        if self.last_version is None:
            with suppress(Unavailable):
                if is_version(reply := await self.probe.get("/version", timeout=_BRIEF_TIMEOUT_SECONDS)):
                    await self._remember(reply.body)

    async def observe(self) -> Condition:
        now = self._observed_at = self.clock.seconds()
        before = self.observation.condition if self.observation else None
        interval = _IDENTIFY_WITH_KEYS_SECONDS if self.keys.needed else OBSERVE_EVERY_SECONDS - 1
        identify = before is not Condition.UP or now >= self._identified_at + interval
        if identify:
            self._identified_at = now
        found = self.observation = await self.probe.observe(identify=identify)

        if found.condition is not before:
            _log(found)
        if found.condition is Condition.UP and before not in (None, Condition.UP):
            self.backoff.note_success()
            self.back_at = self.clock.seconds()
        elif found.condition is Condition.UP:
            self.backoff.note_healthy(now)
        if found.version and found.condition is not Condition.NOT_HINDSIGHT:
            await self._remember(found.version)
        await self._learn_of_keys(found)
        return found.condition

    async def observe_briefly(self) -> None:
        """Observe again for status, which goes by the last observation if the new one takes long."""
        if self.clock.seconds() >= self._observed_at + _FRESH_FOR_STATUS_SECONDS:
            pause: Deferred[None] = deferLater(self.clock, _STATUS_WAITS_SECONDS)
            Deferred.fromCoroutine(self.observe()).addBoth(lambda _: pause.cancel())
            with suppress(CancelledError):
                await pause

    async def needs_key(self) -> bool:
        if self.keys.needed is None:
            with suppress(Unavailable):
                await self._learn_of_keys(await self.probe.identify(_BRIEF_TIMEOUT_SECONDS))
        return bool(self.keys.needed)

    async def ask_version(self, path: str, headers: Sequence[tuple[str, str]]) -> Reply | None:
        """Ask for `/version` for a client. None if Hindsight fails, and `last_version` is to stand in."""
        try:
            if self.last_version is None:
                reply = await self.probe.get(path, headers)
            else:
                reply = await self.probe.get(path, headers, _BRIEF_TIMEOUT_SECONDS)
        except Unavailable:
            if self.last_version is None:
                raise
            return None
        if is_version(reply):
            await self._remember(reply.body)
        return None if reply.unavailable and self.last_version else reply

    async def has_restarted_since(self, moment: float | None) -> bool:
        """Whether Hindsight's API process started after `moment`, by its own clock. False if that is not known.

        Other workers may run beside it, so this is a reason to stop waiting for work, but none to send it again.
        """
        if moment is not None and self.clock.seconds() >= self._start_asked_at + _START_REMEMBERED_SECONDS:
            with suppress(Unavailable):
                await self.worker_started_at()
        return moment is not None and moment < self._started_at

    def note_work_in(self, caller: Caller, bank: str) -> None:
        self.banks_at_work[caller.id, bank] = (caller, bank)

    async def worker_started_at(self) -> float | None:
        """When the API's own worker started, by its clock. None if it has none, or its metrics do not say."""
        self._start_asked_at = self.clock.seconds()
        started_at = None
        if self.capabilities.has_worker:
            metrics = await self.probe.get("/metrics", timeout=_BRIEF_TIMEOUT_SECONDS)
            started_at = start_time_in(metrics.body)
            self._clock_lead = metrics.date + _DATE_LAGS_SECONDS - self.clock.wall() if metrics.date else 0
        self._started_at = started_at or -inf
        return started_at

    def on_its_clock(self, moment: float) -> float:
        """The latest time that Hindsight's clock can have shown at a moment of the gate's monotonic clock."""
        return self.clock.to_wall(moment) + self._clock_lead

    async def uses_batch_api(self, caller: Caller, bank: str, *, within: float = 0) -> bool | None:
        """Whether Hindsight extracts through its provider's batch API. An answer is reused for `within` seconds.

        It then refuses every synchronous retain, which an empty one shows. None if it has not said.
        """
        if (now := self.clock.seconds()) >= self._batch_api_asked_at + within:
            answer = None
            with suppress(Unavailable):
                answer = await self.probe.uses_batch_api(caller.headers, bank, _BRIEF_TIMEOUT_SECONDS)
            self._uses_batch_api, self._batch_api_asked_at = answer, now
        return self._uses_batch_api

    def is_base_path(self, prefix: str) -> bool:
        return prefix in self._base_paths

    async def try_base_path(self, prefix: str) -> bool:
        """Whether a prefix is `HINDSIGHT_API_BASE_PATH`, under which Hindsight answers as it does without."""
        if not re.fullmatch(r"(/[\w-][\w.-]*){1,8}", prefix) or len(self._base_paths) > _MOST_BASE_PATHS:
            return False
        there = replace(self.probe, url=self.probe.url + quote(prefix))
        if not is_version(await there.get("/version")) or (await there.identify()).condition is not Condition.UP:
            return False
        self._base_paths.add(prefix)
        await self.database.write(meta.put, "base_paths", sorted(self._base_paths))
        return True

    async def _remember(self, version: bytes) -> None:
        if version != self.last_version:
            self.last_version, self.capabilities = version, Capabilities.of(json.loads(version))
            with suppress(StoreUnavailable):
                await self.database.write(meta.put, "version", version.decode())

    async def _learn_of_keys(self, found: Observation) -> None:
        if found.needs_key is None:
            return
        told_apart = self.keys.needed is not False or set(self.database.banks_with_writes) - {ANYONE}
        if not found.needs_key and not self.settings().identity_headers and told_apart:
            await self.database.write(rows.merge_callers)
        self.keys.set_needed(found.needs_key)


def _log(found: Observation) -> None:
    if found.condition is Condition.UP:
        logs.info("hindsight_up")
    else:
        logs.warn(
            "not_hindsight" if found.condition is Condition.NOT_HINDSIGHT else "hindsight_down", cause=found.cause
        )
