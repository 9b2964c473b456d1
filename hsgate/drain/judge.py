"""What became of an operation. While that is in doubt, its writes are never sent again."""

from collections.abc import Sequence
from enum import Enum, auto
from math import ceil

from hsgate.config.settings import DrainSettings
from hsgate.drain.failures import came_before_storing, is_deadlock, is_transient
from hsgate.hindsight.reports import Report, Status
from hsgate.queue.fingerprints import Effect, effect_on, has_date_of, is_redacted_form, is_stored_by
from hsgate.queue.model import Operation, RemoteDocument, Run
from hsgate.schedule.batches import MOST_DOCUMENTS

_DOCUMENTS_AT_ONCE = 8  # In Hindsight.
_GRACE_IN_BATCHES = 5


class Outcome(Enum):
    DELIVERED = auto()
    DISCARD = auto()
    """Its writes were deleted on request."""
    REPAIR = auto()
    """The text is stored, but maybe not every fact. A replace with the stored text completes it."""
    UNSENT = auto()
    """Send it under the same id, which Hindsight takes only once."""
    IN_DOUBT = auto()
    """It may yet land. Poll it again later."""
    FAILED = auto()
    """It is over, and sending its writes again is safe."""
    BLAMELESS = auto()
    """As FAILED, but nothing shows that the fault was its own."""
    UNKNOWABLE = auto()
    """Nothing shows whether it landed. The operator must decide."""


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


def was_skipped(run: Run, stored: RemoteDocument | None) -> bool:
    """Hindsight takes a patch that comes as it begins a retain for newer content. It stores nothing, and completes.

    A run that repeats what was there leaves no sign either way, so it counts as skipped if the gate saw a patch.
    """
    unrevised = stored is not None and stored.revision == run.fingerprint.prior
    return unrevised and (run.fingerprint.revises or run.patch is not None)


def needs_document(run: Run, status: Status) -> bool:
    if status is Status.DONE:
        return bool(run.fingerprint.twice or run.fingerprint.prior)
    return status is not Status.REFUSED


def judge(run: Run, status: Status, stored: RemoteDocument | None, *, arrived: bool, patient: bool) -> Outcome:
    """The outcome of a run whose operation is not running.

    Unless it is known to have `arrived`, a missing operation was never sent. While the drain is
    `patient`, one that is missing or stopping may yet land.
    """
    text, known_digest = (stored.text, stored.digest) if stored else ("", None)
    redacted = stored and is_redacted_form(stored, run.fingerprint)
    effect = Effect.LANDED if redacted else effect_on(text, run.fingerprint, known_digest)
    repair = Outcome.UNKNOWABLE if text is None else Outcome.REPAIR
    may_yet_land = patient and status in (Status.STOPPING, Status.MISSING)

    if run.revoked:
        return Outcome.IN_DOUBT if may_yet_land and not is_stored_by(stored, run.fingerprint) else Outcome.DISCARD
    if status is Status.REFUSED:
        return Outcome.FAILED
    if status is Status.DONE:
        if was_skipped(run, stored):  # With no cause in sight it spends an attempt, or it might go round for ever.
            return Outcome.FAILED if run.patch is None else Outcome.BLAMELESS
        return repair if effect is Effect.DOUBLED else Outcome.DELIVERED
    if run.fingerprint.before is not None and effect in (Effect.LANDED, Effect.DOUBLED):
        return repair
    if status is Status.MISSING and not arrived:
        return Outcome.UNSENT
    if may_yet_land and effect is not Effect.LANDED:
        return Outcome.IN_DOUBT
    return Outcome.UNKNOWABLE if effect is Effect.UNCLEAR else Outcome.FAILED
