"""The drain's states, case by case."""

from dataclasses import replace

import pytest

from hsgate.config.settings import DrainSettings
from hsgate.drain import machine as m
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.queue.model import Caller, Kind
from hsgate.schedule.policy import Go, Job, Trigger, Work

DRAIN = DrainSettings()
WORK = Work(Kind.RETAIN, "b", "d", size=3000)
JOB = Job(WORK, Trigger.WINDOW, started=0)
DISTURBED = replace(JOB, undisturbed=False)
ENDED = m.Ended(Caller.of([]), since=0, succeeded=True)
OPENING = 90_000


@pytest.mark.parametrize(
    ("state", "event", "now", "expected", "wait"),
    [
        (m.Choosing(), Wait(WaitReason.EMPTY), 0, m.Choosing(WaitReason.EMPTY), 5),
        (m.Choosing(), Wait(WaitReason.SPACING, 1), 0, m.Choosing(WaitReason.SPACING), 1),
        (m.Choosing(), Go(WORK, Trigger.WINDOW), 0, m.Starting(JOB), 0),
        (m.Choosing(), Go(WORK, Trigger.RESUMED), 0, m.Polling(replace(DISTURBED, trigger=Trigger.RESUMED)), 0),
        (m.Starting(JOB), m.Running(), 0, m.Polling(JOB), 1 / 16),
        (m.Polling(JOB), m.Running(), 2, m.Polling(JOB), 0.5),
        (m.Starting(JOB), m.Idle(), 0, m.Choosing(), 0),
        (m.Starting(JOB), ENDED, 0, m.AwaitingFollowOn(JOB, ENDED, 1800, 0), 0),
        (m.Starting(JOB), m.Failed(1), 0, m.Choosing(), 1),
        (m.Starting(JOB), m.Failed(3600), 0, m.Choosing(), 3600),
        (m.Starting(JOB), m.Failed(1, suspect=True), 0, m.Postponing(JOB, 2, overdue=False), 0),
        (m.Polling(JOB), m.Running(), 3599, m.Polling(JOB), 1),
        (m.Polling(JOB), m.Running(), 3600, m.Postponing(JOB, 3630, overdue=True), 0),
        (m.Polling(JOB), m.Running(orphaned=True), 9, m.Postponing(JOB, 39, overdue=True), 0),
        (m.Polling(JOB), m.Running(True), 0, m.Postponing(JOB, 30, overdue=True, again=True), 0),
        (m.Polling(JOB), m.InDoubt(), 10, m.Polling(JOB, 10), 1),
        (m.Polling(JOB, 10), m.InDoubt(), 69, m.Polling(JOB, 10), 1),
        (m.Polling(JOB, 10), m.InDoubt(), 70, m.Postponing(JOB, 100, overdue=False), 0),
        (m.Polling(JOB), m.Failed(1), 10, m.Polling(DISTURBED), 1),
        (m.Polling(JOB), m.Failed(1), 3600, m.Postponing(JOB, 3602, overdue=False), 0),
        (m.Polling(JOB), m.Crashed(), 10, m.Choosing(), 5),
        (m.AwaitingFollowOn(JOB, ENDED, 1800, 0), m.Running(), 1799, m.AwaitingFollowOn(JOB, ENDED, 1800, 0), 1),
        (m.AwaitingFollowOn(JOB, ENDED, 1800, 0), m.Running(), 1800, m.Choosing(), 0),
        (m.AwaitingFollowOn(JOB, ENDED, 1800, 0), m.Idle(), 10, m.Choosing(), 0),
        (m.Postponing(JOB, 120, overdue=False), m.Idle(), 60, m.Choosing(), 0),
    ],
)
def test_advance(state, event, now, expected, wait):
    machine = m.advance(m.Machine(state), event, now, DRAIN, OPENING)
    assert (machine.state, machine.due - now) == (expected, wait)
