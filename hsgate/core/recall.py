"""Sharing a recall's budget of tokens between queued passages and Hindsight's own results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from hsgate.core.writes import Json

CountTokens = Callable[[Sequence[str]], list[int]]
_SHORTEST_EXCERPT = 16


@dataclass(frozen=True, slots=True)
class Passage:
    id: str
    text: str = field(repr=False)
    document: str
    date: str | None
    context: str | None = field(repr=False)
    tags: list[str]
    metadata: dict[str, str] | None = field(repr=False)


def within(
    passages: Sequence[Passage], budget: int, terms: Sequence[str], count: CountTokens
) -> tuple[list[Passage], int]:
    """The best that fit, and their tokens. If none does, as much of the best as fits, from where it matches."""
    chosen, used = [], 0
    for passage, tokens in zip(passages, count([passage.text for passage in passages]), strict=True):
        if used + tokens <= budget:
            chosen.append(passage)
            used += tokens
    if chosen or not passages:
        return chosen, used
    text = passages[0].text
    found = min((at for term in terms if (at := text.lower().find(term)) >= 0), default=0)
    text = text[max(text.rfind("\n", 0, found), text.rfind(" ", 0, max(found - 40, 0))) + 1 :]
    while (tokens := count([text])[0]) > budget and len(text) > _SHORTEST_EXCERPT:
        text = text[: len(text) * 4 // 5]
    return ([replace(passages[0], text=text)], tokens) if tokens <= budget else ([], 0)


def share(
    passages: Sequence[Passage], results: Sequence[Json], max_tokens: int, terms: Sequence[str], count: CountTokens
) -> tuple[list[Passage], list[Json]]:
    """Passages get what Hindsight's results leave, or a third if that is more. Its last results make the room."""
    totals = list(accumulate(count([result["text"] for result in results])))
    chosen, used = within(passages, max(max_tokens - max(totals, default=0), max_tokens // 3), terms, count)
    return chosen, [
        result for result, total in zip(results, totals, strict=True) if total + used <= max_tokens or not used
    ]
