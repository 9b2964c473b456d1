"""Placing passages among Hindsight's results, within a recall's budget of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hsgate.queue.model import Json
from hsgate.recall.passages import Passage
from hsgate.recall.query import Query
from hsgate.recall.relevance import score
from hsgate.recall.words import sentences_of

CountTokens = Callable[[Sequence[str]], list[int]]
_BEST_RESULTS = 3
_PASSAGES_AMONG_THE_BEST = 2
_SHARE_OF_THE_BEST = 0.65
"""The share of Hindsight's best score that a passage needs. Below it, it shares only a word or two with the query."""
_SHORTEST_EXCERPT = 16


@dataclass(frozen=True, slots=True)
class Match:
    passage: Passage
    score: float
    is_close: bool = False
    """Whether it is close to the query in meaning, whatever its words."""


def merge(
    matches: Sequence[Match], results: Sequence[Json], query: Query, max_tokens: int, count: CountTokens
) -> list[Passage | Json]:
    """Hindsight's results in their own order, with passages among them. `matches` are best first.

    A passage goes above a result only if it scores more. One that is close in meaning may also go just below the best
    scoring of Hindsight's best three, which all stay within the first five.
    Passages get the tokens that the results leave. They may take up to a third of the budget, but only from the last
    results that they go above, and never from the best three.
    """
    scores = [score(query, result["text"]) for result in results]
    least = _SHARE_OF_THE_BEST * max(scores, default=0)
    matches = [match for match in matches if match.score >= least or match.is_close]
    sizes = count([result["text"] for result in results])
    best, spare = min(_BEST_RESULTS, len(results)), max(max_tokens - sum(sizes), 0)
    room = max(spare, min(max_tokens // 3, max_tokens - sum(sizes[:best])))

    above: dict[int, list[Passage]] = {}  # By the number of the result that they go above.
    used, kept_size = 0, sum(sizes[:best])
    for match, size in _shortened_to(room, matches, query, count):
        place = next((at + 1 for at in reversed(range(len(scores))) if scores[at] >= match.score), 0)
        if match.is_close and results:
            place = min(place, scores.index(max(scores[:best])) + 1)
        if place < best and sum(len(above.get(at, ())) for at in range(best)) >= _PASSAGES_AMONG_THE_BEST:
            place = best
        must_stay = max(kept_size, sum(sizes[:place]))
        if used + size <= min(room, max_tokens - must_stay):
            above.setdefault(place, []).append(match.passage)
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


def _shortened_to(room: int, matches: Sequence[Match], query: Query, count: CountTokens) -> list[tuple[Match, int]]:
    """The matches with their tokens. If the best is too long, it is cut to fit, from the sentence that matches best."""
    sized = list(zip(matches, count([match.passage.text for match in matches]), strict=True))
    if not sized or sized[0][1] <= room:
        return sized
    best = matches[0]
    text = _from_best_sentence(best.passage.text, query)
    while (size := count([text])[0]) > room and len(text) > _SHORTEST_EXCERPT:
        text = text[: len(text) * 4 // 5]
    return [(replace(best, passage=replace(best.passage, text=text)), size), *sized[1:]]


def _from_best_sentence(text: str, query: Query) -> str:
    """A text from the sentence that matches best, with the label of that sentence's line."""
    sentence = max(sentences_of(text), key=lambda each: score(query, each))
    start = text.index(sentence)
    label, colon, _ = text[text.rfind("\n", 0, start) + 1 : start].partition(": ")
    return (label + colon if colon else "") + text[start:]
