"""The record in words and as a chart: the drain's periods, the samples, and the totals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, tzinfo
from math import ceil
from typing import Literal, NamedTuple

from hsgate.drain.periods import Period, PeriodKind
from hsgate.gpu.load import SLOT_SECONDS
from hsgate.gpu.usage import Measure
from hsgate.prose import count, day, duration, moment, verb
from hsgate.queue.model import Json
from hsgate.times import DAY

ChartSpan = Literal["day", "week"]
_SLOTS_IN_A_POINT = {"day": 1, "week": 12}
_OF_A_DAY = {PeriodKind.IDLE: "Lulls", PeriodKind.MAX_AGE: "Overdue writes", PeriodKind.URGENT: "Urgent writes"}


class Sample(NamedTuple):
    slot: int
    backlog: int | None
    people_seconds: float
    memory_seconds: float


def title(period: Period, zone: tzinfo, skew: float) -> str:
    if period.kind in _OF_A_DAY:
        return f"{_OF_A_DAY[period.kind]} on {day(period.started_at + skew + 1, zone)}"
    return f"{period.kind.title()} {'of' if period.ended else 'since'} {moment(period.started_at + skew, zone)}"


def outcome(period: Period, with_error: bool) -> str:
    """What a period has delivered and left, in sentences. Its last error may quote a write, so that needs the token."""

    def writes_were(number: int) -> str:
        return f"{count(number, 'write')} {verb(number, 'was', 'were')}"

    said = ["Nothing was delivered." if period.ended else "Nothing has been delivered so far."]
    if period.delivered:
        in_place = f", in place of {count(period.superseded, 'earlier one')}" if period.superseded else ""
        said = [f"{writes_were(period.delivered)} delivered{in_place}."]
    said += [f"{count(period.failures, 'attempt')} failed."] * bool(period.failures)
    said += [f"{writes_were(period.set_aside)} set aside."] * bool(period.set_aside)
    said += [f"{writes_were(period.left)} left when it ended."] * bool(period.left)
    return " ".join(said + [f"The last error was: {period.last_error}"] * bool(with_error and period.last_error))


def row(period: Period, now: float, zone: tzinfo, skew: float, with_error: bool) -> Json:
    return {name: value for name, value in asdict(period).items() if name != "oldest_left"} | {
        "started_at": period.started_at + skew,
        "until": (period.until if period.ended else now) + skew,
        "failed": bool(period.left and (period.last_error or period.oldest_left)),
        "last_error": period.last_error if with_error else None,
        "title": title(period, zone, skew),
        "text": outcome(period, with_error),
    }


def totals(savings: Json) -> str:
    if not (writes := savings["writes"]):
        return "Nothing has been delivered yet."
    in_place = f", in place of {count(savings['superseded'], 'earlier one')}," if savings["superseded"] else ""
    delivered = f"{count(writes, 'write')} {verb(writes, 'has', 'have')} been delivered"
    return f"{delivered}{in_place} in {count(savings['operations'], 'operation')}."


def gains(savings: Json, extraction: Mapping[str, float]) -> list[str]:
    """What the gate has saved. The model's time is known only if Hindsight's calls pass through the model proxy."""
    if not (merged := savings["merged"]):
        return []
    said = [f"{count(merged, 'write')} {verb(merged, 'was', 'were')} merged into others, and so not extracted alone."]
    if calls := extraction[Measure.CALLS]:
        each = (extraction[Measure.SECONDS] - extraction[Measure.WASTED_SECONDS]) / calls
        said.append(f"An extraction call has taken {each:.1f} s on average. One for each is {duration(merged * each)}.")
    return said


def chart(samples: Sequence[Sample], span: ChartSpan, now: float, zone: tzinfo) -> Json | None:
    """The chart's points and ticks, by the wall clock. A browser may not know the zone, so labels are made here."""
    if not any(each.backlog or each.people_seconds or each.memory_seconds for each in samples):
        return None
    step = _SLOTS_IN_A_POINT[span] * SLOT_SECONDS
    end = int(now // step + 1) * step
    start, by_point = end - (DAY if span == "day" else 7 * DAY), defaultdict(list)
    for sample in samples:
        by_point[sample.slot * SLOT_SECONDS // step * step].append(sample)
    has_model = any(each.people_seconds or each.memory_seconds for each in samples)

    def point(at: int, own: list[Sample]) -> Json:
        backlog = max((each.backlog for each in own if each.backlog is not None), default=None)
        people, memory = sum(each.people_seconds for each in own), sum(each.memory_seconds for each in own)
        said = [f"{moment(at, zone)}, for {duration(step)}:"]
        said += [] if backlog is None else [f"{count(backlog, 'write')} waiting at most."]
        said += [f"The model worked {people:.0f} s for people, and {memory:.0f} s for memory."] * has_model
        return {
            "at": at,
            "backlog": backlog,
            "people_seconds": people,
            "memory_seconds": memory,
            "text": " ".join(said),
        }

    quarters = ((at, datetime.fromtimestamp(at, zone)) for at in range(ceil(start / 900) * 900, end, 900))
    return {
        "start": start,
        "end": end,
        "step": step,
        "zone": f"{datetime.fromtimestamp(now, zone):%Z}",
        "has_model": has_model,
        "points": [point(at, own) for at, own in sorted(by_point.items()) if start <= at < end],
        "ticks": [
            {"at": at, "label": f"{local:%H:%M}" if span == "day" else f"{local:%a}"}
            for at, local in quarters
            if local.minute == 0 and local.hour % (6 if span == "day" else 24) == 0
        ],
    }
