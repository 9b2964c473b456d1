"""Each activity of the timeline in words: as a share of some time, as a cause, and with what to do about it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import NamedTuple

from hsgate.drain.timeline import WORK, Activity, Period, PeriodKind, Stretch, by_activity
from hsgate.gpu.waits import WaitReason
from hsgate.prose import count, day, duration, moment, verb


class Words(NamedTuple):
    doing: str
    cause: str
    advice: str = "To catch up, {flush}."


_TOO_LITTLE_TIME = "there was more work than time", "Make the windows longer, set `drain.idle_seconds`, or {flush}."
_OTHER_TIMES = "Give it a time when the GPU is free, set `drain.max_age_seconds`, or {flush}."
_SEE_ERRORS = "See the errors {errors}, and Hindsight's log. To try at once, {flush}."
WORDS: dict[str, Words] = {
    Activity.DELIVERING: Words("delivering", *_TOO_LITTLE_TIME),
    Activity.CONSOLIDATING: Words("consolidating", *_TOO_LITTLE_TIME),
    WaitReason.SPACING: Words("between operations", *_TOO_LITTLE_TIME),
    WaitReason.DOES_NOT_FIT: Words("with too little time for the next operation", *_TOO_LITTLE_TIME),
    WaitReason.PERSON: Words("giving way to people", "people were using the model", _OTHER_TIMES),
    WaitReason.RECALL: Words("giving way to recalls", "people were using recall or reflect", _OTHER_TIMES),
    WaitReason.BUSY: Words(
        "giving way to a busy signal",
        "a busy signal showed the GPU in use",
        "See whether that signal is right, set `drain.max_age_seconds`, or {flush}.",
    ),
    WaitReason.RELOAD: Words("sparing people a reload", "people would have had to wait for a reload", _OTHER_TIMES),
    WaitReason.SMALL_CONTEXT: Words("waiting for a larger context", "the model's context was too small"),
    WaitReason.OUTSIDE_WINDOW: Words(
        "waiting for a window or a lull",
        "no window was open, and no lull came",
        "Loosen the schedule, set `drain.max_age_seconds`, or {flush}.",
    ),
    WaitReason.SETTLING: Words("waiting for documents to settle", "documents were still being written to"),
    WaitReason.EMPTY: Words("with nothing to do", "nothing could be sent"),
    WaitReason.PAUSED: Words("paused", "the drain was paused", "If it still is, {resume}. To catch up, {flush}."),
    WaitReason.RETRY: Words("waiting to try failed work again", "work had failed", _SEE_ERRORS),
    WaitReason.STUCK: Words("waiting for stuck work", "work was stuck in Hindsight"),
    WaitReason.COOLDOWN: Words("resting after slow operations", "operations had taken too long", _SEE_ERRORS),
    WaitReason.NEEDS_KEY: Words(
        "waiting for a new key", "Hindsight had refused a key", "Retry the writes {set_aside} with a new key."
    ),
    Activity.HINDSIGHT_FAILING: Words(
        "with Hindsight failing", "Hindsight was failing", "Its log says why. Once it works, {flush}."
    ),
    Activity.MODEL_FAILING: Words(
        "with the model failing", "the model was failing", "The model server's log says why. Once it works, {flush}."
    ),
    Activity.GATE_FAILING: Words(
        "with the gate failing", "the gate or its disk was failing", "Its log says why. To catch up, {flush}."
    ),
    Activity.OFF: Words(
        "stopped or asleep",
        "the gate was stopped or the machine was asleep",
        "Move the window to when the machine is on, or set `drain.idle_seconds`. To catch up, {flush}.",
    ),
}
PROGRESS = (*WORK, WaitReason.SPACING, WaitReason.DOES_NOT_FIT)
"""The activities of a drain that nothing hinders."""
_OF_A_DAY = {PeriodKind.IDLE: "Lulls", PeriodKind.MAX_AGE: "Overdue writes", PeriodKind.URGENT: "Urgent writes"}
_SHARES_NAMED = 4


def main_cause(stretches: Iterable[Stretch]) -> Stretch | None:
    """What took most of the time in which work was waiting. All progress counts as one."""
    waiting = (each for each in stretches if each.activity != WaitReason.EMPTY)
    merged = (replace(each, activity=Activity.DELIVERING) if each.activity in PROGRESS else each for each in waiting)
    return next(iter(by_activity(merged)), None)


def shares(stretches: Iterable[Stretch]) -> str:
    longest = by_activity(stretches)[:_SHARES_NAMED]
    return ", ".join(f"{duration(each.seconds)} {WORDS[each.activity].doing}" for each in longest if each.seconds >= 1)


def seconds_of(activities: Sequence[str], stretches: Iterable[Stretch]) -> float:
    return sum(each.seconds for each in stretches if each.activity in activities)


def title(period: Period, zone: tzinfo, skew: float) -> str:
    if period.kind.lasts_a_day:
        return f"{_OF_A_DAY[period.kind]} on {day(period.started_at + skew + 1, zone)}"
    return f"{period.kind.title()} {'of' if period.ended else 'since'} {moment(period.started_at + skew, zone)}"


def outcome(period: Period, stretches: Sequence[Stretch]) -> str:
    """A period's report, from its own stretches."""
    seconds = seconds_of(WORK, stretches)
    has_waited = any(each.activity not in (WaitReason.EMPTY, Activity.OFF) and each.seconds >= 10 for each in stretches)
    if not (period.delivered or period.failures or period.set_aside or period.left or has_waited):
        return "Nothing was waiting." if period.ended else "Nothing has been delivered so far."
    delivered = f"{count(period.delivered, 'write')} {verb(period.delivered, 'was', 'were')} delivered"
    delivered += f" in {duration(seconds)}" if seconds else ""
    delivered += f", in place of {count(period.superseded, 'earlier one')}" if period.superseded else ""
    said = [f"{delivered}." if period.delivered else "Nothing was delivered."]
    if period.failures:
        said.append(f"{count(period.failures, 'attempt')} failed.")
    if period.set_aside:
        said.append(f"{count(period.set_aside, 'write')} {verb(period.set_aside, 'was', 'were')} set aside.")
    if period.left:
        cause = main_cause(stretches) if period.is_lost and period.kind is PeriodKind.WINDOW else None
        because = f", because {WORDS[cause.activity].cause}" if cause else ""
        said.append(f"{count(period.left, 'write')} {verb(period.left, 'was', 'were')} left when it ended{because}.")
    if not period.kind.lasts_a_day and (spent := shares(stretches)):
        said.append(f"The gate spent {spent}.")
    return " ".join(said)
