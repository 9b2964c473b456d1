"""How common each word is in general, from wordfreq's lists for some forty languages.

Frequencies are on the Zipf scale, the logarithm of a word's uses in a billion: 7.7 for "the", 4.8 for "cat", and
3 where the lists end. The keys are a word's terms, joined by spaces.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from math import log10

from hsgate.recall.words import terms_of

RAREST = 3.0
_COMMON = 5.0
"""The frequency above which a language has a thousand or so words, which are enough to tell it by."""
_NEARLY = 0.8  # Many languages have "a", "i" and "am".
_FOREIGN = 1.5
"""The discount for a word that is common in another language: it is taken to be thirty times rarer in this one."""


class Frequencies:
    """The frequencies of words in the language that `words` are most likely to be in."""

    def __init__(self, words: Iterable[str]) -> None:
        likelihood: dict[str, float] = defaultdict(float, en=0.0)
        for word in words:
            for language, zipf in _common_words().get(word, ()):
                likelihood[language] += zipf - RAREST
        language = max(likelihood, key=likelihood.__getitem__)
        self._own = _all_words(language)
        self.may_be_english = likelihood["en"] >= _NEARLY * likelihood[language]

    def __contains__(self, word: str) -> bool:
        return word in self._own

    def zipf(self, word: str) -> float:
        foreign = [zipf - _FOREIGN for _, zipf in _common_words().get(word, ())]
        return max([self._own.get(word, RAREST), *foreign])


@cache
def _common_words() -> Mapping[str, list[tuple[str, float]]]:
    found = defaultdict(list)
    for language in _files():
        for word, zipf in _read(language, down_to=_COMMON).items():
            found[word].append((language, zipf))
    return dict(found)


@lru_cache(maxsize=6)
def _all_words(language: str) -> Mapping[str, float]:
    return _read(language, down_to=RAREST)


def _files() -> dict[str, str]:
    import wordfreq  # Here and not at start-up, which it would slow by a fifth.

    return wordfreq.available_languages("small")


def _read(language: str, down_to: float) -> dict[str, float]:
    """A language's frequencies. Words with the same terms match each other, so their uses add up."""
    import wordfreq

    uses: dict[str, float] = defaultdict(float)
    for centibels, words in enumerate(wordfreq.read_cBpack(_files()[language])):
        if (zipf := wordfreq.cB_to_zipf(-centibels)) < down_to:
            break
        for word in words:
            keys = [" ".join(terms_of(part)) for part in word.split("'")]  # In a text, "don't" is two words.
            for key in keys:
                uses[key] += 10**zipf
    return {word: round(log10(count), 2) for word, count in uses.items()}
