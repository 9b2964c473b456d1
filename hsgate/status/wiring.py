"""Builds what status, the page and the metrics read from."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.wiring import RecallPackage
from hsgate.schedule.wiring import SchedulePackage
from hsgate.status.counts import RecentErrors, Unpaced
from hsgate.status.lists import Lists
from hsgate.status.snapshot import Snapshots


@dataclass(frozen=True)
class StatusPackage(Package):
    snapshots: Snapshots
    lists: Lists
    unpaced: Unpaced
    recent_errors: RecentErrors


def build(
    core: Core,
    hindsight: HindsightPackage,
    gpu: GpuPackage,
    schedule: SchedulePackage,
    drain: DrainPackage,
    recall: RecallPackage,
) -> StatusPackage:
    unpaced, recent_errors = Unpaced(), RecentErrors(core.clock)
    snapshots = Snapshots(
        core,
        drain=drain.loop,
        history=drain.history,
        consolidations=drain.consolidations,
        stuck=drain.stuck,
        scheduler=schedule.scheduler,
        monitor=hindsight.monitor,
        backoff=hindsight.backoff,
        busy_signals=gpu.busy_signals,
        window_signals=gpu.window_signals,
        usage=gpu.usage,
        indexes=recall.indexes,
        indexer=recall.indexer,
        unpaced=unpaced,
        recent_errors=recent_errors,
    )
    lists = Lists(core, scheduler=schedule.scheduler, busy_signals=gpu.busy_signals, history=drain.history)
    return StatusPackage(snapshots, lists, unpaced, recent_errors)
