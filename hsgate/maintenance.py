"""Upkeep of the queue's file, and of the clock that its timers are stored by."""

from twisted.internet.task import deferLater

from hsgate.core import Core, Package
from hsgate.queue import fates, file, meta, receipts
from hsgate.tasks import Task
from hsgate.times import DAY

_QUEUE_BYTES_PER_RECEIPT = 4096  # Receipts then take about a twentieth of the queue at most.
_FIRST_CHECK_SECONDS = 60  # The requests that waited through a restart go first.


def build(core: Core) -> Package:
    database, clock, saved_skew = core.database, core.clock, core.clock.skew

    async def resume_clock() -> None:
        clock.resume(await database.read(meta.get, "skew", 0))

    async def save_skew() -> None:
        nonlocal saved_skew
        if (skew := clock.skew) != saved_skew:
            await database.write(meta.put, "skew", skew)
            saved_skew = skew

    async def expire_records() -> None:
        kept = core.settings().limits.queue_bytes // _QUEUE_BYTES_PER_RECEIPT
        while await database.write(receipts.expire, clock.wall(), kept):
            pass
        while await database.write(fates.expire, clock.wall()):
            pass

    async def check_queue() -> None:
        """Look for damage, which stops the gate before more writes are entrusted to that file."""
        await deferLater(clock, _FIRST_CHECK_SECONDS)
        await database.scan(file.verify)

    vacuuming, saving_skew = Task(database.vacuum, clock), Task(save_skew, clock)
    database.on_garbage, clock.on_step = vacuuming.wake, saving_skew.wake
    periodic = [Task(expire_records, clock, every=600), Task(check_queue, clock, every=DAY)]
    return Package(loaders=[resume_clock, database.load], services=[vacuuming, saving_skew, *periodic])
