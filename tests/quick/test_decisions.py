"""The pure decisions, case by case."""

from dataclasses import replace
from datetime import UTC
from math import inf

import pytest

from hsgate.config.settings import DrainSettings
from hsgate.config.window import Window
from hsgate.drain import machine as m
from hsgate.drain.failures import BackOff, Narrow, SetAside, after_failure
from hsgate.drain.judge import Outcome, judge
from hsgate.gpu.activity import Gpu, Traffic
from hsgate.hindsight.reports import Status
from hsgate.queue import lifecycle
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.model import Caller, Fingerprint, Kind, RemoteDocument, Run, Scope
from hsgate.queue.text import digest
from hsgate.schedule.durations import Forecast
from hsgate.schedule.policy import Go, Job, Situation, Trigger, Wait, WaitReason, Work, decide
from hsgate.schedule.windows import Schedule

DRAIN = DrainSettings()
WORK = Work(Kind.RETAIN, "b", "d", size=3000)
JOB = Job(WORK, Trigger.WINDOW, started=0)
DISTURBED = replace(JOB, undisturbed=False)
ENDED = m.Ended(Caller.of([]), since=0, succeeded=True)
OPENING = 90_000


@pytest.mark.parametrize(
    ("state", "event", "now", "expected", "wait"),
    [
        (m.Choosing(), Wait(WaitReason.EMPTY), 0, m.Choosing(), 5),
        (m.Choosing(), Wait(WaitReason.SPACING, 1), 0, m.Choosing(), 1),
        (m.Choosing(), Go(WORK, Trigger.WINDOW), 0, m.Starting(JOB), 0),
        (m.Choosing(), Go(WORK, Trigger.RESUMED), 0, m.Polling(replace(DISTURBED, trigger=Trigger.RESUMED)), 0),
        (m.Starting(JOB), m.Running(), 0, m.Polling(JOB), 1 / 16),
        (m.Polling(JOB), m.Running(), 2, m.Polling(JOB), 0.5),
        (m.Starting(JOB), m.Idle(), 0, m.Choosing(), 0),
        (m.Starting(JOB), ENDED, 0, m.AwaitingFollowOn(JOB, ENDED, 1800), 0),
        (m.Starting(JOB), m.Outage(), 0, m.Choosing(), 1),
        (m.Starting(JOB), m.Outage(retry_after=1e9), 0, m.Choosing(), 3600),
        (m.Starting(JOB), m.Outage(suspect=True), 0, m.Postponing(JOB, 2, overdue=False), 0),
        (m.Polling(JOB), m.Running(), 3599, m.Polling(JOB), 1),
        (m.Polling(JOB), m.Running(), 3600, m.Postponing(JOB, 3630, overdue=True), 0),
        (m.Polling(JOB), m.Running(orphaned=True), 9, m.Postponing(JOB, 39, overdue=True), 0),
        (m.Polling(JOB), m.Running(True), 0, m.Postponing(JOB, 30, overdue=True, again=True), 0),
        (m.Polling(JOB), m.InDoubt(59), 59, m.Polling(JOB), 1),
        (m.Polling(JOB), m.InDoubt(60), 60, m.Postponing(JOB, 90, overdue=False), 0),
        (m.Polling(JOB), m.Outage(), 10, m.Polling(DISTURBED), 1),
        (m.Polling(JOB), m.Outage(), 3600, m.Postponing(JOB, 3602, overdue=False), 0),
        (m.Polling(JOB), m.Crashed(), 10, m.Choosing(), 5),
        (m.AwaitingFollowOn(JOB, ENDED, 1800), m.Running(), 1799, m.AwaitingFollowOn(JOB, ENDED, 1800), 1),
        (m.AwaitingFollowOn(JOB, ENDED, 1800), m.Running(), 1800, m.Choosing(), 0),
        (m.AwaitingFollowOn(JOB, ENDED, 1800), m.Idle(), 10, m.Choosing(), 0),
        (m.Postponing(JOB, 120, overdue=False), m.Idle(), 60, m.Choosing(), 0),
    ],
)
def test_advance(state, event, now, expected, wait):
    machine = m.advance(m.Machine(state), event, now, DRAIN, OPENING)
    assert (machine.state, machine.due - now) == (expected, wait)


def test_outages_back_off_until_they_are_reset():
    machine, waits = m.Machine(), []
    for event in [m.Outage()] * 8 + [m.BackoffReset(), m.Outage()]:
        machine = m.advance(machine, event, 0, DRAIN, None)
        waits.append(machine.outage_until)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60, -inf, 1]


APPEND = Run("op", "b", "d", Fingerprint(digest("a\nb"), 3, before=digest("a"), twice=digest("a\nb\nb")))
REPLACE = Run("op", "b", "d", Fingerprint(digest("b"), 1))
REVOKED = replace(APPEND, revoked=True)


def holding(text):
    return RemoteDocument(text, digest(text), [], None, 0)


def over(text, run, revises=True, **changes):
    marks = replace(run.fingerprint, prior=holding(text).revision, revises=revises)
    return replace(run, fingerprint=marks, **changes)


@pytest.mark.parametrize(
    ("run", "status", "text", "known", "outcome"),
    [
        (APPEND, Status.DONE, "a\nb", "arrived", Outcome.DELIVERED),
        (APPEND, Status.DONE, "a\nb\nb", "arrived", Outcome.REPAIR),
        (APPEND, Status.REFUSED, None, "", Outcome.FAILED),
        (APPEND, Status.FAILED, "a", "arrived", Outcome.FAILED),
        (APPEND, Status.FAILED, "a\nb", "arrived", Outcome.REPAIR),
        (APPEND, Status.FAILED, "a\nb\ntheirs", "arrived", Outcome.REPAIR),
        (APPEND, Status.FAILED, "theirs", "arrived", Outcome.UNKNOWABLE),
        (APPEND, Status.MISSING, "a", "patient", Outcome.UNSENT),
        (APPEND, Status.MISSING, "a\nb", "patient", Outcome.REPAIR),
        (APPEND, Status.MISSING, "a", "arrived patient", Outcome.IN_DOUBT),
        (APPEND, Status.STOPPING, "a", "arrived patient", Outcome.IN_DOUBT),
        (APPEND, Status.STOPPING, "a", "arrived", Outcome.FAILED),
        (REPLACE, Status.FAILED, "b", "arrived", Outcome.FAILED),
        (REPLACE, Status.MISSING, "b", "arrived patient", Outcome.FAILED),
        (REPLACE, Status.MISSING, "old", "arrived patient", Outcome.IN_DOUBT),
        (over("a", APPEND), Status.DONE, "a", "arrived", Outcome.FAILED),
        (over("a", APPEND, patch={}), Status.DONE, "a", "arrived", Outcome.BLAMELESS),
        (over("a", APPEND, patch={}), Status.DONE, "a\nb", "arrived", Outcome.DELIVERED),
        (over("old", REPLACE), Status.DONE, "old", "arrived", Outcome.FAILED),
        (over("old", REPLACE), Status.DONE, "theirs", "arrived", Outcome.DELIVERED),
        (over("old", REPLACE), Status.DONE, None, "arrived", Outcome.DELIVERED),
        (over("b", REPLACE, revises=False), Status.DONE, "b", "arrived", Outcome.DELIVERED),
        (over("b", REPLACE, revises=False, patch={}), Status.DONE, "b", "arrived", Outcome.BLAMELESS),
        (REVOKED, Status.DONE, "a\nb", "arrived", Outcome.DISCARD),
        (REVOKED, Status.MISSING, None, "arrived patient", Outcome.IN_DOUBT),
        (REVOKED, Status.MISSING, None, "arrived", Outcome.DISCARD),
    ],
)
def test_judge(run, status, text, known, outcome):
    stored = text and holding(text)
    assert judge(run, status, stored, arrived="arrived" in known, patient="patient" in known) is outcome


@pytest.mark.parametrize(
    ("run", "outage", "choice"),
    [
        ({"writes": 5}, False, Narrow(2)),
        ({"writes": 5, "repair": True}, False, BackOff(60, spends_attempt=True)),
        ({"attempts": 3, "failures": 3}, False, BackOff(480, spends_attempt=True)),
        ({"attempts": 4}, False, SetAside()),
        ({"writes": 5, "attempts": 4, "failures": 30}, True, BackOff(3600, spends_attempt=False)),
    ],
)
def test_after_a_failure(run, outage, choice):
    assert after_failure(replace(APPEND, **run), "refused", DRAIN, 0, outage=outage) == choice


OPEN, CLOSED, CLOSING = 4000, 30_000, 7100  # The window is from 3,600 to 7,200.
SLOW = Forecast().learn(3000, 200)
IDLE = DrainSettings(idle_seconds=600)


@pytest.mark.parametrize(
    ("now", "work", "situation", "answer"),
    [
        (OPEN, {}, {}, Trigger.WINDOW),
        (CLOSED, {}, {}, Wait(WaitReason.OUTSIDE_WINDOW, OPENING)),
        (CLOSED, {"urgent": True}, {}, Trigger.URGENT),
        (CLOSED, {}, {"flushes": [Scope("b")], "paused_until": inf}, Trigger.FLUSH),
        (CLOSED, {}, {"flushes": [Scope("b", "other")]}, Wait(WaitReason.OUTSIDE_WINDOW, OPENING)),
        (OPEN, {"urgent": True}, {"paused_until": inf}, Wait(WaitReason.PAUSED)),
        (CLOSED, {}, {"drain": DrainSettings(max_age_seconds=CLOSED)}, Trigger.MAX_AGE),
        (CLOSED, {}, {"drain": DrainSettings(max_age_seconds=40_000)}, Wait(WaitReason.OUTSIDE_WINDOW, 40_000)),
        (CLOSED, {}, {"drain": IDLE, "gpu": Gpu(0, 0)}, Trigger.IDLE),
        (CLOSED, {"last_at": CLOSED}, {"drain": IDLE, "gpu": Gpu(0, 0)}, Wait(WaitReason.OUTSIDE_WINDOW, CLOSED + 300)),
        (CLOSING, {}, {"forecasts": {"retain": SLOW}}, Wait(WaitReason.DOES_NOT_FIT, OPENING)),
        (CLOSING, {"submitted": True}, {"forecasts": {"retain": SLOW}}, Trigger.WINDOW),
        (OPEN, {}, {"gpu": Gpu()}, Wait(WaitReason.BUSY)),
        (OPEN, {}, {"traffic": Traffic(0, OPEN, OPEN)}, Wait(WaitReason.RECALL, OPEN + 30)),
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


def test_every_state_of_a_write_is_reached_and_none_in_flight_ends_unless_its_operation_has():
    reached, edge = set(), {WriteState.WAITING}
    while edge:
        reached |= edge
        edge = {target for state in edge for target in lifecycle.TRANSITIONS.get(state, {}).values()} - reached
    assert reached == set(WriteState) == set(lifecycle.NAMES)
    for state in lifecycle.IN_OPERATION & lifecycle.LIVE:
        leaving = {c for c, target in lifecycle.TRANSITIONS[state].items() if target not in lifecycle.IN_OPERATION}
        assert leaving <= {Change.DELIVER, Change.WITHDRAW, Change.GIVE_UP}
