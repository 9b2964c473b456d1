"""Builds the model proxy."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.web.iweb import IAgent

from hsgate.config.settings import ModelSettings
from hsgate.core import Component, Core, Package
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.context import Cut, MemoryModel, ServerKind
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.wiring import GpuPackage
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.model_proxy.calls import CallTable
from hsgate.model_proxy.client import ModelClient, reply_to_failure
from hsgate.model_proxy.cuts import CutWatch
from hsgate.model_proxy.deadlines import Deadlines
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.listener import Listener
from hsgate.model_proxy.lookout import Lookout
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.runner import Runner
from hsgate.model_proxy.tunnel import TunnelChannel
from hsgate.model_proxy.upstream import ModelServer
from hsgate.model_proxy.warmer import Warmer
from hsgate.queue import meta
from hsgate.queue.model import Json
from hsgate.tasks import Task
from hsgate.web.relay import Relay
from hsgate.web.server import GateSite


@dataclass(kw_only=True, eq=False)
class SavedUsage(Component):
    """Keeps the proxy's totals, and what it knows of Hindsight's model, across a restart. No call waits for it."""

    usage: ModelUsage
    arbiter: Arbiter
    cuts: CutWatch
    _saved: dict[str, Any] = field(default_factory=dict)

    async def load(self) -> None:
        self._saved = {key: await self.database.read(meta.get, key, {}) for key in self._present()}
        for job, totals in self._saved["model_usage"].items():
            self.usage.totals[job].update(totals)
        if extraction := self._if_still_in_use(self._saved["model_extraction"]):
            self.cuts.note_extraction(MemoryModel(**extraction))
        if cut := self._if_still_in_use(self._saved["model_cut"]):
            self.arbiter.note_cut(Cut(**cut))

    async def save(self) -> None:
        for key, value in self._present().items():
            if value != self._saved.get(key):
                await self.database.write(meta.put, key, value)
                self._saved[key] = value

    def _present(self) -> dict[str, Any]:
        extraction, cut = self.usage.extraction, self.arbiter.state.cut
        return {
            "model_usage": {job: dict(each) for job, each in self.usage.totals.items()},
            "model_extraction": asdict(extraction) if extraction else {},
            "model_cut": asdict(cut) if cut else {},
        }

    def _if_still_in_use(self, model: Json) -> Json | None:
        return model | {"kind": ServerKind(model["kind"])} if model.get("server") in self.cuts.servers else None


@dataclass(frozen=True)
class ModelProxy(Package):
    sites: dict[str, GateSite]
    """One for each model server, by the endpoint on which it listens."""
    dispatcher: Dispatcher
    saved_usage: SavedUsage


def build(
    core: Core,
    hindsight: HindsightPackage,
    gpu: GpuPackage,
    *,
    agent_for: Callable[[str], IAgent],
    endpoint_for: Callable[[str], IStreamClientEndpoint],
    most_connections: int,
) -> ModelProxy:
    usage, arbiter, permits, calls = gpu.usage, gpu.arbiter, Permits(), CallTable(core.clock.seconds)

    def server_for(config: ModelSettings) -> ModelServer:
        relay = Relay(core, agent=agent_for(config.base_url), base_url=config.base_url, on_failure=reply_to_failure)
        return ModelServer(core, config=config, client=ModelClient(core, relay=relay), usage=usage)

    def site_for(server: ModelServer) -> GateSite:
        listener = Listener(
            core,
            relay=server.client.relay,
            endpoint=endpoint_for(server.config.base_url),
            server=server,
            dispatcher=dispatcher,
            warmer=warmers[server],
            cuts=cuts,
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
        return site

    servers = [server_for(config) for config in core.settings().model]
    by_url = {server.config.base_url: server for server in servers}
    warmers = {each: Warmer(core, server=each, calls=calls, permits=permits, arbiter=arbiter) for each in servers}
    cuts = CutWatch(core, servers=by_url, calls=calls, arbiter=arbiter, usage=usage)
    dispatcher = Dispatcher(
        core,
        calls=calls,
        arbiter=arbiter,
        runner=Runner(core, arbiter=arbiter, usage=usage, warmers=warmers, cuts=cuts),
        deadlines=Deadlines(next(filter(None, (server.config.timeout_seconds for server in servers)), None)),
        permits=permits,
        lookout=Lookout(core, monitor=hindsight.monitor, hindsight=hindsight.client, arbiter=arbiter, usage=usage),
        busy_signals=gpu.busy_signals,
        usage=usage,
        first_server=servers[0],
    )
    arbiter.listeners.append(dispatcher.decide_soon)
    calls.on_own_call = dispatcher.decide_soon
    saved = SavedUsage(core, usage=usage, arbiter=arbiter, cuts=cuts)
    chores = (saved.save, cuts.see_if_the_context_has_grown, *(server.see_if_it_is_back for server in servers))
    tasks = [Task(run, core.clock, every=OBSERVE_EVERY_SECONDS) for run in chores]
    sites = {server.config.listen: site_for(server) for server in servers}
    return ModelProxy(sites, dispatcher, saved, loaders=[saved.load], services=tasks)
