"""Builds the listener that clients and the operator use."""

from collections.abc import Callable

from twisted.web.iweb import IAgent

from hsgate.bank.wiring import BankPackage
from hsgate.config.settings import Settings
from hsgate.core import Core
from hsgate.drain.wiring import DrainPackage
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.routes import Action
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.wiring import RecallPackage
from hsgate.schedule.wiring import SchedulePackage
from hsgate.status.wiring import StatusPackage
from hsgate.web.admin.api import Admin
from hsgate.web.admin.monitoring import Monitoring
from hsgate.web.exchange import reply_to_error
from hsgate.web.mcp_tools import OfferedTools
from hsgate.web.pipeline import Pipeline
from hsgate.web.recorder import Recorder
from hsgate.web.relay import Relay
from hsgate.web.router import Router
from hsgate.web.server import GateSite


def build(
    core: Core,
    hindsight: HindsightPackage,
    gpu: GpuPackage,
    schedule: SchedulePackage,
    drain: DrainPackage,
    bank: BankPackage,
    recall: RecallPackage,
    status: StatusPackage,
    *,
    agent: IAgent,
    read_settings: Callable[[], Settings],
    token: str,
    most_connections: int,
) -> GateSite:
    banks, keys, monitor, tools = hindsight.banks, hindsight.keys, hindsight.monitor, OfferedTools(core.clock)
    admin = Admin(
        core,
        controls=schedule.controls,
        drain=drain.loop,
        stuck=drain.stuck,
        consolidations=drain.consolidations,
        restores=drain.restores,
        gaps=bank.gaps,
        keys=keys,
        snapshots=status.snapshots,
        lists=status.lists,
        search=status.search,
        monitor=monitor,
        backoff=hindsight.backoff,
        usage=gpu.usage,
        read_settings=read_settings,
        token=token,
    )
    monitoring = Monitoring(core, drain=drain.loop, snapshots=status.snapshots)
    pipeline = Pipeline(
        core,
        banks=banks,
        monitor=monitor,
        aliases=hindsight.aliases,
        deletes=drain.deletes,
        consolidations=drain.consolidations,
        restores=drain.restores,
        order=bank.order,
        retains=bank.retains,
        uploads=bank.uploads,
        documents=bank.documents,
        listing=bank.listing,
        facts=bank.facts,
        operations=bank.operations,
        recall=recall.answers,
    )
    recorder = Recorder(
        core,
        banks=banks,
        keys=keys,
        offered_tools=tools,
        usage=gpu.usage,
        arbiter=gpu.arbiter,
        monitor=hindsight.monitor,
        consolidations=drain.consolidations,
        failed_reads=bank.failed_reads,
        recent_errors=status.recent_errors,
        unpaced=status.unpaced,
    )
    relay = Relay(core, agent=agent, base_url=core.settings().hindsight_base_url, on_failure=reply_to_error)
    own = {Action.ADMIN: admin.app.resource(), Action.MONITORING: monitoring.app.resource()}
    router = Router(
        core,
        own=own,
        pipeline=pipeline,
        relay=relay,
        recorder=recorder,
        offered_tools=tools,
        keys=keys,
        monitor=monitor,
    )
    return GateSite(
        router.handle, largest_body=router.largest_body, most_connections=most_connections, clock=core.clock
    )
