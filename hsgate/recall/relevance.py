"""How well a text matches a query. One measure serves for queued turns and for Hindsight's own results.

A text scores the weight of the terms that one of its sentences shares with one sentence of the query. Terms in its
other sentences count for less, since they more often meet by chance. A text that is longer than a fact has more such
chances, and its score is reduced for that.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import log, sqrt
from statistics import median_low
from typing import NamedTuple

from hsgate.recall.query import THEN, Query
from hsgate.recall.transcripts import Speaker, Turn, speaker_of
from hsgate.recall.words import (
    SENTENCE_BREAK,
    is_personal,
    is_question,
    is_statement,
    only_asks,
    sentences_of,
    words_by_sentence,
    words_of,
)

_IN_ANOTHER_SENTENCE = 0.7
_WORDS_IN_A_FACT = 30
_LENGTH_PENALTY = 0.1

_SHARE_NEEDED = 0.6
_FLOOR_PER_ROOT = 0.8
_HIGHEST_FLOOR = 3.3
"""The highest floor. A word that is too rare for the lists reaches it alone, and so do two uncommon ones."""

_SMALL_TALK_WEIGHT = 1.5
_SMALL_TALK_TURNS, _SMALL_TALK_SHARE = 5, 0.005
_RARE_WORD = 2.5
_PER_PAIR = 0.2


class Sentence(NamedTuple):
    text: str
    terms: str
    """Its words as the query's terms, with a space on each side of every one."""


class Assessment(NamedTuple):
    score: float
    wording: float
    """A factor for terms in the query's own order: "I parked" fits "Where did I park?" better than "a park"."""
    shared: list[str]
    """The query's terms that the turn holds, with those of its label, its title and its time."""
    said: list[str]
    """The query's terms that its own sentences hold."""
    best: str
    """The sentence that matches best."""
    only_asks: bool
    """Whether all of the sentences that match are questions."""


def floor(query: Query) -> float:
    """The least that a turn must match: most of a short query's weight, and a smaller share of a long one's."""
    return min(_SHARE_NEEDED * query.total, _FLOOR_PER_ROOT * sqrt(query.total), _HIGHEST_FLOOR)


def is_strong(query: Query, score: float) -> bool:
    """Whether a text matches most of a query, and not only enough to be shown."""
    return score >= min(_SHARE_NEEDED * query.total, _HIGHEST_FLOOR)


def terms_to_look_up(query: Query) -> tuple[list[str], float]:
    """The query's terms to look up, and the weight of them that a turn needs to be worth assessing.

    A long query's lightest terms are left out. They would take most of the time, and seldom decide anything.
    """
    lightest = min(floor(query) / 3, median_low(query.weights.values()))
    terms = [term for term, weight in query.weights.items() if weight >= lightest or term == THEN]
    return terms, floor(query) / (1 + _PER_PAIR) - (lightest if len(terms) < len(query.weights) else 0)


def sentences_with(terms: Collection[str], query: Query, text: str, words: str) -> list[Sentence]:
    """Those sentences of a turn that hold any of the terms. `words` are as the index keeps them."""
    whole = f" {query.forms.terms_in(words)} ".replace(SENTENCE_BREAK, " \n\n ")
    held, every = [f" {term} " for term in terms if f" {term} " in whole], whole.split("\n\n")[1:]
    numbers = sorted({number for term in held for number, own in enumerate(every) if term in own})
    written = sentences_of(text) if numbers else []
    return [Sentence(written[number], every[number]) for number in numbers]


def only_repeats(query: Query, words: str) -> bool:
    """Whether a turn says nothing but what the query itself says."""
    return all(query.forms.terms_in(each) in query.repeats for each in words.split(SENTENCE_BREAK)[1:])


def assess(query: Query, turn: Turn, words: str, title: str, *, is_in_period: bool) -> Assessment | None:
    """How well a turn matches, or None if it does not bear on the query."""
    new = _without_repeats(query, sentences_with(query.weights, query, turn.text, words))
    label = f" {query.forms.terms_in(words.partition(SENTENCE_BREAK)[0])} {THEN * is_in_period} "
    texts = [f" {query.forms.terms_in(title)} |{label}", *(f"{label}|{each.terms}" for each in new)]
    shared = _held(texts, query.weights)
    pairs = {pair for term in shared for pair in query.pairs_with.get(term, ())}
    matched, wording = _match(query, texts, shared), 1 + _PER_PAIR * len(_held(texts[1:], pairs))
    if not shared or matched < floor(query) / min(wording, 1 + _PER_PAIR):
        return None
    weights = [sum(query.weights[term] for term in shared if f" {term} " in each.terms) for each in new]
    most = max(weights, default=0)
    matching = [each.text for each, weight in zip(new, weights, strict=True) if weight >= most / 2]
    said, best = _held([each.terms for each in new], shared), new[weights.index(most)].text if new else turn.text
    return Assessment(_for_length(matched, words), wording, shared, said, best, all(map(only_asks, matching)))


def score(query: Query, text: str, *, is_in_period: bool = False) -> float:
    then, words = f" {THEN * is_in_period} |", " ".join(words_of(text))
    texts = [f"{then} {query.forms.terms_in(words)} "]
    if len(shared := _held(texts, query.weights)) > 1:  # Only then does it matter which sentence holds each.
        texts = [f"{then} {each} " for each in query.forms.terms_in(words_by_sentence("", text)).split(SENTENCE_BREAK)]
    return _for_length(_match(query, texts, shared), words) if shared else 0


def is_worth_showing(query: Query, turn: Turn, found: Assessment, told_before: Collection[str]) -> bool:
    """Whether a turn tells the asker something. `told_before` are the terms of the person's statement before it."""
    speaker = speaker_of(turn.label)
    if not found.said:  # It is found by its speaker, its title or its time.
        is_by_time_alone = found.shared == [THEN]
        return not is_by_time_alone or (not speaker.is_a_machine and any(map(is_statement, sentences_of(turn.text))))
    if found.only_asks or not speaker.is_a_machine:
        return not (found.only_asks and speaker in (Speaker.USER, Speaker.TOOL) and THEN not in found.shared)
    # A machine says much, and often only repeats what it was told.
    is_keyword = len(query.weights) == 1 and not is_personal(query.gist)
    in_one_sentence = _held([f" {query.forms.terms_in(words_by_sentence('', found.best))} "], found.said)
    is_enough = len(in_one_sentence) > 1 or sum(query.weights[term] for term in in_one_sentence) >= _RARE_WORD
    return (is_enough or is_keyword) and not set(found.said) <= set(told_before)


def small_talk(query: Query, counts: Mapping[str, int], turns: int) -> set[str]:
    """The terms of a remark that are common in general and in the queue as well. They make nothing relevant."""
    many = max(_SMALL_TALK_TURNS, _SMALL_TALK_SHARE * turns)
    common = {term for term, count in counts.items() if count > many and query.weights[term] < _SMALL_TALK_WEIGHT}
    return common - {THEN} if query.is_remark else set()


def _without_repeats(query: Query, text: Sequence[Sentence]) -> list[Sentence]:
    """The sentences that tell the asker something. A repeated question stays, since its answer may follow."""
    if query.is_all_common:  # Its pairs, such as "where do", begin many another question.
        text = [sentence for sentence in text if not is_question(sentence.text)]
    return [each for each in text if each.terms[1:-1] not in query.repeats or is_question(each.text)]


def _held(texts: Sequence[str], terms: Iterable[str]) -> list[str]:
    whole = "|".join(texts)
    return [term for term in terms if f" {term} " in whole]


def _match(query: Query, texts: Sequence[str], shared: Collection[str]) -> float:
    """The score before any allowance for length."""
    by_sentence: dict[int, list[str]] = {}
    for term in shared:
        for number in query.sentences_with[term]:
            by_sentence.setdefault(number, []).append(term)
    best, weights = 0.0, query.weights
    for asked in by_sentence.values():
        anywhere = together = sum(weights[term] for term in asked)
        if len(asked) > 1 and len(texts) > 1:
            together = max(sum(weights[term] for term in asked if f" {term} " in text) for text in texts)
        best = max(best, together + _IN_ANOTHER_SENTENCE * (anywhere - together))
    return best


def _for_length(matched: float, words: str) -> float:
    """A score reduced for length. It is rounded, so that the same terms score the same in whatever order."""
    return round(matched / (1 + _LENGTH_PENALTY * log(max(len(words.split()) / _WORDS_IN_A_FACT, 1))), 6)
