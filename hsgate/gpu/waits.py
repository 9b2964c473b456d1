"""Why work waits, whether in the queue or in the model proxy."""

from dataclasses import dataclass
from enum import StrEnum


class WaitReason(StrEnum):
    EMPTY = "empty"
    PAUSED = "paused"
    OUTAGE = "outage"
    RETRY = "retry"
    STUCK = "stuck"
    NEEDS_KEY = "needs_key"
    COOLDOWN = "resting"
    OUTSIDE_WINDOW = "outside_window"
    DOES_NOT_FIT = "does_not_fit"
    SETTLING = "settling"
    BUSY = "busy"
    RECALL = "recall"
    PERSON = "person"
    SPACING = "spacing"
    RELOAD = "reload"
    """A person's model or conversation would take long to load again."""
    SMALL_CONTEXT = "small_context"
    """The model server has cut a prompt."""
    MORE_WRITES = "more_writes"
    """A consolidation waits for the writes that are about to go."""
    MODEL_DOWN = "model_down"
    TURN = "turn"
    """As many calls are running as may."""


OF_CALLS = (
    WaitReason.PERSON,
    WaitReason.RELOAD,
    WaitReason.BUSY,
    WaitReason.MORE_WRITES,
    WaitReason.MODEL_DOWN,
    WaitReason.TURN,
)
"""The reasons for which the model proxy holds a call."""


@dataclass(frozen=True, slots=True)
class Wait:
    reason: WaitReason
    until: float | None = None
