"""What `hsgate check` advises."""

import socket

import pytest
import yaml

from hsgate.cli import advice
from hsgate.cli.advice import Findings
from hsgate.cli.model_check import line_for_hindsight
from hsgate.config.loading import parse
from hsgate.config.settings import ModelSettings
from hsgate.hindsight.capabilities import Condition
from testkit.processes import ROOT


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


def test_the_docs_and_the_compose_file_have_the_line_that_check_prints():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    environ = services["hsgate"]["environment"] | {"HINDSIGHT_GATE_MODEL_UPSTREAM": "http://model/v1"}
    model = parse(b"", environ | {"HINDSIGHT_GATE_TZ": "UTC"}).model
    assert model.base_url == "http://model"
    in_compose = {f"{name}={value}" for name, value in services["hindsight"]["environment"].items()}
    assert line_for_hindsight(model).replace(socket.gethostname(), "hsgate") in in_compose
    in_docs = (ROOT / "docs/model-proxy.md").read_text()
    assert line_for_hindsight(ModelSettings(base_url="http://model")) in in_docs
