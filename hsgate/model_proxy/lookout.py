"""While calls are held, looks for whoever else they keep waiting inside Hindsight.

The gate sees the requests that pass through it. It has to ask Hindsight about the rest: a request that went around the
gate, an export that needs a worker slot, a refresh that needs a permit, and Hindsight's own stop.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob
from hsgate.hindsight.monitor import Monitor
from hsgate.queue.model import Json
from hsgate.telemetry import logs

_LOOK_EVERY_SECONDS = 2
_STOP_SECONDS = 30  # A Hindsight that stops closes its port first, and then waits this long for its operations.
_OPEN_REQUESTS = re.compile(
    r'^hindsight_http_requests_in_progress\w*\{(?=[^\n]*method="POST")[^\n]*endpoint="[^"]*/([\w-]+)"[^\n]*\} [1-9]',
    re.MULTILINE,
)
_JOB_AWAITED_BY = {
    "reflect": None,
    "memories": ModelJob.RETAIN,
    "dry-run-extract": ModelJob.RETAIN,
    "dry-run-refresh": ModelJob.REFRESH,
}
_TRANSFER = re.compile("export|import|clone")


@dataclass(kw_only=True, eq=False)
class Lookout(Component):
    """Tells the arbiter of the people that it finds. The dispatcher starts it, and reads `refresh_seen_at`."""

    monitor: Monitor
    hindsight: Hindsight
    arbiter: Arbiter
    usage: ModelUsage
    refresh_seen_at: float = inf
    """Since when a refresh has been seen to be running."""
    _is_looking: bool = False
    _answered_at: float = -inf
    _waits: dict[ModelJob | None, Callable[[], None]] = field(default_factory=dict)

    async def look_while_needed(self) -> None:
        if self._is_looking:
            return
        self._is_looking, seen_before = True, set[ModelJob | None]()
        self._answered_at = self.clock.seconds() if self.monitor.reachable else -inf
        try:
            while True:
                await deferLater(self.clock, _LOOK_EVERY_SECONDS)
                if not (self.usage.calls.is_holding or self._waits or self.refresh_seen_at < inf):
                    return
                seen = await self._look()
                self._tell_arbiter(seen & seen_before)  # Whoever is seen only once has not had to wait.
                seen_before = seen
        except Exception as error:
            logs.crash("request_error", error)
        finally:
            self._tell_arbiter(set())
            self._is_looking, self.refresh_seen_at = False, inf

    async def _look(self) -> set[ModelJob | None]:
        """The jobs whose calls somebody waits for."""
        now, metrics = self.clock.seconds(), b""
        with suppress(Unavailable):
            reply = await self.monitor.probe.get("/metrics")
            metrics = reply.body if reply.ok else b""
        if not metrics and await self.monitor.probe.has_stopped_listening():
            self.refresh_seen_at = inf
            return set(HINDSIGHTS_JOBS) if now < self._answered_at + _STOP_SECONDS else set()
        self._answered_at, operations = now, await self._latest_operations()
        is_refreshing = any(_is(each, "processing") and "refresh" in each["task_type"] for each in operations)
        self.refresh_seen_at = min(self.refresh_seen_at, now) if is_refreshing else inf
        if any(_is(each, "pending") and _TRANSFER.search(each["task_type"]) for each in operations):
            return set(HINDSIGHTS_JOBS)
        routes = set(_OPEN_REQUESTS.findall(metrics.decode(errors="replace")))
        if (work := self.arbiter.drain_work) and work.is_synchronous:
            routes.discard("memories")
        if self.arbiter.awaited[None] > (None in self._waits):  # The gate itself sees when this reflect ends.
            routes.discard("reflect")
        return {job for route, job in _JOB_AWAITED_BY.items() if route in routes}

    async def _latest_operations(self) -> list[Json]:
        found: list[Json] = []
        for caller, bank in list(self.monitor.banks_at_work.values()):
            with suppress(KeyRefused, Unavailable):
                found += await self.hindsight.latest_operations(caller, bank)
        return found

    def _tell_arbiter(self, awaited: set[ModelJob | None]) -> None:
        for job in self._waits.keys() - awaited:
            self._waits.pop(job)()
        for job in awaited - self._waits.keys():
            self._waits[job] = self.arbiter.person_waits(job)


def _is(operation: Json, status: str) -> bool:
    return bool(operation["status"] == status and not operation.get("next_retry_at"))
