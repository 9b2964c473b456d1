"""The wiring: every part of the gate, built from the outside world that it is handed."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IAgent

from hsgate.banks import Banks
from hsgate.chores import Chores
from hsgate.drain.accounts import Accounts
from hsgate.drain.consolidator import Consolidator
from hsgate.drain.controls import Controls
from hsgate.drain.courier import Courier
from hsgate.drain.loop import Drain
from hsgate.drain.planner import Planner
from hsgate.drain.settler import Settler
from hsgate.metrics import Metrics
from hsgate.settings import Settings
from hsgate.store.queue import Pool, Queue, Reserve
from hsgate.tracing import Tracer
from hsgate.upstream.client import Client
from hsgate.upstream.hindsight import Hindsight
from hsgate.upstream.tokens import Fit
from hsgate.version import Version
from hsgate.web import monitoring, own_routes, page
from hsgate.web.admin import Admin
from hsgate.web.blind import FailedReads
from hsgate.web.changes import Changes
from hsgate.web.inquiry import Inquiry
from hsgate.web.listing import Listing
from hsgate.web.polls import Polls
from hsgate.web.reads import Reads
from hsgate.web.relay import Relay
from hsgate.web.retain import Offload, Retains
from hsgate.web.root import Handler, Root
from hsgate.web.routes import Route
from hsgate.web.site import GateSite
from hsgate.web.status import Status
from hsgate.web.urgency import Urgency


@dataclass(frozen=True)
class World:
    """All that the gate knows of time, chance, disks, threads and networks. The simulation supplies its own."""

    clock: IReactorTime
    new_id: Callable[[], str]
    pool: Pool
    reserve: Reserve
    agent: IAgent
    relay_agent: IAgent
    fit: Fit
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
        self.queue = queue = Queue(world.pool, world.reserve, lambda: settings().limits.queue_bytes, world.on_damage)
        client = Client(world.agent, clock)
        hindsight = Hindsight(client, base_url, clock, lambda: settings().drain.submit_timeout_seconds)
        banks = Banks(hindsight, queue, clock)
        self._version = version = Version(hindsight, queue)
        self._chores = Chores(queue, version, banks, clock)

        self._controls = controls = Controls(queue, clock)
        self._planner = planner = Planner(queue, controls, client, settings, clock)
        settler = Settler(queue, hindsight, banks, settings, clock, metrics, tracer)
        courier = Courier(queue, hindsight, banks, settler, world.fit, world.new_id, settings, clock, metrics)
        consolidator = Consolidator(queue, hindsight, settings, clock, metrics)
        accounts = Accounts(metrics, settings)
        self.drain = drain = Drain(planner, courier, consolidator, hindsight, settings, clock, accounts)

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
        status = Status(queue, drain, planner, controls, version, settings, clock)
        admin = Admin(queue, controls, drain, status, world.token, settings, clock)
        own = own_routes.resource(
            monitoring.endpoints(queue, drain, status, metrics, clock) | admin.endpoints() | page.endpoints()
        )
        relay = Relay(world.relay_agent, base_url, lambda: settings().proxy_timeout_seconds, clock)
        root = Root(own, handlers, relay, banks, planner, failed_reads, settings, clock, metrics)
        self.site = GateSite(root.handle, lambda: settings().limits, clock)

    async def load(self) -> None:
        """Read back what the last run left. It must finish before the site takes a request."""
        await self.queue.load()
        await self._controls.load()
        await self._planner.load()
        await self._version.load()
        await self._retains.load()

    def start(self) -> None:
        self._chores.start()
        self.drain.start()

    def stop(self) -> None:
        self._chores.stop()
        self.drain.stop()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.drain.wake()
