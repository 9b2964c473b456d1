"""What `hsgate check` advises."""

import pytest

from hsgate.cli import advice
from hsgate.cli.advice import Findings
from hsgate.hindsight.capabilities import Condition


@pytest.mark.parametrize(
    ("found", "gate_consolidates", "expected"),
    [
        (Findings(consolidating={"b": True}), False, []),
        (Findings(consolidating={"b": False}), True, []),
        (Findings(consolidating={"a": False, "b": True}), True, ["yet Hindsight consolidates b after"]),
        (Findings(consolidating={"a": False, "b": True}), False, ["unless you consolidate a yourself"]),
        (Findings(supported=False, has_worker=False), False, ["Upgrade", "WORKER_ENABLED"]),
        (Findings(condition=Condition.UNHEALTHY, shows_restarts=False), False, ["database", "/metrics"]),
        (Findings(condition=Condition.UNREACHABLE), False, ["Start Hindsight, or set THE_SETTING"]),
    ],
)
def test_what_to_change(found, gate_consolidates, expected):
    changes = advice.changes(found, address_setting="THE_SETTING", gate_consolidates=gate_consolidates)
    assert all(part in change for part, change in zip(expected, changes, strict=True))
