"""How well a text matches a query. One measure serves for passages and for Hindsight's own results.

A text scores the weight of the words that one of its sentences shares with one sentence of the query. Words in its
other sentences count for less, since they more often meet by chance. A text that is longer than a fact has more such
chances, and its score is reduced for that.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from math import log, sqrt
from statistics import median_low
from typing import NamedTuple

from hsgate.recall.query import Query
from hsgate.recall.transcripts import Line
from hsgate.recall.words import is_question, sentences_of, terms_of

_IN_ANOTHER_SENTENCE = 0.7
_TERMS_IN_A_FACT = 30
_LENGTH_PENALTY = 0.1

_SHARE_NEEDED = 0.6
_FLOOR_PER_ROOT = 0.8
_HIGHEST_FLOOR = 3.3
"""The highest floor. A word that is too rare for the lists reaches it alone, and so do two uncommon ones."""

_SMALL_TALK_WEIGHT = 1.5
_SMALL_TALK_PASSAGES, _SMALL_TALK_SHARE = 5, 0.01
_PER_PAIR = 0.2


class Sentence(NamedTuple):
    """A sentence as terms, joined by spaces."""

    label: str
    terms: str
    is_question: bool = False


class Assessment(NamedTuple):
    score: float
    shared: list[str]
    """The query's words that it holds."""
    wording: float
    by_sentence: list[list[str]]
    """The words that each of its sentences holds."""


def sentence(label: str, text: str) -> Sentence:
    return Sentence(_terms_of_label(label), " ".join(terms_of(text)), is_question(text))


def sentences(lines: Iterable[Line]) -> list[Sentence]:
    return [found for label, text in lines for each in sentences_of(text) if (found := sentence(label, each)).terms]


def floor(query: Query) -> float:
    """The least that a passage must match: most of a short query's weight, and a smaller share of a long one's."""
    total = max(query.weights.values()) if query.is_all_common else sum(query.weights.values())
    return min(_SHARE_NEEDED * total, _FLOOR_PER_ROOT * sqrt(total), _HIGHEST_FLOOR)


def words_to_look_up(query: Query) -> tuple[list[str], float]:
    """The query's words to look up, and the weight of them that a passage needs to be worth assessing.

    A long query's lightest words are left out. They would take most of the time, and seldom decide anything.
    """
    lightest = min(floor(query) / 3, median_low(query.weights.values()))
    words = [word for word, weight in query.weights.items() if weight >= lightest]
    return words, floor(query) / (1 + _PER_PAIR) - (lightest if len(words) < len(query.weights) else 0)


def assess(query: Query, title: Sentence, text: Sequence[Sentence]) -> Assessment | None:
    """How well a passage matches, or None if it does not bear on the query."""
    if not (new := _without_repeats(query, text)):
        return None
    shared = _shared_words([title, *new], query.weights)
    matched, wording = _match(query, [title, *new], shared), _wording(query, new, shared)
    if matched < floor(query) / min(wording, 1 + _PER_PAIR):
        return None
    by_sentence = [_shared_words([Sentence("", each.terms)], shared) if each in new else [] for each in text]
    return Assessment(_for_length(matched, text), shared, wording, by_sentence)


def score(query: Query, text: str) -> float:
    found = sentences([Line("", text)])
    return _for_length(_match(query, found, _shared_words(found, query.weights)), found)


def small_talk(query: Query, holders: Mapping[str, int], passages: int) -> set[str]:
    """The words of a remark that are common in general and in the queue as well. They make nothing relevant."""
    many = max(_SMALL_TALK_PASSAGES, _SMALL_TALK_SHARE * passages)
    common = {word for word, count in holders.items() if count > many and query.weights[word] < _SMALL_TALK_WEIGHT}
    return common if query.is_remark else set()


@lru_cache(maxsize=64)
def _terms_of_label(label: str) -> str:
    return " ".join(terms_of(label))


def _without_repeats(query: Query, text: Sequence[Sentence]) -> list[Sentence]:
    """The sentences that tell the asker something. A repeated question stays if the text goes on to answer it."""
    if query.is_all_common:  # Its pairs, such as "where do", begin many another question.
        text = [sentence for sentence in text if not sentence.is_question]
    last_new = max((at for at, sentence in enumerate(text) if sentence.terms not in query.repeats), default=-1)
    return [
        sentence
        for at, sentence in enumerate(text)
        if sentence.terms not in query.repeats or (sentence.is_question and at < last_new)
    ]


def _shared_words(text: Sequence[Sentence], words: Iterable[str]) -> list[str]:
    whole = "".join(map(_padded, text))
    return [word for word in words if f" {word} " in whole]


def _match(query: Query, text: Sequence[Sentence], shared: Collection[str]) -> float:
    """The score before any allowance for length."""
    by_sentence: dict[int, list[str]] = {}
    for word in shared:
        for number in query.sentences_with[word]:
            by_sentence.setdefault(number, []).append(word)
    best, weights = 0.0, query.weights
    for asked in by_sentence.values():
        anywhere = together = sum(weights[word] for word in asked)
        if len(asked) > 1 and len(text) > 1:
            together = max(sum(weights[w] for w in asked if f" {w} " in each) for each in map(_padded, text))
        best = max(best, together + _IN_ANOTHER_SENTENCE * (anywhere - together))
    return best


def _for_length(matched: float, text: Sequence[Sentence]) -> float:
    """A score reduced for length. It is rounded, so that the same words score the same in whatever order."""
    length = sum(sentence.terms.count(" ") + 1 for sentence in text)
    return round(matched / (1 + _LENGTH_PENALTY * log(max(length / _TERMS_IN_A_FACT, 1))), 6)


def _wording(query: Query, text: Sequence[Sentence], shared: Iterable[str]) -> float:
    """A factor for words in the query's own order: "I parked" fits "Where did I park?" better than "a park"."""
    pairs = {pair for word in shared for pair in query.pairs_with.get(word, ())}
    return 1 + _PER_PAIR * len(_shared_words(text, pairs))


def _padded(sentence: Sentence) -> str:
    return f" {sentence.label} | {sentence.terms} "
