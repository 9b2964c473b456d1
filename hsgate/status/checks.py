"""The verdict: a list of small checks over one snapshot, the most pressing first.

A check reports its problem while its condition holds, and at no other time. No sentence names a bank or a document, or
quotes an error, since it is also shown without the token. A cure may name one of the `_ACTIONS` in braces.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import inf, isfinite

from hsgate.gpu.clients import Incident
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.capabilities import SAYS_UNHEALTHY, Condition
from hsgate.hindsight.jobs import ADVISED_TIMEOUT, ModelJob
from hsgate.prose import count, duration, verb
from hsgate.queue.model import Json
from hsgate.status import estimate
from hsgate.status.present import Snapshot
from hsgate.times import DAY

RECENT_SECONDS = 900
_HOUR = 3600
_LONGEST_WAIT_OF_A_PERSON = 120
_ACTIONS = {  # In a terminal, on the page, and on the page without the token.
    "flush": ("run `hsgate flush`", "press Flush now", "press Flush now"),
    "resume": ("run `hsgate resume`", "press Resume", "press Resume"),
    "release": ("run `hsgate release --workers-restarted`", "press Release stuck work", "sign in and release it"),
    "set_aside": ("with `hsgate list --set-aside`", "under Set aside, below", "after you sign in"),
    "errors": ("with `hsgate list`", "under each bank, below", "after you sign in"),
}
_REFUSALS = {
    401: "Give those clients a key that Hindsight accepts.",
    413: "They were too large. Raise `limits` in the config, or send less at once.",
    503: "The gate had no room for them, or could not check their key. See that the clients sent them again.",
}


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    text: str
    cure: str = ""

    def shown(self, *, has_token: bool) -> Json:
        advice, page_advice = (
            self.cure.format_map({name: ways[way] for name, ways in _ACTIONS.items()}) for way in (0, 2 - has_token)
        )
        return {"code": self.code, "text": self.text, "advice": advice, "page_advice": page_advice}


HEALTHY = Problem("healthy", "Healthy.")
Check = Callable[[Snapshot], Iterator[Problem]]
_CHECKS: list[Check] = []


def problems(now: Snapshot) -> list[Problem]:
    return [problem for check in _CHECKS for problem in check(now)]


def _check(check: Check) -> Check:
    _CHECKS.append(check)
    return check


@_check
def queue_is_full(now: Snapshot) -> Iterator[Problem]:
    if not now.has_room:
        cure = f"Free some disk, or raise `limits.queue_bytes`.{_or_flush(now)}"
        yield Problem("full", "The queue or its disk is full, so clients' retains are being refused.", cure)


@_check
def prompt_was_cut(now: Snapshot) -> Iterator[Problem]:
    if cut := now.situation.gpu.cut:
        text = (
            f"On {now.outlook.moment(cut.at)}, {cut.kind} cut one of Hindsight's prompts to fit a context of "
            f"{cut.context:,} tokens. Facts or observations from that call may be missing, so the drain has stopped."
        )
        going_on = "The drain then goes on by itself within ten minutes. To go on as it is, {flush}."
        yield Problem("small_context", text, f"{cut.how_to_grow()} {going_on}")


@_check
def gate_has_crashed(now: Snapshot) -> Iterator[Problem]:
    if now.has_crashed and _has_work(now):
        cure = "Its log says where, under `drain_error`. Please report that line."
        yield Problem("gate_error", "hsgate has failed in its own code while draining.", cure)


@_check
def hindsight_is_down(now: Snapshot) -> Iterator[Problem]:
    queued = " Retains are still being queued." * now.has_room
    if now.hindsight and now.hindsight.condition is Condition.NOT_HINDSIGHT:
        text = f"What answers at Hindsight's address is not Hindsight: {now.hindsight.cause}.{queued}"
        yield Problem("not_hindsight", text, "Correct `hindsight_base_url` in the config, and restart the gate.")
    if now.hindsight and now.hindsight.condition is Condition.UNREACHABLE:
        cure = "Start it, or restart it if it hangs. The gate looks for it at `hindsight_base_url`."
        yield Problem("unreachable", f"Hindsight does not answer.{queued}", cure)
    if now.hindsight and now.hindsight.condition is Condition.UNHEALTHY:
        how = (
            "says that it is unhealthy" if now.hindsight.cause == SAYS_UNHEALTHY else "does not answer its health check"
        )
        yield Problem("unhealthy", f"Hindsight {how}.{queued}", "Check its database and its log.")


@_check
def flush_has_left_writes(now: Snapshot) -> Iterator[Problem]:
    if (flush := now.queue.failed_flush) and not now.situation.flushes:
        text = f"The last flush did not deliver {count(flush.left + flush.set_aside, 'write')}. {now.explanation}"
        yield Problem("failed_flush", text, _or_flush(now).strip())


@_check
def work_fails(now: Snapshot) -> Iterator[Problem]:
    if now.usage.calls.wait_for_the_model(now.situation.now):
        text = "The model server is down, and Hindsight's calls are waiting for it."
        yield Problem("outage", text, "Start the model server. The gate looks for it at `model.base_url`.")
    elif now.backoff.failures and _has_work(now) and not now.outlook.what_is_down:
        whose, log = ("Hindsight's model", "the model server") if now.backoff.is_the_models else ("Hindsight", "it")
        text = f"{whose} failed when it was last sent work. No write spends an attempt on that."
        yield Problem("outage", text, f"Check {log}, and Hindsight's log.{_or_flush(now)}")


@_check
def retains_were_refused(now: Snapshot) -> Iterator[Problem]:
    if (refusals := now.recent_errors) and now.has_room:
        status, refused = max(refusals, key=refusals.__getitem__), sum(refusals.values())
        text = f"{count(refused, 'retain')} {verb(refused, 'was', 'were')} refused in the last 15 minutes, "
        text += f"{'mostly ' * (len(refusals) > 1)}with HTTP {status}."
        yield Problem("refused", text, _REFUSALS.get(status, "Each client was told why. See its log."))


@_check
def work_is_stuck(now: Snapshot) -> Iterator[Problem]:
    if stuck := len(now.stuck):
        text = f"{count(stuck, 'operation')} {verb(stuck, 'is', 'are')} stuck in Hindsight."
        yield Problem("stuck", text, "If it does not end, restart Hindsight's workers, then {release}.")


@_check
def chats_fail(now: Snapshot) -> Iterator[Problem]:
    if incident := _recent(now, Incident.CHAT_FAILED):
        text = f"{incident[0]} to the model failed {incident[1]}, and none has worked since."
        yield Problem("people_failing", text, "Check the model server and its log.")


@_check
def recalls_fail(now: Snapshot) -> Iterator[Problem]:
    """The problem ends when a recall works, when Hindsight has come back, or when Hindsight has taken a write."""
    worked_at = max(now.hindsight_back_at, now.queue.last_drain - now.situation.schedule.skew)
    if incident := _recent(now, Incident.MEMORY_FAILED, after=worked_at):
        text = f"{incident[0]} for memories failed {incident[1]}, and none has worked since."
        yield Problem("people_failing", text, "Check Hindsight and its log.")


@_check
def people_wait(now: Snapshot) -> Iterator[Problem]:
    if (incident := _recent(now, Incident.CHAT_SLOWED)) and (now.usage.clients.timeout or 0) < ADVISED_TIMEOUT:
        cure = f"Give Hindsight HINDSIGHT_API_LLM_TIMEOUT={ADVISED_TIMEOUT}, so that its calls can wait longer."
        yield Problem("people_waiting", f"{incident[0]} of Hindsight's ran beside a person's {incident[1]}.", cure)
    if (waited := now.situation.now - now.longest_demand_since) > _LONGEST_WAIT_OF_A_PERSON:
        text = f"A request has waited {duration(waited)} for the queued writes that it needs first."
        yield Problem("people_waiting", text, "It goes on when they have been delivered.")


@_check
def nothing_will_drain(now: Snapshot) -> Iterator[Problem]:
    if restored := now.queue.restored_writes:
        text = (
            "The queue comes from a backup, and the record of what has been deleted since is gone, so the drain is "
            f"paused. Its {count(restored, 'write')} may bring back deleted documents."
        )
        yield Problem("restored", text, "Look through them {errors}, drop any that should stay deleted, and {resume}.")
    elif not now.queue.counts.writes or now.wait is None:
        return
    elif now.wait.reason is WaitReason.PAUSED and now.wait.until is None:
        text = "Writes are waiting, and the drain is paused until it is resumed."
        yield Problem("never_drains", text, "To let them go, {resume}.")
    elif now.wait.reason is WaitReason.OUTSIDE_WINDOW and _longest_wait(now) == inf:
        cure = "Set `drain.idle_seconds` or `windows` in the config, or {flush}."
        yield Problem("never_drains", "Writes are waiting, and nothing is set to deliver them.", cure)


@_check
def writes_are_late(now: Snapshot) -> Iterator[Problem]:
    if (since := now.queue.counts.oldest_at) is not None and now.situation.now > since + _longest_wait(now):
        text = f"Writes have waited since {now.outlook.moment(since)}. {now.explanation}"
        yield Problem("overdue", text, _or_flush(now).strip())


@_check
def consolidation_is_late(now: Snapshot) -> Iterator[Problem]:
    since = min((each.first_at for each in now.situation.pending_consolidations), default=inf)
    if now.situation.now > since + _longest_wait(now):
        text = f"Delivered facts have been owed a consolidation since {now.outlook.moment(since)}."
        if now.consolidation_needs_key:
            cure = "It goes on after that client's next request."
            yield Problem("unconsolidated", f"{text} The gate has had no key for it since its start.", cure)
        else:
            yield Problem("unconsolidated", f"{text} {now.explanation}", _or_flush(now).strip())


@_check
def writes_are_set_aside(now: Snapshot) -> Iterator[Problem]:
    if writes := now.queue.counts.set_aside:
        text = f"{count(writes, 'write')} could not be delivered, and {verb(writes, 'is', 'are')} set aside."
        yield Problem("set_aside", text, "See why {set_aside}. Then retry or drop them.")


@_check
def writes_fail(now: Snapshot) -> Iterator[Problem]:
    if (failing := now.queue.failing) and not now.backoff.is_the_models:
        start = now.outlook.start_of_document(failing.first, now.wait)
        when = f" at {now.outlook.moment(start.at)}" if start else ""
        text = f"{count(failing.documents, 'document')} failed, and will be tried again{when}."
        yield Problem("failing", text, "See the errors {errors}.")


@_check
def signals_fail(now: Snapshot) -> Iterator[Problem]:
    for readings, for_window in ((now.outlook.busy_readings, False), (now.window_readings, True)):
        for text in (each.sentence(for_window=for_window) for each in readings if each.error):
            yield Problem("signal", text, "Mend its page, or its entry in the config.")


@_check
def next_window_will_not_do(now: Snapshot) -> Iterator[Problem]:
    """This check applies only where windows with set times are the one way for work to go."""
    situation, oldest_at = now.situation, now.queue.counts.oldest_at
    window, has_other_ways = next(situation.schedule.spans_from(situation.now), None), situation.drain.idle_seconds
    is_flushing = any(scope.bank is None for scope in situation.flushes)
    if has_other_ways or now.settings.window_signals or is_flushing or not (window and _has_work(now)):
        return
    operations, seconds = now.operations_and_seconds
    came_in_this_window = oldest_at is not None and oldest_at >= window.start
    if isfinite(situation.paused_until) and situation.paused_until >= window.end:
        text = f"The pause lasts through the window that closes on {now.outlook.moment(window.end)}."
        yield Problem("backlog", text, "To let the writes go in that window, {resume}.")
    elif (needed := estimate.windows_needed(seconds or 0, operations, situation)) > 1 + came_in_this_window:
        which = "this" if window.start <= situation.now else "the next"
        text = f"The backlog will not finish in {which} window. It needs about {count(needed, 'window')}."
        yield Problem("backlog", text, "Make the windows longer, set `drain.idle_seconds`, or {flush}.")


@_check
def calls_miss_the_proxy(now: Snapshot) -> Iterator[Problem]:
    cure = "Set HINDSIGHT_API_LLM_BASE_URL on Hindsight, as `hsgate check` prints it."
    for job, came_as_a_persons in now.usage.missing.items() if now.settings.model else ():
        calls = f"Hindsight's {'extraction' if job == ModelJob.RETAIN else job} calls"
        if came_as_a_persons:
            yield Problem("model_as_person", f"{calls} seem to come as a person's, so they do not give way.", cure)
        else:
            yield Problem("model_bypassed", f"{calls} do not come through the model proxy.", cure)


def _has_work(now: Snapshot) -> bool:
    return bool(now.queue.counts.writes or now.queue.counts.consolidations)


def _or_flush(now: Snapshot) -> str:
    """The advice to flush, unless a flush is running or could send nothing."""
    is_blocked = now.wait is not None and now.wait.reason in (WaitReason.STUCK, WaitReason.NEEDS_KEY)
    return "" if now.situation.flushes or now.outlook.what_is_down or is_blocked else " To send the work now, {flush}."


def _recent(now: Snapshot, incident: Incident, after: float = -inf) -> tuple[str, str] | None:
    """How many requests have met an incident, and when, in words. None unless the last time was recent."""
    times, first, last = now.usage.clients.incidents.get(incident, (0, 0, 0))
    if not times or last <= max(after, now.situation.now - RECENT_SECONDS):
        return None
    when = f"from {now.outlook.moment(first)} on" if times > 1 else f"on {now.outlook.moment(first)}"
    return count(int(times), "request"), when


def _longest_wait(now: Snapshot) -> float:
    """The age from which work is late: the shortest that any part of the schedule should keep to."""
    drain, ages = now.situation.drain, [2.0 * DAY] if now.settings.windows else []
    ends = [span.end for span in now.situation.schedule.spans_from(now.situation.now)]
    if ends and not now.settings.window_signals:
        ages = [max((later - end + _HOUR for end, later in pairwise(ends)), default=3 * _HOUR)]
    ages += [3 * _HOUR + drain.idle_seconds + drain.settle_seconds] if drain.idle_seconds else []
    ages += [3 * _HOUR + drain.max_age_seconds] if drain.max_age_seconds else []
    return min(ages, default=inf)
