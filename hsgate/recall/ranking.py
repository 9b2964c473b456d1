"""Placing passages among Hindsight's results, within a recall's budget of tokens."""

from collections.abc import Sequence

from hsgate.queue.model import Json
from hsgate.recall import passages
from hsgate.recall.passages import CountTokens, Match, Passage

BEST_RESULTS = 3
_PASSAGES_AMONG_THE_BEST = 2
_SHARE_OF_THE_BEST = 0.65
"""The share of Hindsight's best score that a match needs. Below it, it shares only a word or two with the query."""


def with_those_beside(matches: Sequence[Match], beside: Sequence[Match]) -> list[Match]:
    """The matches for the query, with those that bear on a result of Hindsight's just after the best of them."""
    also_beside = {match.lead.rowid: match for match in beside}
    best = [also_beside.pop(match.lead.rowid, match) for match in matches[:_PASSAGES_AMONG_THE_BEST]]
    return [*best, *also_beside.values(), *matches[_PASSAGES_AMONG_THE_BEST:]]


def merge(
    matches: Sequence[Match], results: Sequence[Json], scores: Sequence[float], max_tokens: int, count: CountTokens
) -> list[Passage | Json]:
    """Hindsight's results in their own order, with passages among them. `matches` are best first.

    Hindsight's best three all stay within the first five. Passages get the tokens that the results leave. They may
    take up to a third of the budget, but only from the last results that they go above, and never from the best three.
    """
    least = _SHARE_OF_THE_BEST * max(scores, default=0)
    matches = [match for match in matches if match.score >= least or match.is_close or match.beside is not None]
    sizes = count([result["text"] for result in results])
    best, spare = min(BEST_RESULTS, len(results)), max(max_tokens - sum(sizes), 0)
    room = max(spare, min(max_tokens // 3, max_tokens - sum(sizes[:best])))
    found = passages.assemble(matches, room, count)

    above: dict[int, list[Passage]] = {}  # By the number of the result that they go above.
    used, kept_size = 0, sum(sizes[:best])
    for (passage, match), size in zip(found, count([passage.text for passage, _ in found]), strict=True):
        place = _place_for(match, scores)
        if place < best and sum(len(above.get(at, ())) for at in range(best)) >= _PASSAGES_AMONG_THE_BEST:
            place = best
        must_stay = max(kept_size, sum(sizes[:place]))
        if used + size <= min(room, max_tokens - must_stay):
            above.setdefault(place, []).append(passage)
            used, kept_size = used + size, must_stay

    merged: list[Passage | Json] = []
    left = max_tokens - used
    for at, result in enumerate(results):
        merged += above.pop(at, ())
        left -= sizes[at]
        if used and left < 0:
            break
        merged.append(result)
    return merged + [passage for rest in above.values() for passage in rest]


def _place_for(match: Match, scores: Sequence[float]) -> int:
    """The number of the result that a match goes above. That is the first from which all results score less."""
    place = next((at + 1 for at in reversed(range(len(scores))) if scores[at] >= match.score), 0)
    if match.beside is not None:  # Of two versions that match equally, the newer goes first.
        return min(place, match.beside + (not match.restates or match.score < scores[match.beside]))
    if match.is_close and scores:  # It may go just below the best scoring of Hindsight's best three.
        return min(place, scores.index(max(scores[:BEST_RESULTS])) + 1)
    return place
