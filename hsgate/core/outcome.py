"""What became of an operation, and whose fault a failure is. Doubt never becomes a second submit."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from hsgate.core.drain_settings import DrainSettings
from hsgate.core.text import digest
from hsgate.core.writes import Fingerprint, Json, Operation, RemoteDocument, Shape

FAILURES_THAT_MEAN_OUTAGE = 3
_TRANSIENT = re.compile(r"connect|timeout|timed out|rate.?limit|unavailable|(code:|HTTP) (429|5\d\d)", re.IGNORECASE)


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


def read_status(reply: Json) -> Report:
    """The status contract: the one place that knows what Hindsight's statuses mean."""
    said = reply.get("status")
    children = reply.get("child_operations") or []
    parts = {child.get("status") for child in children}
    if said == "not_found":
        status = Status.MISSING
    elif said == "completed":
        status = Status.DONE
    elif said not in ("failed", "cancelled") or parts - {"completed", "failed", "cancelled"}:
        status = Status.RUNNING  # Cancelling an operation leaves its children running.
    elif parts == {"completed"}:
        status = Status.DONE
    elif "cancelled" in parts or (said == "cancelled" and not parts):
        status = Status.STOPPING
    else:
        status = Status.FAILED
    return Report(
        status,
        error=reply.get("error_message") or f"Hindsight reports the operation as {said}.",
        extraction_errors=(reply.get("result_metadata") or {}).get("extraction_errors_count") or 0,
        created_at=reply.get("created_at"),
        children=tuple(child["operation_id"] for child in children if "operation_id" in child),
    )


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
    if now == fingerprint.twice:
        return Effect.DOUBLED
    # Somebody else has written too. If they only added to it, the expected text is how the document begins.
    start = text[: fingerprint.length]
    return Effect.LANDED if fingerprint.after in (digest(start), digest(start[:-1] + "]")) else Effect.UNCLEAR


class Verdict(Enum):
    DELIVERED = auto()
    DISCARD = auto()
    """Its writes were deleted on request."""
    REPAIR = auto()
    """The text is stored, but maybe not every fact. A replace with the stored text completes it."""
    UNSENT = auto()
    """Send it under the same id, which Hindsight takes only once."""
    UNSURE = auto()
    """It may yet land. Look again later."""
    FAILED = auto()
    """It is over, and sending its writes again is safe."""
    UNKNOWABLE = auto()
    """Nothing shows whether it landed. The operator must decide."""


def needs_document(operation: Operation, status: Status) -> bool:
    if operation.shape is Shape.NO_ID_BATCH or status is Status.REFUSED:
        return False
    return status is not Status.DONE or operation.fingerprint.twice is not None


def judge(
    operation: Operation, status: Status, stored: RemoteDocument | None, now: float, drain: DrainSettings
) -> Verdict:
    """The verdict on an operation that is not running."""
    adds = operation.fingerprint.before is not None
    synchronous = operation.shape is Shape.SAME_ID_BATCH
    text, known_digest = (stored.text, stored.digest) if stored else ("", None)
    effect = effect_on(text, operation.fingerprint, known_digest)
    repair = Verdict.UNKNOWABLE if text is None else Verdict.REPAIR
    # Hindsight drops synchronous work with its connection, and a replace does no harm twice.
    patience = drain.submit_timeout_seconds if synchronous and not adds else drain.op_deadline_seconds
    waited = 0 if operation.unsure_since is None else now - operation.unsure_since
    may_yet_land = status in (Status.STOPPING, Status.MISSING) and waited < patience

    if operation.revoked:
        return Verdict.UNSURE if may_yet_land and stored is None else Verdict.DISCARD
    if status is Status.REFUSED:
        return Verdict.FAILED
    if status is Status.DONE:
        return repair if effect is Effect.DOUBLED else Verdict.DELIVERED
    if adds and effect in (Effect.LANDED, Effect.DOUBLED):
        if synchronous:  # A repair is one item, and would give every fact the same tags.
            return Verdict.UNKNOWABLE if status is Status.FAILED else Verdict.DELIVERED
        return repair
    if status is Status.MISSING and not (operation.acknowledged or synchronous):
        return Verdict.UNSENT
    if may_yet_land and effect is not Effect.LANDED:
        return Verdict.UNSURE
    if effect is Effect.UNCLEAR or (operation.shape is Shape.NO_ID_BATCH and status is Status.MISSING):
        return Verdict.UNKNOWABLE
    return Verdict.FAILED


def is_outage(error: str, models_answer: bool | None, documents_failing: int) -> bool:
    """Whether a failure is Hindsight's and not the write's. `models_answer` is None where that cannot be asked."""
    signs = (bool(_TRANSIENT.search(error)), documents_failing >= FAILURES_THAT_MEAN_OUTAGE)
    if models_answer is None:
        return any(signs)
    return not models_answer or all(signs)
