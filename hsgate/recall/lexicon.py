"""What is known of a language's words: how common each is, from wordfreq, and its stem, from Snowball.

Frequencies are on the Zipf scale, the logarithm of a word's uses in a billion: 7.7 for "the", 4.8 for "cat", and
3 where the lists end.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache
from math import log10

import Stemmer

from hsgate.recall.words import fold, words_of

RAREST = 3.0
_COMMON = 5.0
"""The frequency above which a language has a thousand or so words, which are enough to tell it by."""
_NEARLY = 0.8  # Many languages have "a", "i" and "am".
_FOREIGN = 1.5
"""The discount for a word that is common in another language: it is taken to be thirty times rarer in this one."""
_LONGEST_STEMMED = 40
_SNOWBALL_CODES = {"nb": "no", "sh": "sr", "ms": "id"}
_PREFIXES = {"de": ("ge",), "nl": ("ge",), "ar": ("ال", "وال", "بال")}
"""What an inflected word may have before its stem."""
_PARTICIPLE = re.compile(r"ge(\w{3,}?)e?[dt]")  # Snowball leaves it as it is.

Stem = Callable[[str], str]


class Lexicon:
    """The language that some words are most likely to be in."""

    def __init__(self, words: Collection[str]) -> None:
        likelihood: dict[str, float] = defaultdict(float, en=0.0)
        for word in words:
            for language, zipf in _common_words().get(word, ()):
                likelihood[language] += zipf - RAREST
        self.language = max(likelihood, key=likelihood.__getitem__)
        self.may_be_english = likelihood["en"] >= _NEARLY * likelihood[self.language]
        self.stem = _stemmer(self.language)
        self.prefixes = _PREFIXES.get(self.language, ())
        self._frequencies = _frequencies_of_stems(self.language)
        self._is_in_doubt = 2 * sum(word in self for word in words) <= len(words)

    def __contains__(self, word: str) -> bool:
        return self.stem(word) in self._frequencies

    def zipf(self, word: str) -> float:
        foreign = [zipf - _FOREIGN for _, zipf in _common_words().get(word, ())]
        return max([self._frequencies.get(self.stem(word), RAREST), *foreign])

    def stemmers_for(self, word: str) -> list[Stem]:
        """The stemmers that may fit a word. English words turn up in any language."""
        if self._is_in_doubt and word not in self:  # Such as a lone keyword, or a language that wordfreq lacks.
            return [_stemmer(name) for name in Stemmer.algorithms()]
        return [_stemmer(name) for name in {self.language, "en"}]


@cache
def _stemmer(language: str) -> Stem:
    """A function that gives a word's stem, without accents. With no stemmer for the language, that is the word."""
    try:
        snowball = Stemmer.Stemmer(_SNOWBALL_CODES.get(language, language), 0)  # With no cache, it keeps no word.
    except KeyError:
        return fold

    def stem(word: str) -> str:
        if len(word) > _LONGEST_STEMMED:
            return fold(word)
        participle = _PARTICIPLE.fullmatch(word) if language in ("de", "nl") else None
        return fold(snowball.stemWord(participle[1] if participle else word))

    return stem


@cache
def _common_words() -> Mapping[str, list[tuple[str, float]]]:
    found = defaultdict(list)
    for language in _files():
        for word, zipf in _read(language, str, down_to=_COMMON).items():
            found[word].append((language, zipf))
    return dict(found)


@lru_cache(maxsize=6)
def _frequencies_of_stems(language: str) -> Mapping[str, float]:
    return _read(language, _stemmer(language), down_to=RAREST)


def _files() -> dict[str, str]:
    import wordfreq  # Here and not at start-up, which it would slow by a fifth.

    return wordfreq.available_languages("small")


def _read(language: str, stem: Stem, down_to: float) -> dict[str, float]:
    """A language's frequencies. The uses of words with one stem add up, and spaces part a word's characters."""
    import wordfreq

    uses: dict[str, float] = defaultdict(float)
    for centibels, words in enumerate(wordfreq.read_cBpack(_files()[language])):
        if (zipf := wordfreq.cB_to_zipf(-centibels)) < down_to:
            break
        for word in words:
            for part in word.split("'"):  # In a text, "don't" is two words.
                uses[stem(" ".join(words_of(part)))] += 10**zipf
    return {word: round(log10(count), 2) for word, count in uses.items()}
