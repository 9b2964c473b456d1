"""Hindsight's tag filters."""

from collections.abc import Callable, Collection
from typing import Any

from hsgate.core.writes import Json

TagFilter = Callable[[Collection[str]], bool]


def matches(wanted: Collection[str], how: str, tags: Collection[str]) -> bool:
    """`tags` and `tags_match` at the top of a request, where no tags mean no filter."""
    return _leaf(set(wanted), how, set(tags)) if wanted or how == "exact" else True


def filter_of(request: Json) -> TagFilter | None:
    """That of a recall or a reflect. None if only Hindsight can evaluate it."""
    try:
        wanted, how = _texts(request.get("tags") or []), _match(request.get("tags_match", "any"))
        groups = [_group(group) for group in request.get("tag_groups") or ()]
    except (ValueError, TypeError, RecursionError):
        return None
    return lambda tags: matches(wanted, how, tags) and all(group(tags) for group in groups)


def _group(group: Any) -> TagFilter:
    match group:
        case {"tags": wanted} if group.get("resolve", "exact") == "exact":
            names, how = _texts(wanted), _match(group.get("match", "any_strict"))
            return lambda tags: _leaf(names, how, set(tags))
        case {"and": list(parts), **others} | {"or": list(parts), **others} if parts and not others:
            filters, combine = [_group(part) for part in parts], all if "and" in group else any
            return lambda tags: combine(each(tags) for each in filters)
        case {"not": part, **others} if not others:
            inner = _group(part)
            return lambda tags: not inner(tags)
    raise ValueError("a fuzzy or unknown group")


def _leaf(wanted: set[str], how: str, tags: set[str]) -> bool:
    if how == "exact":
        return wanted == tags
    if not tags:
        return not how.endswith("_strict")
    return wanted <= tags if how.startswith("all") else not wanted.isdisjoint(tags)


def _texts(value: object) -> set[str]:
    if not (isinstance(value, list) and all(isinstance(tag, str) for tag in value)):
        raise ValueError("not a list of tags")
    return set(value)


def _match(value: object) -> str:
    if value not in ("any", "all", "any_strict", "all_strict", "exact"):
        raise ValueError("an unknown way to match")
    return str(value)
