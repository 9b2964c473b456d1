"""The last week as the page draws it and `hsgate status` tells it, and what the gate has done for its user."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, time, timedelta, tzinfo
from itertools import pairwise

from hsgate.drain.timeline import GIVING_WAY, WORK, Activity, Period, PeriodKey, PeriodKind, Stretch, by_activity
from hsgate.gpu.people import Delay, Service
from hsgate.gpu.waits import WaitReason
from hsgate.prose import count, day, duration, verb
from hsgate.queue.model import Json
from hsgate.status import activities
from hsgate.status.activities import seconds_of
from hsgate.times import DAY

_FAILING = (Activity.HINDSIGHT_FAILING, Activity.MODEL_FAILING, Activity.GATE_FAILING)
_MARKS: dict[str, Sequence[str]] = {
    "people": (Activity.CHAT,),
    "work": WORK,
    "giving_way": GIVING_WAY,
    "failing": (*_FAILING, WaitReason.RETRY, WaitReason.STUCK),
    "off": (Activity.OFF,),
}
_TOLD = {
    "people": "people used the model for",
    "work": "memory work ran for",
    "giving_way": "it gave way for",
    "failing": "it was held up by failures for",
    "off": "the gate was off for",
}
_JOINED_WITHIN_SECONDS = 60  # Less than a pixel.


def history(periods: Sequence[Period], timeline: Sequence[Stretch], now: float, zone: tzinfo, skew: float) -> Json:
    """Its times are by the wall clock, and its days are worked out here, since a browser may not know the zone."""
    own: defaultdict[PeriodKey, list[Stretch]] = defaultdict(list)
    for stretch in timeline:
        own[stretch.period].append(stretch)
    wall = datetime.fromtimestamp(now + skew, zone)
    midnights = [datetime.combine(wall.date() - timedelta(back), time(), zone).timestamp() for back in range(6, -2, -1)]
    hours = [wall.replace(minute=0, second=0, microsecond=0).timestamp() - 3600 * back for back in range(24)]
    return {
        "start": midnights[0],
        "end": now + skew,
        "hours": [
            {"at": at, "label": f"{local:%H:%M}"}
            for at in hours
            if (local := datetime.fromtimestamp(at, zone)).hour % 6 == 0
        ],
        "days": [
            {"at": at, "until": until, "label": day(at, zone), "text": _in_brief(timeline, at - skew, until - skew)}
            for at, until in pairwise(midnights)
        ],
        "text": last_day(timeline, now),
        "marks": {mark: _spans(timeline, kinds, skew) for mark, kinds in _MARKS.items()},
        "periods": [
            {name: value for name, value in asdict(each).items() if name not in ("due_by", "oldest_left")}
            | {
                "started_at": each.started_at + skew,
                "until": (each.until if each.ended else now) + skew,
                "failed": each.is_lost,
                "seconds": seconds_of(WORK, own[each.key]),
                "time": {stretch.activity: stretch.seconds for stretch in by_activity(own[each.key])},
                "title": activities.title(each, zone, skew),
                "text": activities.outcome(each, own[each.key]),
            }
            for each in periods
        ],
    }


def last_day(timeline: Sequence[Stretch], now: float) -> str:
    return f"In the last 24 hours, {_in_brief(timeline, now - DAY, now)}"


def gains(totals: Json, timeline: Sequence[Stretch], service: Service) -> Iterator[str]:
    """What has been measured. Nothing is said of what would have happened without the gate."""
    if merged := totals["merged"]:
        yield f"{count(merged, 'write')} {verb(merged, 'was', 'were')} merged into others, and so not extracted alone."
    off_peak = [each for each in timeline if each.period.kind in (PeriodKind.WINDOW, PeriodKind.IDLE)]
    if (seconds := seconds_of(WORK, off_peak)) >= 1:
        yield f"{duration(seconds)} of memory work has run in windows and lulls in the last eight days."
    if totals["timed_writes"]:
        waited = duration(totals["waited_seconds"] / totals["timed_writes"])
        yield f"From a write to its facts has taken {waited} on average."
    delays = {delay: (int(number), seconds / number) for delay, (number, seconds) in service.delays.items()}
    if after_abort := delays.get(Delay.FIRST_TOKEN_AFTER_ABORT):
        usual = f", and otherwise after {delays[Delay.FIRST_TOKEN][1]:.2f} s" if Delay.FIRST_TOKEN in delays else ""
        met = count(after_abort[0], "chat")
        yield f"In the {met} that stopped memory work, the first token came after {after_abort[1]:.2f} s{usual}."
    if held := delays.get(Delay.FOR_QUEUED_WRITES):
        yield f"{count(held[0], 'request')} waited for queued writes, for {duration(held[1])} on average."


def _in_brief(timeline: Sequence[Stretch], start: float, end: float) -> str:
    stretches = [each for each in timeline if start <= each.first < end]
    totals = {mark: seconds_of(kinds, stretches) for mark, kinds in _MARKS.items()}
    told = [f"{_TOLD[mark]} {duration(seconds)}" for mark, seconds in totals.items() if seconds >= 1]
    return f"{'; '.join(told)}." if told else "no memory work ran." if stretches else "nothing was recorded."


def _spans(timeline: Sequence[Stretch], kinds: Sequence[str], skew: float) -> list[list[int]]:
    spans: list[list[int]] = []
    for first, last in sorted((each.first + skew, each.last + skew) for each in timeline if each.activity in kinds):
        if spans and first <= spans[-1][1] + _JOINED_WITHIN_SECONDS:
            spans[-1][1] = max(spans[-1][1], round(last))
        else:
            spans.append([round(first), round(last)])
    return spans
