"""The wiring: every part of the gate, built from the outside world that it is handed."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IAgent

from hsgate.config.settings import Settings
from hsgate.drain.consolidator import Consolidator
from hsgate.drain.controls import Controls
from hsgate.drain.loop import Drain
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
from hsgate.maintenance import Maintenance
from hsgate.store.database import Database, Pool, Reserve
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer
from hsgate.web.admin import endpoints, monitoring, page
from hsgate.web.admin.api import Admin
from hsgate.web.admin.status import Status
from hsgate.web.changes import Changes
from hsgate.web.failed_reads import FailedReads
from hsgate.web.inquiry import Inquiry
from hsgate.web.listing import Listing
from hsgate.web.polls import Polls
from hsgate.web.proxy import Proxy
from hsgate.web.reads import Reads
from hsgate.web.retain import Offload, Retains
from hsgate.web.router import Handler, Router
from hsgate.web.site import GateSite
from hsgate.web.urgency import Urgency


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


class Gate:
    def __init__(self, initial: Settings, world: World) -> None:
        self.settings = initial
        clock = world.clock

        def settings() -> Settings:
            return self.settings

        metrics, tracer, base_url = Metrics(), world.tracer, initial.hindsight_base_url
        self.database = queue = Database(
            world.pool, world.reserve, lambda: settings().limits.queue_bytes, world.on_damage
        )
        client = HttpClient(world.agent, clock)
        hindsight = Hindsight(client, base_url, clock, lambda: settings().drain.submit_timeout_seconds)
        banks = Banks(hindsight, queue, clock)
        self._version = version = ServerInfo(hindsight, queue)
        self._maintenance = Maintenance(queue, version, banks, clock)

        self._controls = controls = Controls(queue, clock)
        self._scheduler = scheduler = Scheduler(queue, controls, client, settings, clock)
        reconciler = Reconciler(queue, hindsight, banks, settings, clock, metrics, tracer)
        submitter = Submitter(
            queue, hindsight, banks, reconciler, world.count_within_limit, world.new_id, settings, clock, metrics
        )
        consolidator = Consolidator(queue, hindsight, settings, clock, metrics)
        accounts = DrainTelemetry(metrics, settings)
        self.drain = drain = Drain(scheduler, submitter, consolidator, hindsight, settings, clock, accounts)

        failed_reads, inquiry = FailedReads(clock), Inquiry(queue, banks, hindsight, settings)
        urgency = Urgency(queue, drain, settings, clock)
        self._retains = Retains(
            queue, banks, version, failed_reads, urgency, world.offload, world.new_id, settings, clock, metrics, tracer
        )
        reads, changes = Reads(queue, banks, inquiry, version), Changes(queue, banks, inquiry, clock)
        polls = Polls(queue, inquiry, drain, settings, clock)
        handlers: dict[Route, Handler] = {
            Route.RETAIN: self._retains.accept,
            Route.VERSION: reads.hindsight_version,
            Route.STATS: reads.stats,
            Route.GET_DOCUMENT: reads.document,
            Route.LIST_DOCUMENTS: Listing(queue, banks, inquiry, version).documents,
            Route.PATCH_DOCUMENT: changes.patch_document,
            Route.DELETE_DOCUMENT: changes.delete_document,
            Route.CLEAR_BANK: changes.clear_bank,
            Route.DELETE_BANK: changes.delete_bank,
            Route.GET_OPERATION: polls.status,
            Route.CANCEL_OPERATION: polls.cancel,
        }
        status = Status(queue, drain, scheduler, controls, version, settings, clock)
        admin = Admin(queue, controls, drain, status, world.token, settings, clock)
        own = endpoints.resource(
            monitoring.endpoints(queue, drain, status, metrics, clock) | admin.endpoints() | page.endpoints()
        )
        relay = Proxy(world.proxy_agent, base_url, lambda: settings().proxy_timeout_seconds, clock)
        root = Router(own, handlers, relay, banks, scheduler, failed_reads, settings, clock, metrics)
        self.site = GateSite(root.handle, lambda: settings().limits, clock)

    async def load(self) -> None:
        """Read back what the last run left. It must finish before the site takes a request."""
        await self.database.load()
        await self._controls.load()
        await self._scheduler.load()
        await self._version.load()
        await self._retains.load()

    def start(self) -> None:
        self._maintenance.start()
        self.drain.start()

    def stop(self) -> None:
        self._maintenance.stop()
        self.drain.stop()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.drain.wake()
