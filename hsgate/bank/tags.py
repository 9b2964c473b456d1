"""Hindsight's tag filters."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hsgate.queue.model import Json

TagFilter = Callable[[Collection[str]], bool]
_Test = Callable[[set[str]], set[bool]]
"""A test of tags, which gives the outcomes that are possible."""
_ANOTHER_LABEL = "\0"


@dataclass(frozen=True, slots=True)
class Tags:
    """The tags that a document's facts will have, which its newest write decides."""

    seq: int
    of_document: list[str]
    of_items: Sequence[list[str]] = ()
    """Each item's tags, if that write has several. Its facts get their own item's, and older facts may get any."""

    def possible(self, seq: int | None = None, item: int = 0) -> list[list[str]]:
        """The sets of tags that a fact may end up with, if it comes from that item of that write."""
        return [self.of_items[item]] if self.of_items and seq == self.seq else [self.of_document, *self.of_items]


def matches(wanted: Collection[str], how: str, tags: Collection[str]) -> bool:
    """Whether tags pass the `tags` and `tags_match` at the top of a request, where no tags mean no filter."""
    return _leaf(set(wanted), how, set(tags)) if wanted or how == "exact" else True


def filter_of(request: Json, labels: Collection[str] = ()) -> TagFilter | None:
    """The tag filter of a recall or a reflect. None if only Hindsight can evaluate it.

    `labels` are the keys of the tags that extraction may add. Tags then pass only if they would whatever it adds.
    """
    try:
        wanted, how = _texts(request.get("tags") or []), _match(request.get("tags_match", "any"))
        tests = [_group(group, labels) for group in request.get("tag_groups") or ()]
    except (ValueError, TypeError, RecursionError):
        return None
    if wanted or how == "exact":
        tests.append(partial(_outcomes, wanted, how, labels))
    return lambda tags: all(test(set(tags)) == {True} for test in tests)


def is_label(tag: str, labels: Collection[str]) -> bool:
    key, colon, _ = tag.partition(":")
    return bool(colon) and key.lower() in labels


def _group(group: Any, labels: Collection[str]) -> _Test:
    match group:
        case {"tags": wanted} if group.get("resolve", "exact") == "exact":
            return partial(_outcomes, _texts(wanted), _match(group.get("match", "any_strict")), labels)
        case {"and": list(parts), **others} | {"or": list(parts), **others} if parts and not others:
            tests, combine = [_group(part, labels) for part in parts], all if "and" in group else any
            return lambda tags: {combine(extreme(test(tags)) for test in tests) for extreme in (min, max)}
        case {"not": part, **others} if not others:
            inner = _group(part, labels)
            return lambda tags: {not outcome for outcome in inner(tags)}
    raise ValueError("a fuzzy or unknown group")


def _outcomes(wanted: set[str], how: str, labels: Collection[str], tags: set[str]) -> set[bool]:
    """The possible outcomes of one condition, given that extraction may add no tag, the wanted ones, or another."""
    added: list[set[str]] = [set()]
    if labels:
        added += [{tag for tag in wanted if is_label(tag, labels)}, {_ANOTHER_LABEL}]
    return {_leaf(wanted, how, tags | more) for more in added}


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
