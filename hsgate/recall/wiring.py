"""Builds the search of queued text."""

from dataclasses import dataclass

from hsgate.bank.wiring import BankPackage
from hsgate.core import Core, Package
from hsgate.drain.wiring import DrainPackage
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.answers import Recall
from hsgate.recall.indexer import MODEL_KEPT_SECONDS, Indexer
from hsgate.recall.meaning import ModelSource
from hsgate.tasks import Task

_GATHERING_SECONDS = 0.1


@dataclass(frozen=True)
class RecallPackage(Package):
    answers: Recall
    indexer: Indexer


def build(
    core: Core, hindsight: HindsightPackage, drain: DrainPackage, bank: BankPackage, models: ModelSource
) -> RecallPackage:
    indexer = Indexer(core, models=models, large_retains=bank.retains.large)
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
    keeping = Task(indexer.keep_model, core.clock, every=MODEL_KEPT_SECONDS, gathering=_GATHERING_SECONDS)
    indexer.wake_model = keeping.wake
    return RecallPackage(answers, indexer, services=[indexing, keeping])
