"""Builds a bank as its caller sees it."""

from dataclasses import dataclass

from hsgate.bank.documents import Documents
from hsgate.bank.facts import Facts
from hsgate.bank.gaps import Gaps
from hsgate.bank.listing import Listing
from hsgate.bank.order import DeliverFirst, Order
from hsgate.bank.polls import Operations
from hsgate.bank.retain import FailedReads, Retains, Uploads
from hsgate.core import Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.schedule.wiring import SchedulePackage
from hsgate.tasks import Task

_LOOK_AT_THE_INDEX_SECONDS = 600


@dataclass(frozen=True)
class BankPackage(Package):
    order: Order
    retains: Retains
    uploads: Uploads
    documents: Documents
    listing: Listing
    facts: Facts
    operations: Operations
    failed_reads: FailedReads
    gaps: Gaps


def build(core: Core, hindsight: HindsightPackage, schedule: SchedulePackage, drain: DrainPackage) -> BankPackage:
    client, banks, aliases, monitor = hindsight.client, hindsight.banks, hindsight.aliases, hindsight.monitor
    scheduler, loop, failed_reads = schedule.scheduler, drain.loop, FailedReads(core.clock)
    deliver_first = DeliverFirst(core, drain=loop, scheduler=scheduler, backoff=hindsight.backoff)
    order = Order(core, aliases=aliases, banks=banks, deliver_first=deliver_first)
    retains = Retains(
        core, aliases=aliases, banks=banks, monitor=monitor, failed_reads=failed_reads, order=order, drain=loop
    )
    uploads = Uploads(core, banks=banks, monitor=monitor, retains=retains, order=order)
    documents = Documents(core, banks=banks, monitor=monitor, order=order)
    listing = Listing(core, aliases=aliases, banks=banks, hindsight=client, monitor=monitor, documents=documents)
    facts = Facts(hindsight=client, order=order)
    operations = Operations(
        core,
        aliases=aliases,
        banks=banks,
        drain=loop,
        scheduler=scheduler,
        deletes=drain.deletes,
        restores=drain.restores,
    )

    core.database.before_vacuum(listing.free_memory)
    core.database.before_vacuum(uploads.remove_unused)
    indexing = Task(listing.index, core.clock, every=_LOOK_AT_THE_INDEX_SECONDS, gathering=0.1)
    listing.index_soon = indexing.wake
    gaps = Gaps(core, hindsight=client, banks=banks, drain=loop)
    return BankPackage(
        order, retains, uploads, documents, listing, facts, operations, failed_reads, gaps, services=[indexing]
    )
