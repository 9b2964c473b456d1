"""How long an operation will take, learnt from those before it."""

from collections.abc import Iterable
from dataclasses import dataclass

_CHUNK_BYTES = 3000  # Hindsight calls the model once for about this much text, however little there is.
_DECAY = 0.95  # The weight left to the past at each new operation, so that a change of model shows soon.


@dataclass(frozen=True, slots=True)
class DurationModel:
    """A running least-squares line of seconds against chunks, and how far it has lately fallen short."""

    weight: float = 0
    chunks: float = 0
    seconds: float = 0
    variance: float = 0
    covariance: float = 0
    shortfall: float = 0

    def learn(self, size: int, seconds: float) -> "DurationModel":
        weight = self.weight * _DECAY + 1
        share = 1 / weight
        dx, dy = _chunks(size) - self.chunks, seconds - self.seconds
        expected = self.expected(size)
        missed_by = min(seconds / expected - 1, 1) if expected else 0
        return DurationModel(
            weight,
            self.chunks + share * dx,
            self.seconds + share * dy,
            (1 - share) * (self.variance + share * dx * dx),
            (1 - share) * (self.covariance + share * dx * dy),
            max(self.shortfall * _DECAY, missed_by),
        )

    def expected(self, size: int, operations: int = 1) -> float:
        """Seconds for `size` bytes in that many operations. Zero until something has been learnt."""
        if not self.weight or not operations:
            return 0
        # Until sizes have varied, take time to grow in step with size. It never grows faster.
        steepest = self.seconds / self.chunks
        slope = min(max(self.covariance / self.variance, 0), steepest) if self.variance > 0.05 else steepest
        return operations * (self.seconds + slope * (_chunks(size / operations) - self.chunks))

    def at_most(self, size: int) -> float:
        return self.expected(size) * (1.1 + self.shortfall)

    def at_the_usual_rate(self, size: int) -> float:
        """The seconds for `size` bytes at the average rate so far, as a forecast for sizes that have not been tried."""
        return _chunks(size) * self.seconds / self.chunks


def size_together(sizes: Iterable[int]) -> int:
    """The size to forecast several documents by. Each takes a call of its own, however short it is."""
    return sum(max(size, _CHUNK_BYTES) for size in sizes)


def _chunks(size: float) -> float:
    return max(1, size / _CHUNK_BYTES)
