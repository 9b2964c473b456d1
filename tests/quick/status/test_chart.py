"""The chart's ticks."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from hsgate.gpu.load import SLOT_SECONDS
from hsgate.status.records import Sample, chart


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Asia/Kathmandu"])
@pytest.mark.parametrize(
    ("span", "labels"),
    [("day", {"00:00", "06:00", "12:00", "18:00"}), ("week", {"Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"})],
)
def test_each_label_is_there_once_at_any_time_of_day(zone, span, labels):
    midnight = int(datetime(2027, 1, 4, tzinfo=ZoneInfo(zone)).timestamp())
    for now in range(midnight, midnight + 24 * 3600, SLOT_SECONDS):
        drawn = chart([Sample(now // SLOT_SECONDS, 1, 0, 0)], span, now, ZoneInfo(zone))
        assert sorted(tick["label"] for tick in drawn["ticks"]) == sorted(labels), now
        assert all(drawn["start"] <= tick["at"] < drawn["end"] for tick in drawn["ticks"])
