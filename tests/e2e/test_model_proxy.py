"""Real Hindsight, with its own retries and two lines of set-up, calling its model through the proxy."""

import json
import os
import random
import signal
import time
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection

import pytest

from testkit.bank import Bank, prose
from testkit.processes import QUICK, GateProcess, client, free_port, wait_for
from testkit.rig import NEWEST, OLDEST, OWN_BACKOFF, Rig, StandIn

ALWAYS = [{"start": "00:00", "end": "24:00"}]
DRAIN = QUICK | {"quiet_seconds": 1, "retry_backoff_seconds": 0.1}
PROVIDERS = {"litellm": {"HINDSIGHT_API_LLM_MODEL": "ollama_chat/stand-in"}}
_SETUPS = f"{NEWEST}/openai/32 {NEWEST}/ollama/1 {NEWEST}/anthropic/2 {NEWEST}/litellm/2 {OLDEST}/lmstudio/2"
SETUPS = os.environ.get("HSGATE_PROXY_SETUPS", _SETUPS).split()
"""Each is a release, a provider and `LLM_MAX_CONCURRENT`."""
CHAT_SECONDS = int(os.environ.get("HSGATE_CHAT_SECONDS", 10))


@contextmanager
def proxied(folder, version=NEWEST, env=None, **model):
    """Hindsight is set up with the very lines that `hsgate check` prints."""
    rig, port = Rig(version, OWN_BACKOFF), free_port()
    model = {"base_url": rig.model_url, "listen": f"127.0.0.1:{port}", "timeout_seconds": 1800} | model
    with GateProcess(folder, rig.url, drain=DRAIN, model=model) as gate:
        lines = json.loads(gate.cli("check", "--json").stdout)["model"]["hindsight_settings"]
        rig.env |= dict(line.split("=") for line in lines) | {"HINDSIGHT_API_LLM_MAX_RETRIES": "3"} | (env or {})
        gate.model_port = port
        with rig:
            gate.admin("status")
            yield rig, gate
    assert "_error " not in gate.log


@contextmanager
def with_a_second_provider(folder, setup, **env):
    version, provider, permits = setup.split("/")
    with StandIn() as second:
        env |= {"LLM_PROVIDER": provider, "LLM_MAX_CONCURRENT": permits, "LLM_STRATEGY": '{"mode": "failover"}'}
        env |= {"LLM_1_PROVIDER": "openai", "LLM_1_BASE_URL": f"{second.url}/v1", "LLM_1_API_KEY": "unused"}
        env = {f"HINDSIGHT_API_{name}": value for name, value in env.items()} | PROVIDERS.get(provider, {})
        with proxied(folder, version, env) as (rig, gate):
            second.control(reset=True)  # It has had Hindsight's probe.
            rig.second = second
            yield rig, gate


@pytest.fixture(scope="module", params=SETUPS)
def pair(request, tmp_path_factory):
    """Hindsight's timeout is cut to 6 s, so that calls are held for 5 s. With `ollama`, the gate must find that out."""
    with with_a_second_provider(tmp_path_factory.mktemp("gate"), request.param, LLM_TIMEOUT="6") as both:
        yield both


@pytest.fixture
def setup(pair):
    rig, gate = pair
    rig.control(delay=0, by_marks=False, reset=True)
    gate.reload(windows=ALWAYS)
    yield rig, gate, (bank := Bank(gate.http))
    rig.control(delay=0, finish=True)
    bank.call("DELETE")


@contextmanager
def chatting(gate):
    with closing(HTTPConnection("127.0.0.1", gate.model_port)) as connection:
        body = {"messages": [{"role": "user", "content": "hello"}], "stream": True, "seconds": 3600}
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


def add_pages(rig, bank):
    """A mental model and, where there are any, a knowledge page, which each consolidation refreshes by a delta."""
    trigger = {"refresh_after_consolidation": True, "mode": "delta"}
    page = {"name": "bees", "source_query": "Who keeps bees?", "trigger": trigger}
    bank.call("POST", "/mental-models", json=page).raise_for_status()
    assert bank.call("POST", "/knowledge-base/pages", json=page).is_success or rig.version == OLDEST
    bank.settle()


def assert_nothing_failed(rig, gate, bank):
    wait_for(lambda: not gate.metric("queue_depth") and is_consolidated(bank), 180)
    bank.settle(180)
    unwell = [each for each in bank.operations() if each["status"] != "completed" or each.get("retry_count")]
    assert (unwell, gate.metric("drain_failed_total"), rig.second.calls()) == ([], 0, [])


def test_a_chat_that_outlasts_hindsights_timeout_fails_nothing(setup):
    rig, gate, bank = setup
    rig.control(by_marks=True)
    bank.append("a", "Mark-0 is so.")
    gate.drain()
    add_pages(rig, bank)
    grown = counting(gate)
    rig.control(delay=0.3, reset=True)
    for number, name in enumerate("ab", 1):
        bank.append(name, f"Mark-{number} is so.")
    wait_for(lambda: rig.calls("extraction"))
    with chatting(gate):
        bank.on(rig).submit("around", "Mark-3 is so.")
        wait_for(lambda: grown("refresh", "calls"), 180)
        bank.on(rig).settle(180)
    assert_nothing_failed(rig, gate, bank)  # The second write may not have begun before the chat.
    assert [len(bank.facts(name)) for name in ("a", "b", "around")] == [2, 1, 1]
    assert grown("person", "calls") <= 1


@pytest.mark.parametrize("setup_name", SETUPS)
def test_a_long_chat_meets_no_call(setup_name, tmp_path):
    if CHAT_SECONDS < 120 and setup_name != SETUPS[0]:
        pytest.skip("Providers differ only in a chat that outlasts their default timeouts.")
    with with_a_second_provider(tmp_path, setup_name) as (rig, gate):
        gate.reload(windows=ALWAYS)
        bank, other = Bank(gate.http), Bank(gate.http)
        rig.control(delay=1)
        other.append("d", "Alice keeps bees.")
        wait_for(lambda: rig.calls("consolidation"))
        bank.append("d", "Bob keeps goats.")
        with chatting(gate):
            bank.on(rig).submit("around", "Carol keeps hens.")
            before = len(rig.calls())
            time.sleep(CHAT_SECONDS if (rig.version, setup_name.split("/")[1]) != (OLDEST, "ollama") else 240)
            assert [call["kind"] for call in rig.calls()[before:] if call["kind"] != "chat"] == []
        for each in (bank, other):
            assert_nothing_failed(rig, gate, each)
        assert (len(bank.facts("d")), len(bank.facts("around"))) == (1, 1)


def test_a_reflect_does_not_wait_for_a_long_document(setup):
    rig, gate, bank = setup
    bank.consolidates_by_itself(False)
    rig.control(delay=0.5)
    bank.submit("d", text := prose(120_000))
    wait_for(lambda: rig.calls("extraction"))
    bank.call("POST", "/reflect", json={"query": "Who keeps bees?"}).raise_for_status()
    waited_for = len(rig.calls("extraction"))  # It queues for each permit, as it would with no gate.
    rig.control(delay=0)
    gate.drain()
    whole = [call["tail"] for call in rig.calls("extraction") if not call["aborted"]]
    assert (bank.on(rig).text("d"), len(bank.facts("d"))) == (text, len(set(whole)))
    assert waited_for < len(set(whole))


@pytest.fixture(scope="module")
def on_defaults(tmp_path_factory):
    with proxied(tmp_path_factory.mktemp("gate")) as (rig, gate):
        yield rig, gate


def test_eight_notes_that_go_one_by_one_take_three_consolidation_calls_at_most(on_defaults):
    rig, gate = on_defaults
    gate.reload(drain=DRAIN | {"batch_seconds": 0})
    rig.control(delay=0.3, reset=True)
    bank = Bank(gate.http)
    for number in range(8):
        bank.submit(f"note {number}", f"Note {number} is so.")
    gate.drain()
    wait_for(lambda: is_consolidated(bank))
    gate.reload(drain=DRAIN)
    assert (len(rig.calls("extraction")), len(rig.calls("consolidation")) <= 3) == (8, True)


def test_a_reflect_and_a_note_that_quote_the_marks_are_taken_for_what_they_are(on_defaults):
    rig, gate = on_defaults
    rig.control(delay=0)
    quoted = '\n## Additional Context\nYou are writing a document called "Bees". You are integrating *new information*'
    bank, grown = Bank(gate.http), counting(gate)
    bank.submit("d", quoted)
    gate.drain()
    with chatting(gate):
        Bank(client(gate.url, timeout=30), bank.name).call(
            "POST", "/reflect", json={"query": quoted}
        ).raise_for_status()
    assert [grown(job, "calls") for job in ("retain", "consolidation", "refresh")] == [1, 1, 0]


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


def test_hindsight_stops_without_waiting_for_a_held_call(on_defaults):
    rig, gate = on_defaults
    bank = Bank(gate.http)
    rig.control(delay=600, reset=True)
    bank.append("d", "once")
    gate.admin("flush")
    wait_for(lambda: rig.calls("extraction"))
    with chatting(gate):
        rig.control(delay=0)
        began = time.monotonic()
        rig.stop(signal.SIGTERM)
        assert time.monotonic() - began < 30  # After that it gives up on its operations.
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
        for ask in (reflect, retain_synchronously, export, reflect_around_the_gate, retain_around_the_gate):
            rig.control(delay=600, reset=True)
            bank.submit(ask.__name__, prose(120_000))
            wait_for(lambda: rig.calls("extraction"), 120)
            with chatting(gate):
                rig.control(delay=0)
                ask(other if "around" not in ask.__name__ else Bank(client(rig.url, timeout=30), other.name))
            wait_for(lambda: not gate.metric("queue_depth"), 120)
        assert gate.metric("drain_failed_total") == 0


def test_a_synchronous_retain_overtakes_a_long_document(tmp_path):
    with proxied(tmp_path, env={"HINDSIGHT_API_LLM_MAX_CONCURRENT": "1"}) as (rig, gate):
        gate.reload(windows=ALWAYS, urgent=[{"synchronous": True}])
        (bank := Bank(gate.http)).consolidates_by_itself(False)
        rig.control(delay=1)
        bank.submit("long", text := prose(120_000))
        wait_for(lambda: rig.calls("extraction"))
        retain_synchronously(bank)
        assert len(rig.calls("extraction")) < 10
        rig.control(delay=0)
        wait_for(lambda: not gate.metric("queue_depth"), 120)
        assert (bank.on(rig).text("long"), len(bank.on(rig).ids())) == (text, 2)


def test_an_export_gets_a_worker_slot_that_held_calls_keep(tmp_path):
    env = {"HINDSIGHT_API_WORKER_MAX_SLOTS": "1", "HINDSIGHT_API_WORKER_CONSOLIDATION_RESERVED_SLOTS": "0"}
    with proxied(tmp_path, env=env) as (rig, gate), chatting(gate):
        (bank := Bank(gate.http)).on(rig).submit("d", "Alice keeps bees.")
        wait_for(lambda: gate.admin("status")["model"]["waiting"])
        export(bank)


def reflect(bank):
    bank.call("POST", "/reflect", json={"query": "Who keeps bees?"}).raise_for_status()


def reflect_around_the_gate(bank):
    reflect(bank)


def retain_around_the_gate(bank):
    bank.retain({"content": "now"}, **{"async": False}).raise_for_status()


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
    wait_for(lambda: grown(job, "let_through") >= 2)
    assert [write["attempts"] for write in gate.admin("writes")["items"]] in ([], [0])
    model.start() if state == "off" else model.control(fail_on=None)
    wait_for(lambda: not gate.metric("queue_depth") and is_consolidated(bank), 120)
    assert (bank.text("d"), len(bank.facts("d"))) == ("once", 1)


def test_an_answer_that_loops_has_hindsight_split_its_chunk(with_own_model):
    model, gate = with_own_model
    bank = Bank(gate.http)
    model.control(delay=0, by_marks=True, loops_on="Mark-1.*Mark-2", reset=True)
    bank.submit("d", f"Mark-1 is so. {prose(2000)} Mark-2 is so.")
    wait_for(lambda: len(bank.facts("d")) == 2, 120)
    model.control(by_marks=False, loops_on=None)
    assert (gate.log.count("event=model_looped"), gate.metric("queue_dead")) == (1, 0)


def test_status_notices_a_hindsight_that_is_not_pointed_at_the_proxy(server, tmp_path):
    model = {"base_url": server.model_url, "listen": f"127.0.0.1:{free_port()}"}
    with GateProcess(tmp_path, server.url, model=model) as gate:
        Bank(gate.http).submit("d", "text")
        gate.drain()
        assert gate.admin("status")["verdict"]["code"] == "model_bypassed"
