"""Which of an index's statements have vectors, segment by segment."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from hsgate.recall import meaning
from hsgate.recall.meaning import Embedder
from hsgate.recall.query import Query

if TYPE_CHECKING:
    from hsgate.recall.vectors import Place, Vector, Vectors

_MOST_NEAR = 200  # A filter on tags may let only a few of them through.


class Statements:
    def __init__(self, read: "Callable[[int], Mapping[Place, str]]") -> None:
        self._read = read
        """Gives a segment's statements, by its number."""
        self._counts: dict[int, int] = {}
        self._embedded: dict[int, dict[Place, str]] = {}
        self._awaiting_vectors: list[int] = []
        self._vectors: Vectors | None = None
        self.count = 0

    def has_vector(self, text: str) -> bool:
        return self._vectors is not None and text in self._vectors

    def places_of(self, text: str) -> "list[Place]":
        return self._vectors.places_of(text) if self._vectors else []

    def add(self, segment: int, statements: "Mapping[Place, str]") -> None:
        """Add a segment. One that has only grown keeps the vectors of the segment that it replaces."""
        self._counts[segment], self._embedded[segment] = len(statements), {}
        self.count += len(statements)
        self._link(segment, statements)

    def remove(self, segment: int) -> None:
        self._unlink(segment)
        self.count -= self._counts.pop(segment)
        del self._embedded[segment]

    def to_embed(self, newest_first: Iterable[int], room: int, most: int) -> list[str]:
        """The next statements that need a vector. The segments beyond the newest `room` statements lose theirs."""
        texts: dict[str, None] = {}
        self._awaiting_vectors = []
        for segment in newest_first:
            if room <= 0:
                self._unlink(segment)
            elif len(self._embedded[segment]) < self._counts[segment] and len(texts) < most:
                texts |= dict.fromkeys(reversed(self._link(segment, self._read(segment))))
                self._awaiting_vectors.append(segment)
            room -= self._counts[segment]
        return list(texts)[:most]

    def add_vectors(self, vectors: "Mapping[str, Vector]") -> None:
        from hsgate.recall.vectors import Vectors  # Without a model, numpy is never loaded.

        known = self._vectors = Vectors() if self._vectors is None else self._vectors
        for segment in self._counts.keys() & self._awaiting_vectors:
            statements = self._read(segment)
            for text in vectors.keys() & statements.values():
                if text not in known:
                    known.add(text, vectors[text])
            self._link(segment, statements)

    def near(self, query: Query, embedder: Embedder) -> dict[str, float]:
        """The statements that may be close to the query, nearest first, each with its similarity."""
        if not (self._vectors and meaning.can_search(query, embedder)):
            return {}
        base = embedder.baseline
        found = self._vectors.nearest(embedder.embed(query.gist), base + meaning.PERSONAL * (1 - base), _MOST_NEAR)
        return {text: (cosine - base) / (1 - base) for cosine, text in found}

    def _link(self, segment: int, statements: "Mapping[Place, str]") -> list[str]:
        """Give a segment's statements the vectors that there are. Returns those that have none."""
        embedded = self._embedded[segment]
        for place, text in statements.items():
            if self._vectors is not None and text in self._vectors and place not in embedded:
                self._vectors.link(text, place)
                embedded[place] = text
        return [text for place, text in statements.items() if place not in embedded]

    def _unlink(self, segment: int) -> None:
        while self._embedded[segment] and self._vectors is not None:
            place, text = self._embedded[segment].popitem()
            self._vectors.unlink(text, place)
