"""Which words of a text count as a word of the query: those with its stem, and compounds that begin with it."""

from collections import defaultdict

from hsgate.recall.lexicon import Lexicon, Stem
from hsgate.recall.words import fold

_SHORTEST_STEM = 3
_SHORTEST_FIRST_PART, _SHORTEST_FIRST_PART_IN_ENGLISH = 4, 6  # English writes few compounds as one word.
_SHORTEST_SECOND_PART, _SHORTEST_COMPOUND = 3, 8


class Forms(dict[str, str]):
    """Maps a word of a text to the query's term for it. Any other word maps to itself."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._stems: dict[str, list[tuple[Stem, str, str]]] = defaultdict(list)
        """By a word's first two letters: a stemmer, the stem that it must give, and the term."""
        self._first_parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.prefixes: dict[str, set[str]] = defaultdict(set)
        """For each term that has other forms, what those can begin with."""

    def add(self, word: str, *, has_other_forms: bool) -> str:
        """Add a word of the query, and return its term."""
        folded = fold(word)
        if not (has_other_forms and folded[:1].isalpha() and len(folded) > 2 and not any(map(str.isdigit, folded))):
            return self.setdefault(word, self.setdefault(folded, folded))
        term = self[word] = self[folded] = self._lexicon.stem(word)
        for stemmer in self._lexicon.stemmers_for(word):
            if len(stem := stemmer(word)) >= _SHORTEST_STEM or stemmer is self._lexicon.stem:
                start = stem[: max(len(stem) - 1, 2)]  # A stem's last letter may change, as in "try".
                starts = {word[: len(start)], start, *(prefix + start for prefix in self._lexicon.prefixes)}
                self.prefixes[term] |= starts | {folded[: len(start)]}
                for letters in {fold(each)[:2] for each in starts}:
                    self._stems[letters].append((stemmer, stem, term))
        is_english = self._lexicon.language == "en" and word in self._lexicon
        shortest = _SHORTEST_FIRST_PART_IN_ENGLISH if is_english else _SHORTEST_FIRST_PART
        for part in {folded} if is_english else {folded, term}:
            if len(part) >= shortest:
                self._first_parts[part[:2]].append((part, term))
        return term

    def terms_in(self, words: str) -> str:
        """Words that are joined by spaces, with the query's terms in place of their forms."""
        return " ".join(map(self.__getitem__, words.split(" ")))

    def __missing__(self, word: str) -> str:
        folded = fold(word)
        term = self[word] = self.get(folded, folded)
        if term == folded and folded[:2] in self._stems:
            term = self[word] = self._term_for(word, folded) or folded
        return term

    def _term_for(self, word: str, folded: str) -> str | None:
        for stemmer, stem, term in self._stems[folded[:2]]:
            if stemmer(word) == stem:
                return term
        for part, term in self._first_parts[folded[:2]]:
            if folded.startswith(part) and len(folded) >= max(len(part) + _SHORTEST_SECOND_PART, _SHORTEST_COMPOUND):
                return term
        return None
