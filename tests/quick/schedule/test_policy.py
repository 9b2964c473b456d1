"""What may go, case by case."""

from dataclasses import replace
from datetime import UTC
from math import inf

import pytest

from hsgate.config.settings import DrainSettings
from hsgate.config.window import Window
from hsgate.gpu.activity import BusyHistory, Traffic
from hsgate.gpu.arbiter import GpuState
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.queue.model import Flush, Kind
from hsgate.schedule.durations import DurationModel
from hsgate.schedule.policy import Go, Situation, Trigger, Work, decide
from hsgate.schedule.windows import Schedule

DRAIN = DrainSettings()
WORK = Work(Kind.RETAIN, "b", "d", size=3000)
OPENING = 90_000


OPEN, CLOSED, CLOSING = 4000, 30_000, 7100  # The window is from 3,600 to 7,200.
SLOW = DurationModel().learn(3000, 200)
JUST_WRITTEN = {"first_at": CLOSED, "last_at": CLOSED}
IDLE = DrainSettings(idle_seconds=600)


@pytest.mark.parametrize(
    ("now", "work", "situation", "answer"),
    [
        (OPEN, {}, {}, Trigger.WINDOW),
        (CLOSED, {}, {}, Wait(WaitReason.OUTSIDE_WINDOW, OPENING)),
        (CLOSED, {"urgent": True}, {}, Trigger.URGENT),
        (CLOSED, {}, {"flushes": [Flush("b")], "paused_until": inf}, Trigger.FLUSH),
        (CLOSED, {}, {"flushes": [Flush("b", "other")]}, Wait(WaitReason.OUTSIDE_WINDOW, OPENING)),
        (OPEN, {"urgent": True}, {"paused_until": inf}, Wait(WaitReason.PAUSED)),
        (CLOSED, {}, {"drain": DrainSettings(max_age_seconds=CLOSED)}, Trigger.MAX_AGE),
        (CLOSED, {}, {"drain": DrainSettings(max_age_seconds=40_000)}, Wait(WaitReason.OUTSIDE_WINDOW, 40_000)),
        (CLOSED, {}, {"drain": IDLE}, Trigger.IDLE),
        (CLOSED, JUST_WRITTEN, {"drain": IDLE}, Wait(WaitReason.SETTLING, CLOSED + 150)),
        (CLOSING, {}, {"duration_models": {"retain": SLOW}}, Wait(WaitReason.DOES_NOT_FIT, OPENING)),
        (CLOSING, {"submitted": True}, {"duration_models": {"retain": SLOW}}, Trigger.WINDOW),
        (OPEN, {}, {"gpu": GpuState(busy=BusyHistory())}, Wait(WaitReason.BUSY)),
        (OPEN, {}, {"gpu": GpuState(recalls=Traffic(0, OPEN, OPEN))}, Wait(WaitReason.RECALL, OPEN + 30)),
        (OPEN, {}, {"outage_until": 5000}, Wait(WaitReason.OUTAGE, 5000)),
        (OPEN, {"not_before": 5000}, {}, Wait(WaitReason.RETRY, 5000)),
        (OPEN, {}, {"cooldown_until": 5000}, Wait(WaitReason.COOLDOWN, 5000)),
        (OPEN, {}, {"last_ended": OPEN}, Wait(WaitReason.SPACING, OPEN + 1)),
    ],
)
def test_decide(now, work, situation, answer):
    work = replace(WORK, **work)
    given = Situation(now, Schedule((Window(60, 120),), UTC), **{"drain": DRAIN} | situation)
    assert decide(work, given) == (answer if isinstance(answer, Wait) else Go(work, answer))
