"""What the gate does in the background, apart from draining."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.internet.task import deferLater

from hsgate.bank.listing import Listing
from hsgate.bank.retain import Uploads
from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain.follow_on import FollowOn
from hsgate.errors import StoreUnavailable
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.capabilities import Condition
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS, Monitor
from hsgate.model_proxy.recovery import Recovery
from hsgate.queue import file, meta, receipts
from hsgate.queue.database import Database
from hsgate.recall.search import Search
from hsgate.telemetry import logs
from hsgate.times import DAY

_QUEUE_BYTES_PER_RECEIPT = 4096  # So that receipts take about a twentieth of the queue at most.
_GATHERING_SECONDS = 2  # What wakes a task tends to come in bursts.
_FIRST_CHECK_SECONDS = 60  # The requests that waited through a restart go first.


class Task(Service):
    """Runs at the start, again after `every` seconds, and soon after it is woken. It outlives its own errors."""

    def __init__(self, run: Callable[[], Awaitable[None]], clock: Clock, *, every: float | None = None) -> None:
        self._run, self._clock, self._every = run, clock, every
        self._timer: IDelayedCall | None = None
        self._running: Deferred[None] | None = None
        self._woken = False

    def startService(self) -> None:
        super().startService()
        self._begin()

    def stopService(self) -> None:
        super().stopService()
        if self._timer and self._timer.active():
            self._timer.cancel()
        if self._running:
            self._running.cancel()

    def wake(self) -> None:
        self._woken = True
        self._schedule()

    def _begin(self) -> None:
        self._woken = False
        self._running = running = Deferred.fromCoroutine(self._guarded())
        running.addBoth(self._ended)

    def _ended(self, _: object) -> None:
        self._running = None
        self._schedule()

    def _schedule(self) -> None:
        wait = _GATHERING_SECONDS if self._woken else self._every
        if self.running and wait and not self._running and not (self._timer and self._timer.active()):
            self._timer = self._clock.callLater(wait, self._begin)

    async def _guarded(self) -> None:
        try:
            await self._run()
        except StoreUnavailable:  # It is logged where it arises, and may pass.
            self._woken = self._every is None
        except (CancelledError, Unavailable):
            pass
        except Exception as error:
            logs.crash("maintenance_error", error)


@dataclass
class SavedUsage:
    """The model proxy's totals outlive a restart. The proxy itself never waits for the disk."""

    database: Database
    usage: ModelUsage
    _saved: dict[str, dict[str, float]] = field(default_factory=dict)

    async def load(self) -> None:
        self._saved = await self.database.read(meta.get, "model_usage", {})
        for job, totals in self._saved.items():
            self.usage.totals[job].update(totals)

    async def save(self) -> None:
        if (totals := {job: dict(each) for job, each in self.usage.totals.items()}) != self._saved:
            await self.database.write(meta.put, "model_usage", totals)
            self._saved = totals


def services(
    *,
    database: Database,
    monitor: Monitor,
    aliases: Aliases,
    uploads: Uploads,
    search: Search,
    listing: Listing,
    follow_on: FollowOn,
    recovery: Recovery | None,
    saved_usage: SavedUsage,
    settings: Callable[[], Settings],
    clock: Clock,
) -> list[Task]:
    saved_skew = clock.skew

    async def vacuum() -> None:
        search.free_memory()
        listing.free_memory()
        await uploads.remove_unused()
        await database.vacuum()

    async def save_skew() -> None:
        nonlocal saved_skew
        if (skew := clock.skew) != saved_skew:
            await database.write(meta.put, "skew", skew)
            saved_skew = skew

    async def check_hindsight() -> None:
        if await monitor.observe() is Condition.UP:
            await aliases.resolve_all()
            await follow_on.forget_ended()

    async def tend_model_proxy() -> None:
        await saved_usage.save()
        if recovery and monitor.reachable:
            await recovery.run()

    async def expire_receipts() -> None:
        kept = settings().limits.queue_bytes // _QUEUE_BYTES_PER_RECEIPT
        while await database.write(receipts.expire, clock.wall(), kept):
            pass

    async def check_queue() -> None:
        """Damage stops the gate, as it would when met, and before more writes are entrusted to that file."""
        await deferLater(clock, _FIRST_CHECK_SECONDS)
        await database.scan(file.verify)

    vacuuming, saving_skew = Task(vacuum, clock), Task(save_skew, clock)
    database.on_garbage, clock.on_step = vacuuming.wake, saving_skew.wake
    periodic = [(check_hindsight, OBSERVE_EVERY_SECONDS), (expire_receipts, 600), (check_queue, DAY)]
    if recovery:
        periodic.append((tend_model_proxy, OBSERVE_EVERY_SECONDS))
    return [vacuuming, saving_skew, *(Task(run, clock, every=seconds) for run, seconds in periodic)]
