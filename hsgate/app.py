"""The wiring: every part of the gate, built from the outside world that it is handed."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.application.service import MultiService
from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IAgent

from hsgate import maintenance
from hsgate.bank.documents import Documents
from hsgate.bank.facts import Facts
from hsgate.bank.listing import Listing
from hsgate.bank.order import DeliverFirst, Order
from hsgate.bank.polls import Operations
from hsgate.bank.retain import FailedReads, Retains, Uploads
from hsgate.clock import Clock
from hsgate.config.settings import ModelSettings, Settings
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.deletes import Deletes
from hsgate.drain.deliver import Delivery
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.follow_on import FollowOn
from hsgate.drain.history import History
from hsgate.drain.loop import Drain, Worker
from hsgate.drain.stuck import Stuck
from hsgate.drain.transports import AsyncRetain, SyncRetain, Transport, Transports, Upload
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.watch import Watch
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.probe import Probe
from hsgate.hindsight.routes import Action
from hsgate.hindsight.tokens import CountWithinLimit
from hsgate.locks import Offload
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.listener import Listener, reply_to_failure
from hsgate.model_proxy.pacing import Pacing
from hsgate.model_proxy.recovery import Recovery
from hsgate.model_proxy.upstream import ModelServer
from hsgate.queue import meta
from hsgate.queue.database import Database, Pool, Reserve
from hsgate.queue.model import Kind
from hsgate.recall.answers import Recall
from hsgate.recall.search import Search
from hsgate.schedule.controls import Controls
from hsgate.schedule.scheduler import Scheduler
from hsgate.status.counts import RecentErrors, Unpaced
from hsgate.status.lists import Lists
from hsgate.status.snapshot import Snapshots
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer
from hsgate.web.admin.api import Admin
from hsgate.web.admin.monitoring import Monitoring
from hsgate.web.exchange import reply_to_error
from hsgate.web.mcp_tools import OfferedTools
from hsgate.web.pipeline import Pipeline
from hsgate.web.recorder import Recorder
from hsgate.web.relay import Relay
from hsgate.web.router import Router
from hsgate.web.server import GateSite


@dataclass(frozen=True)
class World:
    """All that the gate knows of time, chance, disks, threads and networks. The simulation supplies its own."""

    monotonic: IReactorTime
    wall: Callable[[], float]
    asleep: Callable[[], float]
    """Seconds for which the machine has been suspended, in all."""
    new_id: Callable[[], str]
    pool: Pool
    readers: Pool
    reserve: Reserve
    agent: IAgent
    proxy_agent: IAgent
    model_agent: Callable[[str], IAgent]
    """For the model server at that URL."""
    count_within_limit: CountWithinLimit
    offload: Offload
    tracer: Tracer
    token: str
    most_connections: int
    on_damage: Callable[[], None]


@dataclass(frozen=True)
class ModelProxy:
    site: GateSite
    dispatcher: Dispatcher
    listen: str


class Gate(MultiService):
    """Its child services are the drain and the maintenance tasks."""

    def __init__(self, initial: Settings, world: World) -> None:
        super().__init__()
        self.settings = initial
        self.clock = clock = Clock(world.monotonic, world.wall, world.asleep)
        metrics, base_url = Metrics(), initial.hindsight_base_url

        def settings() -> Settings:
            return self.settings

        self.database = database = Database(
            world.pool,
            readers=world.readers,
            reserve=world.reserve,
            on_damage=world.on_damage,
            max_bytes=lambda: settings().limits.queue_bytes,
        )

        # Hindsight.
        http, keys, backoff = HttpClient(world.agent, clock), Keys(database), Backoff()
        hindsight = Hindsight(
            http=http,
            keys=keys,
            base_url=base_url,
            clock=clock,
            timeout=lambda: settings().drain.submit_timeout_seconds,
        )
        banks = Banks(hindsight=hindsight, keys=keys, backoff=backoff, database=database, clock=clock)
        aliases = Aliases(banks=banks, database=database)
        monitor = Monitor(
            probe=Probe(http, base_url),
            keys=keys,
            backoff=backoff,
            database=database,
            clock=clock,
            one_caller=not initial.identity_headers,
        )

        # The schedule and the drain.
        usage = ModelUsage()
        controls, telemetry = Controls(database, usage, clock), DrainTelemetry(metrics, world.tracer, clock)
        self.scheduler = scheduler = Scheduler(
            database=database,
            controls=controls,
            backoff=backoff,
            busy=Watch(for_window=False, http=http, settings=settings, clock=clock),
            windows=Watch(for_window=True, http=http, settings=settings, clock=clock),
            usage=usage,
            settings=settings,
            clock=clock,
        )
        by_kind: dict[Kind, Transport] = {
            Kind.RETAIN: AsyncRetain(hindsight),
            Kind.MULTI_ITEM: SyncRetain(hindsight, settings),
            Kind.UPLOAD: Upload(hindsight, database, settings),
        }
        transports = Transports(by_kind, hindsight, clock)
        deletes = Deletes(
            database=database, hindsight=hindsight, aliases=aliases, banks=banks, transports=transports, clock=clock
        )
        delivery = Delivery(
            database=database,
            hindsight=hindsight,
            transports=transports,
            aliases=aliases,
            banks=banks,
            monitor=monitor,
            deletes=deletes,
            scheduler=scheduler,
            telemetry=telemetry,
            count_within_limit=world.count_within_limit,
            new_id=world.new_id,
            settings=settings,
            clock=clock,
        )
        follow_on = FollowOn(hindsight=hindsight, monitor=monitor)
        consolidations = Consolidations(
            database=database,
            hindsight=hindsight,
            aliases=aliases,
            keys=keys,
            follow_on=follow_on,
            settings=settings,
            clock=clock,
            metrics=metrics,
        )
        workers: dict[Kind, Worker] = {**dict.fromkeys(by_kind, delivery), Kind.CONSOLIDATION: consolidations}
        history = History(database=database, scheduler=scheduler, settings=settings, clock=clock)
        self.drain = drain = Drain(
            scheduler=scheduler,
            workers=workers,
            follow_on=follow_on,
            history=history,
            backoff=backoff,
            telemetry=telemetry,
            usage=usage,
            settings=settings,
            clock=clock,
        )
        stuck = Stuck(
            database=database,
            hindsight=hindsight,
            monitor=monitor,
            banks=banks,
            transports=transports,
            follow_on=follow_on,
            clock=clock,
        )

        # A bank as its caller sees it.
        failed_reads = FailedReads(clock)
        deliver_first = DeliverFirst(database=database, drain=drain, settings=settings, clock=clock)
        order = Order(database=database, aliases=aliases, banks=banks, deliver_first=deliver_first)
        retains = Retains(
            database=database,
            aliases=aliases,
            banks=banks,
            monitor=monitor,
            failed_reads=failed_reads,
            drain=drain,
            order=order,
            offload=world.offload,
            new_id=world.new_id,
            settings=settings,
            clock=clock,
            metrics=metrics,
            tracer=world.tracer,
        )
        uploads = Uploads(
            database=database,
            banks=banks,
            monitor=monitor,
            retains=retains,
            order=order,
            new_id=world.new_id,
            clock=clock,
        )
        documents = Documents(
            database=database, banks=banks, monitor=monitor, order=order, offload=world.offload, clock=clock
        )
        listing = Listing(
            database=database,
            aliases=aliases,
            banks=banks,
            hindsight=hindsight,
            monitor=monitor,
            documents=documents,
            offload=world.offload,
            clock=clock,
        )
        operations = Operations(
            database=database,
            aliases=aliases,
            banks=banks,
            drain=drain,
            deletes=deletes,
            settings=settings,
            clock=clock,
        )
        search = Search(database, clock)
        recall = Recall(
            database=database,
            aliases=aliases,
            hindsight=hindsight,
            banks=banks,
            search=search,
            count_tokens=tokens.count,
            settings=settings,
            clock=clock,
        )

        # The gate's own routes.
        unpaced, recent_errors = Unpaced(), RecentErrors(clock)
        snapshots = Snapshots(
            database=database,
            drain=drain,
            scheduler=scheduler,
            monitor=monitor,
            unpaced=unpaced,
            recent_errors=recent_errors,
            stuck=stuck,
            search=search,
            settings=settings,
        )
        lists = Lists(database=database, drain=drain, settings=settings)
        admin = Admin(
            database=database,
            controls=controls,
            drain=drain,
            snapshots=snapshots,
            lists=lists,
            stuck=stuck,
            monitor=monitor,
            token=world.token,
            settings=settings,
            clock=clock,
        )
        monitoring = Monitoring(database=database, drain=drain, snapshots=snapshots, metrics=metrics, clock=clock)

        # The listener.
        pipeline = Pipeline(
            banks=banks,
            order=order,
            deletes=deletes,
            retains=retains,
            uploads=uploads,
            documents=documents,
            listing=listing,
            operations=operations,
            recall=recall,
            facts=Facts(hindsight=hindsight, order=order),
            monitor=monitor,
            offload=world.offload,
        )
        relay = Relay(
            world.proxy_agent,
            base_url,
            on_failure=reply_to_error,
            timeout=lambda: settings().proxy_timeout_seconds,
            clock=clock,
        )
        offered_tools = OfferedTools(clock)
        recorder = Recorder(
            offered_tools=offered_tools,
            banks=banks,
            keys=keys,
            scheduler=scheduler,
            consolidations=consolidations,
            failed_reads=failed_reads,
            recent_errors=recent_errors,
            unpaced=unpaced,
            usage=usage,
            metrics=metrics,
            clock=clock,
        )
        router = Router(
            own={Action.ADMIN: admin.app.resource(), Action.MONITORING: monitoring.app.resource()},
            pipeline=pipeline,
            relay=relay,
            recorder=recorder,
            offered_tools=offered_tools,
            keys=keys,
            monitor=monitor,
            new_id=world.new_id,
            settings=settings,
            clock=clock,
        )
        self.site = GateSite(
            router.handle, largest_body=router.largest_body, most_connections=world.most_connections, clock=clock
        )

        # The model proxy.
        self.model_proxy, recovery = None, None
        if initial.model:
            self.model_proxy = _model_proxy(initial.model, world, drain, monitor, settings)
            recovery = Recovery(hindsight=hindsight, keys=keys)
        self.saved_usage = maintenance.SavedUsage(database, usage)

        with_saved_state = (database, keys, aliases, controls, scheduler, history, monitor, retains, deletes, delivery)
        self._loaders = [part.load for part in (*with_saved_state, self.saved_usage)]
        tasks = maintenance.services(
            database=database,
            monitor=monitor,
            aliases=aliases,
            uploads=uploads,
            search=search,
            listing=listing,
            follow_on=follow_on,
            recovery=recovery,
            saved_usage=self.saved_usage,
            settings=settings,
            clock=clock,
        )
        for service in (*tasks, drain):
            service.setServiceParent(self)

    async def load(self) -> None:
        """Read back what the last run left. It must finish before the site takes a request."""
        self.clock.resume(await self.database.read(meta.get, "skew", 0))
        for load in self._loaders:
            await load()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.drain.wake()


def _model_proxy(
    model: ModelSettings, world: World, drain: Drain, monitor: Monitor, settings: Callable[[], Settings]
) -> ModelProxy:
    usage, clock = drain.usage, drain.clock
    pacing = Pacing(drain=drain, scheduler=drain.scheduler, usage=usage, settings=settings, clock=clock)
    dispatcher = Dispatcher(pacing=pacing, usage=usage, model=model, settings=settings, clock=clock)
    relay = Relay(
        world.model_agent(model.base_url),
        model.base_url,
        on_failure=reply_to_failure,
        timeout=lambda: settings().proxy_timeout_seconds,
        clock=clock,
    )
    listener = Listener(
        relay=relay,
        server=ModelServer(relay),
        dispatcher=dispatcher,
        usage=usage,
        monitor=monitor,
        model=model,
        settings=settings,
        clock=clock,
    )
    site = GateSite(
        listener.handle,
        largest_body=listener.largest_body,
        keeps_in_memory=listener.keeps_in_memory,
        most_connections=world.most_connections,
        clock=clock,
    )
    return ModelProxy(site, dispatcher, model.listen)
