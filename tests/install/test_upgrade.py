"""`make upgrade`: each released gate queues writes, and this one takes over its folder and its config."""

import re
import signal
import sqlite3
from contextlib import ExitStack, closing

import pytest
import yaml

from testkit.bank import Bank
from testkit.processes import ROOT, client, free_port, wait_for
from testkit.rig import Rig
from tests.install.debian import run
from tests.install.releases import COMMITS, released_gate

TURNS = [f"Mark-{number} is so." for number in range(4)]
TEXTS = {"chat": "\n".join(TURNS), "note": "Mark-4 is new."}


def released(queue_format, path):
    return run("git", "show", f"{COMMITS[queue_format]}:{path}", cwd=ROOT)


def shipped_config(queue_format):
    """That release's `config.yaml`, without the addresses and the zone, which are the test's own."""
    settings = yaml.safe_load(released(queue_format, "config.yaml")) or {}
    return {key: value for key, value in settings.items() if key not in ("listen", "hindsight_base_url", "timezone")}


def queue_and_upgrade(gate, hindsight, queue_format, stop_signal):
    """The released gate delivers a write, has one in flight and others queued, and is stopped. This gate adds one."""
    bank = Bank(gate.http)
    hindsight.control(by_marks=True)
    bank.append("chat", TURNS[0])
    gate.admin("flush")
    wait_for(lambda: not gate.metric("queue_depth") and not gate.admin("status")["flushing"])
    bank.on(hindsight).settle()
    hindsight.control(reset=True, delay=600)
    queued = [bank.append("chat", TURNS[1])]
    gate.admin("flush")
    wait_for(lambda: hindsight.calls("extraction"))
    queued += [bank.append("chat", TURNS[2]), bank.submit("note", "Mark-9 is old."), bank.submit("note", TEXTS["note"])]
    assert gate.metric("queue_depth") == 3, "the second note did not replace the first"
    gate.stop(stop_signal)
    with closing(sqlite3.connect(f"file:{gate.data}/queue.db?mode=ro", uri=True)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (queue_format,)
    del gate.env["PYTHONPATH"]
    gate.start()
    bank.append("chat", TURNS[3])
    assert (bank.on(hindsight).text("chat"), bank.status_of(queued[0])) == (TURNS[0], "pending")
    hindsight.control(delay=0, finish=True)
    return bank, queued


def assert_delivered(gate, hindsight, bank, queued):
    assert {name: bank.text(name) for name in TEXTS} == TEXTS
    assert gate.cli("flush", "--wait").stdout == "Flushed.\n"
    assert {name: bank.on(hindsight).text(name) for name in TEXTS} == TEXTS
    facts = [fact for name in TEXTS for fact in bank.on(hindsight).facts(name) if fact["fact_type"] == "world"]
    assert sorted(fact["text"].split()[0] for fact in facts) == [f"Mark-{number}" for number in range(5)]
    assert [bank.status_of(each) for each in queued] == ["completed"] * len(queued)
    assert gate.admin("status")["problems"] == []


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize("queue_format", COMMITS)
def test_a_queue_with_work_in_flight_and_the_shipped_config(tmp_path, queue_format, stop_signal):
    settings = shipped_config(queue_format)
    with Rig() as hindsight, released_gate(queue_format, tmp_path, hindsight.url, **settings) as gate:
        assert_delivered(gate, hindsight, *queue_and_upgrade(gate, hindsight, queue_format, stop_signal))


@pytest.mark.parametrize(
    ("queue_format", "page_with_config", "advice"), [(5, "model-proxy", "^Done"), (8, "scheduling", "LLM_TIMEOUT=1800")]
)
def test_the_model_proxy_as_a_releases_docs_set_it_up(tmp_path, queue_format, page_with_config, advice):
    """Hindsight has the lines that those docs give, and is not restarted."""
    hindsight, proxy = Rig(), f"127.0.0.1:{free_port()}"

    def first_block(page, kind):
        text = released(queue_format, f"docs/{page}.md").replace("127.0.0.1:8890", proxy)
        text = text.replace("http://127.0.0.1:8080", hindsight.model_url)
        return re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1]

    recipe, lines = first_block(page_with_config, "yaml"), first_block("model-proxy", "sh")
    hindsight.env |= dict(line.split("=") for line in lines.split()) | {"HINDSIGHT_API_LLM_STRICT_SCHEMA": "true"}
    settings = shipped_config(queue_format) | yaml.safe_load(recipe)
    settings["model"]["listen"] = proxy
    with ExitStack() as stack:
        gate = stack.enter_context(released_gate(queue_format, tmp_path, hindsight.url, **settings))
        stack.enter_context(hindsight)
        bank, queued = queue_and_upgrade(gate, hindsight, queue_format, signal.SIGKILL)
        assert_delivered(gate, hindsight, bank, queued)
        page = {"name": "notes", "source_query": "What is new?"}
        bank.call("POST", "/mental-models", json=page).raise_for_status()
        bank.settle()
        bank.call("POST", "/reflect", json={"query": "What is new?"}).raise_for_status()
        client(f"http://{proxy}").post("/v1/chat/completions", json={"messages": [{"content": "Hello"}]})

        jobs = gate.admin("status")["model"]["jobs"]
        assert [job for job in ("retain", "consolidation", "refresh") if not jobs[job]["calls"]] == []
        checked = gate.cli("check", "--prove")
        assert (checked.returncode, bool(re.search(advice, checked.stdout.splitlines()[-1]))) == (0, True), checked
