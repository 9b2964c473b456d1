"""A query as words, each of which weighs as much as it is rare in the query's language."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Protocol

import regex

from hsgate.recall.words import UNSPACED, is_personal, is_question, sentences_of, terms_of

# A word's weight is how far it lies below `_TOP` on the Zipf scale: 0.5 for "live", 1.4 for "cat", and 3.4 at most.
_TOP = 6.4
_WEIGHTLESS = 5.95
"""The frequency from which a word only holds a sentence together: "where", "der", "что"."""
_LIGHT, _SUBSTANTIAL = 0.5, 1.4
_WORDS_IN_A_GIST = 30
_PER_DIGIT, _MOST_DIGITS = 0.7, 5
_ROLES = frozenset(terms_of("user assistant"))
"""The names of speakers, which weigh nothing: a transcript is full of them, and so are facts."""

_LONGEST_QUERY = 8000
_MOST_WORDS = 400
_LONGEST_UNSPACED_WORD = 6
_IS_UNSPACED = regex.compile(f"[{UNSPACED}]").fullmatch
_IS_KATAKANA = regex.compile(r"[\p{Katakana}ー]").fullmatch
_SPEAKER = re.compile(r"^(?:user|assistant): ", re.MULTILINE | re.IGNORECASE)
_QUOTED_TURN = re.compile(r"^(?:(?:user|assistant): .*|Prior context:)$", re.MULTILINE | re.IGNORECASE)


class Lexicon(Protocol):
    may_be_english: bool

    def __contains__(self, word: str) -> bool: ...
    def zipf(self, word: str) -> float: ...


LexiconFor = Callable[[Iterable[str]], Lexicon]
"""Gives the lexicon of the language that some words are in."""


@dataclass(frozen=True, slots=True, repr=False)
class Query:
    weights: Mapping[str, float]
    """The weight of each word. A word is one term, or several in a row, joined by spaces."""
    sentences_with: Mapping[str, Sequence[int]]
    """For each word, the numbers of the sentences that hold it."""
    pairs_with: Mapping[str, set[str]]
    """For each term, the pairs that it makes with the terms beside it."""
    repeats: frozenset[str]
    """The terms of those of its sentences that are not worth finding again: all but the asker's own statements."""
    may_be_english: bool
    gist: str
    """The text to search by meaning: all of a short query, or else its last question."""
    is_remark: bool
    """Whether it is neither a question nor a bare keyword. Many remarks are small talk, as "ok thanks" is."""
    is_all_common: bool
    """Whether it has only the commonest words, as "Where do I work?" has. Its words are then their pairs."""

    @property
    def has_substance(self) -> bool:
        return max(self.weights.values(), default=0) >= _SUBSTANTIAL

    @staticmethod
    def of(text: str, lexicon_for: LexiconFor) -> "Query":
        written = sentences_of(_SPEAKER.sub("", text[:_LONGEST_QUERY]))
        sentences = [terms for sentence in written if (terms := terms_of(sentence))]
        pairs_with: dict[str, set[str]] = {}
        for pair in (pair for terms in sentences for pair in pairwise(terms)):
            for term in pair:
                pairs_with.setdefault(term, set()).add(" ".join(pair))
        unspaced_pairs = [pair for term, pairs in pairs_with.items() if _IS_UNSPACED(term) for pair in pairs]
        lexicon = lexicon_for(sorted({*(term for terms in sentences for term in terms), *unspaced_pairs}))

        is_keyword = not pairs_with and text.strip()[-1:].isalnum()
        is_remark = not is_keyword and not any(map(is_question, written))
        weighed = [_weighed(terms, lexicon) for terms in sentences]
        is_all_common = not any(weighed) and not is_remark
        if is_all_common:
            weighed = [_common_pairs(terms, lexicon) for terms in sentences]
        weights: dict[str, float] = {}
        sentences_with: dict[str, list[int]] = {}
        for number, words in enumerate(weighed):
            for word, weight in words.items():
                if word in weights or len(weights) < _MOST_WORDS:
                    weights[word] = weight
                    sentences_with.setdefault(word, []).append(number)
        own = sentences_of(_QUOTED_TURN.sub("", text[:_LONGEST_QUERY]))
        stated = {" ".join(terms_of(each)) for each in own if _states_something(each, weights)}
        repeats = frozenset(map(" ".join, sentences)) - stated
        gist = _gist_of(own)
        return Query(
            weights, sentences_with, pairs_with, repeats, lexicon.may_be_english, gist, is_remark, is_all_common
        )


def _states_something(sentence: str, weights: Mapping[str, float]) -> bool:
    has_substance = is_personal(sentence) or any(weights.get(term, 0) >= _SUBSTANTIAL for term in terms_of(sentence))
    return not is_question(sentence) and (has_substance or bool(_IS_UNSPACED(sentence[:1])))


def _gist_of(sentences: Sequence[str]) -> str:
    candidates = [" ".join(sentences), *(each for each in reversed(sentences) if is_question(each))]
    return next((each for each in candidates if len(each.split()) <= _WORDS_IN_A_GIST), "")


def _weighed(terms: Sequence[str], lexicon: Lexicon) -> dict[str, float]:
    weights: dict[str, float] = {}
    for unspaced, run in groupby(terms, lambda term: bool(_IS_UNSPACED(term))):
        alike = list(run)
        weights |= _words_in(alike, lexicon) if unspaced else {term: _weight(term, lexicon) for term in alike}
    return {word: weight for word, weight in weights.items() if weight}


def _weight(word: str, lexicon: Lexicon) -> float:
    if word.isdigit():  # The lists count all numbers of one length as one word.
        return _PER_DIGIT * min(len(word), _MOST_DIGITS)
    zipf = lexicon.zipf(word)
    return 0 if zipf >= _WEIGHTLESS or word in _ROLES else _TOP - zipf


def _common_pairs(terms: Sequence[str], lexicon: Lexicon) -> dict[str, float]:
    """The pairs with a term that is not among the very commonest. A term that stands alone is a word too."""
    runs: list[Sequence[str]] = list(pairwise(terms)) or [terms]
    return {" ".join(run): _LIGHT for run in runs if min(map(lexicon.zipf, run)) < _TOP}


def _words_in(characters: list[str], lexicon: Lexicon) -> dict[str, float]:
    """The longest words that the lexicon knows, from the left. What it does not know is matched in pairs."""
    weights, at = {}, 0
    while at < len(characters):
        if length := _word_length(characters, at, lexicon):
            word = " ".join(characters[at : at + length])
            weights[word] = _weight(word, lexicon)
        elif at + 1 < len(characters) or at == 0:
            weights[" ".join(characters[at : at + 2])] = _LIGHT
        at += length or 1
    return weights


def _word_length(characters: list[str], at: int, lexicon: Lexicon) -> int:
    """The length of the word that starts here. A run of katakana is one word, and often a foreign one in no list."""
    end = at
    while end < len(characters) and _IS_KATAKANA(characters[end]):
        end += 1
    lengths = range(min(_LONGEST_UNSPACED_WORD, len(characters) - at), 0, -1)
    return end - at or next((n for n in lengths if " ".join(characters[at : at + n]) in lexicon), 0)
