"""Builds the drain, its workers, and the ways in which clients and the operator affect it."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.deletes import Deletes
from hsgate.drain.deliver import Delivery
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.follow_on import FollowOn
from hsgate.drain.history import HEARTBEAT_SECONDS, History
from hsgate.drain.loop import Drain
from hsgate.drain.prepare import Preparation
from hsgate.drain.restores import Restores
from hsgate.drain.settle import Settlement
from hsgate.drain.stuck import Stuck
from hsgate.drain.transports import Transports
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS
from hsgate.hindsight.tokens import CountWithinLimit
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.queue.delete_log import DeleteLog
from hsgate.schedule.wiring import SchedulePackage
from hsgate.tasks import Task


@dataclass(frozen=True)
class DrainPackage(Package):
    loop: Drain
    deletes: Deletes
    consolidations: Consolidations
    stuck: Stuck
    restores: Restores
    history: History


def build(
    core: Core,
    hindsight: HindsightPackage,
    gpu: GpuPackage,
    schedule: SchedulePackage,
    count: CountWithinLimit,
    delete_log: DeleteLog,
) -> DrainPackage:
    client, banks, aliases, monitor = hindsight.client, hindsight.banks, hindsight.aliases, hindsight.monitor
    scheduler, controls, backoff = schedule.scheduler, schedule.controls, hindsight.backoff
    transports, telemetry = Transports(core, hindsight=client), DrainTelemetry(core)
    follow_on = FollowOn(hindsight=client, monitor=monitor)
    deletes = Deletes(core, hindsight=client, aliases=aliases, banks=banks, transports=transports)
    preparation = Preparation(
        core, hindsight=client, aliases=aliases, banks=banks, monitor=monitor, count_within_limit=count
    )
    settlement = Settlement(
        core,
        hindsight=client,
        transports=transports,
        banks=banks,
        monitor=monitor,
        deletes=deletes,
        scheduler=scheduler,
        telemetry=telemetry,
        usage=gpu.usage,
    )
    delivery = Delivery(
        core,
        preparation=preparation,
        settlement=settlement,
        transports=transports,
        aliases=aliases,
        banks=banks,
    )
    consolidations = Consolidations(core, hindsight=client, aliases=aliases, keys=hindsight.keys, follow_on=follow_on)
    history = History(core, scheduler=scheduler, controls=controls, usage=gpu.usage)
    loop = Drain(
        core,
        scheduler=scheduler,
        controls=controls,
        delivery=delivery,
        consolidations=consolidations,
        follow_on=follow_on,
        history=history,
        backoff=backoff,
        arbiter=gpu.arbiter,
        telemetry=telemetry,
        usage=gpu.usage,
    )
    gpu.arbiter.listeners.append(loop.wake_if_giving_way)
    stuck = Stuck(core, hindsight=client, monitor=monitor, banks=banks, transports=transports, follow_on=follow_on)
    restores = Restores(core, log=delete_log, controls=controls, hindsight=client)
    loaders = [history.load, deletes.load, restores.load, settlement.load]
    heartbeat = Task(history.save, core.clock, every=HEARTBEAT_SECONDS)
    chores = (follow_on.forget_ended, consolidations.clear_those_that_hindsight_has_done)
    services = [heartbeat, *(Task(chore, core.clock, every=OBSERVE_EVERY_SECONDS) for chore in chores), loop]
    return DrainPackage(loop, deletes, consolidations, stuck, restores, history, loaders=loaders, services=services)
