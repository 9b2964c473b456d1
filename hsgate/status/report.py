"""Status: everything that the admin API, the page and the command line show, worked out from one snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import isfinite

from hsgate import prose
from hsgate.config.settings import Settings
from hsgate.drain.timeline import GIVING_WAY, WORK, Activity, Period, Stretch
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.people import Service
from hsgate.gpu.readings import Reading
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.capabilities import Observation
from hsgate.queue.model import Json
from hsgate.schedule import policy
from hsgate.schedule.policy import Job, Situation, Work
from hsgate.status import activities, estimate, model_report, sentences, verdict, week
from hsgate.status.estimate import Counts, Failing, Sample, Start
from hsgate.status.outcomes import Judge
from hsgate.status.sentences import Sentences
from hsgate.times import DAY

BANKS_SHOWN = 50
_STATES = {WaitReason.PAUSED: "paused", WaitReason.EMPTY: "idle", WaitReason.SPACING: "draining"}
_STATES |= dict.fromkeys(GIVING_WAY, "giving_way")


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueState:
    counts: Counts
    candidates: Sequence[Work]
    """What the scheduler would choose from."""
    banks: Sequence[Json]
    """The banks with writes, the largest first."""
    failing: Failing | None
    savings: Json
    no_facts: Json
    last_period: Period | None
    failed_flush: Period | None
    """The last flush, for as long as the oldest write that it left is queued."""
    windows: Sequence[Period]
    last_drain: float
    restored_writes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    settings: Settings
    situation: Situation
    queue: QueueState
    sample: Sample
    has_room: bool
    job: Job | None
    """The running job. A brief poll of a postponed operation does not count as one."""
    awaits_follow_on: bool
    batch_limit: int
    last_tick: float
    has_crashed: bool
    is_backing_off: bool
    activity: str
    timeline: Sequence[Stretch]
    service: Service
    longest_demand_since: float
    consolidation_needs_key: bool
    stuck: Sequence[Json]
    hindsight: Observation | None
    hindsight_reachable: bool | None
    busy_readings: Sequence[Reading]
    window_readings: Sequence[Reading]
    recent_errors: Mapping[int, int]
    unpaced: Sequence[Json]
    searchable_bytes: int
    partly_searched: bool
    by_meaning: bool
    why_not_by_meaning: str | None
    model: ModelUsage | None
    reload_seconds: float | None
    """What the last warm-up has spared a person, or None if there has been none."""

    @property
    def paused(self) -> bool:
        return self.situation.now < self.situation.paused_until

    def wall_time(self, seconds: float | None) -> float | None:
        return None if seconds is None else seconds + self.situation.schedule.skew


@dataclass(frozen=True)
class _Estimate:
    """When the backlog will begin to go, what it will take, and when it will be done.

    Each part takes milliseconds, so it is worked out only if it is read. A scrape of the metrics needs one at most.
    """

    snapshot: Snapshot
    wait: Wait | None

    @cached_property
    def start(self) -> Start | None:
        snapshot, situation = self.snapshot, self.snapshot.situation
        if snapshot.job and (not self.wait or self.wait.reason in GIVING_WAY):
            return Start(situation.now, snapshot.job.trigger)
        return estimate.next_start(snapshot.queue.candidates, situation, _busy_signals(snapshot))

    @property
    def operations(self) -> int:
        return self._operations_and_seconds[0]

    @property
    def seconds(self) -> float | None:
        return self._operations_and_seconds[1]

    @cached_property
    def done_at(self) -> float | None:
        if self.start is None or self.seconds is None:
            return None
        return estimate.done_by(self.start, self.seconds, self.snapshot.situation)

    @cached_property
    def _operations_and_seconds(self) -> tuple[int, float | None]:
        snapshot, queue = self.snapshot, self.snapshot.queue
        bytes_by_bank = {row["bank"]: row["bytes"] for row in queue.banks if row["writes"]}
        return estimate.operations_and_seconds(
            snapshot.sample, queue.counts, bytes_by_bank, snapshot.situation, snapshot.batch_limit
        )


def report(snapshot: Snapshot, *, with_names: bool) -> Json:
    """The whole of status. Without names, it holds nothing that says whose memories are queued."""
    counts, wait = snapshot.queue.counts, current_wait(snapshot)
    expected, say = _Estimate(snapshot, wait), Sentences.of(snapshot.situation, snapshot.settings)
    problems = _problems(snapshot, wait, expected, say)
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
        "gains": list(week.gains(snapshot.queue.savings, snapshot.timeline, snapshot.service)),
        "last_day": week.last_day(snapshot.timeline, snapshot.situation.now),
        "searchable": {
            "limit_bytes": snapshot.searchable_bytes,
            "exceeded": snapshot.partly_searched,
            "by_meaning": snapshot.by_meaning,
        },
        "unpaced": snapshot.unpaced,
        "model": None,
    }
    if snapshot.model:
        shown["model"] = model_report.fields(snapshot.model, snapshot.situation.gpu, snapshot.reload_seconds)
    lines = list(_lines(snapshot, wait, expected, say))
    if with_names:
        shown |= _names(snapshot)
        lines = list(_lines_with_names(snapshot, shown, lines))
    return shown | {"lines": [{"label": label, "text": text} for label, text in lines if text]}


def current_wait(snapshot: Snapshot) -> Wait | None:
    """What the drain is waiting for, or None if it is at work or about to be."""
    situation = snapshot.situation
    if snapshot.paused and not situation.flushes:
        return Wait(WaitReason.PAUSED, situation.paused_until if isfinite(situation.paused_until) else None)
    if snapshot.job and snapshot.activity in GIVING_WAY:
        return Wait(WaitReason(snapshot.activity))
    if snapshot.job:
        return Wait(WaitReason.OUTAGE, situation.outage_until) if situation.outage_until > situation.now else None
    answer = policy.choose(snapshot.queue.candidates, situation)
    return answer if isinstance(answer, Wait) else None


def problems(snapshot: Snapshot, wait: Wait | None) -> list[verdict.Problem]:
    return _problems(snapshot, wait, _Estimate(snapshot, wait), Sentences.of(snapshot.situation, snapshot.settings))


def _windows_needed(snapshot: Snapshot, expected: _Estimate) -> int:
    """How many windows the backlog needs. 0 if it can clear in time, or may go in lulls or on a signal."""
    settings, situation = snapshot.settings, snapshot.situation
    is_flushing = any(scope.bank is None for scope in situation.flushes)
    if settings.drain.idle_seconds or settings.window_signals or is_flushing:
        return 0
    needed = estimate.windows_needed(expected.seconds or 0, expected.operations, situation)
    window, oldest = situation.schedule.current(situation.now), snapshot.queue.counts.oldest_at
    came_in_this_window = window is not None and oldest is not None and oldest >= window.start
    return needed if needed > 1 + came_in_this_window else 0


def _fits_next_window(snapshot: Snapshot, expected: _Estimate) -> bool | None:
    now = snapshot.situation.now
    spans = snapshot.situation.schedule.upcoming(now)
    next_end = next((span.end for span in spans if span.start > now or not isfinite(span.end)), None)
    if expected.seconds is None or next_end is None:
        return None
    return not expected.operations or (expected.done_at is not None and expected.done_at <= next_end)


def _problems(snapshot: Snapshot, wait: Wait | None, expected: _Estimate, say: Sentences) -> list[verdict.Problem]:
    counts, failing, situation = snapshot.queue.counts, snapshot.queue.failing, snapshot.situation
    reason, judge = (
        wait.reason if wait and counts.writes else None,
        Judge(say, snapshot.queue.windows, snapshot.timeline),
    )
    # An operation that overruns its window is still delivering what the window took on.
    is_finishing = snapshot.job is not None and snapshot.activity in WORK and not counts.pending
    owed_since = min((each.first_at for each in situation.pending_consolidations), default=None)
    outcomes = [
        *judge.of_people(snapshot.service, snapshot.longest_demand_since),
        *judge.of_writes(None if is_finishing else counts.oldest_at),
        *judge.of_consolidations(None if is_finishing else owed_since, needs_key=snapshot.consolidation_needs_key),
    ]
    is_trying = snapshot.activity in (Activity.HINDSIGHT_FAILING, Activity.MODEL_FAILING)
    has_schedule = snapshot.settings.windows or situation.drain.idle_seconds or situation.drain.max_age_seconds
    has_work = bool(counts.writes or counts.consolidations)
    faults = [each.sentence(for_window=False) for each in snapshot.busy_readings if each.error]
    faults += [each.sentence(for_window=True) for each in snapshot.window_readings if each.error]
    symptoms = verdict.Symptoms(
        full=not snapshot.has_room,
        hindsight=snapshot.hindsight,
        crashed=snapshot.has_crashed and has_work,
        outage=snapshot.is_backing_off and has_work and is_trying,
        failed_flush=judge.of_flush(flush) if (flush := snapshot.queue.failed_flush) else None,
        refusals=snapshot.recent_errors,
        stuck=len(snapshot.stuck),
        set_aside=counts.set_aside,
        failing=failing.documents if failing else 0,
        failing_goes_at=_goes_again_at(snapshot, say),
        signal_faults=faults,
        outcomes=outcomes,
        windows_needed=_windows_needed(snapshot, expected),
        next_window_is_tonight=say.is_tonight(situation.schedule.next_opening(situation.now)),
        restored_writes=snapshot.queue.restored_writes,
        paused_for_good=reason is WaitReason.PAUSED and not isfinite(situation.paused_until),
        has_no_schedule=reason is WaitReason.OUTSIDE_WINDOW and not has_schedule,
    )
    of_model = model_report.problems(snapshot.model) if snapshot.model else ()
    of_a_cut = [model_report.of_a_cut(cut, say.moment(cut.at))] if (cut := situation.gpu.cut) else []
    return [*of_a_cut, *verdict.problems(symptoms), *of_model]


def _goes_again_at(snapshot: Snapshot, say: Sentences) -> str | None:
    failing, alone = snapshot.queue.failing, replace(snapshot.situation, pending_consolidations=())
    start = estimate.next_start([failing.first], alone, _busy_signals(snapshot)) if failing else None
    return say.moment(start.at) if start else None


def _busy_signals(snapshot: Snapshot) -> BusySignals | None:
    return BusySignals.of(snapshot.busy_readings) if snapshot.settings.busy else None


def _times(snapshot: Snapshot, expected: _Estimate) -> Json:
    now, schedule, wall_time = snapshot.situation.now, snapshot.situation.schedule, snapshot.wall_time
    return {
        "now": wall_time(now),
        "now_text": prose.moment(now + schedule.skew, schedule.zone),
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
        "fits_next_window": _fits_next_window(snapshot, expected),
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
    situation, schedule = snapshot.situation, snapshot.situation.schedule
    if (window := schedule.current(situation.now)) and isfinite(window.end):
        yield "Window", f"It is open until {say.moment(window.end)}."
    if expected.operations:
        yield "Queue", say.queue(snapshot.queue.counts)
    yield "Estimate", say.estimate(expected.operations, expected.seconds, expected.done_at)
    if last := snapshot.queue.last_period:
        outcome = activities.outcome(last, [each for each in snapshot.timeline if each.period == last.key])
        yield "Last", f"{activities.title(last, schedule.zone, schedule.skew)}: {outcome}"
    yield "So far", sentences.work_done(snapshot.queue.savings)
    if snapshot.model:
        yield from model_report.lines(snapshot.model, snapshot.reload_seconds)
    if snapshot.why_not_by_meaning:
        yield "Recall", f"Queued text is found only by its words, since {snapshot.why_not_by_meaning}."
    if snapshot.partly_searched:
        yield "Recall", f"Only the newest {snapshot.searchable_bytes / 1e6:.2g} MB of a bank's queued text is searched."
    for cause in snapshot.unpaced:
        yield "Unpaced", f"{prose.count(cause['requests'], 'request')} could not be queued. {cause['explanation']}"


def _lines_with_names(snapshot: Snapshot, shown: Json, lines: Sequence[_Line]) -> Iterator[_Line]:
    if snapshot.job:
        yield "Running", sentences.running(snapshot.job, snapshot.situation.now, follow_on=snapshot.awaits_follow_on)
    for work in snapshot.stuck:
        yield "Stuck", f"Hindsight has not finished the {work['text']}."
    if (failing := snapshot.queue.failing) and failing.error:
        yield "Failed", sentences.failure(failing)
    yield from lines
    for signal in (*shown["probes"], *shown["window_signals"]):
        yield "Signal", signal["text"]
    yield "No facts", sentences.no_facts(snapshot.queue.no_facts)
