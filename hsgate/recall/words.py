"""Text as sentences and words. In a script that has no spaces, each character counts as a word."""

import re
import unicodedata

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that are matched character by character. Korean has spaces, but its words carry their particles."""

SENTENCE_BREAK = " \n "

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
_INVISIBLE = regex.compile(r"[\p{Variation_Selector}\u00ad\u0640\u200c\u200d\u2060]+")
_HAS_THREE_WORDS = re.compile(r"\S+\s+\S+\s+\S|[^\x00-\u2e7f]{4}")  # Or four characters of a script with no spaces.
_CLAUSE_BEFORE_A_QUESTION = re.compile(r"(?:\S+\s+){2,}\S+\s?[,;:—-]\s")


def fold(text: str) -> str:
    """A text in one Unicode form, without its case, accents and vowel marks."""
    if text.isascii():
        return text.lower()
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("ı", "i")  # noqa: RUF001


def words_of(text: str) -> list[str]:
    """A text's words in lower case. They keep their accents, by which a stemmer knows some endings."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text).casefold()).lower())


def sentences_of(text: str) -> list[str]:
    return [each for line in text.splitlines() for each in _SENTENCE_END.split(line.strip()) if each]


def words_by_sentence(label: str, text: str) -> str:
    """The words of a turn's label and of each of its sentences, as the index keeps them."""
    return SENTENCE_BREAK.join(" ".join(words_of(each)) for each in (label, *sentences_of(text)))


def is_personal(text: str) -> bool:
    """Whether an English text is about its speaker."""
    return _FIRST_PERSON.search(text) is not None


def is_question(sentence: str) -> bool:
    return sentence.rstrip().endswith(_QUESTION_MARKS)


def only_asks(sentence: str) -> bool:
    """Whether a sentence is a question with no statement before it, unlike "I am vegan, so what can I cook?"."""
    return is_question(sentence) and not _CLAUSE_BEFORE_A_QUESTION.match(sentence)


def is_statement(sentence: str) -> bool:
    return not only_asks(sentence) and _HAS_THREE_WORDS.match(sentence) is not None
