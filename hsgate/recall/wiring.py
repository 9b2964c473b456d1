"""Builds the search of queued text."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.answers import Recall
from hsgate.recall.indexer import Indexer, LoadEmbedder
from hsgate.recall.indexes import Indexes
from hsgate.tasks import Task

_FETCH_AGAIN_SECONDS = 3600
_GATHERING_SECONDS = 0.1


@dataclass(frozen=True)
class RecallPackage(Package):
    answers: Recall
    indexes: Indexes
    indexer: Indexer


def build(core: Core, hindsight: HindsightPackage, drain: DrainPackage, load_embedder: LoadEmbedder) -> RecallPackage:
    indexes = Indexes(core.database, core.clock)
    indexer = Indexer(core, indexes=indexes, load_embedder=load_embedder)
    indexing = Task(indexer.run, core.clock, gathering=_GATHERING_SECONDS)
    indexer.wake, core.database.on_writes_changed = indexing.wake, indexer.note_change
    core.database.before_vacuum(indexes.free_memory)
    answers = Recall(
        core,
        hindsight=hindsight.client,
        aliases=hindsight.aliases,
        banks=hindsight.banks,
        deletes=drain.deletes,
        restores=drain.restores,
        indexes=indexes,
        indexer=indexer,
    )
    services = [indexing, Task(indexer.load_model, core.clock, every=_FETCH_AGAIN_SECONDS)]
    return RecallPackage(answers, indexes, indexer, services=services)
