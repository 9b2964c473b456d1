"""When a queued statement is close enough in meaning to a query to be shown."""

from typing import TYPE_CHECKING, Protocol

from hsgate.recall.query import Query
from hsgate.recall.words import is_personal

if TYPE_CHECKING:
    from hsgate.recall.vectors import Vector

PERSONAL, IMPERSONAL = 0.28, 0.45
"""The least similarity. What people say of themselves is seldom put in the words in which they later ask about it."""
MOST_MATCHES = 3
_MARGIN = 0.1


class Embedder(Protocol):
    is_multilingual: bool
    baseline: float
    """How much more alike than usual this model finds unrelated sentences."""

    def embed(self, text: str) -> "Vector":
        """A vector of length 1."""


class NoModel(Exception):
    """Why there is no embedding model, as a clause."""


def can_search(query: Query, embedder: Embedder) -> bool:
    """Whether meaning can tell anything. To a model, all sentences of a language that it does not know are alike."""
    is_known = embedder.is_multilingual or query.may_be_english
    return bool(query.gist) and is_known and (query.has_substance or is_personal(query.gist))


def is_close(query: Query, statement: str, similarity: float, best: float) -> bool:
    if similarity < max(PERSONAL, best - _MARGIN):
        return False
    return similarity >= IMPERSONAL or (is_personal(query.gist) and is_personal(statement))
