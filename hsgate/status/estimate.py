"""When the drain will next start something, how long the backlog will take, and when it will be done."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from hsgate.gpu.activity import FREE_GPU, Gpu
from hsgate.queue.model import Kind
from hsgate.schedule import batches, policy
from hsgate.schedule.durations import size_together
from hsgate.schedule.policy import Go, Situation, Trigger, Work

_MOST_WAITS = 100
BYTES_PER_TOKEN = 4.5


@dataclass(frozen=True, slots=True)
class Start:
    at: float
    trigger: Trigger


@dataclass(frozen=True, slots=True)
class PlannedRun:
    kind: Kind
    size: int


@dataclass(frozen=True, slots=True)
class PlannedDocument:
    group: tuple[str, str]
    """Its bank and caller."""
    runs: Sequence[PlannedRun]


def next_start(works: Sequence[Work], situation: Situation, *, busy: bool | None, failed: bool) -> Start | None:
    """Runs the policy forward as the scheduler would. None if nothing goes until something changes.

    `busy` is None where there are no busy signals. They are taken to stay as they are while they are being read,
    and otherwise to be idle when they are next read.
    """
    if situation.traffic.running:
        situation = replace(situation, traffic=replace(situation.traffic, running=0, last=situation.now))
    for _ in range(_MOST_WAITS):
        answer = policy.choose(works, replace(situation, gpu=FREE_GPU))
        if policy.needs_signals(answer) and busy is not None:
            situation = replace(situation, gpu=situation.gpu.sampled(situation.now, busy=busy, failed=failed))
            answer = policy.choose(works, situation)
        elif policy.lets_signals_lapse(answer):
            situation, busy = replace(situation, gpu=Gpu()), None if busy is None else False
        if isinstance(answer, Go):
            return Start(situation.now, answer.trigger)
        if answer.until is None:
            break
        situation = replace(situation, now=answer.until)
    return None


def operations_for(documents: Sequence[PlannedDocument], situation: Situation, limit: int) -> list[PlannedRun]:
    """The operations that would carry these documents, batched as the drain would batch them."""
    planned, most_bytes = [], situation.drain.max_append_tokens * BYTES_PER_TOKEN
    for _, group in groupby(sorted(documents, key=lambda each: each.group), lambda each: each.group):
        waiting = deque(deque(document.runs) for document in group if document.runs)
        while waiting:
            taken = [waiting.popleft()]
            first = taken[0].popleft()
            sent, size = first.size, size_together([first.size])
            while waiting and len(taken) < limit and first.kind is waiting[0][0].kind is Kind.RETAIN:
                added = waiting[0][0].size
                larger = size_together([size, added])
                if sent + added > most_bytes or not batches.is_short_enough(larger, situation):
                    break
                taken.append(waiting.popleft())
                taken[-1].popleft()
                sent, size = sent + added, larger
            planned.append(PlannedRun(first.kind, size))
            waiting.extend(filter(None, taken))
    return planned


def seconds_for(operations: Sequence[PlannedRun], situation: Situation) -> float | None:
    """None until an operation has been timed."""
    forecasts = [policy.forecast_for(each.kind, situation) for each in operations]
    if not all(forecast.weight for forecast in forecasts):
        return None
    expected = (forecast.expected(each.size) for forecast, each in zip(forecasts, operations, strict=True))
    return sum(expected) + len(operations) * situation.drain.spacing_seconds


def consolidations_for(queued_bytes: Mapping[str, int], situation: Situation) -> list[PlannedRun]:
    sizes = dict(queued_bytes) if situation.drain.consolidate else {}
    for pending in situation.pending_consolidations:
        sizes[pending.bank] = sizes.get(pending.bank, 0) + pending.size
    return [PlannedRun(Kind.CONSOLIDATION, size) for size in sizes.values()]


def done_by(start: Start, seconds: float, situation: Situation) -> float | None:
    """If nothing more arrives and nobody needs the GPU. None if that is over two weeks away, or waits for a signal."""
    if start.trigger is Trigger.IDLE or any(scope.bank is None for scope in situation.flushes):
        return start.at + seconds
    ends, left, max_age = [], seconds, situation.drain.max_age_seconds
    if max_age:
        ends.append(max(start.at, situation.now + max_age) + seconds)
    free_from = max(start.at, situation.paused_until)
    for span in situation.schedule.upcoming(free_from) if free_from < float("inf") else ():
        begins = max(span.start, free_from)
        if begins + left <= span.end:
            ends.append(begins + left)
            break
        left -= span.end - begins
    return min(ends, default=None)
