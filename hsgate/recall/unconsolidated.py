"""Filling in for observations that are yet to be made.

A write leaves the queue when it is delivered, but its observations come only with a consolidation, which people's chat
may put off for hours. Until then, a recall for observations also gets the facts that they will be made from.
"""

from collections.abc import Collection, Sequence

from hsgate.queue.model import Json
from hsgate.recall.passages import CountTokens

_TYPES_OF_FACTS = ("world", "experience")
_FILTERS = ("query", "tags", "tags_match", "tag_groups", "budget", "query_timestamp", "min_scores")
_DEFAULT_TOKENS = 4096


def request_for_facts(request: Json) -> Json | None:
    """The same recall for the types of facts that this one leaves out, if it asks for observations."""
    types = request.get("types")
    if not (isinstance(types, list) and "observation" in types):
        return None
    missing = [each for each in _TYPES_OF_FACTS if each not in types]
    kept = {name: request[name] for name in _FILTERS if request.get(name) is not None}
    return kept | {"types": missing, "max_tokens": _DEFAULT_TOKENS, "include": {"entities": None}} if missing else None


def filled_in(
    request: Json,
    results: Sequence[Json],
    facts: Sequence[Json],
    waiting: Collection[str] | None,
    type_field: str,
    count: CountTokens,
) -> list[Json]:
    """The results, with each `waiting` fact at the rank that it has among all facts. None means that any may wait."""
    merged, known = list(results), {result.get("id") for result in results}
    for rank, fact in enumerate(facts):
        if fact["id"] not in known and (waiting is None or fact["id"] in waiting):
            shown = {key: value for key, value in fact.items() if key != "type"}
            merged.insert(rank, shown | {type_field: "observation", "unconsolidated": True})
    if len(merged) == len(results):
        return merged
    kept, left = [], int(request.get("max_tokens", _DEFAULT_TOKENS))
    for result, size in zip(merged, count([each["text"] for each in merged]), strict=True):
        if size <= left:
            kept.append(result)
            left -= size
    return kept
