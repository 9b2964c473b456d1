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
from hsgate.status.search import WriteFinder
from hsgate.status.snapshot import Snapshots


@dataclass(frozen=True)
class StatusPackage(Package):
    snapshots: Snapshots
    lists: Lists
    search: WriteFinder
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
        indexer=recall.indexer,
        unpaced=unpaced,
        recent_errors=recent_errors,
    )
    search = WriteFinder(core, hindsight=hindsight.client, banks=hindsight.banks)
    lists = Lists(core, scheduler=schedule.scheduler, snapshots=snapshots, history=drain.history, search=search)
    return StatusPackage(snapshots, lists, search, unpaced, recent_errors)
