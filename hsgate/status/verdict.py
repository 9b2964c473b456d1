"""What needs the operator's attention, most pressing first, and what to do about it.

No sentence here names a bank or a document, since it is also shown without the token.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hsgate.hindsight.capabilities import Condition, Observation
from hsgate.prose import count

RECENT_SECONDS = 900
_REFUSALS = {
    401: "Give those clients a key that Hindsight accepts.",
    413: "They were too large. Raise `limits` in the config, or send less at once.",
    503: "The gate had no room for them, or could not check their key. See that the clients sent them again.",
}


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    text: str
    advice: str = ""


HEALTHY = Problem("healthy", "Healthy.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Symptoms:
    full: bool = False
    hindsight: Observation | None = None
    crashed: bool = False
    outage: bool = False
    failed_flush: str | None = None
    """What did not go, and why."""
    refusals: Mapping[int, int] = field(default_factory=dict)
    """By status."""
    stuck: int = 0
    set_aside: int = 0
    failing: int = 0
    signal_faults: Sequence[str] = ()


def problems(seen: Symptoms) -> Iterator[Problem]:
    queued = "" if seen.full else " Retains are still being queued."
    if seen.full:
        advice = "Flush, free some disk, or raise `limits.queue_bytes`."
        yield Problem("full", "The queue or its disk is full, so clients' retains are being refused.", advice)
    if seen.crashed:
        text = f"hsgate has failed in its own code while draining.{queued}"
        yield Problem("gate_error", text, "Its log says where, under `drain_error`. Please report that line.")
    condition = seen.hindsight.condition if seen.hindsight else Condition.UP
    if seen.hindsight and condition is Condition.NOT_HINDSIGHT:
        text = f"What answers at Hindsight's address is not Hindsight: {seen.hindsight.cause}.{queued}"
        yield Problem("not_hindsight", text, "See `hsgate check`, correct the address, and restart the gate.")
    elif condition is Condition.UNREACHABLE:
        advice = "Start it. `hsgate check` shows where the gate looks for it."
        yield Problem("unreachable", f"Hindsight does not answer.{queued}", advice)
    elif condition is Condition.UNHEALTHY:
        yield Problem("unhealthy", f"Hindsight says that it is unhealthy.{queued}", "Check its database and its log.")
    if seen.failed_flush:
        yield Problem("failed_flush", seen.failed_flush, "Fix the cause, then flush again.")
    if seen.outage and condition is Condition.UP:
        text = "Hindsight or its model fails when it is sent work. No write spends an attempt on that."
        yield Problem("outage", text, "Check the model server and Hindsight's log.")
    if seen.refusals and not seen.full:
        status = max(seen.refusals, key=seen.refusals.__getitem__)
        text = f"{count(sum(seen.refusals.values()), 'retain')} refused in the last 15 minutes"
        advice = _REFUSALS.get(status, "Each client was told why. See its log.")
        mostly = "mostly " if len(seen.refusals) > 1 else ""
        yield Problem("refused", f"{text}, {mostly}with HTTP {status}.", advice)
    if seen.stuck:
        advice = "If it does not end, restart Hindsight's workers, then run `hsgate release --workers-restarted`."
        yield Problem("stuck", f"{count(seen.stuck, 'operation')} stuck in Hindsight.", advice)
    if seen.set_aside:
        text = f"{count(seen.set_aside, 'write')} could not be delivered, and {_is(seen.set_aside)} set aside."
        yield Problem("set_aside", text, "See why, then retry or drop: `hsgate list --set-aside`.")
    if seen.failing and not seen.outage:
        text = f"{count(seen.failing, 'document')} {_is(seen.failing)} failing, and will be tried again."
        yield Problem("failing", text, "See the errors: `hsgate list`.")
    for fault in seen.signal_faults:
        yield Problem("signal", f"The signal {fault}.", "Fix it or its entry in the config. `hsgate check` tries it.")


def _is(number: int) -> str:
    return "is" if number == 1 else "are"
