"""The vectors of one index's statements. Equal statements share one, which goes with the last of them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Place = tuple[int, int]
"""A passage's rowid, and the number of a sentence in it."""
_ROWS_PER_BLOCK = 256


class Vectors:
    def __init__(self) -> None:
        self._blocks: list[Vector] = []
        self._texts: list[str] = []
        self._rows: dict[str, int] = {}
        self._places: dict[str, list[Place]] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def __contains__(self, text: str) -> bool:
        return text in self._rows

    def add(self, text: str, vector: Vector) -> None:
        if len(self) == len(self._blocks) * _ROWS_PER_BLOCK:
            self._blocks.append(np.zeros((_ROWS_PER_BLOCK, len(vector)), np.float32))
        self._row(len(self))[:] = vector
        self._rows[text], self._places[text] = len(self), []
        self._texts.append(text)

    def link(self, text: str, place: Place) -> None:
        self._places[text].append(place)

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

    def places_of(self, text: str) -> list[Place]:
        return self._places[text]

    def nearest(self, vector: Vector, least: float, most: int) -> Iterator[tuple[float, str]]:
        """The `most` nearest statements that are at least so similar."""
        similarities = np.concatenate([block @ vector for block in self._blocks])
        (rows,) = np.nonzero(similarities >= least)
        for row in rows[np.argsort(-similarities[rows])[:most]]:
            yield float(similarities[row]), self._texts[row]

    def _row(self, number: int) -> Vector:
        row: Vector = self._blocks[number // _ROWS_PER_BLOCK][number % _ROWS_PER_BLOCK]
        return row
