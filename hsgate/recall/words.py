"""Text as it is matched: sentences of terms, alike whatever their Unicode form, case, accents or vowel marks.

A term is a word with any English ending taken off. In a script that has no spaces, each character is a term.
"""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

import regex
import Stemmer

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that are matched character by character. Korean has spaces, but its words carry their particles."""

_WORD = regex.compile(rf"[[{UNSPACED}]&&[\p{{L}}\p{{M}}]]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+|\p{{N}}", regex.V1)
_ASCII_WORD = re.compile(r"[a-z0-9]+")
# Accents, and the marks that Arabic and Hebrew may leave out. Japanese voicing marks and Indic vowels spell the word.
_OPTIONAL_MARKS = regex.compile(
    r"[[\p{Mn}\p{Me}]&&[\p{Inherited}\p{Arabic}\p{Hebrew}\p{Syriac}\p{Cyrillic}]--[\u3099\u309a]"
    r"||\u00ad\u0640\u200c\u200d\u2060]+",
    regex.V1,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？؟।])\s*")  # noqa: RUF001
_QUESTION_MARKS = ("?", "？", "؟")  # noqa: RUF001
_FIRST_PERSON = re.compile(r"\b(?:I|[Mm](?:y|ine)|[Ww]e|[Oo]urs?)\b|(?:^|\s)i\b")
_LONGEST_STEMMED = 40
_STEMMER = Stemmer.Stemmer("english", 0)  # Without its own cache, it keeps nothing between calls.
_cached_stem = lru_cache(maxsize=1 << 15)(_STEMMER.stemWord)


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("ı", "i")  # noqa: RUF001


def terms_of(text: str) -> list[str]:
    folded = fold(text)
    words = (_ASCII_WORD if folded.isascii() else _WORD).findall(folded)
    return [_cached_stem(word) if len(word) <= _LONGEST_STEMMED else word for word in words]


def sentences_of(text: str) -> list[str]:
    return [sentence for line in text.splitlines() for sentence in _SENTENCE_END.split(line) if sentence]


def spaced_sentences_of(line: str) -> list[str]:
    """A line's sentences, each with the space after it."""
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(line)), len(line)]
    return [line[start:end] for start, end in pairwise(cuts) if start < end]


def is_personal(text: str) -> bool:
    """Whether an English text is about its speaker."""
    return _FIRST_PERSON.search(text) is not None


def is_question(sentence: str) -> bool:
    return sentence.rstrip().endswith(_QUESTION_MARKS)
