"""Filtering Hindsight's facts by the tags that queued writes will give their documents."""

from collections.abc import Mapping

from hsgate.bank.tags import TagFilter, Tags, is_label
from hsgate.queue.model import Json


def retagged(answer: Json, by_document: Mapping[str, Tags], allows: TagFilter | None, labels: frozenset[str]) -> Json:
    """A recall's answer, with its facts' future tags and without the facts that then fail the filter.

    `allows` is None for a filter that only Hindsight can evaluate. A fact whose tags change is then left out.
    """
    hidden_chunks = set()

    def shown(fact: Json) -> Json | None:
        if (queued := by_document.get(fact.get("document_id") or "")) is None:
            return fact
        present = set(fact.get("tags") or ())
        from_labels = [tag for tag in fact.get("tags") or () if is_label(tag, labels)]  # A fact keeps these.
        possible = [list(dict.fromkeys([*tags, *from_labels])) for tags in queued.possible()]
        if not all(set(tags) == present or (allows and allows(tags)) for tags in possible):
            hidden_chunks.add(fact.get("chunk_id"))
            return None
        return fact if queued.of_items or set(possible[0]) == present else fact | {"tags": possible[0]}

    changed: Json = {"results": [each for fact in answer["results"] if (each := shown(fact))]}
    if sources := answer.get("source_facts"):
        changed["source_facts"] = {key: each for key, fact in sources.items() if (each := shown(fact))}
    if chunks := answer.get("chunks"):
        changed["chunks"] = {key: chunk for key, chunk in chunks.items() if key not in hidden_chunks}
    return answer | changed


def documents_in(answer: Json) -> set[str]:
    facts = [*answer["results"], *(answer.get("source_facts") or {}).values()]
    return {name for fact in facts if (name := fact.get("document_id"))}
