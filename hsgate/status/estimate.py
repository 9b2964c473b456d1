"""When the drain will next start something, how long the backlog will take, and when it will be done."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import ceil

from hsgate.gpu.activity import BusySignals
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
class Counts:
    documents: int
    pending: int
    """Documents with a write that is waiting."""
    inflight: int
    writes: int
    set_aside: int
    size: int
    file_size: int
    consolidations: int
    oldest_at: float | None


@dataclass(frozen=True, slots=True)
class Failing:
    documents: int
    first: Work
    """The document that goes again first."""
    error: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class SampledDocument:
    group: tuple[str, str]
    """The document's bank and caller."""
    runs: Sequence[Work]


@dataclass(frozen=True, slots=True)
class BacklogSample:
    """The oldest documents, which stand for the whole backlog."""

    documents: list[SampledDocument]
    writes: int
    size: int


def next_start(works: Sequence[Work], situation: Situation, signals: BusySignals | None) -> Start | None:
    """When work next starts, by taking the scheduler's steps ahead of it. None if nothing goes until something changes.

    The busy signals are taken to stay as they are while they are being read, and otherwise to be idle when next read.
    """
    gpu, now = situation.gpu, situation.now
    gpu = replace(gpu, people=gpu.people.all_ended(now), recalls=gpu.recalls.all_ended(now), is_awaited=False)
    situation = replace(situation, gpu=gpu)
    for _ in range(_MOST_WAITS):
        step = policy.next_step(policy.choose_for_a_free_gpu(works, situation), works, situation, signals)
        if isinstance(step.answer, Go):
            return Start(situation.now, step.answer.trigger)
        if step.answer.until is None:
            break
        if signals and step.signals_lapse:
            signals = replace(signals, busy=False)
        situation = replace(situation, now=step.answer.until, gpu=replace(gpu, busy=step.busy) if signals else gpu)
    return None


def operations_for(documents: Sequence[SampledDocument], situation: Situation, limit: int) -> list[Work]:
    """The operations that would carry these documents, batched as the drain would batch them."""
    unhindered = Situation(
        situation.now, situation.schedule, situation.drain, duration_models=situation.duration_models
    )
    most_bytes, operations = situation.drain.max_append_tokens * BYTES_PER_TOKEN, []
    for _, group in groupby(sorted(documents, key=lambda each: each.group), lambda each: each.group):
        waiting = {document.runs[0].document: list(document.runs) for document in group}
        while waiting:
            first, *others = (runs[0] for runs in waiting.values())
            able = _able_to_join(first, others[: limit - 1], most_bytes)
            operation = batches.fill(Go(first, Trigger.URGENT), able, unhindered).work
            operations.append(operation)
            for name in (operation.document, *operation.others):
                if later_runs := waiting.pop(name)[1:]:
                    waiting[name] = later_runs
    return operations


def _able_to_join(first: Work, others: Sequence[Work], most_bytes: float) -> Iterator[Work]:
    size = first.size
    for other in others:
        size += other.size
        if size > most_bytes or not (first.kind is other.kind is Kind.RETAIN):
            return
        yield replace(other, urgent=True)


def operations_and_seconds(
    sample: BacklogSample, whole: Counts, bytes_by_bank: Mapping[str, int], situation: Situation, batch_limit: int
) -> tuple[int, float | None]:
    retains = operations_for(sample.documents, situation, batch_limit)
    consolidations = policy.consolidations_after(bytes_by_bank, situation)
    scale = 1.0
    if 0 < sample.writes < whole.writes:
        least = size_together([0])
        scale = max((whole.size + least * whole.documents) / (sample.size + least * len(sample.documents)), 1)
    operations = round(len(retains) * scale) + len(consolidations)
    for_retains, for_consolidations = seconds_for(retains, situation), seconds_for(consolidations, situation)
    if for_retains is None or for_consolidations is None:
        return operations, None
    return operations, for_retains * scale + for_consolidations


def seconds_for(operations: Sequence[Work], situation: Situation) -> float | None:
    """How long the operations take, or None until one has been timed."""
    duration_models = [policy.duration_model_for(each.kind, situation) for each in operations]
    if not all(model.weight for model in duration_models):
        return None
    expected = (model.expected(each.size) for model, each in zip(duration_models, operations, strict=True))
    return sum(expected) + len(operations) * situation.drain.spacing_seconds


def windows_needed(seconds: float, operations: int, situation: Situation) -> int:
    """How many windows the work needs, from the next. An operation that fits no window overruns one."""
    lengths = [span.end - max(span.start, situation.now) for span in situation.schedule.spans_from(situation.now)]
    for number, length in enumerate(lengths, 1):
        if (seconds := seconds - length) <= 0:
            return min(number, operations)
    return min(len(lengths) + ceil(seconds * len(lengths) / sum(lengths)), operations) if lengths else 0


def done_by(start: Start, seconds: float, situation: Situation) -> float | None:
    """When the work ends if nothing hinders it. None if that is over two weeks away, or waits for a signal."""
    if start.trigger is Trigger.IDLE or any(scope.bank is None for scope in situation.flushes):
        return start.at + seconds
    ends, left, max_age = [], seconds, situation.drain.max_age_seconds
    if max_age:
        ends.append(max(start.at, situation.now + max_age) + seconds)
    free_from = max(start.at, situation.paused_until)
    for span in situation.schedule.spans_from(free_from) if free_from < float("inf") else ():
        begins = max(span.start, free_from)
        if begins + left <= span.end:
            ends.append(begins + left)
            break
        left -= span.end - begins
    return min(ends, default=None)
