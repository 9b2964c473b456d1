"""The outcome of an operation, case by case."""

from dataclasses import replace

import pytest

from hsgate.config.settings import DrainSettings
from hsgate.drain.failures import BackOff, Fault, Narrow, SetAside, after_failure
from hsgate.drain.judge import Outcome, judge
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Caller, Fingerprint, Kind, Operation, RemoteDocument, Run
from hsgate.queue.text import digest

DRAIN = DrainSettings()


APPEND = Run(
    "op", "b", "d", Fingerprint(digest("a\nb"), 3, digest_before=digest("a"), digest_if_doubled=digest("a\nb\nb"))
)
REPLACE = Run("op", "b", "d", Fingerprint(digest("b"), 1))
REVOKED = replace(APPEND, revoked=True)


def holding(text):
    return RemoteDocument(text, digest(text), [], None, 0)


def over(text, run, revises=True, **changes):
    fingerprint = replace(run.fingerprint, revision_before=holding(text).revision, revises=revises)
    return replace(run, fingerprint=fingerprint, **changes)


@pytest.mark.parametrize(
    ("run", "status", "text", "known", "outcome"),
    [
        (APPEND, Status.DONE, "a\nb", "arrived", Outcome.DELIVERED),
        (APPEND, Status.DONE, "a\nb\nb", "arrived", Outcome.REPAIR),
        (APPEND, Status.REJECTED, None, "", Outcome.FAILED),
        (APPEND, Status.FAILED, "a", "arrived", Outcome.FAILED),
        (APPEND, Status.FAILED, "a\nb", "arrived", Outcome.REPAIR),
        (APPEND, Status.FAILED, "a\nb\ntheirs", "arrived", Outcome.REPAIR),
        (APPEND, Status.FAILED, "theirs", "arrived", Outcome.NEEDS_OPERATOR),
        (APPEND, Status.MISSING, "a", "in time", Outcome.RESEND),
        (APPEND, Status.MISSING, "a\nb", "in time", Outcome.REPAIR),
        (APPEND, Status.MISSING, "a", "arrived in time", Outcome.MAY_STILL_LAND),
        (APPEND, Status.STOPPING, "a", "arrived in time", Outcome.MAY_STILL_LAND),
        (APPEND, Status.STOPPING, "a", "arrived", Outcome.FAILED),
        (REPLACE, Status.FAILED, "b", "arrived", Outcome.FAILED),
        (REPLACE, Status.MISSING, "b", "arrived in time", Outcome.FAILED),
        (REPLACE, Status.MISSING, "old", "arrived in time", Outcome.MAY_STILL_LAND),
        (over("a", APPEND), Status.DONE, "a", "arrived", Outcome.FAILED),
        (over("a", APPEND, patch={}), Status.DONE, "a", "arrived", Outcome.RETRY_WITHOUT_ATTEMPT),
        (over("a", APPEND, patch={}), Status.DONE, "a\nb", "arrived", Outcome.DELIVERED),
        (over("old", REPLACE), Status.DONE, "old", "arrived", Outcome.FAILED),
        (over("old", REPLACE), Status.DONE, "theirs", "arrived", Outcome.DELIVERED),
        (over("old", REPLACE), Status.DONE, None, "arrived", Outcome.DELIVERED),
        (over("b", REPLACE, revises=False), Status.DONE, "b", "arrived", Outcome.DELIVERED),
        (over("b", REPLACE, revises=False, patch={}), Status.DONE, "b", "arrived", Outcome.RETRY_WITHOUT_ATTEMPT),
        (REVOKED, Status.DONE, "a\nb", "arrived", Outcome.DELETED),
        (REVOKED, Status.MISSING, None, "arrived in time", Outcome.MAY_STILL_LAND),
        (REVOKED, Status.MISSING, None, "arrived", Outcome.DELETED),
    ],
)
def test_one_run(run, status, text, known, outcome):
    state = OperationState.IN_DOUBT if "arrived" in known else OperationState.PREPARED
    assert outcomes([run], Report(status), [text], state=state, expired="in time" not in known) == [outcome]


def outcomes(runs, report, texts, state=OperationState.IN_DOUBT, expired=False, in_turn=False, kind=Kind.RETAIN):
    operation = Operation(
        "op", kind, "b", Caller.of([]), tuple(runs), 0, None, len(runs) > 1, state, 0 if expired else 9
    )
    documents = [holding(text) if text else None for text in texts]
    return judge(operation, report, documents, now=1, drain=DRAIN, in_turn=in_turn).outcomes


REFUSAL = Report(Status.FAILED, "Fact extraction failed")
DELIVERED, FAILED, WAIT, AGAIN = (
    Outcome.DELIVERED,
    Outcome.FAILED,
    Outcome.MAY_STILL_LAND,
    Outcome.RETRY_WITHOUT_ATTEMPT,
)


@pytest.mark.parametrize(
    ("report", "texts", "options", "expected"),
    [
        (REFUSAL, ["a\nb", "a", "a\nb\nb"], {}, [DELIVERED, FAILED, Outcome.REPAIR]),
        (REFUSAL, ["a\nb", "a", "a"], {}, [DELIVERED, WAIT, WAIT]),
        (REFUSAL, ["a\nb", "a", "a"], {"expired": True}, [DELIVERED, AGAIN, AGAIN]),
        (REFUSAL, ["a\nb", "a", "a"], {"in_turn": True}, [DELIVERED, FAILED, AGAIN]),
        (REFUSAL, ["a\nb", "a"], {"state": OperationState.RERUN}, [WAIT, WAIT]),
        (REFUSAL, ["a\nb", "a"], {"state": OperationState.RELEASED, "expired": True}, [DELIVERED, AGAIN]),
        (Report(Status.FAILED, "deadlock detected"), ["a\nb", "a"], {"expired": True}, [DELIVERED, AGAIN]),
        (Report(Status.STOPPING), ["a\nb", "a"], {}, [WAIT, WAIT]),
        (Report(Status.MISSING), ["a", "a"], {"state": OperationState.PREPARED}, [Outcome.RESEND] * 2),
        (Report(Status.MISSING), ["a\nb", "a"], {"state": OperationState.PREPARED}, [DELIVERED, WAIT]),
    ],
)
def test_a_batch(report, texts, options, expected):
    short = replace(APPEND, fingerprint=replace(APPEND.fingerprint, is_one_chunk=True))
    assert outcomes([replace(short, document=str(n)) for n in range(len(texts))], report, texts, **options) == expected


@pytest.mark.parametrize(
    ("report", "options", "expected"),
    [
        (REFUSAL, {}, [WAIT, WAIT]),
        (REFUSAL, {"expired": True}, [Outcome.REPAIR, AGAIN]),
        (REFUSAL, {"in_turn": True}, [Outcome.REPAIR, AGAIN]),
        (Report(Status.DONE, ran_again=True), {"expired": True}, [Outcome.REPAIR, DELIVERED]),
        (Report(Status.FAILED, "blocked by Memory Defense"), {}, [Outcome.REPAIR, FAILED]),
    ],
)
def test_the_text_of_several_chunks_does_not_prove_their_facts(report, options, expected):
    assert outcomes([replace(APPEND, document=name) for name in "de"], report, ["a\nb", "a"], **options) == expected


def test_a_replace_that_repeats_the_stored_text_is_waited_for_like_any_other():
    assert outcomes([over("b", REPLACE, revises=False)], Report(Status.STOPPING), ["b"]) == [WAIT]


@pytest.mark.parametrize(
    ("run", "fault", "choice"),
    [
        ({"writes": 5}, Fault.WRITE, Narrow(2)),
        ({"writes": 5, "repair": True}, Fault.WRITE, BackOff(60, spends_attempt=True)),
        ({"attempts": 3, "failures": 3}, Fault.WRITE, BackOff(480, spends_attempt=True)),
        ({"attempts": 4}, Fault.WRITE, SetAside()),
        ({}, Fault.TEXT, SetAside(with_longer_versions=True)),
        ({"writes": 5, "attempts": 4, "failures": 30}, Fault.MODELS, BackOff(3600, spends_attempt=False)),
    ],
)
def test_after_a_failure(run, fault, choice):
    assert after_failure(replace(APPEND, **run), fault, DRAIN, 0) == choice
