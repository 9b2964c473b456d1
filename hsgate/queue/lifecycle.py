"""The durable states of a write and of an operation, and every transition between them.

How a write is stored exactly once
----------------------------------

The gate has promised a client that its write will reach Hindsight. To send it again whenever something goes wrong
would keep that promise, but an append would then be stored twice, and an old replace could land on top of a newer one.
Never to send it again would lose it. So the gate sends a write again only once it knows that the last try is over, and
what that try did. Four rules give it that knowledge.

1. Commit before sending. The drain puts writes in an *operation*, gives that an id, and commits both before any byte
   leaves. Wherever the gate dies, its next start finds the operation and asks Hindsight about it. From that commit on,
   the writes are SUBMITTED: Hindsight may have them, so nothing but the end of their operation moves them on.

2. One id, however many tries. Hindsight runs a retain's id only once. If no answer came and Hindsight has never heard
   of the id, the operation is still PREPARED and goes again under the same id. The first try may yet arrive, and does
   no harm for as long as Hindsight remembers the id. Uploads and synchronous requests cannot carry an id, so for them
   a lost answer leads straight to rule 4.

3. Believe the document, not the status. An operation that "failed" may have stored its text, and one that "completed"
   may have stored it twice or not at all. So each document's share of an operation, its *run*, is committed with a
   fingerprint: digests of the text before it and after it. The judge compares those with what the document holds. Text
   that is there is never sent as an append again. If its facts may be missing, the write NEEDS_REPAIR, and goes as a
   replace with the stored text, which is safe to repeat. `long_texts.py` uses the same repair.

4. Wait out whatever may still land. A worker in Hindsight may go on with an operation that has been cancelled, that
   has vanished, or that has failed on another of its documents. Such an operation is IN_DOUBT. It holds its documents,
   so that nothing newer goes before it, until the text appears. Hindsight does not say which worker has an operation,
   or for how long it lets one run, so only the operator can say that a cancelled or vanished one is dead.

One stored time, `may_land_until`, serves both waits. While an operation is under way, it is how long an earlier try may
still be on the road. Nothing may free the id before then, so the row outlives its last write, as ENDED. Once the
operation has stopped, it is how long a worker may still be at it, which may be for ever.

Anybody can make Hindsight retry a failed operation, which would put old text over new. So the gate deletes Hindsight's
record of it, after noting here that it FAILED, since that record was the only sign. If the record changes before the
gate has deleted it, somebody has run it again: it is a RERUN, and the wait starts over.

A client's delete cannot stop a write that Hindsight may have. It only marks it REVOKED, and the gate deletes whatever
the write then stores. For the same reason, a write whose key is refused in mid-operation is set aside together with
its operation. A write in a final state has no row, only a receipt and a fate.

The drain attends to one operation at a time. If that takes too long, in any state, it is marked `postponed`: the drain
moves on, and looks at it again at its documents' `not_before`. A postponed operation that only the operator can end
is *stuck*.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypeVar


class WriteState(StrEnum):
    WAITING = auto()
    NEEDS_REPAIR = auto()
    """The write's text is in the document, but its facts may not be. It is to go as a replace with that text."""
    SUBMITTED = auto()
    REVOKED = auto()
    """The write was submitted, and then deleted by its caller."""
    SET_ASIDE = auto()
    """The drain has given up on the write, until the operator retries or drops it."""
    NEEDS_KEY = auto()
    """The write's key no longer works. It is set aside, but like the next two it keeps its place: later writes wait."""
    SUBMITTED_SET_ASIDE = auto()
    REVOKED_SET_ASIDE = auto()
    SUPERSEDED = auto()
    """A later replace is to go in the write's place. It is kept in case that replace is never delivered."""
    ABSORBED = auto()
    """The write has been superseded too often to be kept."""
    DELIVERED = auto()
    CANCELLED = auto()


class OperationState(StrEnum):
    PREPARED = auto()
    """The operation is committed, and perhaps sent."""
    ACCEPTED = auto()
    OVERDUE = auto()
    """The drain has moved on from the operation, though it may be running."""
    IN_DOUBT = auto()
    """Hindsight does not show the operation running, but a worker there may yet store it."""
    TURNED_AWAY = auto()
    """A proxy answered that Hindsight was busy. The operation is in doubt, through no fault of its writes."""
    RERUN = auto()
    """The operation is in doubt, and Hindsight has run it more than once. Each run may have left a worker behind."""
    FAILED = auto()
    """Hindsight's record of the operation is being deleted, or has been."""
    RELEASED = auto()
    """The operator has had the operation cancelled, and no worker can have it any more."""
    ENDED = auto()


class Change(Enum):
    SUBMIT = auto()
    DELIVER = auto()
    REQUEUE = auto()
    """The write's operation can no longer land, and has not delivered it."""
    FIND_STORED = auto()
    SUPERSEDE = auto()
    REVIVE = auto()
    ABSORB = auto()
    SET_ASIDE = auto()
    REFUSE_KEY = auto()
    FORBID = auto()
    """The write's key works, but may not do this."""
    CANCEL = auto()
    """The caller takes the write back, as if it had never been sent."""
    DELETE = auto()
    """The caller deletes the write's document or bank."""
    RETRY = auto()
    DROP = auto()

    RESEND = auto()
    ACKNOWLEDGE = auto()
    TURN_AWAY = auto()
    TIME_OUT = auto()
    DOUBT = auto()
    RERUN = auto()
    FAIL = auto()
    RELEASE = auto()
    END = auto()
    """The operation's last write has left it."""


class IllegalTransition(Exception):
    pass


S = TypeVar("S", WriteState, OperationState)
W, Op, C = WriteState, OperationState, Change
_GIVEN_UP = {C.SET_ASIDE: W.SET_ASIDE, C.FORBID: W.SET_ASIDE, C.REFUSE_KEY: W.NEEDS_KEY}
_UNSENT = {C.SUBMIT: W.SUBMITTED, C.SUPERSEDE: W.SUPERSEDED, **_GIVEN_UP}
_REMOVED = {C.DELETE: W.CANCELLED, C.DROP: W.CANCELLED}
_STOPS = {C.DOUBT: Op.IN_DOUBT, C.RERUN: Op.RERUN, C.FAIL: Op.FAILED, C.END: Op.ENDED}
_HELD = {**_STOPS, C.RELEASE: Op.RELEASED}

TRANSITIONS: dict[WriteState | OperationState, dict[Change, WriteState] | dict[Change, OperationState]] = {
    W.WAITING: {**_UNSENT, **_REMOVED, C.CANCEL: W.CANCELLED, C.FIND_STORED: W.NEEDS_REPAIR},
    W.NEEDS_REPAIR: {**_UNSENT, **_REMOVED},
    W.SUPERSEDED: {
        C.REVIVE: W.WAITING,
        C.ABSORB: W.ABSORBED,
        C.DELIVER: W.DELIVERED,
        C.CANCEL: W.CANCELLED,
        **_GIVEN_UP,
        **_REMOVED,
    },
    W.SUBMITTED: {
        C.SUBMIT: W.SUBMITTED,
        C.DELIVER: W.DELIVERED,
        C.REQUEUE: W.WAITING,
        C.SET_ASIDE: W.SET_ASIDE,
        C.REFUSE_KEY: W.SUBMITTED_SET_ASIDE,
        C.FORBID: W.SUBMITTED_SET_ASIDE,
        C.DELETE: W.REVOKED,
    },
    W.REVOKED: {C.REQUEUE: W.CANCELLED, C.REFUSE_KEY: W.REVOKED_SET_ASIDE, C.FORBID: W.REVOKED_SET_ASIDE},
    W.SET_ASIDE: {C.RETRY: W.WAITING, **_REMOVED},
    W.NEEDS_KEY: {C.RETRY: W.WAITING, C.SET_ASIDE: W.SET_ASIDE, **_REMOVED},
    W.SUBMITTED_SET_ASIDE: {C.RETRY: W.SUBMITTED, C.DELETE: W.REVOKED, C.DROP: W.CANCELLED},
    W.REVOKED_SET_ASIDE: {C.RETRY: W.REVOKED, C.DELETE: W.REVOKED, C.DROP: W.CANCELLED},
    Op.PREPARED: {**_STOPS, C.RESEND: Op.PREPARED, C.ACKNOWLEDGE: Op.ACCEPTED, C.TURN_AWAY: Op.TURNED_AWAY},
    Op.ACCEPTED: {**_STOPS, C.TIME_OUT: Op.OVERDUE},
    Op.OVERDUE: _HELD,
    Op.IN_DOUBT: _HELD,
    Op.TURNED_AWAY: {**_HELD, C.DOUBT: Op.TURNED_AWAY},
    Op.RERUN: {**_HELD, C.DOUBT: Op.RERUN},
    Op.FAILED: {**_HELD, C.DOUBT: Op.FAILED},
    Op.RELEASED: {**_HELD, C.DOUBT: Op.RELEASED, C.FAIL: Op.RELEASED},
}


class Names(NamedTuple):
    operator: str | None
    """The state's name in reports and exports. None if they leave it out."""
    receipt: str
    """The state's name for a client that polls."""


NAMES = {
    W.WAITING: Names("waiting", "pending"),
    W.NEEDS_REPAIR: Names("submitted", "pending"),
    W.SUBMITTED: Names("submitted", "pending"),
    W.REVOKED: Names("submitted", "cancelled"),
    W.SET_ASIDE: Names("set_aside", "failed"),
    W.NEEDS_KEY: Names("set_aside", "failed"),
    W.SUBMITTED_SET_ASIDE: Names("set_aside", "failed"),
    W.REVOKED_SET_ASIDE: Names("set_aside", "cancelled"),
    W.SUPERSEDED: Names(None, "pending"),
    W.ABSORBED: Names(None, "pending"),  # Its receipt follows the replace after it.
    W.DELIVERED: Names(None, "completed"),
    W.CANCELLED: Names(None, "cancelled"),
}
LIVE = frozenset({W.WAITING, W.NEEDS_REPAIR, W.SUBMITTED, W.REVOKED})
"""The states that the drain has work to do in."""
AWAITING_KEY = frozenset({W.NEEDS_KEY, W.SUBMITTED_SET_ASIDE, W.REVOKED_SET_ASIDE})
SET_ASIDE = AWAITING_KEY | {W.SET_ASIDE}
IN_OPERATION = frozenset({W.SUBMITTED, W.REVOKED, W.SUBMITTED_SET_ASIDE, W.REVOKED_SET_ASIDE})
DELETED = frozenset({W.REVOKED, W.REVOKED_SET_ASIDE})
STOPPED = frozenset({Op.IN_DOUBT, Op.TURNED_AWAY, Op.RERUN, Op.FAILED, Op.RELEASED})
"""The states of an operation that Hindsight has stopped showing as running."""


def allows(state: WriteState | OperationState, change: Change) -> bool:
    return change in TRANSITIONS.get(state, ())


def after(state: S, change: Change) -> S:
    if not allows(state, change):
        raise IllegalTransition(f"{change.name} cannot happen to what is {state}")
    return type(state)(TRANSITIONS[state][change])


def is_final(state: WriteState) -> bool:
    return state not in TRANSITIONS
