"""Real Hindsight, with its own retries and one line of set-up, calling its model through the proxy."""

import json
import os
import random
import signal
import time
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection

import pytest

from testkit.bank import Bank, conversation, prose
from testkit.processes import QUICK, GateProcess, client, free_port, wait_for
from testkit.rig import NEWEST, OLDEST, OWN_BACKOFF, Rig, StandIn

ALWAYS = [{"start": "00:00", "end": "24:00"}]
DRAIN = QUICK | {"quiet_seconds": 1, "retry_backoff_seconds": 0.1}
PROVIDERS = {"litellm": {"HINDSIGHT_API_LLM_MODEL": "ollama_chat/stand-in"}}
_SETUPS = f"{NEWEST}/openai/32 {NEWEST}/ollama/1 {NEWEST}/anthropic/2 {NEWEST}/litellm/2 {OLDEST}/lmstudio/2"
SETUPS = os.environ.get("HSGATE_PROXY_SETUPS", _SETUPS).split()
"""Each is a release, a provider and `LLM_MAX_CONCURRENT`."""


@contextmanager
def proxied(folder, version=NEWEST, env=None, **model):
    """Hindsight is set up with the very line that `hsgate check` prints."""
    rig, port = Rig(version, OWN_BACKOFF), free_port()
    model = {"base_url": rig.model_url, "listen": f"127.0.0.1:{port}"} | model
    with GateProcess(folder, rig.url, drain=DRAIN, model=model) as gate:
        (line,) = json.loads(gate.cli("check", "--json").stdout)["model"]["hindsight_settings"]
        rig.env |= dict([line.split("=")]) | {"HINDSIGHT_API_LLM_MAX_RETRIES": "3"} | (env or {})
        gate.model_port = port
        with rig:
            gate.admin("status")
            yield rig, gate
    assert "_error " not in gate.log


@pytest.fixture(scope="module", params=SETUPS)
def pair(request, tmp_path_factory):
    """Hindsight's timeout is cut to 6 s, so that calls are held for 5 s and not 100."""
    version, provider, permits = request.param.split("/")
    env = {"LLM_PROVIDER": provider, "LLM_MAX_CONCURRENT": permits, "LLM_TIMEOUT": "6"}
    env = {f"HINDSIGHT_API_{name}": value for name, value in env.items()} | PROVIDERS.get(provider, {})
    with proxied(tmp_path_factory.mktemp("gate"), version, env, timeout_seconds=6) as (rig, gate):
        rig.provider = provider
        yield rig, gate


@pytest.fixture
def setup(pair):
    rig, gate = pair
    rig.control(delay=0, reset=True)
    gate.reload(windows=ALWAYS)
    yield rig, gate, (bank := Bank(gate.http))
    rig.control(delay=0, finish=True)
    bank.call("DELETE")


@contextmanager
def chatting(gate):
    with closing(HTTPConnection("127.0.0.1", gate.model_port)) as connection:
        body = {"messages": [{"role": "user", "content": "hello"}], "stream": True, "seconds": 600}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        wait_for(lambda: gate.admin("status")["model"]["people"])
        yield


def counting(gate):
    """A function that gives how much a measure has grown since now."""

    def totals():
        model = gate.admin("status")["model"]
        return model["jobs"] | {"person": model["person"]}

    before = totals()
    return lambda job, measure: totals()[job][measure] - before[job][measure]


def is_consolidated(bank):
    listed = [bank.call("GET", f"/memories/list?consolidation_state={state}") for state in ("pending", "failed")]
    return not any(each.json()["total"] for each in listed)


def test_the_marks_tell_each_job_apart(setup):
    rig, gate, bank = setup
    grown = counting(gate)
    bank.append("d", "Alice keeps bees.")
    gate.drain()
    bank.call("POST", "/mental-models", json={"name": "bees", "source_query": "Who keeps bees?"}).raise_for_status()
    bank.settle()
    kinds = [call["kind"] for call in rig.calls()]
    seen = [grown(job, "calls") for job in ("retain", "consolidation", "refresh", "person")]
    assert (seen, seen[2] > 0) == ([1, 1, len(kinds) - 2, 0], True)
    bank.call("POST", "/reflect", json={"query": "Who keeps bees?"}).raise_for_status()
    assert grown("person", "calls") == len(rig.calls()) - len(kinds) > 0
    assert (gate.admin("status")["problems"], "Alice" in gate.log) == ([], False)


def test_a_chat_that_outlasts_hindsights_timeout_fails_nothing_and_meets_no_call(setup):
    rig, gate, bank = setup
    bank.append("a", "first")
    gate.drain()
    grown, failed = counting(gate), gate.metric("drain_failed_total")
    rig.control(delay=1, reset=True)
    gate.admin("pause")
    for name in "abc":
        bank.append(name, "once")
    gate.admin("resume")
    for kind, job, number in (("extraction", "retain", 2), ("consolidation", "consolidation", 1)):
        wait_for(lambda kind=kind, number=number: len(rig.calls(kind)) >= number, 120)
        with chatting(gate):
            before = [call for call in rig.calls() if call["kind"] != "chat"]
            wait_for(lambda job=job: grown(job, "deferrals") and not gate.admin("status")["running"], 180)
            assert [call["aborted"] for call in rig.calls() if call["kind"] != "chat"][len(before) - 1 :] == [True]
    wait_for(lambda: not gate.metric("queue_depth") and is_consolidated(bank), 120)
    assert [bank.text(name) for name in "abc"] == ["first\nonce", "once", "once"]
    assert (gate.metric("drain_failed_total"), gate.admin("status")["problems"]) == (failed, [])


def test_a_reflect_does_not_wait_for_a_long_document(setup):
    rig, gate, bank = setup
    bank.consolidates_by_itself(False)
    rig.control(delay=0.5)
    bank.submit("d", text := prose(120_000))
    wait_for(lambda: rig.calls("extraction"))
    bank.call("POST", "/reflect", json={"query": "Who keeps bees?"}).raise_for_status()
    assert len(rig.calls("extraction")) < 20
    rig.control(delay=0)
    gate.drain()
    whole = [call["tail"] for call in rig.calls("extraction") if not call["aborted"]]
    assert (bank.on(rig).text("d"), len(bank.facts("d"))) == (text, len(set(whole)))


def test_hindsights_own_consolidation_waits_for_the_window(setup):
    """A retain that goes around the gate is extracted at once, since somebody may be waiting for it."""
    rig, gate, bank = setup
    gate.reload(windows=[])
    gate.admin("pause", seconds=0.001)  # It ends what an earlier flush asked for.
    direct, grown = bank.on(rig), counting(gate)
    direct.retain({"content": "Alice keeps bees."}, **{"async": False}).raise_for_status()
    wait_for(lambda: grown("consolidation", "deferrals") and gate.metric("consolidations_owed"))
    assert rig.calls("consolidation") == []
    gate.reload(windows=ALWAYS)
    wait_for(lambda: rig.calls("consolidation") and is_consolidated(direct), 120)


@pytest.fixture(scope="module")
def on_defaults(tmp_path_factory):
    with proxied(tmp_path_factory.mktemp("gate")) as (rig, gate):
        yield rig, gate


WRITES = {
    "a conversation": lambda bank: bank.append("d", conversation("Alice keeps bees.")),
    "no timestamp": lambda bank: bank.submit("d", "Alice keeps bees.", timestamp="unset"),
    "a day": lambda bank: bank.submit("d", conversation("Ålice keeps bees."), timestamp="2026-06-01"),
    "no ids": lambda bank: bank.retain({"content": "one"}, {"content": "two"}),
    "an upload": lambda bank: bank.upload(b"Alice keeps bees.", document_id="d"),
}


@pytest.mark.parametrize("write", WRITES)
def test_each_kind_of_write_is_known_as_the_drains_own_and_comes_back(on_defaults, write):
    """An export makes the proxy refuse at once what it holds."""
    rig, gate = on_defaults
    bank, grown = Bank(gate.http), counting(gate)
    bank.consolidates_by_itself(False)
    (other := Bank(gate.http)).call("PUT", json={})
    rig.control(delay=600, reset=True)
    WRITES[write](bank)
    gate.admin("flush")
    wait_for(lambda: rig.calls("extraction"))
    with chatting(gate):
        exported = other.call("POST", "/transfer/export", json={}).raise_for_status().json()["operation_id"]
        assert other.outcome(exported) == "completed"
        wait_for(lambda: not gate.admin("status")["running"])
        rig.control(delay=0)
    gate.drain()
    assert (grown("retain", "deferrals") > 0, grown("retain", "let_through")) == (True, 0)
    assert (len(bank.on(rig).ids()), gate.metric("drain_failed_total"), gate.metric("queue_dead")) == (1, 0, 0)


def test_a_refresh_waits_for_the_window_unless_somebody_asks_for_it(on_defaults):
    rig, gate = on_defaults
    direct = (bank := Bank(gate.http)).on(rig)
    bank.submit("d", "Alice keeps bees.")
    gate.drain()
    gate.admin("pause", seconds=0.001)
    rig.control(reset=True)
    question = {"name": "bees", "source_query": "Who keeps bees?"}
    own = direct.call("POST", "/mental-models", json=question).raise_for_status().json()["operation_id"]
    wait_for(lambda: direct.operation(own)["next_retry_at"])
    assert rig.calls() == []
    asked = bank.call("POST", "/mental-models", json=question).raise_for_status().json()["operation_id"]
    assert direct.outcome(asked) == "completed"
    rig.end_deferrals()
    assert (direct.outcome(own), direct.operation(own)["retry_count"]) == ("completed", 0)
    direct.settle()


@pytest.mark.parametrize("kind", ["extraction", "consolidation"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_of_the_gate_loses_and_doubles_nothing(on_defaults, kind, how):
    rig, gate = on_defaults
    direct = (bank := Bank(gate.http)).on(rig)
    bank.append("a", "first")
    gate.drain()
    rig.control(delay=1, reset=True)
    for name in "ab":
        bank.append(name, "once")
    gate.admin("flush")
    wait_for(lambda: len(rig.calls(kind)) >= (2 if kind == "extraction" else 1))
    gate.stop(how)
    wait_for(lambda: kind == "consolidation" or all(op["status"] != "processing" for op in direct.operations()))
    gate.configure(drain=DRAIN | {"op_deadline_seconds": 10})  # It bounds a batch's doubt.
    gate.start().drain()
    wait_for(lambda: gate.flush() or is_consolidated(direct))
    assert (direct.text("a"), direct.text("b"), gate.metric("queue_dead")) == ("first\nonce", "once", 0)


def test_a_retag_outside_a_window_takes_nothing_from_a_recall_for_observations(on_defaults):
    rig, gate = on_defaults
    rig.control(delay=0, by_marks=True)
    (bank := Bank(gate.http)).submit("d", "Mark-1 is so.")
    gate.drain()
    gate.admin("pause", seconds=0.001)
    with chatting(gate):
        bank.document("PATCH", "d", json={"tags": ["new"]}).raise_for_status()
        asked = {"query": "Mark-1", "types": ["observation"], "tags": ["new"]}
        found = bank.call("POST", "/memories/recall", json=asked).json()["results"]
    rig.control(by_marks=False)
    bank.call("DELETE")
    assert ["Mark-1" in each["text"] for each in found] == [True]


def test_kills_under_chat_leave_every_turn_once_and_consolidated(tmp_path):
    kills, chance, turns = int(os.environ.get("HSGATE_KILLS", 5)), random.Random(0), {name: [] for name in "abc"}
    with proxied(tmp_path) as (rig, gate):
        gate.configure(windows=ALWAYS, drain=DRAIN | {"quiet_seconds": 0, "op_deadline_seconds": 20})
        rig.control(delay=0.2)
        bank = Bank(gate.http)
        for kill in range(kills):
            gate.stop(signal.SIGKILL)
            gate.start()
            for name in chance.choices("abc", k=4):
                turns[name].append(f"{name} turn {kill} {len(turns[name])}")
                bank.append(name, turns[name][-1])
                with chatting(gate) if chance.random() < 0.3 else nullcontext():
                    time.sleep(chance.uniform(0, 0.5))
        gate.drain(300)
        wait_for(lambda: gate.flush() or is_consolidated(bank), 300)
        assert {name: bank.on(rig).text(name) for name in turns} == {n: "\n".join(each) for n, each in turns.items()}
        assert gate.metric("queue_dead") == 0


def test_a_call_runs_in_the_first_gap_after_many_aborts_beside_a_keep_warm_ping(on_defaults):
    rig, gate = on_defaults
    bank, grown = Bank(gate.http), counting(gate)
    bank.consolidates_by_itself(False)
    rig.control(delay=2, reset=True)
    bank.append("d", "once")
    gate.admin("flush")
    for aborts in range(4):
        wait_for(lambda aborts=aborts: len(rig.calls("extraction")) > aborts)
        with chatting(gate):
            wait_for(lambda aborts=aborts: grown("retain", "aborts") > aborts)
    with client(f"http://127.0.0.1:{gate.model_port}") as pings:
        wait_for(lambda: pings.post("/api/generate", json={"model": "m"}) and bank.on(rig).text("d"))
    assert [call["aborted"] for call in rig.calls("extraction")] == [True] * 4 + [False]


def test_on_the_default_timeout_a_call_is_refused_before_hindsight_gives_up_on_it(on_defaults):
    rig, gate = on_defaults
    bank, grown, failed = Bank(gate.http), counting(gate), gate.metric("drain_failed_total")
    rig.control(delay=600, reset=True)
    bank.append("d", "once")
    gate.admin("flush")
    wait_for(lambda: rig.calls("extraction"))
    with chatting(gate):
        wait_for(lambda: grown("retain", "deferrals") and not gate.admin("status")["running"], 119)
        assert len(rig.calls("extraction")) == 1
        rig.control(delay=0)
    wait_for(lambda: not gate.metric("queue_depth") and is_consolidated(bank), 120)
    assert (bank.on(rig).text("d"), gate.metric("drain_failed_total")) == ("once", failed)


def test_hindsight_stops_without_waiting_for_a_held_call(on_defaults):
    rig, gate = on_defaults
    bank = Bank(gate.http)
    rig.control(delay=600, reset=True)
    bank.append("d", "once")
    gate.admin("flush")
    wait_for(lambda: rig.calls("extraction"))
    with chatting(gate):
        began = time.monotonic()
        rig.stop(signal.SIGTERM)
        assert time.monotonic() - began < 30  # After that it gives up on its operations.
    rig.control(delay=0)
    rig.start()
    gate.drain()
    assert bank.on(rig).text("d") == "once"


@pytest.mark.parametrize("permits", ["1", "2", "32"])
def test_nobody_waits_behind_held_work(permits, tmp_path):
    """The chat goes on throughout, and each request gives up long before a held call would be due."""
    with proxied(tmp_path, env={"HINDSIGHT_API_LLM_MAX_CONCURRENT": permits}) as (rig, gate):
        gate.reload(windows=ALWAYS, urgent=[{"synchronous": True}])
        bank, other = Bank(gate.http), Bank(client(gate.url, timeout=30))
        for each in (bank, other):
            each.consolidates_by_itself(False)
        for ask in (reflect, retain_synchronously, export):
            rig.control(delay=600, reset=True)
            bank.submit(ask.__name__, prose(120_000))
            wait_for(lambda: rig.calls("extraction"), 120)
            with chatting(gate):
                rig.control(delay=0)
                ask(other)
        rig.control(finish=True)


def reflect(bank):
    bank.call("POST", "/reflect", json={"query": "Who keeps bees?"}).raise_for_status()


def retain_synchronously(bank):
    assert bank.retain({"content": "now"}, **{"async": False}).headers["x-hindsight-gate"] == "applied"


def export(bank):
    operation = bank.call("POST", "/transfer/export", json={}).raise_for_status().json()["operation_id"]
    wait_for(lambda: bank.status_of(operation) == "completed", 30)


@pytest.fixture(scope="module")
def with_own_model(tmp_path_factory):
    """The model can be switched off without Hindsight's embeddings. Calls are held for 5 s."""
    folder, env = tmp_path_factory.mktemp("gate"), {"HINDSIGHT_API_LLM_TIMEOUT": "6"}
    with StandIn() as model, proxied(folder, env=env, base_url=model.url) as (_, gate):
        gate.reload(windows=ALWAYS)
        yield model, gate


@pytest.mark.parametrize(("kind", "job"), [("extraction", "retain"), ("consolidation", "consolidation")])
@pytest.mark.parametrize("state", ["off", "loading"])
def test_a_model_that_is_down_costs_no_attempt_and_no_fact(with_own_model, kind, job, state):
    model, gate = with_own_model
    bank, grown = Bank(gate.http), counting(gate)
    model.control(delay=1, reset=True)
    bank.append("d", "once")
    wait_for(lambda: model.calls(kind))
    with chatting(gate):
        model.stop() if state == "off" else model.control(fail_on=" ", fail_status=503, delay=0)
    wait_for(lambda: grown(job, "deferrals"))
    assert [write["attempts"] for write in gate.admin("writes")["items"]] in ([], [0])
    model.start() if state == "off" else model.control(fail_on=None)
    wait_for(lambda: not gate.metric("queue_depth") and is_consolidated(bank), 120)
    assert (bank.text("d"), len(bank.facts("d"))) == ("once", 1)


def test_a_model_that_loops_on_one_note_does_so_once_and_holds_up_no_other(with_own_model):
    model, gate = with_own_model
    bank = Bank(gate.http)
    model.control(delay=0, loops_on="a note that loops", reset=True)
    bank.submit("bad", "a note that loops")
    wait_for(lambda: "event=model_looped" in gate.log)
    bank.submit("good", "Alice keeps bees.")
    wait_for(lambda: bank.facts("good") and gate.metric("drain_failed_total"), 120)
    assert gate.log.count("event=model_looped") == 1
    bank.call("DELETE")


def test_status_notices_a_hindsight_that_is_not_pointed_at_the_proxy(server, tmp_path):
    model = {"base_url": server.model_url, "listen": f"127.0.0.1:{free_port()}"}
    with GateProcess(tmp_path, server.url, model=model) as gate:
        Bank(gate.http).submit("d", "text")
        gate.drain()
        assert gate.admin("status")["verdict"]["code"] == "model_bypassed"
