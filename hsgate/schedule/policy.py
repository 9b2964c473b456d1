"""May this work go now, and if not, why and until when. Status shows the same answer that the drain acts on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import inf, isfinite
from typing import NamedTuple

from hsgate.config.settings import DrainSettings
from hsgate.gpu.activity import BusyHistory, BusySignals
from hsgate.gpu.arbiter import LONGEST_KEPT_WAITING, Claim, GpuState
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.queue.model import Flush, Kind, Scope
from hsgate.schedule.durations import DurationModel
from hsgate.schedule.windows import Schedule, Span
from hsgate.times import DAY

TURNS_PER_ROUND = 4
"""How many operations a bank gets before every other bank has had its share."""
_LONGEST_SETTLING = 4  # Times `drain.settle_seconds`, from the oldest write that is waiting.
_USABLE_SHARE = 0.9  # Work that needs more of a window than this is treated as fitting no window.
_LONGEST_WAIT_FOR_A_FIT = 8 * DAY
_LONGEST_UNCONSOLIDATED = 900
_LONGEST_WITHOUT_A_LULL = 30  # Times `drain.idle_seconds`.


@dataclass(frozen=True, slots=True)
class Work:
    """A document's next operation or a bank's pending consolidation."""

    kind: Kind
    bank: str
    document: str = ""
    size: int = 0
    order: int = 0
    first_at: float = 0
    last_at: float = 0
    not_before: float = -inf
    urgent: bool = False
    submitted: bool = False
    """Whether Hindsight may have it already, so that the drain may only have to poll it."""
    bank_has_documents: bool = False
    postponed: bool = False
    """Whether this is only a brief look at an operation that the drain has moved on from."""
    stuck: bool = False
    """Whether it is in a postponed operation that will not clear by itself."""
    needs_key: bool = False
    """Whether an earlier write to the document has been set aside until it is given a key that works."""
    others: tuple[str, ...] = ()
    """Further documents of the bank that may go in the same operation."""
    consolidates_later: bool = False
    """Whether the drain will see to the bank's consolidation after it, so that Hindsight's own may be held."""
    overtakes: bool = False
    """Whether a person waits for it while an operation that the drain has moved on from may still be running."""


class Pace(NamedTuple):
    """What the drain's recent operations mean for its next."""

    cooldown_until: float = -inf
    last_started: float = -inf
    last_ended: float = -inf


class LastWrite(NamedTuple):
    at: float
    follows_another: bool
    """Whether it came soon after the one before, which may have been delivered since."""
    is_final: bool = False
    """Whether no other can follow, since its client has given the document no id."""


@dataclass(frozen=True, slots=True, eq=False)
class Demand:
    """A request that is waiting for the writes in `scope` that came before it. They are urgent while it waits."""

    scope: Scope
    up_to: int
    callers: Sequence[str] | None = None
    """The callers whose writes it waits for, or None for all."""


class Trigger(StrEnum):
    FLUSH = "flush"
    URGENT = "urgent"
    MAX_AGE = "max_age"
    WINDOW = "window"
    IDLE = "idle"
    RESUMED = "resumed"


OFF_PEAK = (Trigger.WINDOW, Trigger.IDLE)
"""The triggers that yield to people."""


@dataclass(frozen=True, slots=True)
class Go:
    work: Work
    trigger: Trigger


@dataclass(frozen=True, slots=True)
class Step:
    answer: Go | Wait
    busy: BusyHistory
    """What the busy signals have shown after it."""
    signals_lapse: bool = False
    """Whether the busy signals will now go unread for so long that their last readings no longer count."""


@dataclass(frozen=True, slots=True)
class Situation:
    now: float
    schedule: Schedule
    drain: DrainSettings
    paused_until: float = -inf
    flushes: Sequence[Flush] = ()
    demands: Sequence[Demand] = ()
    outage_until: float = -inf
    cooldown_until: float = -inf
    last_ended: float = -inf
    last_started: float = -inf
    gpu: GpuState = field(default_factory=GpuState)
    duration_models: Mapping[str, DurationModel] = field(default_factory=dict)
    """The forecasts, by the label of a kind of work."""
    pending_consolidations: Sequence[Work] = ()
    turns: Mapping[str, int] = field(default_factory=dict)
    last_writes: Mapping[tuple[str, str], LastWrite] = field(default_factory=dict)
    """The last write to each document, by bank and document."""


def is_flushing(work: Work, flushes: Sequence[Flush]) -> bool:
    """Whether a flush covers the work. A flush covers the writes that were queued when it was asked for.

    A later replace keeps the age of the write that it supersedes, so the flush covers that replace too.
    """
    if work.kind is Kind.CONSOLIDATION:
        return any(flush.covers(work.bank, None) for flush in flushes)
    return any(flush.covers(work.bank, work.document) and work.first_at <= flush.queued_by for flush in flushes)


def is_demanded(work: Work, demands: Collection[Demand]) -> bool:
    documents = () if work.kind is Kind.CONSOLIDATION else (work.document, *work.others)
    return any(demand.scope.covers(work.bank, document) for demand in demands for document in documents)


def claim_of(work: Work, situation: Situation) -> Claim:
    """The work's claim on the GPU. A pause, or a window that is shut, does not make work overdue."""
    now, drain, gpu = situation.now, situation.drain, situation.gpu
    is_too_old = bool(drain.max_age_seconds and now >= work.first_at + drain.max_age_seconds)
    is_paused, window = now < situation.paused_until, situation.schedule.current(now)
    is_asked_for = is_flushing(work, situation.flushes) or ((work.urgent or is_too_old) and not is_paused)
    is_kept_from_a_window = window and gpu.kept_waiting(max(work.first_at, window.start), now) >= LONGEST_KEPT_WAITING
    is_starved = bool(is_kept_from_a_window or _is_kept_from_a_lull(work, situation)) and not is_paused
    return Claim(is_asked_for, is_asked_for or is_starved, gpu.aborts_are_cheap)


def claim_for_all(works: Sequence[Work], situation: Situation) -> Claim:
    """The claim of the drain's operation, which has the priority of any work that waits behind it."""
    claims = [claim_of(work, situation) for work in works if not (work.stuck or work.needs_key)]
    is_asked_for = bool(situation.flushes) or any(claim.is_asked_for for claim in claims)
    return Claim(is_asked_for, is_asked_for or any(claim.is_overdue for claim in claims))


def choose(documents: Sequence[Work], situation: Situation) -> Go | Wait:
    """The next thing to do or, if nothing may go, the wait that ends first."""
    answers = [decide(work, situation) for work in (*documents, *situation.pending_consolidations)]
    if going := [answer for answer in answers if isinstance(answer, Go)]:
        return min(going, key=lambda go: _rank(go, situation))
    waits = [answer for answer in answers if isinstance(answer, Wait)]
    return min(waits, key=lambda wait: inf if wait.until is None else wait.until, default=Wait(WaitReason.EMPTY))


def decide(work: Work, situation: Situation) -> Go | Wait:
    now, drain = situation.now, situation.drain
    flushing = is_flushing(work, situation.flushes)
    if work.stuck:
        return Wait(WaitReason.STUCK)
    if work.needs_key:
        return Wait(WaitReason.NEEDS_KEY)
    if now < situation.paused_until and not flushing:
        return Wait(WaitReason.PAUSED, situation.paused_until if isfinite(situation.paused_until) else None)
    is_awaited = work.urgent and is_demanded(work, situation.demands)
    if situation.gpu.cut and not (flushing or is_awaited or work.submitted):
        return Wait(WaitReason.SMALL_CONTEXT)

    trigger: Trigger | Wait
    if work.urgent:
        trigger = Trigger.URGENT
    elif flushing:
        trigger = Trigger.FLUSH
    elif drain.max_age_seconds and now >= work.first_at + drain.max_age_seconds:
        trigger = Trigger.MAX_AGE
    else:
        trigger = _off_peak(work, situation)
    if isinstance(trigger, Wait):
        aged_at = work.first_at + drain.max_age_seconds if drain.max_age_seconds else None
        return Wait(trigger.reason, aged_at) if aged_at and aged_at < (trigger.until or inf) else trigger
    if not is_awaited and (wait := _wait_for_the_gpu(work, situation)):
        return wait

    for reason, until in (
        (WaitReason.OUTAGE, situation.outage_until),
        (WaitReason.RETRY, work.not_before),
        (WaitReason.COOLDOWN, situation.cooldown_until if trigger is Trigger.MAX_AGE else -inf),
        (WaitReason.SPACING, -inf if work.urgent else situation.last_ended + drain.spacing_seconds),
    ):
        if now < until:
            return Wait(reason, until)
    return Go(work, trigger)


def needs_signals(for_a_free_gpu: Go | Wait) -> bool:
    """Whether only the GPU's use stands between some work and its start. The busy signals are read only then."""
    return isinstance(for_a_free_gpu, Go) and for_a_free_gpu.trigger in OFF_PEAK


def choose_for_a_free_gpu(documents: Sequence[Work], situation: Situation) -> Go | Wait:
    """The next thing to do if nobody had ever used the GPU."""
    return choose(documents, replace(situation, gpu=GpuState(cut=situation.gpu.cut)))


def next_step(answer: Go | Wait, documents: Sequence[Work], situation: Situation, signals: BusySignals | None) -> Step:
    """Correct `answer`, which is what the scheduler would do with a free GPU, for the GPU's real use.

    `signals` is a new reading of the busy signals, or None if none was taken.
    """
    if needs_signals(answer):
        busy = situation.gpu.busy.sampled(situation.now, signals) if signals else situation.gpu.busy
        return Step(choose(documents, replace(situation, gpu=replace(situation.gpu, busy=busy))), busy)
    if isinstance(answer, Wait) and answer.reason is not WaitReason.SPACING:
        return Step(answer, BusyHistory(), signals_lapse=True)
    is_held_up = isinstance(answer, Go) and _wait_for_the_gpu(answer.work, situation)
    return Step(choose(documents, situation) if is_held_up else answer, situation.gpu.busy)


def consolidates_later(work: Work, documents: Sequence[Work], situation: Situation) -> bool:
    """Whether a bank's consolidation can wait, since more of its `documents` or a pending consolidation may go next."""
    left = (each for each in documents if each.document not in (work.document, *work.others))
    following = (each for each in (*left, *situation.pending_consolidations) if each.bank == work.bank)
    return any(isinstance(decide(each, situation), Go) for each in following)


def after_turn(turns: Mapping[str, int], bank: str) -> dict[str, int]:
    """Count one more turn for a bank.

    A bank gets a turn beyond its share only when no other bank has work, so that turn starts a new round.
    """
    taken = turns.get(bank, 0)
    return {bank: 1} if taken >= TURNS_PER_ROUND else {**turns, bank: taken + 1}


def _off_peak(work: Work, situation: Situation) -> Trigger | Wait:
    now, drain = situation.now, situation.drain
    window, opening = situation.schedule.current(now), situation.schedule.next_opening(now)
    if now < situation.cooldown_until:
        return Wait(WaitReason.COOLDOWN, situation.cooldown_until)

    settled_at = _settled_at(work, situation)
    lull_at = situation.gpu.lull_at(now, drain, despite_people=_is_kept_from_a_lull(work, situation))
    idle_at = max(lull_at, settled_at)
    if window and _fits(work, window, situation):
        trigger = Trigger.WINDOW
        last_start = window.end - _seconds_with_consolidations(work, situation) - drain.batch_seconds
        if _is_being_written_to(work, situation) and now < (
            until := min(settled_at, last_start - drain.poll_interval_seconds)
        ):
            return Wait(WaitReason.SETTLING, until)
    elif now >= idle_at:
        trigger = Trigger.IDLE
    else:
        reason = WaitReason.DOES_NOT_FIT if window else WaitReason.OUTSIDE_WINDOW
        if now >= lull_at:
            reason = WaitReason.SETTLING
        return Wait(reason, _soonest(idle_at, opening))

    return _wait_for_the_gpu(work, situation) or trigger


def _wait_for_the_gpu(work: Work, situation: Situation) -> Wait | None:
    return situation.gpu.wait_for(claim_of(work, situation), situation.now, situation.drain)


def _is_kept_from_a_lull(work: Work, situation: Situation) -> bool:
    idle = situation.drain.idle_seconds
    return bool(idle and situation.gpu.kept_waiting(work.first_at, situation.now) >= _LONGEST_WITHOUT_A_LULL * idle)


def _settled_at(work: Work, situation: Situation) -> float:
    drain, last = situation.drain, situation.last_writes.get((work.bank, work.document))
    if work.kind is Kind.CONSOLIDATION or work.submitted or (last and last.is_final):
        return -inf
    return min(work.last_at + drain.settle_seconds, work.first_at + _LONGEST_SETTLING * drain.settle_seconds)


def _is_being_written_to(work: Work, situation: Situation) -> bool:
    last = situation.last_writes.get((work.bank, work.document))
    return last.follows_another if last else work.first_at < work.last_at


def _soonest(moment: float, other: float | None) -> float | None:
    return moment if moment < (other or inf) else other


def _fits(work: Work, window: Span, situation: Situation) -> bool:
    return work.submitted or _goes_first(work, window, situation) or ends_in_window(work, situation)


def ends_in_window(work: Work, situation: Situation) -> bool:
    window = situation.schedule.current(situation.now)
    return window is not None and situation.now + _seconds_with_consolidations(work, situation) <= window.end


def consolidations_after(queued_bytes: Mapping[str, int], situation: Situation) -> list[Work]:
    """The consolidations that will be pending once that much has been delivered to each bank."""
    sizes = {bank: size for bank, size in queued_bytes.items() if _is_left_to_the_drain(bank, situation)}
    for pending in situation.pending_consolidations:
        sizes[pending.bank] = sizes.get(pending.bank, 0) + pending.size
    return [Work(Kind.CONSOLIDATION, bank, size=size) for bank, size in sizes.items()]


def _is_left_to_the_drain(bank: str, situation: Situation) -> bool:
    """Whether the bank's consolidation will be an operation of its own, and not part of each delivery."""
    due = (each.bank for each in situation.pending_consolidations if each.not_before <= situation.now)
    return situation.drain.consolidate or bank in due


def _seconds_with_consolidations(work: Work, situation: Situation) -> float:
    is_followed = work.kind is not Kind.CONSOLIDATION and _is_left_to_the_drain(work.bank, situation)
    following = consolidations_after({work.bank: work.size}, situation) if is_followed else []
    return sum(seconds_for(each, situation) for each in (work, *following))


def _goes_first(work: Work, window: Span, situation: Situation) -> bool:
    """Whether work goes first when a window opens. Work that fits no window does, since it then overruns least."""
    now = situation.now
    if situation.last_started >= window.start or now > (window.start + window.end) / 2:
        return False
    needed = seconds_for(work, situation)
    if work.kind is not Kind.CONSOLIDATION and situation.drain.consolidate:
        needed += seconds_for(Work(Kind.CONSOLIDATION, work.bank, size=work.size), situation)
    return needed > _USABLE_SHARE * situation.schedule.longest(now) or now - work.first_at > _LONGEST_WAIT_FOR_A_FIT


def duration_model_for(kind: Kind, situation: Situation) -> DurationModel:
    """The forecast for a kind of work. Until that has been timed, it is taken to be as slow as a retain."""
    model = situation.duration_models.get(kind.label, DurationModel())
    return model if model.weight else situation.duration_models.get(Kind.RETAIN.label, model)


def seconds_for(work: Work, situation: Situation) -> float:
    model = duration_model_for(work.kind, situation)
    return max(model.at_most(work.size), model.at_the_usual_rate(work.size) if work.others else 0)


def _rank(go: Go, situation: Situation) -> tuple[float, int, bool, int]:
    work = go.work
    window = situation.schedule.current(situation.now)
    if go.trigger is Trigger.URGENT:
        rank = 0
    elif go.trigger is Trigger.WINDOW and window and _goes_first(work, window, situation):
        rank = 1
    elif work.kind is not Kind.CONSOLIDATION:
        rank = 3
    else:  # A consolidation waits for its bank's documents, but not for long.
        is_left_over = window is not None and work.last_at < window.start
        is_overdue = is_left_over or situation.now >= work.first_at + _LONGEST_UNCONSOLIDATED
        rank = 2 if is_overdue or not work.bank_has_documents else 4
    # What the operator has asked for goes before the rest: the narrowest request first, and then the latest.
    by_precedence = sorted(situation.flushes, key=lambda scope: (scope.bank is not None, scope.document is not None))
    flushes = [number for number, scope in enumerate(by_precedence, 1) if is_flushing(work, [scope])]
    precedence = -inf if go.trigger is Trigger.URGENT else -max(flushes, default=0)
    return precedence, rank, situation.turns.get(work.bank, 0) >= TURNS_PER_ROUND, work.order


@dataclass(frozen=True, slots=True)
class Job:
    work: Work
    trigger: Trigger
    started: float
    undisturbed: bool = True
    """Whether it was polled from start to end with no outage, so that its duration is worth learning from."""
    held: float = 0
    """Seconds for which the model proxy has kept its calls waiting, or the machine has slept."""

    def seconds_of_work(self, now: float) -> float:
        """The seconds for which it has run unhindered. `held` may include work that was lost before it began."""
        return max(now - self.started - self.held, 0)
