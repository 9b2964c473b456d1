"""Making a queued edit count in Hindsight's own results, before it has been delivered."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from hsgate.bank.tags import TagFilter, is_label
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Unavailable, UpstreamError
from hsgate.locks import Offload
from hsgate.queue.database import Database
from hsgate.queue.model import Caller, Json
from hsgate.recall import edits, queued
from hsgate.recall.edits import Removal
from hsgate.recall.frequencies import Frequencies
from hsgate.recall.queued import Edit

_COMPARISONS_KEPT = 4_000_000
"""In characters of the texts that were compared."""
_LEAST_COST = 2000


@dataclass(frozen=True, slots=True)
class _Comparison:
    removal: Removal | None
    cost: int = _LEAST_COST


@dataclass(frozen=True, kw_only=True)
class StaleFacts:
    database: Database
    hindsight: Hindsight
    offload: Offload
    _compared: LRUCache[tuple[int, int], _Comparison] = field(
        default_factory=lambda: LRUCache(_COMPARISONS_KEPT, lambda comparison: comparison.cost)
    )
    """By the first and the last write of the new text."""

    async def remove(
        self,
        caller: Caller,
        bank: str,
        answer: Json,
        found: dict[str, Edit],
        allows: TagFilter | None,
        labels: frozenset[str],
    ) -> Json:
        """`answer` with the edited documents' facts as they will be. `allows` is None for a fuzzy filter."""
        facts = facts_in(answer)
        gone: list[Json] = []
        for name, edit in found.items():
            own = [fact for fact in facts if fact.get("document_id") == name]
            hidden = [fact for fact in own if not _stays_visible(fact, edit, allows, labels)]
            gone += hidden + await self._removed(caller, bank, name, edit, own)

        def kept(fact: Json) -> Json | None:
            if any(fact is each for each in gone):
                return None
            edit = found.get(fact.get("document_id") or "")
            tags = _tags_after(fact, edit, labels)[0] if edit and not edit.tags.of_items else None
            return fact if tags is None or set(tags) == set(fact.get("tags") or ()) else fact | {"tags": tags}

        changed = {"results": [shown for fact in answer["results"] if (shown := kept(fact))]}
        sources = {key: shown for key, fact in (answer.get("source_facts") or {}).items() if (shown := kept(fact))}
        lost_chunks = {fact.get("chunk_id") for fact in gone}
        chunks = {key: chunk for key, chunk in (answer.get("chunks") or {}).items() if key not in lost_chunks}
        maps = {"source_facts": sources, "chunks": chunks}
        return answer | changed | {name: value for name, value in maps.items() if answer.get(name)}

    async def _removed(self, caller: Caller, bank: str, name: str, edit: Edit, facts: Sequence[Json]) -> list[Json]:
        if not edit.replacement:
            return []
        key = edit.replacement[0], edit.replacement[-1]
        try:
            comparison = self._compared[key] = self._compared.get(key) or await self._compare(caller, bank, name, edit)
        except (UpstreamError, Unavailable):  # Without the stored text, nothing shows that a fact will go.
            return []
        if (removal := comparison.removal) is None:
            return []
        return await self.offload(lambda: [fact for fact in facts if removal.takes(fact["text"], Frequencies)])

    async def _compare(self, caller: Caller, bank: str, name: str, edit: Edit) -> _Comparison:
        stored = (await self.hindsight.get_document(caller, bank, name) or {}).get("original_text")
        if not stored:
            return _Comparison(None)
        new = "\n".join(text for _, text in await self.database.scan(queued.texts, edit.replacement))
        removal = await self.offload(lambda: edits.compare(stored, new))
        return _Comparison(removal, max(len(stored), len(new), _LEAST_COST)) if removal else _Comparison(None)


def facts_in(answer: Json) -> list[Json]:
    return [*answer["results"], *(answer.get("source_facts") or {}).values()]


def _stays_visible(fact: Json, edit: Edit, allows: TagFilter | None, labels: frozenset[str]) -> bool:
    """Hindsight has let it through with the tags that it has now."""
    now = set(fact.get("tags") or ())
    return all(set(tags) == now or (allows and allows(tags)) for tags in _tags_after(fact, edit, labels))


def _tags_after(fact: Json, edit: Edit, labels: frozenset[str]) -> list[list[str]]:
    """A fact keeps the tags that the bank's entity labels gave it."""
    own = [tag for tag in fact.get("tags") or () if is_label(tag, labels)]
    return [list(dict.fromkeys([*tags, *own])) for tags in edit.tags.possible()]
