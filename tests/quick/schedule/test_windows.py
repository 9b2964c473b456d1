from datetime import datetime
from math import inf
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgate.config.window import Window
from hsgate.schedule.windows import Schedule, Span

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("windows", "now", "start", "end"),
    [
        ([Window(22 * 60, 6 * 60)], "2026-06-01T23:00+02", "2026-06-01T22:00+02", "2026-06-02T06:00+02"),
        ([Window(60, 180), Window(120, 300)], "2026-06-01T00:00+02", "2026-06-01T01:00+02", "2026-06-01T05:00+02"),
        ([Window(60, 180)], "2026-06-01T03:00+02", "2026-06-02T01:00+02", "2026-06-02T03:00+02"),
        ([Window(23 * 60, 1440)], "2026-06-01T12:00+02", "2026-06-01T23:00+02", "2026-06-02T00:00+02"),
        # Friday's window holds Saturday morning.
        ([Window(1320, 360, frozenset({4}))], "2026-06-01T12:00+02", "2026-06-05T22:00+02", "2026-06-06T06:00+02"),
        # The clocks skip 02:00 to 03:00.
        ([Window(150, 240)], "2026-03-29T00:00+01", "2026-03-29T03:00+02", "2026-03-29T04:00+02"),
        ([Window(120, 180)], "2026-03-29T00:00+01", "2026-03-30T02:00+02", "2026-03-30T03:00+02"),
        # They repeat it.
        ([Window(60, 240)], "2026-10-25T00:00+02", "2026-10-25T01:00+02", "2026-10-25T04:00+01"),
    ],
)
def test_the_next_span(windows, now, start, end):
    assert next(Schedule(tuple(windows), BERLIN).spans_from(at(now))) == Span(at(start), at(end))


def test_no_windows_never_open_and_a_whole_day_never_closes():
    now = at("2026-03-25T12:00Z")
    assert list(Schedule((), BERLIN).spans_from(now)) == []
    assert list(Schedule((Window(0, 1440),), BERLIN).spans_from(now)) == [Span(-inf, inf)]


@given(
    st.lists(st.tuples(st.integers(0, 47), st.integers(1, 47)), max_size=3),
    st.sampled_from(
        [("Europe/Berlin", "2026-03-29"), ("Europe/Berlin", "2026-10-25"), ("Australia/Lord_Howe", "2026-04-04")]
    ),
)
def test_a_window_is_open_when_the_wall_clock_says_so(halves, change):
    zone = ZoneInfo(change[0])
    schedule = Schedule(tuple(Window(start * 30, (start + length) % 48 * 30) for start, length in halves), zone)
    for now in range(int(at(change[1] + "T00:00Z")) - 43200, int(at(change[1] + "T23:00Z")), 900):
        wall = datetime.fromtimestamp(now, zone)
        half = wall.hour * 2 + wall.minute // 30
        assert bool(schedule.current(now)) == any((half - start) % 48 < length for start, length in halves)
