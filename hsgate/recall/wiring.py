"""Builds the search of queued text."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.answers import Recall
from hsgate.recall.indexer import Indexer, LoadEmbedder
from hsgate.tasks import Task

_FETCH_AGAIN_SECONDS = 3600
_GATHERING_SECONDS = 0.1


@dataclass(frozen=True)
class RecallPackage(Package):
    answers: Recall
    indexer: Indexer


def build(core: Core, hindsight: HindsightPackage, drain: DrainPackage, load_embedder: LoadEmbedder) -> RecallPackage:
    indexer = Indexer(core, load_embedder=load_embedder)
    indexing = Task(indexer.run, core.clock, gathering=_GATHERING_SECONDS)
    indexer.wake, core.database.on_writes_changed = indexing.wake, indexer.note_change
    core.database.before_vacuum(indexer.free_memory)
    answers = Recall(
        core,
        hindsight=hindsight.client,
        aliases=hindsight.aliases,
        banks=hindsight.banks,
        deletes=drain.deletes,
        restores=drain.restores,
        indexer=indexer,
    )
    services = [indexing, Task(indexer.load_model, core.clock, every=_FETCH_AGAIN_SECONDS)]
    return RecallPackage(answers, indexer, services=services)
