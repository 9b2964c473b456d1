"""Which background calls run now. The proxy may delay a call, and never makes up an error for one.

Any error makes Hindsight fail an operation, mark facts as failed, or send the prompt to its next provider, while a slow
answer harms nothing. So a wrong guess about a call costs a bounded wait, and nothing else. A call is in one of three
states.

    waiting      The arbiter has not granted its claim, or as many calls are running as may.
    running      A person's request aborts it, and it waits again. On llama.cpp it keeps what it has generated.
    let through  It runs to its end, beside people if they are there.

A call is let through when it is *due*, which is shortly before Hindsight would give up on it or on its operation. It is
also let through, one at a time, when the arbiter grants overdue work its share in spite of people.

A waiting call keeps one of Hindsight's permits. While a person needs that permit, calls run as if nobody were there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.jobs import ModelJob

MOST_WAITING, MOST_WAITING_BYTES = 256, 64 << 20


@dataclass(frozen=True, slots=True)
class Candidate:
    """An open call, as far as admission is concerned."""

    job: ModelJob
    wait: Wait | None
    """Why the call must wait, whatever the other calls do."""
    due: float
    size: int
    turns: int
    """How many calls may run at once, by the measure of its server."""
    is_awaited: bool
    """Whether a person waits for its answer."""
    is_in_the_way: bool
    """Whether a person needs the permit that it keeps."""
    is_running: bool
    was_let_through: bool


@dataclass(frozen=True, slots=True)
class RunNow:
    pass


@dataclass(frozen=True, slots=True)
class LetThrough:
    despite: WaitReason
    is_due: bool
    """False if it is let through as overdue work's share."""


@dataclass(frozen=True, slots=True)
class Hold:
    reason: WaitReason
    until: float


@dataclass(frozen=True, slots=True)
class Abort:
    """A running call must stop, and then wait."""

    hold: Hold


Decision = RunNow | LetThrough | Hold | Abort


def admit(calls: Sequence[Candidate], now: float, *, person_is_running: bool) -> list[Decision]:
    """A decision for each call. They are given in the order of their arrival."""
    person_is_running = person_is_running or any(call.is_awaited for call in calls)
    any_is_let_through = any(call.was_let_through for call in calls)
    decisions: dict[int, Decision] = {}
    running = waiting = waiting_bytes = 0
    for index, call in sorted(enumerate(calls), key=lambda pair: _place_in_line(pair[1])):
        decision: Decision = RunNow()
        if not (call.is_awaited or call.was_let_through or (call.is_running and not person_is_running)):
            waiting, waiting_bytes = waiting + 1, waiting_bytes + call.size
            is_due = now >= call.due or waiting > MOST_WAITING or waiting_bytes > MOST_WAITING_BYTES
            decision = _decide(call, person_is_running, is_due, running < call.turns, any_is_let_through)
        any_is_let_through |= isinstance(decision, LetThrough)
        running += isinstance(decision, RunNow | LetThrough)
        decisions[index] = Abort(decision) if isinstance(decision, Hold) and call.is_running else decision
    return [decisions[index] for index in range(len(calls))]


def _place_in_line(call: Candidate) -> tuple[bool, bool]:
    """A refresh has only five minutes in all, another program may have a timeout, and a warm-up is short."""
    return not call.is_running, call.job in (ModelJob.RETAIN, ModelJob.CONSOLIDATION)


def _decide(
    call: Candidate, person_is_running: bool, is_due: bool, has_turn: bool, any_is_let_through: bool
) -> RunNow | LetThrough | Hold:
    wait = call.wait
    if call.is_in_the_way and wait and wait.reason is WaitReason.MODEL_DOWN:
        is_due = True
    elif call.is_in_the_way or not (wait or person_is_running):
        if has_turn:
            return RunNow()
        wait = Wait(WaitReason.TURN)
    if wait is None and not any_is_let_through:  # The arbiter has granted the claim although people are there.
        return LetThrough(WaitReason.PERSON, is_due=False)
    wait = wait or Wait(WaitReason.PERSON)
    return LetThrough(wait.reason, is_due=True) if is_due else Hold(wait.reason, min(wait.until or inf, call.due))
