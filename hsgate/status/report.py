"""Status, as the admin API gives it to the page and the command line."""

from collections.abc import Iterator
from itertools import takewhile
from math import isfinite

from hsgate import prose
from hsgate.gpu.arbiter import lull_for
from hsgate.gpu.usage import PERSON, Measure
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue.model import Json
from hsgate.status import checks, records
from hsgate.status.present import BANKS_SHOWN, Snapshot
from hsgate.times import DAY

_STATES = {WaitReason.PAUSED: "paused", WaitReason.EMPTY: "idle", WaitReason.SPACING: "draining"}
_CALLS_WAIT_FOR = {
    WaitReason.PERSON: "people to finish",
    WaitReason.RELOAD: "a lull that is worth people's reload",
    WaitReason.BUSY: "the busy signals to show a quiet GPU",
    WaitReason.MORE_WRITES: "the writes that are about to go",
    WaitReason.MODEL_DOWN: "the model server, which is down",
    WaitReason.TURN: "an earlier call",
}
_LONGEST_ERROR = 300
_Line = tuple[str, str | None]
"""A label and its text. One without a text is left out."""


def report(now: Snapshot, *, with_names: bool) -> Json:
    """The whole of status. Without names, it holds nothing that says whose memories are queued."""
    counts, wait = now.queue.counts, now.wait
    problems = [problem.shown(has_token=with_names) for problem in checks.problems(now)]
    state = (
        "giving_way" if now.outlook.is_giving_way(wait) else _STATES.get(wait.reason, "waiting") if wait else "draining"
    )
    shown: Json = {
        "verdict": problems[0] if problems else checks.HEALTHY.shown(has_token=with_names),
        "problems": problems,
        "state": state,
        "reason": wait.reason if wait else None,
        "explanation": now.explanation,
        "until": now.wall_time(wait.until if wait else None),
        "paused": now.paused,
        "flushing": bool(now.situation.flushes),
        "hindsight_reachable": now.hindsight_reachable,
        **_times(now),
        "counts": {
            "documents": counts.documents,
            "writes": counts.writes,
            "inflight": counts.inflight,
            "set_aside": counts.set_aside,
            "consolidations": counts.consolidations,
            "bytes": counts.size,
        },
        "oldest_write_at": now.wall_time(counts.oldest_at),
        "savings": now.queue.savings,
        "gains": records.gains(now.queue.savings, now.usage.totals[ModelJob.RETAIN]),
        "searchable": {
            "limit_bytes": now.searchable_bytes,
            "exceeded": now.partly_searched,
            "by_meaning": now.by_meaning,
        },
        "unpaced": now.unpaced,
        "model": _model(now) if now.settings.model else None,
    } | (_names(now) if with_names else {})
    lines = [*_of_the_backlog(now), *(_with_names(now, shown) if with_names else ()), *_of_the_rest(now, with_names)]
    return shown | {"lines": [{"label": label, "text": text} for label, text in lines if text]}


def _times(now: Snapshot) -> Json:
    at, schedule, wall_time = now.situation.now, now.situation.schedule, now.wall_time
    operations, seconds = now.operations_and_seconds
    next_end = next((span.end for span in schedule.spans_from(at) if span.start > at or not isfinite(span.end)), None)
    is_known = seconds is not None and next_end is not None
    return {
        "now": wall_time(at),
        "now_text": now.outlook.moment(at),
        "timezone": str(schedule.zone),
        "in_window": schedule.current(at) is not None,
        "next_window": wall_time(schedule.next_opening(at)),
        "windows": [
            {"start": wall_time(max(span.start, at - DAY)), "end": wall_time(min(span.end, at + DAY))}
            for span in takewhile(lambda span: span.start < at + DAY, schedule.spans_from(at - DAY / 4))
        ],
        "next_at": wall_time(now.start.at if now.start else None),
        "done_at": wall_time(now.done_at),
        "estimated_operations": operations,
        "estimated_seconds": seconds,
        "fits_next_window": (not operations or bool(now.done_at and now.done_at <= (next_end or 0)))
        if is_known
        else None,
    }


def _model(now: Snapshot) -> Json:
    usage, gpu = now.usage, now.situation.gpu
    return {
        "running": usage.calls.running.total(),
        "parallel": usage.calls.most_at_once,
        "people": gpu.people.running,
        "aborts_are_cheap": gpu.aborts_are_cheap,
        "reload_seconds": now.reload_seconds,
        "waiting": dict(usage.calls.waiting),
        "jobs": {job: {measure: usage.totals[job][measure] for measure in Measure} for job in ModelJob},
        "person": {measure: usage.totals[PERSON][measure] for measure in (Measure.CALLS, Measure.SECONDS)},
    }


def _names(now: Snapshot) -> Json:
    job, at, running = now.job, now.situation.now, None
    if job:
        running = {
            "kind": "follow_on" if now.awaits_follow_on else job.work.kind.label,
            "bank": job.work.bank,
            "document": job.work.document or None,
            "why": job.trigger,
            "since": now.wall_time(job.started),
        }
    return {
        "running": running,
        "banks": now.queue.banks[:BANKS_SHOWN],
        "probes": [each.summary(for_window=False, now=at) for each in now.outlook.busy_readings],
        "window_signals": [each.summary(for_window=True, now=at) for each in now.window_readings],
        "no_facts": now.queue.no_facts,
        "stuck": now.stuck,
    }


def _of_the_backlog(now: Snapshot) -> Iterator[_Line]:
    counts, at, (operations, seconds) = now.queue.counts, now.situation.now, now.operations_and_seconds
    if counts.oldest_at is not None:
        queued = f"{prose.count(counts.writes, 'write')} to {prose.count(counts.documents, 'document')}"
        waiting = f"{queued} {prose.verb(counts.writes, 'is', 'are')} waiting, {prose.size(counts.size)} in all."
        yield "Queue", f"{waiting} The oldest came {prose.duration(at - counts.oldest_at)} ago."
    if counts.consolidations:
        yield "Queue", f"The gate has yet to consolidate {prose.count(counts.consolidations, 'bank')}."
    if now.wait and operations:
        yield "Next", now.outlook.when(now.wait, now.start)
    if (window := now.situation.schedule.current(at)) and isfinite(window.end):
        yield "Window", f"It is open until {now.outlook.moment(window.end)}."
    if operations and seconds is not None:
        needed = f"{prose.duration(max(seconds, 1))} in {prose.count(operations, 'operation')}"
        done = f", and should be done by {now.outlook.moment(now.done_at)}" if now.done_at else ""
        yield "Estimate", f"The backlog needs about {needed}{done}."


def _with_names(now: Snapshot, shown: Json) -> Iterator[_Line]:
    if job := now.job:
        what = "The work that follows the delivery" if now.awaits_follow_on else f"The {job.work.kind.label}"
        where = prose.place(job.work.bank, [job.work.document] if job.work.document else [])
        began = prose.duration(now.situation.now - job.started)
        yield "Running", f"{what} of {where}{' and its batch' * bool(job.work.others)} began {began} ago."
    for work in now.stuck:
        yield "Stuck", f"Hindsight has not finished the {work['text']}."
    if (failing := now.queue.failing) and failing.error:
        where = prose.place(failing.first.bank, [failing.first.document])
        yield "Failed", f"For {where}, Hindsight said: {failing.error[:_LONGEST_ERROR]}"
    for signal in (*shown["probes"], *shown["window_signals"]):
        yield "Signal", signal["text"]
    if empty := now.queue.no_facts["latest"][:3]:
        names = ", ".join(prose.place(each["bank"], [each["document"]]) for each in empty)
        yield "No facts", f"{prose.count(now.queue.no_facts['count'], 'document')} gave no facts. The latest: {names}."


def _of_the_rest(now: Snapshot, with_errors: bool) -> Iterator[_Line]:
    schedule, calls = now.situation.schedule, now.usage.calls
    if last := now.queue.last_period:
        yield "Last", f"{records.title(last, schedule.zone, schedule.skew)}: {records.outcome(last, with_errors)}"
    yield "So far", records.totals(now.queue.savings)
    if running := calls.running.total():
        yield "Model", f"{prose.count(running, 'background call')} {prose.verb(running, 'is', 'are')} running."
    for reason, number in calls.waiting.items():
        waiting = f"{prose.count(number, 'background call')} {prose.verb(number, 'waits', 'wait')}"
        yield "Model", f"{waiting} for {_CALLS_WAIT_FOR[reason]}."
    if seconds := now.reload_seconds:
        lull = lull_for(seconds)
        waits = f" So it waits until people have been away for {prose.duration(lull)}." if lull else ""
        yield "Model", f"After memory work, the last conversation took {seconds:.1f} s to load again.{waits}"
    if now.why_not_by_meaning:
        yield "Recall", f"Queued text is found only by its words, since {now.why_not_by_meaning}."
    if now.partly_searched:
        yield "Recall", f"Only the newest {now.searchable_bytes / 1e6:.2g} MB of a bank's queued text is searched."
    for cause in now.unpaced:
        yield "Unpaced", f"{prose.count(cause['requests'], 'request')} could not be queued. {cause['explanation']}"
