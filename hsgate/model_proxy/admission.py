"""Which background calls may use the model now.

The gate owns a call, which it knows by the hash of its request. Hindsight's connection is only a way to collect the
answer: if it times out, the call keeps its place or runs on, and the retry collects. A call is in one of three states.

    waiting   It is held while the GPU is not free, or until its turn.
    running   A person's request aborts it, and it waits again. On llama.cpp it keeps what it has generated.
    answered  Its answer is kept, if nobody was there to collect it or its operation may have to go again.

A held call keeps one of Hindsight's permits and one of its worker slots, and uses up its tries. So it is held only
until it is *due*: for 100 s, and not at all if the wait is for the schedule, or if a person needs what it keeps. It is
then refused, in a way that leaves its work to come back.

    extraction     403. The operation fails, and the drain sends it again with no attempt spent. A 429 would have
                   Hindsight run it again, which stores its other appends twice.
    consolidation  429, where Hindsight then defers it. Otherwise 403, and the drain starts another.
    refresh        429, where Hindsight then defers it.

Any other call is let through when it is due: nobody would bring its work back. Another program's call is never due.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from math import inf

from hsgate.gpu.waits import SCHEDULED, Wait, WaitReason
from hsgate.hindsight.jobs import ModelJob
from hsgate.schedule.policy import Priority

MOST_WAITING, MOST_WAITING_BYTES = 256, 64 << 20
_LONGEST_HOLD = 100
SHORTEST_DEFERRAL, _LONGEST_DEFERRAL = 65, 300  # Up to 60 s, Hindsight would only retry.


class Refusal(Enum):
    DEFER = 429
    FORBID = 403
    STOPPING = 503
    """It is not safe, but the gate is stopping."""


@dataclass(frozen=True, slots=True)
class Call:
    job: ModelJob
    priority: Priority
    refusal: Refusal | None
    """How it can be refused safely, if it can."""
    due: float
    size: int = 0
    is_running: bool = False
    was_let_through: bool = False
    is_cheap_to_abort: bool = False


@dataclass(frozen=True, slots=True)
class Admit:
    pass


@dataclass(frozen=True, slots=True)
class Hold:
    """A call must wait. For one that is running, this and `Refuse` mean an abort."""

    reason: WaitReason
    until: float = inf


@dataclass(frozen=True, slots=True)
class LetThrough:
    despite: WaitReason


@dataclass(frozen=True, slots=True)
class Refuse:
    how: Refusal
    retry_after: float


Decision = Admit | Hold | LetThrough | Refuse


@dataclass(frozen=True, slots=True)
class Conditions:
    now: float
    in_use: Callable[[Priority, bool], Wait | None]
    """Why the GPU is not free for a call, given its priority and whether it is cheap to abort."""
    closed: Wait | None
    """Why Hindsight's own consolidations and refreshes must wait. The drain has already timed an extraction."""
    person_is_running: bool
    turns: int
    """How many calls may run at once."""
    down_until: float = -inf
    more_writes_follow: bool = False
    """Whether the drain will consolidate after its next writes, so that to do it now would be to do it twice."""


def admit(calls: Sequence[Call], conditions: Conditions) -> list[Decision]:
    """A decision for each call. They are given in the order of their arrival."""
    person_is_running = conditions.person_is_running or any(call.priority is Priority.PERSON for call in calls)
    decisions: dict[int, Decision] = {}
    running = waiting = waiting_bytes = 0
    for index, call in sorted(enumerate(calls), key=lambda pair: _place_in_line(pair[1])):
        if call.priority is Priority.PERSON or call.was_let_through or (call.is_running and not person_is_running):
            decisions[index], running = Admit(), running + 1
            continue
        waiting, waiting_bytes = waiting + 1, waiting_bytes + call.size
        has_room = waiting <= MOST_WAITING and waiting_bytes <= MOST_WAITING_BYTES
        wait = _obstacle(call, conditions) or (Wait(WaitReason.PERSON) if person_is_running else None)
        decisions[index] = _decide(call, wait, conditions.now, has_room=has_room, has_turn=running < conditions.turns)
        running += isinstance(decisions[index], Admit | LetThrough)
    return [decisions[index] for index in range(len(calls))]


def longest_hold(timeout: float) -> float:
    return min(_LONGEST_HOLD, timeout * 5 / 6)


def _place_in_line(call: Call) -> tuple[bool, bool]:
    """A refresh has only five minutes in all, and another program may have a timeout, so those go first."""
    return not call.is_running, call.job not in (ModelJob.REFRESH, ModelJob.BACKGROUND)


def _obstacle(call: Call, conditions: Conditions) -> Wait | None:
    if conditions.closed and call.priority is Priority.OFF_PEAK and call.job is not ModelJob.RETAIN:
        return conditions.closed
    if conditions.more_writes_follow and call.job is ModelJob.CONSOLIDATION and call.refusal:
        return Wait(WaitReason.MORE_WRITES)
    down = Wait(WaitReason.MODEL_DOWN, conditions.down_until) if conditions.now < conditions.down_until else None
    return conditions.in_use(call.priority, call.is_cheap_to_abort) or down


def _decide(call: Call, wait: Wait | None, now: float, *, has_room: bool, has_turn: bool) -> Decision:
    if wait is None:
        due = call.due if call.job is ModelJob.REFRESH else inf  # The others lose nothing by a timeout.
        return Admit() if has_turn or now >= due else Hold(WaitReason.TURN, due)
    is_scheduled, until = wait.reason in SCHEDULED, inf if wait.until is None else wait.until
    due = inf if call.job is ModelJob.BACKGROUND and wait.reason is not WaitReason.MODEL_DOWN else call.due
    if now < due and has_room and not is_scheduled:
        return Hold(wait.reason, min(until, due))
    if call.refusal is None:
        return LetThrough(despite=wait.reason)
    return Refuse(call.refusal, min(max(until - now if is_scheduled else 0, SHORTEST_DEFERRAL), _LONGEST_DEFERRAL))
