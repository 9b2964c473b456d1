"""What `hsgate check` advises."""

from datetime import UTC

import pytest
import yaml

from hsgate.cli import advice
from hsgate.cli.addresses import lines_for_hindsight
from hsgate.cli.advice import Findings
from hsgate.cli.links import LinkState, Observed, Proxy, links
from hsgate.config.loading import parse
from hsgate.gpu.context import ServerKind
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


def test_the_compose_file_gives_the_full_set_up():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    environ = services["hsgate"]["environment"] | {"HINDSIGHT_GATE_MODEL_UPSTREAM": "http://model/v1"}
    config = (ROOT / "deploy" / services["hsgate"]["volumes"][-1].partition(":")[0]).read_bytes()
    settings = parse(config, environ | {"HINDSIGHT_GATE_TZ": "UTC"})
    assert (settings.model[0].base_url, settings.drain.idle_seconds) == ("http://model", 60)
    in_compose = {f"{name}={value}" for name, value in services["hindsight"]["environment"].items()}
    assert set(lines_for_hindsight(settings.model[0].listen, "hsgate")) <= in_compose


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (b"windows: []", ["nothing is delivered"]),
        (b"drain: {idle_seconds: 60}", ["cannot see a chat"]),
        (b"{windows: [], drain: {idle_seconds: 60}, model: {base_url: 'http://model'}}", []),
        (b"", []),
    ],
)
def test_a_schedule_that_cannot_work(config, expected):
    faults = advice.faults_of_the_schedule(parse(config, {}))
    assert all(part in fault for part, fault in zip(expected, faults, strict=True))


@pytest.mark.parametrize(
    ("extraction", "is_llama_cpp", "expected"),
    [
        ({}, True, []),
        ({"thinking_tokens": 150}, False, ["About 50% of the tokens"]),
        ({"thinking_tokens": 150, "calls": 1}, False, []),
        ({"seconds": 0, "generated_tokens": 900}, True, ["Consolidation is 50%", "--spec-type"]),
    ],
)
def test_only_a_user_who_would_gain_is_told_how(extraction, is_llama_cpp, expected):
    usual = {"calls": 4, "seconds": 10, "thinking_tokens": 0, "generated_tokens": 100, "evaluated_tokens": 1000}
    usage = {"jobs": {"retain": usual | extraction, "consolidation": usual, "refresh": usual}}
    ways = advice.ways_to_save(usage, ServerKind.LLAMA_CPP if is_llama_cpp else ServerKind.OTHER)
    assert all(part in way for part, way in zip(expected, ways, strict=True))


@pytest.mark.parametrize(
    ("proxy", "said"),
    [
        ({"providers": {"litellmrouter"}}, "`litellmrouter` ignores"),
        ({"should_listen_on": "172.17.0.1:8890"}, "loopback"),
    ],
)
def test_a_hindsight_that_cannot_use_the_proxy_is_a_broken_link(proxy, said):
    proxy = Proxy(urls=[], servers=[], model=None, lines=[], **proxy)
    hindsight = {"hindsight_url": "", "hindsight_version": None, "hindsight_error": None}
    link = list(links(Observed(zone=UTC, url="", is_running=True, has_run=True, proxy=proxy, **hindsight)))[2]
    assert (link.state, said in link.text) == (LinkState.BROKEN, True)
