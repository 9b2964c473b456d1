"""Status: everything that the admin API, the page and the command line show, worked out from one snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from math import isfinite

from hsgate import prose
from hsgate.config.settings import Settings
from hsgate.drain.periods import Period
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.readings import Reading
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.capabilities import Observation
from hsgate.queue.model import Json
from hsgate.schedule import policy
from hsgate.schedule.policy import Job, Situation, Wait, WaitReason, Work
from hsgate.status import estimate, model_report, sentences, verdict
from hsgate.status.estimate import Counts, Sample, Start
from hsgate.status.sentences import Sentences
from hsgate.times import DAY

BANKS_SHOWN = 50
_STATES = {WaitReason.PAUSED: "paused", WaitReason.EMPTY: "idle", WaitReason.SPACING: "draining"}


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueState:
    counts: Counts
    candidates: Sequence[Work]
    """What the scheduler would choose from."""
    banks: Sequence[Json]
    """The largest first."""
    failing: int
    savings: Json
    no_facts: Json
    last_period: Period | None
    last_drain: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    settings: Settings
    situation: Situation
    queue: QueueState
    sample: Sample
    has_room: bool
    job: Job | None
    """A brief poll of a stuck operation does not count as one."""
    awaits_follow_on: bool
    batch_limit: int
    last_tick: float
    has_crashed: bool
    is_backing_off: bool
    stuck: Sequence[Json]
    hindsight: Observation | None
    hindsight_reachable: bool | None
    busy_readings: Sequence[Reading]
    window_readings: Sequence[Reading]
    recent_errors: Mapping[int, int]
    unpaced: Sequence[Json]
    searchable_bytes: int
    partly_searched: bool
    model: ModelUsage | None

    @property
    def paused(self) -> bool:
        return self.situation.now < self.situation.paused_until

    def wall_time(self, seconds: float | None) -> float | None:
        return None if seconds is None else seconds + self.situation.schedule.skew


@dataclass(frozen=True, slots=True)
class _Estimate:
    """When the backlog will begin to go, what it will take, and when it will be done."""

    start: Start | None
    operations: int
    seconds: float | None
    done_at: float | None


def report(snapshot: Snapshot, *, with_names: bool) -> Json:
    """Without names, it holds nothing that says whose memories are queued."""
    counts, wait, problems = snapshot.queue.counts, current_wait(snapshot), _problems(snapshot)
    expected, say = _estimate(snapshot, wait), Sentences.of(snapshot.situation, snapshot.settings)
    shown: Json = {
        "verdict": asdict(problems[0] if problems else verdict.HEALTHY),
        "problems": [asdict(problem) for problem in problems],
        "state": _STATES.get(wait.reason, "waiting") if wait else "draining",
        "reason": wait.reason if wait else None,
        "explanation": say.explanation(wait, running=snapshot.job is not None),
        "until": snapshot.wall_time(wait.until if wait else None),
        "paused": snapshot.paused,
        "flushing": bool(snapshot.situation.flushes),
        "hindsight_reachable": snapshot.hindsight_reachable,
        **_times(snapshot, expected),
        "counts": {
            "documents": counts.documents,
            "writes": counts.writes,
            "inflight": counts.inflight,
            "set_aside": counts.set_aside,
            "consolidations": counts.consolidations,
            "bytes": counts.size,
        },
        "oldest_write_at": snapshot.wall_time(counts.oldest_at),
        "savings": snapshot.queue.savings,
        "searchable": {"limit_bytes": snapshot.searchable_bytes, "exceeded": snapshot.partly_searched},
        "unpaced": snapshot.unpaced,
        "model": model_report.fields(snapshot.model) if snapshot.model else None,
    }
    lines = list(_lines(snapshot, wait, expected, say))
    if with_names:
        shown |= _names(snapshot)
        lines = list(_lines_with_names(snapshot, shown, lines))
    return shown | {"lines": [{"label": label, "text": text} for label, text in lines if text]}


def current_wait(snapshot: Snapshot) -> Wait | None:
    """None if the drain is at work, or about to be."""
    situation = snapshot.situation
    if snapshot.paused and not situation.flushes:
        return Wait(WaitReason.PAUSED, situation.paused_until if isfinite(situation.paused_until) else None)
    if snapshot.job:
        return Wait(WaitReason.OUTAGE, situation.outage_until) if situation.outage_until > situation.now else None
    answer = policy.choose(snapshot.queue.candidates, situation)
    return answer if isinstance(answer, Wait) else None


def _estimate(snapshot: Snapshot, wait: Wait | None) -> _Estimate:
    situation, queue = snapshot.situation, snapshot.queue
    start: Start | None
    if snapshot.job and not wait:
        start = Start(situation.now, snapshot.job.trigger)
    else:
        signals = BusySignals.of(snapshot.busy_readings) if snapshot.settings.busy else None
        start = estimate.next_start(queue.candidates, situation, signals)
    bytes_by_bank = {row["bank"]: row["bytes"] for row in queue.banks if row["writes"]}
    operations, seconds = estimate.operations_and_seconds(
        snapshot.sample, queue.counts, bytes_by_bank, situation, snapshot.batch_limit
    )
    done_at = estimate.done_by(start, seconds, situation) if start and seconds is not None else None
    return _Estimate(start, operations, seconds, done_at)


def _problems(snapshot: Snapshot) -> list[verdict.Problem]:
    counts, last = snapshot.queue.counts, snapshot.queue.last_period
    has_work = bool(counts.writes or counts.consolidations)
    readings = (*snapshot.busy_readings, *snapshot.window_readings)
    symptoms = verdict.Symptoms(
        full=not snapshot.has_room,
        hindsight=snapshot.hindsight,
        crashed=snapshot.has_crashed and has_work,
        outage=snapshot.is_backing_off and has_work,
        failed_flush=last.failure() if last and counts.writes else None,
        refusals=snapshot.recent_errors,
        stuck=len(snapshot.stuck),
        set_aside=counts.set_aside,
        failing=snapshot.queue.failing,
        signal_faults=[f"{each.signal.name} fails: {each.error}" for each in readings if each.error],
    )
    of_model = model_report.problems(snapshot.model, snapshot.situation.now) if snapshot.model else ()
    return [*verdict.problems(symptoms), *of_model]


def _times(snapshot: Snapshot, expected: _Estimate) -> Json:
    now, schedule, wall_time = snapshot.situation.now, snapshot.situation.schedule, snapshot.wall_time
    next_end = next((span.end for span in schedule.upcoming(now) if span.start > now or not isfinite(span.end)), None)
    fits = None
    if expected.seconds is not None and next_end is not None:
        fits = not expected.operations or (expected.done_at is not None and expected.done_at <= next_end)
    return {
        "now": wall_time(now),
        "timezone": str(schedule.zone),
        "in_window": schedule.current(now) is not None,
        "next_window": wall_time(schedule.next_opening(now)),
        "windows": [
            {"start": wall_time(max(span.start, now - DAY)), "end": wall_time(min(span.end, now + DAY))}
            for span in schedule.upcoming(now - DAY / 4)
            if span.start < now + DAY
        ],
        "next_at": wall_time(expected.start.at if expected.start else None),
        "done_at": wall_time(expected.done_at),
        "estimated_operations": expected.operations,
        "estimated_seconds": expected.seconds,
        "fits_next_window": fits,
    }


def _names(snapshot: Snapshot) -> Json:
    job, now, running = snapshot.job, snapshot.situation.now, None
    if job:
        running = {
            "kind": "follow_on" if snapshot.awaits_follow_on else job.work.kind.label,
            "bank": job.work.bank,
            "document": job.work.document or None,
            "why": job.trigger,
            "since": snapshot.wall_time(job.started),
        }
    return {
        "running": running,
        "banks": snapshot.queue.banks[:BANKS_SHOWN],
        "probes": [each.summary(for_window=False, now=now) for each in snapshot.busy_readings],
        "window_signals": [each.summary(for_window=True, now=now) for each in snapshot.window_readings],
        "no_facts": snapshot.queue.no_facts,
        "stuck": snapshot.stuck,
    }


_Line = tuple[str, str | None]
"""A label and its text. One without a text is left out."""


def _lines(snapshot: Snapshot, wait: Wait | None, expected: _Estimate, say: Sentences) -> Iterator[_Line]:
    if wait and wait.reason is not WaitReason.SPACING:
        yield "Next", say.next(wait, expected.start)
    if expected.operations:
        yield "Queue", say.queue(snapshot.queue.counts)
    yield "Estimate", say.estimate(expected.operations, expected.seconds, expected.done_at)
    if last := snapshot.queue.last_period:
        yield "Last", f"{last.title(snapshot.situation.schedule.zone)}: {last.outcome()}"
    yield "Savings", sentences.savings(snapshot.queue.savings)
    if snapshot.model:
        yield from model_report.lines(snapshot.model)
    if snapshot.partly_searched:
        yield "Recall", f"Only the newest {snapshot.searchable_bytes / 1e6:g} MB of a bank's queued text is searched."
    for cause in snapshot.unpaced:
        yield "Unpaced", f"{prose.count(cause['requests'], 'request')}. {cause['explanation']}"


def _lines_with_names(snapshot: Snapshot, shown: Json, lines: Sequence[_Line]) -> Iterator[_Line]:
    if snapshot.job:
        yield "Running", sentences.running(snapshot.job, snapshot.situation.now, follow_on=snapshot.awaits_follow_on)
    for work in snapshot.stuck:
        yield "Stuck", work["text"]
    yield from lines
    for signal in (*shown["probes"], *shown["window_signals"]):
        yield "Signal", signal["text"]
    yield "No facts", sentences.no_facts(snapshot.queue.no_facts)
