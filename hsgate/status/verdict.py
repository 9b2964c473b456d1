"""What needs the operator's attention, most pressing first, and what to do about it.

No sentence here names a bank or a document, since it is also shown without the token.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hsgate.hindsight.capabilities import SAYS_UNHEALTHY, Condition, Observation
from hsgate.prose import count, verb

RECENT_SECONDS = 900
_REFUSALS = {
    401: "Give those clients a key that Hindsight accepts.",
    413: "They were too large. Raise `limits` in the config, or send less at once.",
    503: "The gate had no room for them, or could not check their key. See that the clients sent them again.",
}
# What advice may tell the operator to do: in a terminal, and on the page.
_ACTIONS = {
    "flush": ("run `hsgate flush`", "press Flush now"),
    "resume": ("run `hsgate resume`", "press Resume"),
    "release": ("run `hsgate release --workers-restarted`", "press Release stuck work"),
    "set_aside": ("with `hsgate list --set-aside`", "under Set aside, below"),
    "errors": ("with `hsgate list`", "under each bank, below"),
}


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    text: str
    advice: str = ""
    page_advice: str = ""
    """The advice with the page's buttons in place of commands."""

    @staticmethod
    def of(code: str, text: str, advice: str) -> "Problem":
        """A problem whose `advice` may name an action in braces."""
        commands, buttons = ({name: ways[n] for name, ways in _ACTIONS.items()} for n in (0, 1))
        return Problem(code, text, advice.format_map(commands), advice.format_map(buttons))


HEALTHY = Problem("healthy", "Healthy.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Symptoms:
    """What the verdict is made from. Times are given in words."""

    full: bool = False
    hindsight: Observation | None = None
    crashed: bool = False
    outage: bool = False
    """Whether the last try to send work has failed, and the drain is still trying."""
    failed_flush: Problem | None = None
    refusals: Mapping[int, int] = field(default_factory=dict)
    """The number of refused retains, by status."""
    stuck: int = 0
    set_aside: int = 0
    failing: int = 0
    failing_goes_at: str | None = None
    signal_faults: Sequence[str] = ()
    outcomes: Sequence[Problem] = ()
    windows_needed: int = 0
    """How many windows the backlog needs, if the next cannot finish it."""
    next_window_is_tonight: bool = False
    restored_writes: int = 0
    """How many writes of a backup wait in the pause that the gate made for lack of its record of deletes."""
    paused_for_good: bool = False
    has_no_schedule: bool = False


def problems(seen: Symptoms) -> Iterator[Problem]:
    yield from _of_the_gate_and_hindsight(seen)
    yield from _of_writes(seen)
    yield from _of_the_schedule(seen)


def _of_the_gate_and_hindsight(seen: Symptoms) -> Iterator[Problem]:
    queued = "" if seen.full else " Retains are still being queued."
    if seen.full:
        advice = "Free some disk, raise `limits.queue_bytes`, or {flush}."
        yield Problem.of("full", "The queue or its disk is full, so clients' retains are being refused.", advice)
    if seen.crashed:
        text = f"hsgate has failed in its own code while draining.{queued}"
        yield Problem.of("gate_error", text, "Its log says where, under `drain_error`. Please report that line.")
    condition, cause = (seen.hindsight.condition, seen.hindsight.cause) if seen.hindsight else (Condition.UP, None)
    if condition is Condition.NOT_HINDSIGHT:
        text = f"What answers at Hindsight's address is not Hindsight: {cause}.{queued}"
        yield Problem.of("not_hindsight", text, "Correct `hindsight_base_url` in the config, and restart the gate.")
    elif condition is Condition.UNREACHABLE:
        advice = "Start it, or restart it if it hangs. The gate looks for it at `hindsight_base_url`."
        yield Problem.of("unreachable", f"Hindsight does not answer.{queued}", advice)
    elif condition is Condition.UNHEALTHY:
        how = "says that it is unhealthy" if cause == SAYS_UNHEALTHY else "does not answer its health check"
        yield Problem.of("unhealthy", f"Hindsight {how}.{queued}", "Check its database and its log.")
    if seen.failed_flush:
        yield seen.failed_flush
    if seen.outage and condition is Condition.UP:
        text = "Hindsight or its model fails when it is sent work. No write spends an attempt on that."
        yield Problem.of("outage", text, "Check the model server and Hindsight's log.")


def _of_writes(seen: Symptoms) -> Iterator[Problem]:
    if seen.refusals and not seen.full:
        status, refused = max(seen.refusals, key=seen.refusals.__getitem__), sum(seen.refusals.values())
        text = f"{count(refused, 'retain')} {verb(refused, 'was', 'were')} refused in the last 15 minutes"
        advice = _REFUSALS.get(status, "Each client was told why. See its log.")
        mostly = "mostly " if len(seen.refusals) > 1 else ""
        yield Problem.of("refused", f"{text}, {mostly}with HTTP {status}.", advice)
    if seen.stuck:
        text = f"{count(seen.stuck, 'operation')} {verb(seen.stuck, 'is', 'are')} stuck in Hindsight."
        yield Problem.of("stuck", text, "If it does not end, restart Hindsight's workers, then {release}.")
    has_own_sentence = seen.restored_writes or seen.paused_for_good or seen.has_no_schedule
    yield from (each for each in seen.outcomes if not (has_own_sentence and each.code == "never_drains"))
    if seen.set_aside:
        are = verb(seen.set_aside, "is", "are")
        text = f"{count(seen.set_aside, 'write')} could not be delivered, and {are} set aside."
        yield Problem.of("set_aside", text, "See why {set_aside}. Then retry or drop them.")
    if seen.failing and not seen.outage:
        when = f" at {seen.failing_goes_at}" if seen.failing_goes_at else ""
        text = f"{count(seen.failing, 'document')} failed, and will be tried again{when}."
        yield Problem.of("failing", text, "See the errors {errors}.")
    for fault in seen.signal_faults:
        yield Problem.of("signal", fault, "Mend its page, or its entry in the config.")


def _of_the_schedule(seen: Symptoms) -> Iterator[Problem]:
    if seen.windows_needed:
        when = "tonight" if seen.next_window_is_tonight else "in the next window"
        text = f"This will not finish {when}. It needs about {count(seen.windows_needed, 'window')}."
        yield Problem.of("backlog", text, "Make the windows longer, set `drain.idle_seconds`, or {flush}.")
    if seen.restored_writes:
        text = (
            "The queue comes from a backup, and the record of what has been deleted since is gone, so the drain is "
            f"paused. Its {count(seen.restored_writes, 'write')} may bring back deleted documents."
        )
        yield Problem.of(
            "restored", text, "Look through them {errors}, drop any that should stay deleted, and {resume}."
        )
    elif seen.paused_for_good:
        text = "Writes are waiting, and the drain is paused until it is resumed."
        yield Problem.of("never_drains", text, "To let them go, {resume}.")
    elif seen.has_no_schedule:
        text = "Writes are waiting, and nothing is set to deliver them."
        yield Problem.of("never_drains", text, "Add a window or `drain.idle_seconds` to the config, or {flush}.")
