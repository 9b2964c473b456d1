"""The vectors of one index's statements. Equal statements share one, which goes with the last of them."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Place = tuple[int, int]
"""A turn's rowid, and the number of a sentence in it."""
_ROWS_PER_BLOCK = 256


class Vectors:
    """The embeddings of a `TurnIndex`'s statements, in which `Search` finds those nearest to a query."""

    def __init__(self) -> None:
        self._blocks: list[Vector] = []
        self._texts: list[str] = []
        self._rows: dict[str, int] = {}
        self._places: dict[str, set[Place]] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def __contains__(self, text: str) -> bool:
        return text in self._rows

    def add(self, text: str, vector: Vector) -> None:
        if len(self) == len(self._blocks) * _ROWS_PER_BLOCK:
            self._blocks.append(np.zeros((_ROWS_PER_BLOCK, len(vector)), np.float32))
        self._row(len(self))[:] = vector
        self._rows[text], self._places[text] = len(self), set()
        self._texts.append(text)

    def link(self, text: str, place: Place) -> None:
        self._places[text].add(place)

    def unlink(self, text: str, place: Place) -> None:
        self._places[text].remove(place)
        if self._places[text]:
            return
        row, last = self._rows[text], self._texts[-1]  # The last row fills the gap.
        self._row(row)[:], self._texts[row], self._rows[last] = self._row(len(self) - 1), last, row
        self._row(len(self) - 1)[:] = 0
        del self._texts[-1], self._rows[text], self._places[text]
        if len(self) <= (len(self._blocks) - 1) * _ROWS_PER_BLOCK:
            self._blocks.pop()

    def places_of(self, text: str) -> set[Place]:
        return self._places[text]

    def get(self, text: str) -> Vector | None:
        return self._row(self._rows[text]) if text in self._rows else None

    def nearest(self, vector: Vector, least: float) -> list[tuple[str, float]]:
        """All statements that are at least so similar, nearest first."""
        similarities = np.concatenate([block @ vector for block in self._blocks])[: len(self)]
        (rows,) = np.nonzero(similarities >= least)
        rows = rows[np.argsort(-similarities[rows])]
        return list(zip(map(self._texts.__getitem__, rows.tolist()), similarities[rows].tolist(), strict=True))

    def _row(self, number: int) -> Vector:
        row: Vector = self._blocks[number // _ROWS_PER_BLOCK][number % _ROWS_PER_BLOCK]
        return row
