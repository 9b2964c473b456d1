"""When a queued statement is close enough in meaning to a query to be shown."""

from typing import TYPE_CHECKING, Protocol

from hsgate.recall.query import Query
from hsgate.recall.words import is_personal, is_question

if TYPE_CHECKING:
    from hsgate.recall.vectors import Vector, Vectors

PERSONAL, IMPERSONAL = 0.28, 0.45
"""The least similarity. What people say of themselves is seldom put in the words in which they later ask about it."""
_IN_ANOTHER_LANGUAGE = 0.35  # Only in English is it known whether a sentence is about its speaker.
MOST_MATCHES, MOST_RANKED = 3, 200
SAME_SUBJECT, _PER_WEIGHT, _FOR_A_TERM_OF_THE_QUERY = 0.5, 0.07, 0.1
"""The least similarity of statements on one subject. It is less if they share a rare word, or one of the query's."""
_MARGIN = 0.1


class Embedder(Protocol):
    is_multilingual: bool
    baseline: float
    """How much more alike than usual this model finds unrelated sentences."""

    def embed(self, text: str) -> "Vector":
        """A vector of length 1."""


class ModelSource(Protocol):
    """Where embedding models come from. Both methods may raise `NoModel`."""

    async def fetch(self, name: str) -> None:
        """Put a model's files on disk, unless they are there."""

    async def load(self, name: str) -> Embedder: ...


class NoModel(Exception):
    """Why there is no embedding model, as a clause."""


def can_search(query: Query, embedder: Embedder) -> bool:
    """Whether meaning can tell anything. To a model, all sentences of a language that it does not know are alike."""
    if query.lexicon.may_be_english:
        return bool(query.gist) and (query.has_substance or is_personal(query.gist))
    return bool(query.gist) and embedder.is_multilingual and (query.has_substance or not query.is_remark)


def may_be_close(similarity: float, best: float) -> bool:
    return similarity >= max(PERSONAL, best - _MARGIN)


def is_close(query: Query, statement: str, similarity: float) -> bool:
    if not query.lexicon.may_be_english:
        return similarity >= _IN_ANOTHER_LANGUAGE
    both_are_personal = is_personal(query.gist) and is_personal(statement) and not is_question(statement)
    return similarity >= IMPERSONAL or both_are_personal


class Likeness:
    """Compares queued statements with one text. That text is embedded only if it has to be."""

    def __init__(self, text: str, as_query: Query, embedder: Embedder | None, vectors: "Vectors | None") -> None:
        is_known = embedder and (embedder.is_multilingual or as_query.lexicon.may_be_english)
        self._text, self._embedder, self._vectors = text, embedder if is_known else None, vectors
        self._vector = vectors.get(text) if vectors else None

    def is_about_it(self, statement: str, weight: float, *, is_asked: bool, if_unknown: bool) -> bool:
        """Whether a statement is on the text's subject. `weight` is that of the rarest term that they share."""
        if not (self._embedder and self._vectors) or (other := self._vectors.get(statement)) is None:
            return if_unknown
        self._vector = self._embedder.embed(self._text) if self._vector is None else self._vector
        base = self._embedder.baseline
        similarity = (float(self._vector @ other) - base) / (1 - base)
        return similarity + _PER_WEIGHT * weight + _FOR_A_TERM_OF_THE_QUERY * is_asked >= SAME_SUBJECT
