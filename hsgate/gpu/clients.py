"""Which clients the gate has heard from, and which of their requests have gone wrong."""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class ClientKind(StrEnum):
    MEMORY = auto()
    """An agent that calls Hindsight through the gate."""
    CHAT = auto()
    """A person's client that calls the model through the model proxy."""
    HINDSIGHT = auto()
    """Hindsight, when it calls the model through the model proxy."""


class Incident(StrEnum):
    """Something that has gone wrong for a person."""

    CHAT_FAILED = auto()
    MEMORY_FAILED = auto()
    """A recall, a reflect, or a request that needed queued writes first."""
    CHAT_SLOWED = auto()
    """A background call ran beside a person's."""


@dataclass
class ClientRecord:
    """The record of clients' requests. Both listeners write it, status reads it, and `History` saves it as JSON."""

    seen: dict[str, float] = field(default_factory=dict)
    """When a request last came from each kind of client."""
    incidents: dict[str, list[float]] = field(default_factory=dict)
    """For each incident since the last request that went well: how often it has happened, when first, and when last."""
    timeout: float | None = None
    """The seconds that Hindsight gives an extraction or a consolidation call, as far as the model proxy knows."""

    def note_incident(self, incident: Incident, now: float, times: int = 1) -> None:
        count, first, _ = self.incidents.get(incident, (0, now, now))
        self.incidents[incident] = [count + times, first, now]

    def note_resolved(self, incident: Incident) -> None:
        self.incidents.pop(incident, None)

    def note_answer(self, incident: Incident, status: int, now: float) -> None:
        if status >= 500:
            self.note_incident(incident, now)
        else:
            self.note_resolved(incident)
