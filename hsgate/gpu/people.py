"""How people's requests through the gate have fared."""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class Door(StrEnum):
    """A way into the gate."""

    MEMORY = auto()
    CHAT = auto()
    HINDSIGHT = auto()


class Harm(StrEnum):
    CHAT_FAILED = auto()
    MEMORY_FAILED = auto()
    """A recall, a reflect, or a request that needed queued writes first."""
    CHAT_SLOWED = auto()
    """A background call ran beside a person's."""


@dataclass
class Service:
    """It holds only lists and numbers, so that it can be saved as it is."""

    seen: dict[str, float] = field(default_factory=dict)
    """When a request last came through each door."""
    harms: dict[str, list[float]] = field(default_factory=dict)
    """For each harm that has been done since the last request went well: how often, when first, and when last."""
    timeout: float | None = None
    """The seconds that Hindsight gives an extraction or a consolidation call, as far as the model proxy knows."""

    def note_harm(self, harm: Harm, now: float, times: int = 1) -> None:
        count, first, _ = self.harms.get(harm, (0, now, now))
        self.harms[harm] = [count + times, first, now]

    def note_mended(self, harm: Harm) -> None:
        self.harms.pop(harm, None)

    def note_answer(self, harm: Harm, status: int, now: float) -> None:
        self.note_harm(harm, now) if status >= 500 else self.note_mended(harm)
