"""Real Hindsight, with its own retries, calling its model through the proxy."""

import json
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from testkit.bank import Bank
from testkit.processes import QUICK, GateProcess, client, free_port, wait_for
from testkit.rig import NEWEST, OLDEST, Rig

ALWAYS = [{"start": "00:00", "end": "24:00"}]
DRAIN = QUICK | {"quiet_seconds": 1, "retry_backoff_seconds": 0.1}


@contextmanager
def proxied(folder, version=NEWEST, timeout=86400, env=None):
    """Hindsight is set up with the very lines that `hsgate check` prints."""
    rig, port = Rig(version), free_port()
    model = {"base_url": rig.model_url, "listen": f"127.0.0.1:{port}", "timeout_seconds": timeout}
    with GateProcess(folder, rig.url, drain=DRAIN, model=model) as gate:
        lines = json.loads(gate.cli("check", "--json").stdout)["model"]["hindsight_settings"]
        rig.env |= dict(line.split("=") for line in lines) | {"HINDSIGHT_API_LLM_MAX_RETRIES": "3"} | (env or {})
        gate.model = client(f"http://127.0.0.1:{port}")
        with rig:
            gate.http.get("/version")
            yield rig, gate
    assert "_error " not in gate.log


@pytest.fixture(scope="module", params=[(NEWEST, "openai"), (OLDEST, "openai"), (NEWEST, "ollama")], ids="-".join)
def pair(request, tmp_path_factory):
    version, provider = request.param
    with proxied(tmp_path_factory.mktemp("gate"), version, env={"HINDSIGHT_API_LLM_PROVIDER": provider}) as (rig, gate):
        rig.can_defer = request.param == (NEWEST, "openai")
        yield rig, gate


@pytest.fixture
def setup(pair):
    rig, gate = pair
    rig.control(delay=0, reset=True)
    gate.reload(windows=[])
    gate.admin("pause", seconds=0.001)  # It ends what an earlier flush asked for.
    return rig, gate, Bank(gate.http)


def chat(gate):
    body = {"messages": [{"role": "user", "content": "hello"}], "stream": True}
    return gate.model.post("/v1/chat/completions", json=body).raise_for_status()


def totals(gate, job):
    return gate.admin("status")["model"]["jobs"][job]


def is_consolidated(bank):
    facts = bank.call("GET", "/memories/list", params={"type": "world"}).json()["items"]
    assert not any(fact["consolidation_failed_at"] for fact in facts)
    return facts and all(fact["consolidated_at"] for fact in facts)


def test_calls_give_way_to_a_person_and_hindsight_sees_only_a_slow_call(setup):
    rig, gate, bank = setup
    before = {job: totals(gate, job) for job in ("retain", "consolidation")}
    rig.control(delay=1.5)
    bank.append("d", "Alice keeps bees.")
    gate.admin("flush")
    for kind in ("extraction", "consolidation"):
        wait_for(lambda kind=kind: rig.calls(kind))
        assert chat(gate).text.endswith("data: [DONE]\n\n")
    gate.drain()
    assert [(call["kind"], call["aborted"]) for call in rig.calls()] == [
        *(("extraction", True), ("chat", False), ("extraction", False)),
        *(("consolidation", True), ("chat", False), ("consolidation", False)),
    ]
    assert (bank.text("d"), len(bank.facts("d")), is_consolidated(bank)) == ("Alice keeps bees.", 1, True)
    for job, earlier in before.items():
        assert [totals(gate, job)[key] - earlier[key] for key in ("calls", "aborts", "generated_tokens")] == [1, 1, 20]
    assert (gate.admin("status")["problems"], "Alice" in gate.log) == ([], False)


def test_hindsights_own_work_waits_for_the_window(setup):
    """A retain that goes around the gate is extracted at once, since somebody may be waiting for it."""
    rig, gate, bank = setup
    direct, before = bank.on(rig), totals(gate, "consolidation")["deferrals"]
    direct.retain({"content": "Alice keeps bees."}, **{"async": False}).raise_for_status()
    if rig.can_defer:
        wait_for(lambda: [each for each in direct.operations() if each["next_retry_at"]])
    else:
        wait_for(lambda: gate.admin("status")["model"]["waiting"] == {"outside_window": 1})
    assert (rig.calls("consolidation"), totals(gate, "consolidation")["deferrals"] - before) == ([], rig.can_defer)
    gate.reload(windows=ALWAYS)
    rig.end_deferrals()
    wait_for(lambda: is_consolidated(direct))


def test_a_refresh_waits_for_the_window_unless_somebody_asks_for_it(setup):
    rig, gate, bank = setup
    if rig.version == OLDEST:
        pytest.skip("This release sends a refresh's calls to reflect's address.")
    direct = bank.on(rig)
    bank.submit("d", "Alice keeps bees.")
    gate.drain()
    gate.admin("pause", seconds=0.001)
    rig.control(reset=True)
    question = {"name": "bees", "source_query": "Who keeps bees?"}
    own = direct.call("POST", "/mental-models", json=question).raise_for_status().json()["operation_id"]
    wait_for(lambda: direct.operation(own)["next_retry_at"] or gate.admin("status")["model"]["waiting"])
    assert rig.calls() == []
    asked = bank.call("POST", "/mental-models", json=question).raise_for_status().json()["operation_id"]
    assert direct.outcome(asked) == "completed"
    rig.end_deferrals()
    assert (direct.outcome(own), direct.operation(own)["retry_count"]) == ("completed", 0)
    direct.settle()


@pytest.mark.parametrize("kind", ["extraction", "consolidation"])
def test_a_restart_of_the_gate_loses_and_doubles_nothing(tmp_path, kind):
    no_retries = {"HINDSIGHT_API_LLM_MAX_RETRIES": "0", "HINDSIGHT_API_CONSOLIDATION_MAX_ATTEMPTS": "1"}
    with proxied(tmp_path, env=no_retries) as (rig, gate):
        direct = (bank := Bank(gate.http)).on(rig)
        bank.append("a", "first")
        gate.drain()
        rig.control(delay=1, reset=True)
        for name in "ab":
            bank.append(name, "once")
        gate.admin("flush")
        wait_for(lambda: len(rig.calls(kind)) >= (2 if kind == "extraction" else 1))
        gate.stop(signal.SIGKILL)
        direct.settle()
        if kind == "consolidation":
            assert direct.call("GET", "/stats").json()["failed_consolidation"]
        gate.configure(windows=ALWAYS, drain=DRAIN | {"op_deadline_seconds": 10})  # It bounds a batch's doubt.
        gate.start()
        gate.drain()
        assert (direct.text("a"), direct.text("b"), gate.metric("queue_dead")) == ("first\nonce", "once", 0)
        wait_for(lambda: kind == "extraction" or "consolidation_recovered" in gate.log)
        wait_for(lambda: is_consolidated(direct))


def test_no_call_times_out_however_long_people_chat(tmp_path):
    with proxied(tmp_path, OLDEST, timeout=8, env={"HINDSIGHT_API_LLM_MAX_RETRIES": "0"}) as (rig, gate):
        rig.control(delay=0.5)
        bank, done = Bank(gate.http), threading.Event()

        def go_on_chatting():
            while not done.is_set():
                chat(gate)

        gate.reload(drain=DRAIN | {"max_age_seconds": 0.1})
        people = [threading.Thread(target=go_on_chatting) for _ in range(2)]
        try:
            for person in people:
                person.start()
                time.sleep(0.25)
            bank.append("d", "once")
            wait_for(lambda: bank.on(rig).facts("d") and is_consolidated(bank.on(rig)))
        finally:
            done.set()
        for person in people:
            person.join()
        assert [totals(gate, job)["let_through"] for job in ("retain", "consolidation")] == [1, 1]
        assert (gate.metric("drain_failed_total"), gate.admin("status")["verdict"]["code"]) == (0, "model_timeout")
        assert "Raise HINDSIGHT_API_RETAIN_" in gate.cli("status").stdout


def test_status_notices_a_hindsight_that_is_not_pointed_at_the_proxy(server, tmp_path):
    model = {"base_url": server.model_url, "listen": f"127.0.0.1:{free_port()}"}
    with GateProcess(tmp_path, server.url, model=model) as gate:
        Bank(gate.http).submit("d", "text")
        gate.drain()
        assert gate.admin("status")["verdict"]["code"] == "model_bypassed"
