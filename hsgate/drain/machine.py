"""The drain's state machine.

The drain does one thing at a time. Each state names that thing, the shell does it when `due`
comes and reports an event, and `advance` gives the next state.

    Choosing --Go--> Starting --Running--> Polling --Ended--> AwaitingFollowOn --Idle--> Choosing
                                              `--overdue--> Postponing --Idle--> Choosing

Nothing here needs to survive a crash. The queue records any operation that Hindsight may have,
and Choosing resumes that before anything else.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf

from hsgate.config.settings import DrainSettings
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.queue.model import Caller
from hsgate.schedule.policy import Go, Job, Trigger

OVERDUE_BEFORE_COOLDOWN = 3
_WAIT_WHILE_IN_DOUBT = 60  # It may be using the model, so nothing else starts for this long.
_RECHECK_SECONDS = 30  # For a postponed operation. If it fails, Hindsight would retry it after 60 s.


Allowed = Callable[[], bool]
"""Whether the model may be used now. A worker asks at the last moment, since a window can close at any."""

# Events, beside the policy's Go and Wait.


@dataclass(frozen=True, slots=True)
class Running:
    overdue_before: bool = False
    orphaned: bool = False
    """Whether Hindsight has restarted since a worker took the operation up, and will not finish it."""
    in_a_persons_way: bool = False
    """Whether the drain is to move on, since a person waits for other writes."""


@dataclass(frozen=True, slots=True)
class InDoubt:
    """The operation is not known to be running, but may yet land."""


@dataclass(frozen=True, slots=True)
class Ended:
    """The model did some work, and whatever Hindsight has started `since` (by its own clock) follows from it."""

    caller: Caller
    since: float
    succeeded: bool
    size: int | None = None
    """The size of what was really sent."""
    gave_facts: bool = False
    """Whether the operation is known to have needed the model."""


class Idle:
    """There is nothing, or nothing more, to wait for."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The step has failed, in Hindsight or in the gate, and nothing is to be tried for a while."""

    wait: float
    suspect: bool = False
    """Whether the work itself may have caused the failure, and so must not stay first in line."""


class Crashed:
    """The step could not be recorded."""


Event = Go | Wait | Running | InDoubt | Ended | Idle | Failed | Crashed


# States.


@dataclass(frozen=True, slots=True)
class Choosing:
    waiting_for: WaitReason | None = None


@dataclass(frozen=True, slots=True)
class Starting:
    job: Job


@dataclass(frozen=True, slots=True)
class Polling:
    job: Job
    in_doubt_since: float | None = None


@dataclass(frozen=True, slots=True)
class Postponing:
    job: Job
    until: float
    overdue: bool
    again: bool = False


@dataclass(frozen=True, slots=True)
class AwaitingFollowOn:
    job: Job
    ended: Ended
    deadline: float
    began: float


State = Choosing | Starting | Polling | Postponing | AwaitingFollowOn


@dataclass(frozen=True, slots=True)
class Machine:
    state: State = field(default_factory=Choosing)
    due: float = -inf
    overdue: int = 0
    cooldown_until: float = -inf
    last_started: float = -inf
    last_ended: float = -inf


def after_hold(machine: Machine, seconds: float) -> Machine:
    """The machine with its deadlines extended by time in which Hindsight could not work."""
    state = machine.state
    if isinstance(state, Choosing):
        return machine
    state = replace(state, job=replace(state.job, held=state.job.held + seconds))
    if isinstance(state, AwaitingFollowOn):
        state = replace(state, deadline=state.deadline + seconds)
    return replace(machine, state=state)


def advance(machine: Machine, event: Event, now: float, drain: DrainSettings, next_opening: float | None) -> Machine:
    def to(state: State, wait: float = 0) -> Machine:
        return replace(machine, state=state, due=now + wait)

    state = machine.state
    if isinstance(event, Crashed):
        return to(Choosing(), drain.poll_interval_seconds)
    if isinstance(event, Failed):
        wait = event.wait
        if (isinstance(state, Starting) and event.suspect) or (
            isinstance(state, Polling) and state.job.seconds_of_work(now) >= drain.op_deadline_seconds
        ):
            return to(Postponing(state.job, now + 2 * wait, overdue=False))
        if isinstance(state, Polling) or (isinstance(state, AwaitingFollowOn) and now < state.deadline):
            return to(replace(state, job=replace(state.job, undisturbed=False)), wait)
        return to(Choosing(), wait)

    match state, event:
        case Choosing(), Wait(reason, until):
            return to(Choosing(reason), min(drain.poll_interval_seconds, inf if until is None else until - now))
        case Choosing(), Go(work, Trigger.RESUMED):
            return to(Polling(Job(work, Trigger.RESUMED, now, undisturbed=False)))
        case Choosing(), Go(work, trigger):
            return to(Starting(Job(work, trigger, now, undisturbed=not work.submitted)))

        case Starting(job), Running() | InDoubt():
            machine = replace(machine, last_started=machine.last_started if job.work.submitted else now)
            return to(Polling(job, now if isinstance(event, InDoubt) else None), drain.poll_wait(0))

        case Polling(job, in_doubt_since), InDoubt():
            since = now if in_doubt_since is None else in_doubt_since
            if job.work.postponed or now >= since + _WAIT_WHILE_IN_DOUBT:
                return to(Postponing(job, now + _RECHECK_SECONDS, overdue=False))
            return to(Polling(job, since), drain.poll_wait(now - job.started))
        case Polling(job), Running(overdue_before, orphaned) if overdue_before or orphaned:
            return to(Postponing(job, now + _RECHECK_SECONDS, overdue=True, again=overdue_before))
        case Polling(job), Running(in_a_persons_way=True):
            return to(Postponing(job, now + _RECHECK_SECONDS, overdue=False))
        case Polling(job), Running() if job.seconds_of_work(now) >= drain.op_deadline_seconds:
            machine = replace(machine, overdue=(machine.overdue + 1) % OVERDUE_BEFORE_COOLDOWN)
            if not machine.overdue:
                machine = replace(machine, cooldown_until=next_opening or now + drain.op_deadline_seconds)
            return to(Postponing(job, now + _RECHECK_SECONDS, overdue=True))
        case Polling(job), Running():
            return to(Polling(job), drain.poll_wait(now - job.started))

        case Starting(job) | Polling(job), Ended() as ended:
            machine = replace(machine, overdue=0, last_started=max(machine.last_started, job.started))
            return to(AwaitingFollowOn(job, ended, now + drain.follow_on_deadline_seconds, now))
        case AwaitingFollowOn(deadline=deadline, began=began), Running() if now < deadline:
            return to(state, drain.poll_wait(now - began))
        case Postponing(Job(trigger=Trigger.RESUMED)), Idle():
            return to(Choosing())
        case AwaitingFollowOn() | Postponing(), Running() | Idle():
            machine = replace(machine, last_ended=now)
            return to(Choosing())
        case Starting() | Polling(), Idle():
            return to(Choosing())
    raise AssertionError(f"{type(event).__name__} cannot happen while {type(state).__name__}")
