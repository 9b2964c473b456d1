"""Builds the search of queued text."""

from dataclasses import dataclass

from hsgate.core import Core, Package
from hsgate.hindsight.wiring import HindsightPackage
from hsgate.recall.answers import Recall
from hsgate.recall.indexes import Indexes


@dataclass(frozen=True)
class RecallPackage(Package):
    answers: Recall
    indexes: Indexes


def build(core: Core, hindsight: HindsightPackage) -> RecallPackage:
    indexes = Indexes(core.database, core.clock)

    core.database.before_vacuum(indexes.free_memory)
    answers = Recall(
        core, hindsight=hindsight.client, aliases=hindsight.aliases, banks=hindsight.banks, indexes=indexes
    )
    return RecallPackage(answers, indexes)
