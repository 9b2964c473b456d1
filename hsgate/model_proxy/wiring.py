"""Builds the model proxy."""

from dataclasses import dataclass, field

from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.web.iweb import IAgent

from hsgate.config.settings import ModelSettings
from hsgate.core import Component, Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.model_proxy.calls import Calls
from hsgate.model_proxy.client import ModelClient, reply_to_failure
from hsgate.model_proxy.deadlines import Deadlines
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.listener import Listener
from hsgate.model_proxy.lookout import Lookout
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.runner import Runner
from hsgate.model_proxy.tunnel import TunnelChannel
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

    def stop_background_calls(self) -> None:
        self.dispatcher.stop()

    async def finish_requests(self) -> None:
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
    endpoint: IStreamClientEndpoint,
    most_connections: int,
) -> ModelProxy:
    usage, arbiter, permits = gpu.usage, gpu.arbiter, Permits()
    relay = Relay(core, agent=agent, base_url=model.base_url, on_failure=reply_to_failure)
    client = ModelClient(core, relay=relay)
    server = ModelServer(core, client=client, arbiter=arbiter, usage=usage, parallel=model.parallel)
    dispatcher = Dispatcher(
        core,
        calls=Calls(core.clock.seconds),
        arbiter=arbiter,
        runner=Runner(core, server=server, arbiter=arbiter, scheduler=schedule.scheduler, usage=usage),
        deadlines=Deadlines(model.timeout_seconds),
        permits=permits,
        lookout=Lookout(core, monitor=hindsight.monitor, hindsight=hindsight.client, arbiter=arbiter, usage=usage),
        busy_signals=gpu.busy_signals,
        usage=usage,
        history=drain.history,
    )
    arbiter.listeners.append(dispatcher.decide_soon)
    listener = Listener(
        core,
        relay=relay,
        endpoint=endpoint,
        server=server,
        dispatcher=dispatcher,
        permits=permits,
        arbiter=arbiter,
        usage=usage,
    )
    site = GateSite(
        listener.handle,
        largest_body=listener.largest_body,
        uses_disk=False,  # So that a chat works on a full one.
        most_connections=most_connections,
        clock=core.clock,
    )
    site.protocol = lambda: TunnelChannel(listener.tunnel_for)
    saved = SavedUsage(core, usage=usage)
    chores = (saved.save, server.look_at_loaded_models, server.see_if_it_is_back)
    tasks = [Task(run, core.clock, every=OBSERVE_EVERY_SECONDS) for run in chores]
    return ModelProxy(site, dispatcher, saved, loaders=[saved.load], services=tasks)
