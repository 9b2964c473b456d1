"""Which of Hindsight's background calls may use the model now.

People come first: a call waits while one is chatting, and one that is running is aborted. But Hindsight gives each call
only so long, and a consolidation that runs out of time marks its facts as failed for good. So no call waits past its
last safe moment. It is then deferred, where Hindsight is known to take that well, and is otherwise let through.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from hsgate.gpu.activity import Traffic
from hsgate.gpu.usage import SCHEDULED, HoldReason
from hsgate.hindsight.jobs import ModelJob

MOST_WAITING, MOST_WAITING_BYTES = 256, 64 << 20
_SAFETY = 2  # A call that is let through may have to share the model with a person.
_LARGEST_RESERVE = 600
_MOST_DOUBLINGS = 3
_SHORTEST_DEFERRAL, _LONGEST_DEFERRAL = 90, 300  # Up to 60 s, Hindsight would only retry.


@dataclass(frozen=True, slots=True)
class ModelCall:
    job: ModelJob
    arrived: float
    deadline: float
    """When Hindsight gives up on it, or on its operation."""
    expected: float
    """The seconds that it takes with the model to itself."""
    size: int = 0
    can_defer: bool = False
    aborts: int = 0
    is_running: bool = False
    was_let_through: bool = False


@dataclass(frozen=True, slots=True)
class Admit:
    pass


@dataclass(frozen=True, slots=True)
class Hold:
    """A call must wait. For one that is running, this and `Defer` mean an abort."""

    reason: HoldReason
    until: float = inf


@dataclass(frozen=True, slots=True)
class LetThrough:
    despite: HoldReason


@dataclass(frozen=True, slots=True)
class Defer:
    seconds: float


Decision = Admit | Hold | LetThrough | Defer


@dataclass(frozen=True, slots=True)
class Conditions:
    now: float
    parallel: int = 1
    quiet_seconds: float = 0
    people: Traffic = field(default_factory=Traffic)
    closed: Hold | None = None
    """Why Hindsight's own consolidations and refreshes must wait. The drain has already timed an extraction."""
    in_use: Hold | None = None
    """A sign of people that did not come through the proxy."""
    wanted: frozenset[ModelJob] = frozenset()
    """The jobs that somebody has asked for, which wait only for a person's own request."""
    is_stopping: bool = False


def admit(calls: Sequence[ModelCall], conditions: Conditions) -> list[Decision]:
    """A decision for each call. They go in the order of their deadlines."""
    order = sorted(range(len(calls)), key=lambda index: (not calls[index].is_running, calls[index].deadline))
    last_moments = dict(zip(order, _last_safe_moments([calls[index] for index in order], conditions), strict=True))
    # If one must go beside a person, nothing is gained by aborting the others.
    must_go = {
        index for index, call in enumerate(calls) if conditions.now >= last_moments[index] and not call.can_defer
    }
    most_aborts = max((call.aborts for call in calls), default=0)

    decisions: dict[int, Decision] = {}
    running = 0
    for index in order:
        call = calls[index]
        if call.is_running:
            should_give_way = conditions.people.running and (not must_go or index in must_go)
            hold = Hold(HoldReason.PERSON) if should_give_way else None
        else:
            hold = _obstacle(call, conditions, most_aborts, running)
        decisions[index] = (
            Admit() if hold is None else _unless_too_late(call, hold, last_moments[index], conditions.now)
        )
        running += isinstance(decisions[index], Admit | LetThrough)
    return [decisions[index] for index in range(len(calls))]


def expected_seconds(longest_lately: float | None, timeout: float) -> float:
    """How long a call may take. Until one has been timed, its timeout is the only hint of how slow the model is."""
    return min(max(timeout, 0) / 4, _LARGEST_RESERVE) if longest_lately is None else longest_lately


def _last_safe_moments(calls: Sequence[ModelCall], conditions: Conditions) -> list[float]:
    """The latest start for each call, allowing for the calls ahead of it."""
    moments, seconds, count, size = [], 0.0, 0, 0
    for call in calls:
        seconds += call.expected
        if not call.was_let_through:
            count, size = count + 1, size + call.size
        reserve = max(_SAFETY * seconds, min((call.deadline - call.arrived) / 2, _LARGEST_RESERVE))
        has_room = count <= MOST_WAITING and size <= MOST_WAITING_BYTES
        may_wait = has_room and not (conditions.is_stopping or call.was_let_through)
        moments.append(call.deadline - reserve if may_wait else -inf)
    return moments


def _obstacle(call: ModelCall, conditions: Conditions, most_aborts: int, running: int) -> Hold | None:
    is_wanted, people = call.job in conditions.wanted, conditions.people
    if conditions.closed and call.job is not ModelJob.RETAIN and not is_wanted:
        return conditions.closed
    if people.running:
        return Hold(HoldReason.PERSON)
    # The others wait as long as the call that was aborted, or each would be aborted in its turn.
    quiet = 0 if is_wanted else conditions.quiet_seconds
    if most_aborts:
        quiet = max(quiet, 1) * 2 ** min(most_aborts - 1, _MOST_DOUBLINGS)
    if conditions.now < people.last + quiet:
        return Hold(HoldReason.QUIET, people.last + quiet)
    if running >= conditions.parallel:
        return Hold(HoldReason.TURN)
    return None if is_wanted else conditions.in_use


def _unless_too_late(call: ModelCall, hold: Hold, last_moment: float, now: float) -> Decision:
    if call.can_defer and (now >= last_moment or hold.reason in SCHEDULED):
        seconds = hold.until - now if hold.reason in SCHEDULED else 0
        return Defer(min(max(seconds, _SHORTEST_DEFERRAL), _LONGEST_DEFERRAL))
    if now >= last_moment:
        return LetThrough(despite=hold.reason)
    return Hold(hold.reason, min(hold.until, last_moment))
