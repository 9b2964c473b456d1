"""What became of an operation. While that is in doubt, its writes are never sent again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from hsgate.core.text import digest
from hsgate.core.times import epoch
from hsgate.core.writes import Fingerprint, Json, RemoteDocument, Run

_MOST_COPIES = 20


class Status(Enum):
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    """Over for certain, which does not mean that nothing was stored."""
    REFUSED = auto()
    """Turned away at the submit, so nothing was stored."""
    STOPPING = auto()
    """Told to stop. A worker may still store it."""
    MISSING = auto()
    """Never arrived, or its record is gone. A worker may still store it."""


@dataclass(frozen=True, slots=True)
class Report:
    status: Status
    error: str = field(default="", repr=False)
    """Hindsight's words, which may quote the content."""
    extraction_errors: int = 0
    created_at: str | None = None
    children: tuple[str, ...] = ()
    parked: dict[str, float] = field(default_factory=dict)
    """Children that have failed, each with the time at which Hindsight will try it again."""
    running_since: float | None = None
    """When a worker last showed a sign of it, if one has it."""
    changed_at: float | None = None
    """Its record's last change. A worker that took it up did so no later than this."""
    no_facts: bool = False
    ran_again: bool = False
    """Hindsight has made more than one attempt at it."""
    carrier: str | None = None
    """The id under which Hindsight keeps it."""
    submitted_bytes: int = 0
    """Set when this is Hindsight's acceptance of a submit."""


def read_status(reply: Json) -> Report:
    """The one place that knows what Hindsight's statuses mean. A child may come with its own, fuller record."""
    said, children = reply.get("status"), reply.get("child_operations") or []
    parts = {"failed" if _was_cancelled_while_parked(child) else child.get("status") for child in children}
    if said == "not_found":
        status = Status.MISSING
    elif said == "completed":
        status = Status.DONE
    elif parts - {"completed", "failed", "cancelled"}:
        status = Status.RUNNING  # Cancelling an operation leaves its children running.
    elif said not in ("failed", "cancelled") and parts <= {"completed"}:
        status = Status.RUNNING  # But before 1.0, one whose child was cancelled stays pending for good.
    elif parts == {"completed"}:
        status = Status.DONE
    elif "cancelled" in parts or (said == "cancelled" and not parts):
        status = Status.STOPPING
    else:
        status = Status.FAILED
    changes = (each.get("updated_at") or each.get("created_at") for each in (*children, reply))
    errors = (each.get("error_message") for each in (*children, reply))
    return Report(
        status,
        error=next(filter(None, errors), f"Hindsight reports the operation as {said}."),
        extraction_errors=(reply.get("result_metadata") or {}).get("extraction_errors_count") or 0,
        no_facts=(reply.get("result_metadata") or {}).get("unit_ids_count") == 0,
        running_since=min(filter(None, map(running_since, children or [reply])), default=None),
        changed_at=max(map(epoch, filter(None, changes)), default=None),
        ran_again=any((child.get("retry_count") or 0) > _was_cancelled_while_parked(child) for child in children),
        created_at=reply.get("created_at"),
        children=tuple(child["operation_id"] for child in children if "operation_id" in child),
        parked={c["operation_id"]: epoch(c["next_retry_at"]) for c in children or [reply] if _is_parked(c)},
    )


def running_since(operation: Json) -> float | None:
    touched = operation.get("updated_at")
    return epoch(touched) if touched and operation.get("status") == "processing" else None


def _is_parked(child: Json) -> bool:
    return child.get("status") == "pending" and bool(child.get("next_retry_at"))


def _was_cancelled_while_parked(child: Json) -> bool:
    """Then no worker had it. Both times are by Hindsight's own clock."""
    retry, cancelled = child.get("next_retry_at"), child.get("updated_at")
    return child.get("status") == "cancelled" and bool(retry and cancelled and epoch(cancelled) < epoch(retry))


class Effect(Enum):
    ABSENT = auto()
    LANDED = auto()
    DOUBLED = auto()
    UNCLEAR = auto()


def effect_on(text: str | None, fingerprint: Fingerprint, known_digest: str | None = None) -> Effect:
    text = text or ""
    now = known_digest or digest(text)
    if now == fingerprint.after:
        return Effect.LANDED
    if fingerprint.before in (None, now):
        return Effect.ABSENT
    if now == fingerprint.twice or fingerprint.twice in set(_with_fewer_copies(text, fingerprint)):
        return Effect.DOUBLED
    # Somebody else has written too. If they only added to it, the expected text is how the document begins.
    start = text[: fingerprint.length]
    return Effect.LANDED if fingerprint.after in (digest(start), digest(start[:-1] + "]")) else Effect.UNCLEAR


def _with_fewer_copies(text: str, fingerprint: Fingerprint) -> Iterator[str]:
    """Digests of the text with its repeated ending taken off, a copy at a time.

    Each of Hindsight's retries of a batch adds the batch's good appends again. The last character is left out
    of the comparison, since it is the closing bracket of a conversation.
    """
    for step in fingerprint.steps:
        shorter = text
        for _ in range(_MOST_COPIES):
            if len(shorter) <= 2 * step or shorter[-1 - step : -1] != shorter[-1 - 2 * step : -1 - step]:
                break
            shorter = shorter[: -1 - step] + shorter[-1]
            yield digest(shorter)


def is_redacted_form(stored: RemoteDocument, fingerprint: Fingerprint) -> bool:
    """No digest matches a text that Hindsight has redacted. The last write to it is known by its timestamp."""
    same_date = fingerprint.date is not None and has_date_of(stored, fingerprint)
    return same_date and "[REDACTED" in (stored.text or "") and stored.digest != fingerprint.before


def is_stored_by(stored: RemoteDocument | None, fingerprint: Fingerprint) -> bool:
    """Whether the document holds what the run stored, and nothing that anyone has written since."""
    if stored is None or not fingerprint.alone:  # Format 1 did not record enough to tell.
        return stored is not None
    own = (fingerprint.after, fingerprint.twice, *fingerprint.alone)
    found = (stored.digest, *_with_fewer_copies(stored.text or "", fingerprint))
    return any(each in own for each in found) or is_redacted_form(stored, fingerprint)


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


def was_skipped(run: Run, stored: RemoteDocument | None) -> bool:
    """Hindsight takes a patch that comes as it begins a retain for newer content. It stores nothing, and completes.

    A run that repeats what was there leaves no sign either way, so it counts as skipped if the gate saw a patch.
    """
    unrevised = stored is not None and stored.revision == run.fingerprint.prior
    return unrevised and (run.fingerprint.revises or run.patch is not None)


def has_date_of(stored: RemoteDocument | None, fingerprint: Fingerprint) -> bool:
    return stored is not None and (stored.date or "unset") == (fingerprint.date or "unset")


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
