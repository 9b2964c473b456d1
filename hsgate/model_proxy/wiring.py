"""Builds the model proxy."""

from dataclasses import dataclass, field

from twisted.web.iweb import IAgent

from hsgate.config.settings import ModelSettings
from hsgate.core import Component, Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.listener import Listener, reply_to_failure
from hsgate.model_proxy.pacing import Pacing
from hsgate.model_proxy.recovery import Recovery
from hsgate.model_proxy.upstream import ModelServer
from hsgate.queue import meta
from hsgate.schedule.wiring import SchedulePackage
from hsgate.tasks import Task
from hsgate.web.relay import Relay
from hsgate.web.server import GateSite


@dataclass(kw_only=True, eq=False)
class SavedUsage(Component):
    """Keeps the model proxy's totals across a restart. The proxy itself never waits for the disk."""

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


@dataclass(frozen=True)
class ModelProxy(Package):
    site: GateSite
    dispatcher: Dispatcher
    saved_usage: SavedUsage

    async def finish_requests(self) -> None:
        self.dispatcher.stop()
        await self.site.finish_requests()

    async def save(self) -> None:
        await self.saved_usage.save()


def build(
    core: Core,
    model: ModelSettings,
    hindsight: HindsightPackage,
    gpu: GpuPackage,
    schedule: SchedulePackage,
    drain: DrainPackage,
    *,
    agent: IAgent,
    most_connections: int,
) -> ModelProxy:
    usage, monitor = gpu.usage, hindsight.monitor
    pacing = Pacing(core, drain=drain.loop, scheduler=schedule.scheduler, usage=usage)
    dispatcher = Dispatcher(core, pacing=pacing, usage=usage, model=model)
    relay = Relay(core, agent=agent, base_url=model.base_url, on_failure=reply_to_failure)
    listener = Listener(
        core, relay=relay, server=ModelServer(relay), dispatcher=dispatcher, usage=usage, monitor=monitor, model=model
    )
    site = GateSite(
        listener.handle,
        largest_body=listener.largest_body,
        keeps_in_memory=listener.keeps_in_memory,
        most_connections=most_connections,
        clock=core.clock,
    )
    saved, recovery = SavedUsage(core, usage=usage), Recovery(hindsight=hindsight.client, keys=hindsight.keys)
    tasks = [Task(run, core.clock, every=OBSERVE_EVERY_SECONDS) for run in (saved.save, recovery.run)]
    return ModelProxy(site, dispatcher, saved, loaders=[saved.load], services=tasks)
