"""The outcome of an operation, case by case."""

from dataclasses import replace

import pytest

from hsgate.config.settings import DrainSettings
from hsgate.drain.failures import BackOff, Narrow, SetAside, after_failure
from hsgate.drain.judge import Outcome, judge
from hsgate.hindsight.reports import Status
from hsgate.queue.model import Fingerprint, RemoteDocument, Run
from hsgate.queue.text import digest

DRAIN = DrainSettings()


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
