"""The durable states of a write and of an operation, and every transition between them.

A write waits until the drain puts it in an operation, and the operation is committed before it is
sent. From that commit on Hindsight may have the write, so it cannot simply be removed or sent again:
it leaves the operation only once the drain knows how the operation ended. That is why a delete of a
submitted write only revokes it, to be deleted from Hindsight if it lands, and why a write whose key
is refused in mid-operation is set aside together with its operation. A write in a final state has no
row, only a receipt. An operation lasts until its last write has left it.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypeVar


class WriteState(StrEnum):
    WAITING = auto()
    NEEDS_REPAIR = auto()
    """Its text is in the document, but its facts may not be. It waits to go as a replace with the stored text."""
    SUBMITTED = auto()
    REVOKED = auto()
    """Submitted, and then deleted by its caller."""
    SET_ASIDE = auto()
    """The drain has given up on it, until the operator retries or drops it."""
    SUBMITTED_SET_ASIDE = auto()
    REVOKED_SET_ASIDE = auto()
    SUPERSEDED = auto()
    """A later replace is to go in its place. It is kept in case that replace is never delivered."""
    ABSORBED = auto()
    """Superseded too often to be kept."""
    DELIVERED = auto()
    CANCELLED = auto()


class OperationState(StrEnum):
    PREPARED = auto()
    """Committed, and perhaps sent."""
    ACCEPTED = auto()
    OVERDUE = auto()
    """It was still running at its deadline, or Hindsight restarted under it."""
    IN_DOUBT = auto()
    """Hindsight does not show it running, but a worker there may yet store it."""
    ABANDONED = auto()
    """It has failed, and is being deleted from Hindsight so that nobody can run it again."""


class Change(Enum):
    SUBMIT = auto()
    DELIVER = auto()
    WITHDRAW = auto()
    """Its operation can no longer land, and has not delivered it."""
    FIND_STORED = auto()
    SUPERSEDE = auto()
    REVIVE = auto()
    ABSORB = auto()
    GIVE_UP = auto()
    REFUSE_KEY = auto()
    CANCEL = auto()
    """By its caller, as if it had never been sent."""
    DELETE = auto()
    """By its caller, with its document or bank."""
    RETRY = auto()
    DROP = auto()
    ACKNOWLEDGE = auto()
    TIME_OUT = auto()
    DOUBT = auto()
    ABANDON = auto()


S = TypeVar("S", WriteState, OperationState)
W, Op, C = WriteState, OperationState, Change
_UNSENT = {C.SUBMIT: W.SUBMITTED, C.SUPERSEDE: W.SUPERSEDED, C.GIVE_UP: W.SET_ASIDE, C.REFUSE_KEY: W.SET_ASIDE}
_REMOVED = {C.DELETE: W.CANCELLED, C.DROP: W.CANCELLED}

TRANSITIONS: dict[WriteState | OperationState, dict[Change, WriteState] | dict[Change, OperationState]] = {
    W.WAITING: {**_UNSENT, **_REMOVED, C.CANCEL: W.CANCELLED, C.FIND_STORED: W.NEEDS_REPAIR},
    W.NEEDS_REPAIR: {**_UNSENT, **_REMOVED},
    W.SUPERSEDED: {
        C.REVIVE: W.WAITING,
        C.ABSORB: W.ABSORBED,
        C.DELIVER: W.DELIVERED,
        C.REFUSE_KEY: W.SET_ASIDE,
        C.CANCEL: W.CANCELLED,
        **_REMOVED,
    },
    W.SUBMITTED: {
        C.SUBMIT: W.SUBMITTED,
        C.DELIVER: W.DELIVERED,
        C.WITHDRAW: W.WAITING,
        C.GIVE_UP: W.SET_ASIDE,
        C.REFUSE_KEY: W.SUBMITTED_SET_ASIDE,
        C.DELETE: W.REVOKED,
    },
    W.REVOKED: {C.WITHDRAW: W.CANCELLED, C.REFUSE_KEY: W.REVOKED_SET_ASIDE},
    W.SET_ASIDE: {C.RETRY: W.WAITING, **_REMOVED},
    W.SUBMITTED_SET_ASIDE: {C.RETRY: W.SUBMITTED, C.DELETE: W.REVOKED, C.DROP: W.CANCELLED},
    W.REVOKED_SET_ASIDE: {C.RETRY: W.REVOKED, C.DROP: W.CANCELLED},
    Op.PREPARED: {C.ACKNOWLEDGE: Op.ACCEPTED, C.DOUBT: Op.IN_DOUBT, C.ABANDON: Op.ABANDONED},
    Op.ACCEPTED: {C.TIME_OUT: Op.OVERDUE, C.DOUBT: Op.IN_DOUBT, C.ABANDON: Op.ABANDONED},
    Op.OVERDUE: {C.DOUBT: Op.IN_DOUBT, C.ABANDON: Op.ABANDONED},
    Op.IN_DOUBT: {C.ABANDON: Op.ABANDONED},
    Op.ABANDONED: {},
}


class Names(NamedTuple):
    operator: str | None
    """In reports and exports. None if they leave it out."""
    receipt: str
    """To a client that polls."""


NAMES = {
    W.WAITING: Names("waiting", "pending"),
    W.NEEDS_REPAIR: Names("submitted", "pending"),
    W.SUBMITTED: Names("submitted", "pending"),
    W.REVOKED: Names("submitted", "cancelled"),
    W.SET_ASIDE: Names("set_aside", "failed"),
    W.SUBMITTED_SET_ASIDE: Names("set_aside", "failed"),
    W.REVOKED_SET_ASIDE: Names("set_aside", "cancelled"),
    W.SUPERSEDED: Names(None, "pending"),
    W.ABSORBED: Names(None, "pending"),  # Its receipt follows the replace after it.
    W.DELIVERED: Names(None, "completed"),
    W.CANCELLED: Names(None, "cancelled"),
}
LIVE = frozenset({W.WAITING, W.NEEDS_REPAIR, W.SUBMITTED, W.REVOKED})
"""The states that the drain has work to do in."""
SET_ASIDE = frozenset({W.SET_ASIDE, W.SUBMITTED_SET_ASIDE, W.REVOKED_SET_ASIDE})
IN_OPERATION = frozenset({W.SUBMITTED, W.REVOKED, W.SUBMITTED_SET_ASIDE, W.REVOKED_SET_ASIDE})
DELETED = frozenset({W.REVOKED, W.REVOKED_SET_ASIDE})


def allows(state: WriteState | OperationState, change: Change) -> bool:
    return change in TRANSITIONS.get(state, ())


def after(state: S, change: Change) -> S:
    return type(state)(TRANSITIONS[state][change])


def is_final(state: WriteState) -> bool:
    return state not in TRANSITIONS
