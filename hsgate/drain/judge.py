"""What became of an operation that Hindsight does not show as running.

`queue/lifecycle.py` has the theory. Each document is judged by the first of these that fits, as in `_outcome_of`.

- Its caller has deleted it. Whatever the write stores is deleted again, for as long as it may still land.
- Hindsight refused the request. That is a failure.
- It completed, but the document is as it was. Hindsight skips a retain whose document is patched just as it begins, so
  it is sent again. That spends an attempt, unless the patch came through the gate.
- It completed, but an append was stored twice, or a batch's long document was stored only at a later attempt. A replace
  with the right text repairs it, and extracts only what is missing.
- It completed, but was padded or has left a gap. `queue/long_texts.py` has the repair for both. An upload or several
  items cannot be repaired, so they go once more. Any other that completed is delivered.
- It failed, was cancelled or is gone, and the text is there. A batch's document is whole if it is one chunk, or if
  Hindsight's chunks hold all of it. Any other may lack facts, and is repaired or sent again once Hindsight can no
  longer be at it.
- Hindsight has never seen the id. It is sent again under the same one.
- The text is not there, but may still land. The document is held: until the operator releases it if a worker may have
  it, and otherwise for `_longest_wait`. From 0.10, Hindsight goes on with a batch after it has reported a failure.
- The document has changed in some other way. The write is set aside.
- It is tried again under a new id. In a batch, it spends an attempt only if the failure is known to be its own. It
  spends none if a restart of the model proxy has cut one of its calls off.

Several items that share an id can only be sent synchronously, with no operation to ask about. Only the document shows
their outcome, and past `max_append_tokens` it does not show that every fact was stored, so a lost reply spends an
attempt. Hindsight picks an upload's id, so after a lost reply `transports.py` looks for a newer conversion instead.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import ceil, inf

from hsgate.config.settings import DrainSettings
from hsgate.drain.failures import came_before_storing, is_permanent
from hsgate.hindsight.reports import Report, Status, is_deadlock
from hsgate.queue.fingerprints import Effect, effect_of, has_date_of, is_stored_by
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import Kind, Operation, RemoteDocument, Run

_DOCUMENTS_AT_ONCE = 8  # In Hindsight.
_GRACE_IN_BATCHES = 5
_UNSEEN = (Status.STOPPING, Status.MISSING)
"""The statuses in which a worker may be at an operation, and Hindsight will not say when that ends."""


class Outcome(Enum):
    DELIVERED = auto()
    DELETED = auto()
    """The run's caller has deleted its document meanwhile."""
    REPAIR = auto()
    """The text is stored, but maybe not every fact. A replace with the stored text completes it."""
    PADDED = auto()
    """The text is stored with all its facts, and with the padding that a repair is to take off."""
    GAP = auto()
    """The text is stored, but a part of it is in none of Hindsight's chunks."""
    RESEND = auto()
    """The run is to go again under the same id, which Hindsight takes only once."""
    MAY_STILL_LAND = auto()
    FAILED = auto()
    """The run is over, and sending its writes again is safe."""
    RETRY_WITHOUT_ATTEMPT = auto()
    """The run is over as for FAILED, but nothing shows that the fault was its own."""
    PUT_OFF = auto()
    """The run is over as for FAILED, because a restart of the model proxy has cut off one of its calls."""
    NEEDS_OPERATOR = auto()
    """Nothing shows whether the run landed."""


@dataclass(frozen=True, slots=True)
class Verdict:
    outcomes: list[Outcome]
    """An outcome for each run."""
    may_land_until: float
    ran_again: bool
    deletes_record: bool
    """Whether Hindsight's record must be deleted, and the operation judged again, before any outcome is final."""
    replaced: Collection[str]
    """The documents that hold what their run has put in place of their text, and nothing newer."""


@dataclass(frozen=True, slots=True)
class _Case:
    """What holds for the operation as a whole."""

    operation: Operation
    status: Status
    ran_again: bool
    never_arrived: bool
    may_still_land: bool
    at_fault: Run | None
    most_whole_bytes: int
    was_cut_off: bool
    has_gap: bool
    whole: Collection[str]
    """The documents that have all their facts if they have their text."""


def judge(
    operation: Operation,
    report: Report,
    documents: Sequence[RemoteDocument | None],
    *,
    now: float,
    drain: DrainSettings,
    in_turn: bool,
    was_cut_off: bool = False,
    has_gap: bool = False,
    covered: Collection[str] = (),
) -> Verdict:
    """Decide each run's outcome from its document.

    `in_turn` says that Hindsight stops at a batch's first failure. `has_gap` is for a sliced run, which is in no batch.
    `covered` are the documents of a batch whose chunks have been seen to hold all their text.
    """
    status, ran_again = report.status, _has_run_again(operation, report)
    may_land_until = latest_landing(operation, report, now, drain)
    pairs = list(zip(operation.runs, documents, strict=True))
    absent = [run for run, document in pairs if not _has_landed(run, document)]
    in_time = now < may_land_until
    whole = {*covered, *(run.document for run in operation.runs if run.fingerprint.is_one_chunk)}
    at_fault = _run_at_fault(operation, report, absent, whole, in_time=in_time, in_turn=in_turn)
    others_go_on = status is Status.FAILED and at_fault is None and not in_turn
    has_no_record = status is Status.MISSING and operation.state is OperationState.PREPARED
    case = _Case(
        operation,
        status,
        ran_again=ran_again,
        never_arrived=has_no_record and operation.kind is Kind.RETAIN and not _shows_a_landing(operation, absent),
        may_still_land=in_time and (status in _UNSEEN or others_go_on),
        at_fault=at_fault,
        most_whole_bytes=drain.max_append_tokens,
        was_cut_off=was_cut_off and status is Status.FAILED,
        has_gap=has_gap,
        whole=whole,
    )
    outcomes = [_outcome_of(run, document, case) for run, document in pairs]

    # Each run of a batch may have left a copy of any document going, and a cancelled one can still be run again.
    may_repeat = ran_again and in_time and not in_turn
    if operation.is_batch and (may_repeat or (status is Status.STOPPING and Outcome.MAY_STILL_LAND in outcomes)):
        outcomes = [Outcome.MAY_STILL_LAND] * len(outcomes)

    # Keep Hindsight's record while any run may still land: deleting it would lose the sign of a cancel or a retry.
    keeps_record = Outcome.MAY_STILL_LAND in outcomes and (status is Status.STOPPING or ran_again)
    deletes_record = _has_record_of_a_stop(operation, report) and not keeps_record
    replaced = [
        run.document
        for run, document in pairs
        if not (run in absent or run.fingerprint.appends) and is_stored_by(document, run.fingerprint)
    ]
    return Verdict(outcomes, may_land_until, ran_again, deletes_record, replaced)


def latest_landing(operation: Operation, report: Report, now: float, drain: DrainSettings) -> float:
    """Until when Hindsight may still store something for an operation that it does not show as running."""
    if operation.may_land_until is None or not operation.has_stopped or has_run_since_it_stopped(operation, report):
        return now + _longest_wait(operation, report.status, now, drain)
    return operation.may_land_until


def is_plain_failure(operation: Operation, report: Report) -> bool:
    """Whether an operation has failed, and was not retried. Its record is deleted whatever its documents show."""
    has_failed = report.status is Status.FAILED and _has_record_of_a_stop(operation, report)
    return has_failed and not _has_run_again(operation, report)


def _has_record_of_a_stop(operation: Operation, report: Report) -> bool:
    is_deleted = operation.is_noted_as_failed and report.remote_id is None
    return report.status in (Status.FAILED, Status.STOPPING) and not is_deleted


def _has_run_again(operation: Operation, report: Report) -> bool:
    return report.ran_again or has_run_since_it_stopped(operation, report) or operation.state is OperationState.RERUN


def _outcome_of(run: Run, document: RemoteDocument | None, case: _Case) -> Outcome:
    operation, status, effect = case.operation, case.status, effect_of(run.fingerprint, document)
    repair = Outcome.NEEDS_OPERATOR if document and document.text is None else Outcome.REPAIR
    is_whole = run.document in case.whole
    is_blamed = run is case.at_fault or not operation.is_batch
    failed = Outcome.FAILED if is_blamed and operation.spends_attempts else Outcome.RETRY_WITHOUT_ATTEMPT
    failed = Outcome.PUT_OFF if case.was_cut_off else failed

    if run.revoked:
        yet_to_land = case.may_still_land and not is_stored_by(document, run.fingerprint)
        return Outcome.MAY_STILL_LAND if yet_to_land else Outcome.DELETED
    if status is Status.REJECTED:
        return failed
    if status is Status.DONE and was_skipped(run, document):
        # With no cause in sight it spends an attempt, or it might go round for ever.
        return failed if run.patch is None else Outcome.RETRY_WITHOUT_ATTEMPT
    if status is Status.DONE and run.fingerprint.padding:
        return Outcome.PADDED
    if status is Status.DONE and document and case.has_gap and not run.fingerprint.mends_gaps:
        if operation.kind is Kind.RETAIN:
            return Outcome.GAP
        if document.revision != run.fingerprint.revision_before:  # Otherwise this was already its second time.
            return Outcome.RETRY_WITHOUT_ATTEMPT
    if status is Status.DONE:
        # An earlier attempt may have stored the text without every fact, and Hindsight may have skipped it since.
        may_lack_facts = case.ran_again and operation.is_batch and not is_whole
        if may_lack_facts and not run.fingerprint.appends:
            return Outcome.RETRY_WITHOUT_ATTEMPT
        needs_repair = effect is Effect.DOUBLED or (may_lack_facts and effect is Effect.LANDED)
        return repair if needs_repair else Outcome.DELIVERED
    if document and _has_landed(run, document):
        if operation.kind is Kind.MULTI_ITEM:
            return _of_stored_items(run, document, case) or failed
        if operation.is_batch and is_whole and effect is not Effect.DOUBLED:
            return Outcome.DELIVERED
        if status is Status.FAILED and case.may_still_land and not is_whole:
            return Outcome.MAY_STILL_LAND  # Hindsight may still be at its later chunks.
        if run.fingerprint.appends or (run.repair and run.fingerprint.padding):
            return repair
        return Outcome.RESEND if case.never_arrived else failed
    if case.never_arrived:
        return Outcome.RESEND
    if case.may_still_land:
        return Outcome.MAY_STILL_LAND
    return Outcome.NEEDS_OPERATOR if effect is Effect.CHANGED_BY_OTHERS else failed


def _of_stored_items(run: Run, document: RemoteDocument, case: _Case) -> Outcome | None:
    """The outcome of a multi-item run whose text is stored. It cannot be repaired, since a repair is one item.

    None if they replace the document, and so can go again.
    """
    only_the_reply_was_lost = case.status is Status.MISSING and document.text is not None
    if run.fingerprint.appends:
        return Outcome.DELIVERED if only_the_reply_was_lost else Outcome.NEEDS_OPERATOR
    # Within its limit on tokens, Hindsight stores a text and its facts together or not at all.
    is_whole = (
        document.digest == run.fingerprint.digest_after and len((document.text or "").encode()) <= case.most_whole_bytes
    )
    return Outcome.DELIVERED if case.status is Status.MISSING and is_whole else None


def _has_landed(run: Run, document: RemoteDocument | None) -> bool:
    """Whether a run's text is stored. A replace may repeat what was there, so it must also have been written since."""
    if document is None or effect_of(run.fingerprint, document) not in (Effect.LANDED, Effect.DOUBLED):
        return False
    rewritten = document.revision != run.fingerprint.revision_before and has_date_of(document, run.fingerprint)
    return run.fingerprint.appends or rewritten


def _shows_a_landing(operation: Operation, absent: Sequence[Run]) -> bool:
    """Whether some run of a batch has landed. Then the batch did arrive, and sending it again would repeat that run."""
    return operation.is_batch and len(absent) < len(operation.runs)


def _run_at_fault(
    operation: Operation, report: Report, absent: Sequence[Run], whole: Collection[str], *, in_time: bool, in_turn: bool
) -> Run | None:
    """The run that made the operation fail, if that is known. Nothing of the operation is then still running."""
    if report.status is not Status.FAILED:
        return None
    if not operation.is_batch:
        return operation.runs[0]
    may_be_half_stored = any(run not in absent and run.document not in whole for run in operation.runs)
    if may_be_half_stored and not is_permanent(report.error):
        return None
    stands_out = len(absent) == 1 or (in_turn and len(absent) > 1)
    stored_nothing = came_before_storing(report.error) or not (in_time or is_deadlock(report.error))
    return absent[0] if stands_out and stored_nothing else None


def _longest_wait(operation: Operation, status: Status, now: float, drain: DrainSettings) -> float:
    """For how long, from now, an operation that has stopped may still land."""
    if operation.is_batch and status not in _UNSEEN:
        # Hindsight goes on with the other documents, eight at a time. Each eight get twice as long as it has run.
        rounds = ceil(len(operation.runs) / _DOCUMENTS_AT_ONCE)
        grace = _GRACE_IN_BATCHES * max(drain.batch_seconds, DrainSettings().batch_seconds)
        return min(2 * rounds * (now - operation.opened_at) + grace, drain.op_deadline_seconds)
    if operation.kind is Kind.MULTI_ITEM and not operation.runs[0].fingerprint.appends:
        return drain.submit_timeout_seconds  # Hindsight drops synchronous work with its connection.
    if operation.kind is Kind.UPLOAD and status is Status.MISSING and operation.remote_id is None:
        return drain.submit_timeout_seconds  # An upload that Hindsight has read becomes an operation at once.
    # Nothing shows which worker has taken it up, or for how long Hindsight lets one run.
    was_taken = status is Status.STOPPING or (status is Status.MISSING and operation.remote_id is not None)
    return inf if was_taken else drain.op_deadline_seconds


def was_skipped(run: Run, document: RemoteDocument | None) -> bool:
    """Whether Hindsight completed a run without storing it, as it does if a patch comes just as the retain begins.

    A run that repeats what was there leaves no sign either way, so it counts as skipped if the gate saw a patch.
    """
    unrevised = document is not None and document.revision == run.fingerprint.revision_before
    return unrevised and (run.fingerprint.revises or run.patch is not None)


def needs_document(run: Run, status: Status) -> bool:
    """Whether `judge` looks at the run's document."""
    if status is Status.DONE:
        return bool(run.fingerprint.digest_if_doubled or run.fingerprint.revision_before)
    return status is not Status.REJECTED


def has_run_since_it_stopped(operation: Operation, report: Report) -> bool:
    """Whether somebody has retried a stopped operation. That resets its count of retries, so only its time shows it."""
    if not (operation.has_stopped and report.children and report.changed_at):
        return False
    return operation.record_changed_at is None or report.changed_at > operation.record_changed_at


def with_noted_failure(operation: Operation, report: Report) -> Report:
    """A report that still shows a noted failure, which what is left of Hindsight's deleted record does not."""
    running_again = report.status is Status.RUNNING and report.children
    if not operation.is_noted_as_failed or running_again or has_run_since_it_stopped(operation, report):
        return report
    if operation.state is OperationState.RELEASED and report.status is Status.MISSING:
        return report
    return replace(report, status=Status.FAILED, error=operation.error or report.error)


def shows_lost_acceptance(operation: Operation, report: Report) -> bool:
    """Whether Hindsight has the operation, though the reply to its submit never came."""
    is_known = report.remote_id is not None or report.status is not Status.MISSING
    return operation.state is OperationState.PREPARED and is_known


def can_store_nothing_more(operation: Operation, report: Report) -> bool:
    if operation.is_batch:
        return report.status is Status.DONE and not report.ran_again
    return report.status in (Status.DONE, Status.FAILED)
