"""Which of a document's facts a queued replace will remove.

A fact does not say which sentence it came from. So the stored text is compared with the new one, and a fact is taken
to come from the sentences that it shares the most with.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hsgate.recall import transcripts
from hsgate.recall.query import LexiconFor, Query
from hsgate.recall.relevance import sentences
from hsgate.recall.transcripts import Line
from hsgate.recall.words import terms_of

LONGEST_COMPARED = 2_000_000
"""Characters of either text, unless the new one only goes on from the old."""
_TELLING_WEIGHT = 2.4
"""A word this rare is not in a fact by chance."""
_SHARE_OF_A_REWORDING = 0.75
_RUN = 3
_REDACTED = "[REDACTED:"


class Removal:
    """The sentences that a replace takes out of a document, and those that it leaves there."""

    def __init__(self, removed: Sequence[str], remaining: Sequence[str]) -> None:
        self._removed, self._remaining = _Sentences(removed), _Sentences(remaining)

    def takes(self, fact: str, lexicon_for: LexiconFor) -> bool:
        """It does if the fact is no closer to what remains, or has a telling word that only the removed text had."""
        weights = Query.of(fact, lexicon_for).weights
        removed = {word: self._removed.holding(word) for word in weights}
        remaining = {word: self._remaining.holding(word) for word in weights}

        def closest(holders: dict[str, set[int]]) -> float:
            shared: Counter[int] = Counter()
            for word, numbers in holders.items():
                shared.update(dict.fromkeys(numbers, round(weights[word] * 100)))
            return max(shared.values(), default=0)

        lost = [word for word in weights if removed[word] and not remaining[word]]
        telling = any(weights[word] >= _TELLING_WEIGHT or word.isdigit() for word in lost)
        return telling or closest(removed) >= closest(remaining)


class Rewordings:
    """Facts that have been extracted anew, in which to find an earlier one."""

    def __init__(self, facts: Sequence[str], source: str) -> None:
        self._facts = facts
        self._terms = _Sentences([" ".join(terms_of(fact)) for fact in facts])
        self._source = _Sentences(list(_sentences(source)))

    def closest(self, fact: str, lexicon_for: LexiconFor) -> str | None:
        """The one that has the most of the words which this fact took from its document, if it has nearly all."""
        weights = Query.of(fact, lexicon_for).weights
        own = {word: round(weight * 100) for word, weight in weights.items() if self._source.holding(word)}
        shared: Counter[int] = Counter()
        for word, weight in own.items():
            shared.update(dict.fromkeys(self._terms.holding(word), weight))
        for number, weight in shared.most_common(1):
            if weight >= _SHARE_OF_A_REWORDING * sum(own.values()):
                return self._facts[number]
        return None


def compare(stored: str, new: str) -> Removal | None:
    """None if the new text only adds, or if the texts are too long to compare."""
    if _only_goes_on(stored, new) or max(len(stored), len(new)) > LONGEST_COMPARED:
        return None
    before, after = list(_sentences(stored)), list(_sentences(new))
    # A sentence that is made longer, or wrapped at other places, is still there: each run of its words is.
    terms = " ".join(after).split()
    runs = {hash(run) for length in range(1, _RUN + 1) for run in _runs(terms, length)}
    removed = []
    for sentence in set(before) - set(after):
        own = sentence.split()
        if not all(hash(run) in runs for run in _runs(own, min(_RUN, len(own)))):
            removed.append(sentence)
    return Removal(removed, after) if removed else None


class _Sentences:
    def __init__(self, found: Sequence[str]) -> None:
        self._sentences = found
        self._with_term: dict[str, list[int]] = defaultdict(list)
        for number, sentence in enumerate(found):
            for term in set(sentence.split()):
                self._with_term[term].append(number)

    def holding(self, word: str) -> set[int]:
        likely = self._with_term.get(word.partition(" ")[0], ())
        return {number for number in likely if f" {word} " in f" {self._sentences[number]} "}


def _only_goes_on(stored: str, new: str) -> bool:
    """A conversation in JSON goes on before its closing bracket."""
    start = stored.rstrip().removesuffix("]").rstrip()
    continues_a_word = start[-1:].isalnum() and new[len(start) : len(start) + 1].isalnum()
    return new.startswith(start) and not continues_a_word


def _sentences(text: str) -> Iterator[str]:
    for part in transcripts.parts_of(text, LONGEST_COMPARED):
        lines = (Line("", piece) for line in transcripts.lines_of(part) for piece in _around_redactions(line.text))
        yield from (sentence.terms for sentence in sentences(lines))


def _around_redactions(text: str) -> list[str]:
    """Only the stored text has them, so they must not pass for something that the new text has removed."""
    first, *others = text.split(_REDACTED)
    return [first, *(piece.partition("]")[2] for piece in others)]


def _runs(terms: Sequence[str], length: int) -> Iterator[tuple[str, ...]]:
    return zip(*(terms[skip:] for skip in range(length)), strict=False)
