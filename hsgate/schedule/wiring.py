"""Builds the scheduler, and the operator's controls over it."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.schedule.controls import Controls
from hsgate.schedule.scheduler import Scheduler


@dataclass(frozen=True)
class SchedulePackage(Package):
    scheduler: Scheduler
    controls: Controls


def build(core: Core, hindsight: HindsightPackage, gpu: GpuPackage) -> SchedulePackage:
    controls = Controls(core, arbiter=gpu.arbiter)
    scheduler = Scheduler(
        core,
        controls=controls,
        backoff=hindsight.backoff,
        busy=gpu.busy_signals,
        windows=gpu.window_signals,
        arbiter=gpu.arbiter,
        usage=gpu.usage,
    )
    return SchedulePackage(scheduler, controls, loaders=[controls.load, scheduler.load])
