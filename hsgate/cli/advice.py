"""What to change on a Hindsight, or in the gate's address for it, so that the two work together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hsgate.hindsight.capabilities import Condition

_BANKS_NAMED = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    condition: Condition = Condition.UP
    cause: str | None = None
    found_at: str | None = None
    """A shorter form of a wrong address, at which Hindsight did answer."""
    version: str | None = None
    supported: bool = True
    has_worker: bool = True
    shows_restarts: bool = True
    needs_key: bool = False
    """Whether Hindsight's banks could not be read for want of a key."""
    consolidating: Mapping[str, bool] = field(default_factory=dict)
    """For each bank that keeps observations, whether Hindsight consolidates it after every retain."""

    @property
    def answers(self) -> bool:
        return self.condition in (Condition.UP, Condition.UNHEALTHY)


def changes(found: Findings, *, address_setting: str, gate_consolidates: bool) -> Iterator[str]:
    if found.found_at:
        yield f"Set {address_setting} to {found.found_at}, where Hindsight answers."
    elif found.condition is Condition.NOT_HINDSIGHT:
        yield f"Set {address_setting} to Hindsight's API, not to its control plane, a model server or a gate."
    elif found.condition is Condition.UNREACHABLE:
        yield f"Start Hindsight, or set {address_setting} to where it runs."
    if not found.supported:
        yield "Upgrade Hindsight to 0.8.6 or later. Before that, a write whose reply is lost can be stored twice."
    if found.condition is Condition.UNHEALTHY:
        yield "Check Hindsight's database and its log: it runs, but is unhealthy or slow to answer."
    if not found.has_worker:
        yield "Unless a separate hindsight-worker runs, set HINDSIGHT_API_WORKER_ENABLED=true, or nothing is stored."
    if not found.shows_restarts:
        yield "Let the gate reach Hindsight's /metrics. It learns of a restart there, and otherwise waits an hour."

    mismatched = [bank for bank, by_itself in found.consolidating.items() if by_itself == gate_consolidates]
    banks = ", ".join(mismatched[:_BANKS_NAMED]) + (" and others" if len(mismatched) > _BANKS_NAMED else "")
    if mismatched and gate_consolidates:
        yield (
            f"Set HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false, and see that no bank's own config switches it on: "
            f"drain.consolidate is on, yet Hindsight consolidates {banks} after every retain."
        )
    elif mismatched:
        yield f"Switch on the gate's drain.consolidate, unless you consolidate {banks} yourself: Hindsight does not."


def unknowns(found: Findings) -> Iterator[str]:
    """What matters, but could not be seen."""
    if found.needs_key:
        yield "Hindsight needs a key to show how its banks are consolidated. To check that, set HINDSIGHT_API_KEY."
    if found.answers:
        yield "Hindsight does not show its worker's id. In a container, set HINDSIGHT_API_WORKER_ID."
