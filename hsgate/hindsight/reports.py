"""What Hindsight says of an operation."""

from dataclasses import dataclass, field
from enum import Enum, auto

from hsgate.queue.model import Json
from hsgate.queue.text import clean
from hsgate.times import epoch

_LONGEST_ERROR = 2000


class Status(Enum):
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    """The operation is over for certain, which does not mean that nothing was stored."""
    REJECTED = auto()
    """The submit was turned away, so nothing was stored."""
    STOPPING = auto()
    """The operation was told to stop. A worker may still store it."""
    MISSING = auto()
    """The operation never arrived, or its record is gone. A worker may still store it."""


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
    """When its record last changed. A worker that took it up did so no later than this."""
    facts: int | None = None
    """How many facts the whole operation has given, if Hindsight says."""
    ran_again: bool = False
    """Whether Hindsight has made more than one attempt at it."""
    remote_id: str | None = None
    """The id under which Hindsight keeps it."""
    submitted_bytes: int = 0
    """The request's size, if this is Hindsight's acceptance of a submit."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "error", clean(self.error[:_LONGEST_ERROR]))  # So that the queue can keep it.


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
        facts=(reply.get("result_metadata") or {}).get("unit_ids_count"),
        running_since=min(filter(None, map(running_since, children or [reply])), default=None),
        changed_at=max(map(epoch, filter(None, changes)), default=None),
        ran_again=any((child.get("retry_count") or 0) > _was_cancelled_while_parked(child) for child in children),
        created_at=reply.get("created_at"),
        children=tuple(child["operation_id"] for child in children if "operation_id" in child),
        parked={c["operation_id"]: epoch(c["next_retry_at"]) for c in children or [reply] if _is_parked(c)},
    )


def is_deadlock(error: str) -> bool:
    """Whether Hindsight's database has rolled one of two transactions back. Neither is at fault."""
    return "deadlock detected" in error


def running_since(operation: Json) -> float | None:
    touched = operation.get("updated_at")
    return epoch(touched) if touched and operation.get("status") == "processing" else None


def _is_parked(child: Json) -> bool:
    return child.get("status") == "pending" and bool(child.get("next_retry_at"))


def _was_cancelled_while_parked(child: Json) -> bool:
    """Whether a child was cancelled before its retry was due, so that no worker had it."""
    retry, cancelled = child.get("next_retry_at"), child.get("updated_at")
    return child.get("status") == "cancelled" and bool(retry and cancelled and epoch(cancelled) < epoch(retry))
