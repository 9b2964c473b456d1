"""A batch is an operation that carries the next runs of several documents of one bank and caller.

Hindsight consolidates once after it, where it would do so after each. It stores each document by itself, so when one
fails, the operation fails and the others are stored all the same, some of them only later.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from hsgate.core import policy
from hsgate.core.coalesce import Submission
from hsgate.core.drain_settings import DrainSettings
from hsgate.core.failures import came_before_storing, is_deadlock, is_transient
from hsgate.core.forecast import size_together
from hsgate.core.outcome import Effect, Outcome, Report, Status, effect_on, has_date_of, is_redacted_form, judge
from hsgate.core.policy import Go, Situation, Trigger, Work
from hsgate.core.writes import Kind, Operation, RemoteDocument, Run, Write

MOST_DOCUMENTS = 128
_DOCUMENTS_AT_ONCE = 8  # In Hindsight.
_GRACE_IN_BATCHES = 5


def fill(first: Go, others: Sequence[Work], situation: Situation) -> Go:
    """With those of `others` that may go for the same reason, as far as the time allows."""
    work = first.work
    for other in others:
        size = size_together([work.size, other.size])
        larger = replace(work, size=size, others=(*work.others, other.document))
        if not is_short_enough(size, situation) or (
            first.trigger is Trigger.WINDOW and not policy.ends_in_window(larger, situation)
        ):
            continue
        if policy.decide(other, situation) == Go(other, first.trigger):
            work = larger
    return Go(work, first.trigger)


def is_short_enough(size: int, situation: Situation) -> bool:
    """Never while nothing is known of the model's speed."""
    forecast, most = policy.forecast_for(Kind.RETAIN, situation), situation.drain.batch_seconds
    return bool(forecast.weight and most) and max(forecast.at_most(size), forecast.at_the_usual_rate(size)) <= most


def can_share(first: Write, submission: Submission, stored: RemoteDocument | None, *, screened: bool) -> bool:
    """Whether a run can be settled by itself after a batch has failed. An append must be found in the text."""
    plain = first.kind is Kind.RETAIN and not first.landed and isinstance(first.items[0]["content"], str)
    unreadable = screened or (stored is not None and stored.text is None)
    return plain and not (submission.fingerprint.before and unreadable)


def common_part(submission: Submission) -> object:
    """What Hindsight takes only once for a request, and so must be equal for all of a batch."""
    envelope = {key: value for key, value in submission.body.items() if key != "items" and value}
    return envelope, submission.body["items"][0].get("strategy")


def next_limit(limit: int, outcomes: Sequence[Outcome], report: Report) -> int:
    """How many documents the next operations may hold. A timeout or an outage cuts it, and it grows back by half."""
    count = len(outcomes)
    if report.status is Status.DONE:
        return max(limit, min(count + count // 2 + 1, MOST_DOCUMENTS))
    if is_transient(report.error):
        limit = min(limit, count // 4)
    if unsettled := outcomes.count(Outcome.BLAMELESS):  # Halving finds the bad writes among them.
        limit = min(limit, unsettled // 2)
    return max(limit, 1)


def patience(operation: Operation, drain: DrainSettings, now: float) -> float:
    """How long a failed batch's other documents may still be running: each eight as long as the first took to fail."""
    failed_after = (now if operation.in_doubt_since is None else operation.in_doubt_since) - operation.opened_at
    rounds = ceil(len(operation.runs) / _DOCUMENTS_AT_ONCE)
    grace = _GRACE_IN_BATCHES * max(drain.batch_seconds, DrainSettings().batch_seconds)
    return min(2 * rounds * failed_after + grace, drain.op_deadline_seconds)


def has_landed(run: Run, stored: RemoteDocument | None, sent_at: float) -> bool:
    """A replace may have the text that was there before it, so the document must have been written since."""
    if stored is None:
        return False
    marks, effect = run.fingerprint, effect_on(stored.text, run.fingerprint, stored.digest)
    if marks.before is not None:
        return effect in (Effect.LANDED, Effect.DOUBLED)
    rewritten = stored.updated_at >= sent_at and has_date_of(stored, marks)
    return rewritten and (effect is Effect.LANDED or is_redacted_form(stored, marks))


def judge_each(
    runs: Sequence[Run],
    stored: Sequence[RemoteDocument | None],
    report: Report,
    *,
    sent_at: float,
    arrived: bool,
    patient: bool,
    in_turn: bool,
) -> list[Outcome]:
    """The outcomes of a batch that is not running. `in_turn` says that Hindsight stops at the first failure."""

    def each_alone(has_arrived: bool) -> list[Outcome]:
        pairs = zip(runs, stored, strict=True)
        return [judge(run, report.status, each, arrived=has_arrived, patient=patient) for run, each in pairs]

    if report.ran_again and patient and not in_turn:  # Each attempt may have left a copy of any document running.
        return [Outcome.IN_DOUBT] * len(runs)
    if report.status in (Status.DONE, Status.REFUSED):
        outcomes = each_alone(True)
        return [Outcome.BLAMELESS if outcome is Outcome.FAILED else outcome for outcome in outcomes]

    landed = [has_landed(run, each, sent_at) for run, each in zip(runs, stored, strict=True)]
    absent = [run for run, found in zip(runs, landed, strict=True) if not found]
    if report.status is Status.MISSING and not arrived and not any(landed):
        return each_alone(False)
    failed_run_is_known = report.status is Status.FAILED and absent and (in_turn or len(absent) == 1)
    is_to_blame = came_before_storing(report.error) or not (patient or is_deadlock(report.error))
    at_fault = absent[0] if failed_run_is_known and is_to_blame else None
    over = not patient or at_fault is not None or (in_turn and report.status is Status.FAILED)

    def outcome(run: Run, document: RemoteDocument | None, found: bool) -> Outcome:
        alone = judge(run, Status.STOPPING, document, arrived=True, patient=not over)
        if run.revoked:
            return alone
        if found:
            doubled = document and effect_on(document.text, run.fingerprint) is Effect.DOUBLED
            return Outcome.REPAIR if doubled else Outcome.DELIVERED
        if not over:
            return Outcome.IN_DOUBT
        return Outcome.BLAMELESS if alone is Outcome.FAILED and run is not at_fault else alone

    outcomes = [outcome(*each) for each in zip(runs, stored, landed, strict=True)]
    if report.status is Status.STOPPING and Outcome.IN_DOUBT in outcomes:  # Until it is deleted, it can be retried.
        return [Outcome.IN_DOUBT] * len(outcomes)
    return outcomes
