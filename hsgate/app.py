"""The wiring: each package is built from the core, the packages before it, and the outside world."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from twisted.application.service import MultiService
from twisted.internet.defer import Deferred, TimeoutError
from twisted.internet.interfaces import IReactorTime, IStreamClientEndpoint
from twisted.web.iweb import IAgent

from hsgate import maintenance
from hsgate.bank.wiring import build as build_bank
from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core import Core, Package
from hsgate.drain.wiring import build as build_drain
from hsgate.gpu.wiring import build as build_gpu
from hsgate.hindsight.tokens import CountWithinLimit
from hsgate.hindsight.wiring import build as build_hindsight
from hsgate.locks import Offload
from hsgate.model_proxy.wiring import build as build_model_proxy
from hsgate.queue.database import Database, Pool, Reserve
from hsgate.queue.delete_log import DeleteLog
from hsgate.recall.meaning import ModelSource
from hsgate.recall.wiring import build as build_recall
from hsgate.schedule.wiring import build as build_schedule
from hsgate.status.wiring import build as build_status
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer
from hsgate.web.wiring import build as build_web

_VACUUM_SECONDS_AT_A_STOP = 5  # A gigabyte takes minutes, and chat is down until the gate has restarted.


@dataclass(frozen=True)
class World:
    """All that the gate knows of time, chance, disks, threads and networks. The simulation supplies its own."""

    monotonic: IReactorTime
    wall: Callable[[], float]
    asleep: Callable[[], float]
    """Gives the seconds for which the machine has been suspended, in all."""
    new_id: Callable[[], str]
    pool: Pool
    readers: Pool
    reserve: Reserve
    delete_log: DeleteLog
    agent: IAgent
    proxy_agent: IAgent
    model_agent: Callable[[str], IAgent]
    """Gives an agent for the model server at a URL."""
    model_endpoint: Callable[[str], IStreamClientEndpoint]
    count_within_limit: CountWithinLimit
    embedding_models: ModelSource
    offload: Offload
    tracer: Tracer
    read_settings: Callable[[], Settings]
    token: str
    most_connections: int
    on_damage: Callable[[], None]


class Gate(MultiService):
    """The whole gate, without its ports. Its child services are the drain and the packages' tasks."""

    def __init__(self, settings: Settings, world: World) -> None:
        super().__init__()
        self.settings = settings
        core = _core(world, lambda: self.settings)
        upkeep = maintenance.build(core)
        hindsight = build_hindsight(core, world.agent)
        gpu = build_gpu(core, world.agent)
        schedule = build_schedule(core, hindsight, gpu)
        drain = build_drain(core, hindsight, gpu, schedule, world.count_within_limit, world.delete_log)
        bank = build_bank(core, hindsight, schedule, drain)
        recall = build_recall(core, hindsight, drain, bank, world.embedding_models)
        status = build_status(core, hindsight, gpu, schedule, drain, recall)
        packages = (hindsight, gpu, schedule, drain, bank, recall, status)
        most = world.most_connections
        self.site = build_web(
            core,
            *packages,
            agent=world.proxy_agent,
            read_settings=world.read_settings,
            token=world.token,
            most_connections=most,
        )
        self.model_proxy = None
        if settings.model:
            agent, endpoint = world.model_agent, world.model_endpoint
            self.model_proxy = build_model_proxy(
                core, hindsight, gpu, agent_for=agent, endpoint_for=endpoint, most_connections=most
            )

        self.drain, self.scheduler, self.database = drain.loop, schedule.scheduler, core.database
        self.listing, self.indexer, self._history = bank.listing, recall.indexer, drain.history
        self._clock = core.clock
        self._packages: list[Package] = [upkeep, *packages, *filter(None, [self.model_proxy])]
        for package in self._packages:
            for service in package.services:
                service.setServiceParent(self)

    async def load(self) -> None:
        """Read back what the last run left, before the site takes a request. A package may use those before it."""
        for package in self._packages:
            for load in package.loaders:
                await load()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.drain.wake()

    async def close(self) -> None:
        """Save what is only in memory, and erase what has been deleted. The next start erases whatever is left."""
        if self.model_proxy:
            await self.model_proxy.saved_usage.save()
        await self._history.save()
        with suppress(TimeoutError):
            await Deferred.fromCoroutine(self.database.vacuum()).addTimeout(_VACUUM_SECONDS_AT_A_STOP, self._clock)


def _core(world: World, settings: Callable[[], Settings]) -> Core:
    database = Database(
        world.pool,
        readers=world.readers,
        reserve=world.reserve,
        on_damage=world.on_damage,
        max_bytes=lambda: settings().limits.queue_bytes,
    )
    clock = Clock(world.monotonic, world.wall, world.asleep)
    return Core(clock, settings, database, Metrics(), world.tracer, world.offload, world.new_id)
