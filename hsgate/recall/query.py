"""A query as terms, each of which weighs as much as it is rare in the query's language.

A term is a word's stem. In a script that has no spaces, and in a query of only the commonest words, it is several
words in a row, joined by spaces. A period that the query asks about is one more term, `THEN`, which every turn that
was told in that period holds.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, pairwise

import regex

from hsgate.recall.forms import Forms
from hsgate.recall.lexicon import Lexicon
from hsgate.recall.periods import DateRange, period_in
from hsgate.recall.words import UNSPACED, fold, is_personal, is_question, sentences_of, words_of

THEN = "<then>"
_WEIGHT_OF_A_PERIOD = 1.4

# A word's weight is how far it lies below `_TOP` on the Zipf scale: 0.5 for "live", 1.4 for "cat", and 3.4 at most.
_TOP = 6.4
_WEIGHTLESS = 5.95
"""The frequency from which a word only holds a sentence together: "where", "der", "что"."""
_LIGHT, _SUBSTANTIAL = 0.5, 1.4
_WORDS_IN_A_GIST = 30
_PER_DIGIT, _MOST_DIGITS = 0.7, 5
_ROLES = frozenset({"user", "users", "assistant"})
"""The names of speakers, which weigh nothing: a transcript is full of them, and so are facts."""

_LONGEST_QUERY = 8000
_MOST_WORDS = 400
_LONGEST_UNSPACED_WORD = 6
_IS_UNSPACED = regex.compile(f"[{UNSPACED}]").fullmatch
_IS_KATAKANA = regex.compile(r"[\p{Katakana}ー]").fullmatch
_SPEAKER = re.compile(r"^(?:user|assistant): ", re.MULTILINE | re.IGNORECASE)
_QUOTED_TURN = re.compile(r"^(?:(?:user|assistant): .*|Prior context:)$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True, slots=True, repr=False)
class Query:
    """The words of a recall's query, with their weights. `Search` scores queued turns against them."""

    weights: Mapping[str, float]
    """The weight of each term."""
    total: float
    """The weight of all terms, without those that only name the period."""
    forms: Forms
    sentences_with: Mapping[str, Sequence[int]]
    """For each term, the numbers of the sentences that hold it."""
    pairs_with: Mapping[str, set[str]]
    """For each term, the pairs that it makes with the terms beside it."""
    repeats: frozenset[str]
    """The terms of those of its sentences that are not worth finding again: all but the asker's own statements."""
    lexicon: Lexicon
    gist: str
    """The text to search by meaning and for a period: all of a short query, or else its last question."""
    is_remark: bool
    """Whether it is neither a question nor a bare keyword. Many remarks are small talk, as "ok thanks" is."""
    is_all_common: bool
    """Whether it has only the commonest words, as "Where do I work?" has. Its terms are then their pairs."""
    period: DateRange | None = None

    @property
    def has_substance(self) -> bool:
        return any(weight >= _SUBSTANTIAL for term, weight in self.weights.items() if term != THEN)

    @staticmethod
    def of(text: str) -> "Query":
        text = text[:_LONGEST_QUERY]
        written = sentences_of(_SPEAKER.sub("", text))
        in_words = [words for sentence in written if (words := words_of(sentence))]
        pairs = [pair for words in in_words for pair in pairwise(words)]
        distinct = dict.fromkeys(word for words in in_words for word in words)
        lexicon = Lexicon({*distinct, *(" ".join(pair) for pair in pairs if _IS_UNSPACED(pair[0]))})
        forms = Forms(lexicon)
        for word in distinct:
            forms.add(word, has_other_forms=lexicon.zipf(word) < _TOP)
        pairs_with: dict[str, set[str]] = {}
        for pair in pairs:
            for word in pair:
                pairs_with.setdefault(forms[word], set()).add(forms.terms_in(" ".join(pair)))

        is_keyword = not pairs and text.strip()[-1:].isalnum()
        is_remark = not is_keyword and not any(map(is_question, written))
        weighed = [_weighed(words, forms, lexicon) for words in in_words]
        is_all_common = not any(weighed) and not is_remark
        if is_all_common:
            weighed = [_common_pairs(words, forms, lexicon) for words in in_words]
        weights: dict[str, float] = {}
        sentences_with: dict[str, list[int]] = {}
        for number, terms in enumerate(weighed):
            for term, weight in terms.items():
                if term in weights or len(weights) < _MOST_WORDS:
                    weights[term] = weight
                    sentences_with.setdefault(term, []).append(number)
        own = sentences_of(_QUOTED_TURN.sub("", text))
        stated = {forms.terms_in(" ".join(words_of(each))) for each in own if _states_something(each, forms, weights)}
        return Query(
            weights=weights,
            total=max(weights.values(), default=0) if is_all_common else sum(weights.values()),
            forms=forms,
            sentences_with=sentences_with,
            pairs_with=pairs_with,
            repeats=frozenset(forms.terms_in(" ".join(words)) for words in in_words) - stated,
            lexicon=lexicon,
            gist=_gist_of(own),
            is_remark=is_remark,
            is_all_common=is_all_common,
        )

    def asked_at(self, now: datetime, given: DateRange | None = None) -> "Query":
        """The query with the period that it names, or with the one that its request has `given`."""
        period = given or (period_in(self.gist, now, self.lexicon) if self.gist else None)
        if period is None or (self.is_remark and period.holds(now) and not given):  # As in "That is all for today."
            return self
        naming = set(self.forms.terms_in(" ".join(words_of(period.phrase))).split())
        others = sum(weight for term, weight in self.weights.items() if not naming.issuperset(term.split()))
        sentences = sorted({number for numbers in self.sentences_with.values() for number in numbers}) or [0]
        return replace(
            self,
            weights={**self.weights, THEN: _WEIGHT_OF_A_PERIOD},
            total=min(others, self.total) + _WEIGHT_OF_A_PERIOD,
            sentences_with={**self.sentences_with, THEN: sentences},
            period=period,
        )


def _states_something(sentence: str, forms: Forms, weights: Mapping[str, float]) -> bool:
    has_substance = any(weights.get(forms[word], 0) >= _SUBSTANTIAL for word in words_of(sentence))
    return not is_question(sentence) and (has_substance or is_personal(sentence) or bool(_IS_UNSPACED(sentence[:1])))


def _gist_of(sentences: Sequence[str]) -> str:
    candidates = [" ".join(sentences), *(each for each in reversed(sentences) if is_question(each))]
    return next((each for each in candidates if len(each.split()) <= _WORDS_IN_A_GIST), "")


def _weighed(words: Sequence[str], forms: Forms, lexicon: Lexicon) -> dict[str, float]:
    weights: dict[str, float] = {}
    for unspaced, run in groupby(words, lambda word: bool(_IS_UNSPACED(word))):
        alike = list(run)
        weights |= _words_in(alike, lexicon) if unspaced else {forms[word]: _weight(word, lexicon) for word in alike}
    return {term: weight for term, weight in weights.items() if weight and fold(term)}


def _weight(word: str, lexicon: Lexicon) -> float:
    if word.isdigit():  # The lists count all numbers of one length as one word.
        return _PER_DIGIT * min(len(word), _MOST_DIGITS)
    zipf = lexicon.zipf(word)
    return 0 if zipf >= _WEIGHTLESS or word in _ROLES else _TOP - zipf


def _common_pairs(words: Sequence[str], forms: Forms, lexicon: Lexicon) -> dict[str, float]:
    """The pairs with a word that is not among the very commonest. A word that stands alone is a term too."""
    runs: list[Sequence[str]] = list(pairwise(words)) or [words]
    return {forms.terms_in(" ".join(run)): _LIGHT for run in runs if min(map(lexicon.zipf, run)) < _TOP}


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
