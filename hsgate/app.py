"""The wiring: every part of the gate, built from the outside world that it is handed."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.application.service import MultiService
from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IAgent

from hsgate import maintenance
from hsgate.config.settings import Settings
from hsgate.core.writes import Kind
from hsgate.drain.controls import Controls
from hsgate.drain.delivery import Delivery
from hsgate.drain.kinds.consolidation import ConsolidationKind
from hsgate.drain.kinds.no_id_batch import NoIdBatchKind
from hsgate.drain.kinds.retain import RetainKind
from hsgate.drain.kinds.same_id_batch import SameIdBatchKind
from hsgate.drain.loop import Drain, Worker
from hsgate.drain.reconciler import Reconciler
from hsgate.drain.scheduler import Scheduler
from hsgate.drain.submitter import Submitter
from hsgate.drain.telemetry import DrainTelemetry
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.routes import Route
from hsgate.hindsight.server_info import ServerInfo
from hsgate.hindsight.tokens import CountWithinLimit
from hsgate.memory.documents import Documents
from hsgate.memory.failed_reads import FailedReads
from hsgate.memory.listing import Listing
from hsgate.memory.operations import Operations
from hsgate.memory.retains import Offload, Retains
from hsgate.memory.urgency import Urgency
from hsgate.store.database import Database, Pool, Reserve
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer
from hsgate.web.admin.api import Admin
from hsgate.web.admin.monitoring import Monitoring
from hsgate.web.admin.status import Status
from hsgate.web.proxy import Proxy
from hsgate.web.rest import Rest
from hsgate.web.router import Router
from hsgate.web.site import GateSite


@dataclass(frozen=True)
class World:
    """All that the gate knows of time, chance, disks, threads and networks. The simulation supplies its own."""

    clock: IReactorTime
    new_id: Callable[[], str]
    pool: Pool
    reserve: Reserve
    agent: IAgent
    proxy_agent: IAgent
    count_within_limit: CountWithinLimit
    offload: Offload
    tracer: Tracer
    token: str
    on_damage: Callable[[], None]


class Gate(MultiService):
    """Its child services are the drain and the maintenance tasks."""

    # fmt: off
    def __init__(self, initial: Settings, world: World) -> None:
        super().__init__()
        self.settings = initial
        clock, metrics, tracer, base_url = world.clock, Metrics(), world.tracer, initial.hindsight_base_url

        def settings() -> Settings:
            return self.settings

        database = Database(world.pool, reserve=world.reserve, on_damage=world.on_damage,
                            max_bytes=lambda: settings().limits.queue_bytes)
        http = HttpClient(world.agent, clock)
        hindsight = Hindsight(http=http, base_url=base_url, clock=clock,
                              timeout=lambda: settings().drain.submit_timeout_seconds)
        banks, server = Banks(hindsight, database, clock), ServerInfo(hindsight, database)

        controls, telemetry = Controls(database, clock), DrainTelemetry(metrics, tracer, clock)
        scheduler = Scheduler(database=database, controls=controls, http=http, settings=settings, clock=clock)
        kinds = {
            Kind.RETAIN: RetainKind(hindsight, settings),
            Kind.SAME_ID_BATCH: SameIdBatchKind(hindsight, settings),
            Kind.NO_ID_BATCH: NoIdBatchKind(hindsight, settings),
        }
        submitter = Submitter(database=database, hindsight=hindsight, banks=banks, settings=settings, clock=clock,
                              count_within_limit=world.count_within_limit, new_id=world.new_id, metrics=metrics)
        reconciler = Reconciler(database=database, hindsight=hindsight, banks=banks, settings=settings, clock=clock,
                                telemetry=telemetry)
        delivery = Delivery(database=database, banks=banks, kinds=kinds, submitter=submitter, reconciler=reconciler,
                            clock=clock)
        workers: dict[Kind, Worker] = dict.fromkeys(kinds, delivery)
        workers[Kind.CONSOLIDATION] = ConsolidationKind(database=database, hindsight=hindsight, settings=settings,
                                                        clock=clock, metrics=metrics)
        drain = Drain(scheduler=scheduler, workers=workers, hindsight=hindsight, settings=settings, clock=clock,
                      telemetry=telemetry)

        failed_reads = FailedReads(clock)
        urgency = Urgency(database=database, drain=drain, settings=settings, clock=clock)
        retains = Retains(database=database, banks=banks, server=server, failed_reads=failed_reads, urgency=urgency,
                          offload=world.offload, new_id=world.new_id, settings=settings, clock=clock, metrics=metrics,
                          tracer=tracer)
        documents = Documents(database=database, banks=banks, clock=clock)
        listing = Listing(database=database, banks=banks, hindsight=hindsight, server=server)
        operations = Operations(database=database, banks=banks, drain=drain, settings=settings, clock=clock)

        rest = Rest(retains=retains, documents=documents, listing=listing, operations=operations, banks=banks,
                    server=server, hindsight=hindsight, settings=settings)
        status = Status(database=database, drain=drain, scheduler=scheduler, server=server, settings=settings)
        admin = Admin(database=database, controls=controls, drain=drain, status=status, token=world.token,
                      settings=settings, clock=clock)
        monitoring = Monitoring(database=database, drain=drain, status=status, metrics=metrics, clock=clock,
                                started=clock.seconds())
        proxy = Proxy(world.proxy_agent, base_url, timeout=lambda: settings().proxy_timeout_seconds, clock=clock)
        router = Router(own={Route.ADMIN: admin.app.resource(), Route.MONITORING: monitoring.app.resource()},
                        rest=rest, proxy=proxy, banks=banks, scheduler=scheduler, failed_reads=failed_reads,
                        settings=settings, clock=clock, metrics=metrics)

        self.site = GateSite(router.handle, lambda: settings().limits, clock)
        self.database, self.drain, self.scheduler = database, drain, scheduler
        self._loaders = [database.load, controls.load, scheduler.load, server.load, retains.load]
        for service in (*maintenance.services(database, server, banks, clock), drain):
            service.setServiceParent(self)
    # fmt: on

    async def load(self) -> None:
        """Read back what the last run left. It must finish before the site takes a request."""
        for load in self._loaders:
            await load()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.drain.wake()
