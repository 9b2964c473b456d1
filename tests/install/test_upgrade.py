"""`make upgrade`: each released gate queues writes, and this one takes over its folder and its config."""

import re
import sqlite3
from contextlib import ExitStack, closing

import pytest
import yaml

from testkit.bank import Bank
from testkit.processes import ROOT, client, free_port, wait_for
from testkit.rig import Rig
from tests.install.debian import run
from tests.install.releases import COMMITS, released_gate

TEXTS = {"chat": "first\nsecond\nthird", "note": "new"}


def released(queue_format, path):
    return run("git", "show", f"{COMMITS[queue_format]}:{path}", cwd=ROOT)


def shipped_config(queue_format):
    """That release's `config.yaml`, without the addresses and the zone, which are the test's own."""
    settings = yaml.safe_load(released(queue_format, "config.yaml"))
    return {key: value for key, value in settings.items() if key not in ("listen", "hindsight_base_url", "timezone")}


def queue_and_upgrade(gate, queue_format):
    """Deliver one write with the released gate and queue others. Then start this gate, and add one more."""
    bank = Bank(gate.http)
    bank.append("chat", "first")
    gate.admin("flush")
    wait_for(lambda: not gate.metric("queue_depth") and not gate.admin("status")["flushing"])
    queued = [bank.append("chat", "second"), bank.submit("note", "old"), bank.submit("note", "new")]
    assert gate.metric("queue_depth") == 2
    gate.stop()
    with closing(sqlite3.connect(gate.data / "queue.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (queue_format,)
    del gate.env["PYTHONPATH"]
    gate.start()
    bank.append("chat", "third")
    return bank, queued


def assert_delivered(gate, hindsight, bank, queued):
    assert {name: bank.text(name) for name in TEXTS} == TEXTS
    assert gate.cli("flush", "--wait").stdout == "Flushed.\n"
    assert {name: bank.on(hindsight).text(name) for name in TEXTS} == TEXTS
    assert [bank.status_of(each) for each in queued] == ["completed"] * len(queued)
    assert gate.admin("status")["problems"] == []


@pytest.mark.parametrize("queue_format", [1, 2])
def test_a_queue_and_a_config_of_an_early_release(tmp_path, queue_format):
    settings = shipped_config(queue_format)
    with Rig() as hindsight, released_gate(queue_format, tmp_path, hindsight.url, **settings) as gate:
        assert_delivered(gate, hindsight, *queue_and_upgrade(gate, queue_format))


def test_all_that_the_docs_of_0_3_0_set_up(tmp_path):
    """Its config with the model proxy, and its ten lines on a Hindsight that is not restarted."""
    hindsight, proxy = Rig(), f"127.0.0.1:{free_port()}"
    page = released(5, "docs/model-proxy.md").replace("127.0.0.1:8890", proxy)
    page = page.replace("http://127.0.0.1:8080", hindsight.model_url)
    recipe, lines = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("yaml", "sh"))
    hindsight.env |= dict(line.split("=") for line in lines.split()) | {"HINDSIGHT_API_LLM_STRICT_SCHEMA": "true"}
    settings = shipped_config(5) | yaml.safe_load(recipe)
    with ExitStack() as stack:
        gate = stack.enter_context(released_gate(5, tmp_path, hindsight.url, **settings))
        stack.enter_context(hindsight)
        bank, queued = queue_and_upgrade(gate, 5)
        assert_delivered(gate, hindsight, bank, queued)
        page = {"name": "notes", "source_query": "What is new?"}
        bank.call("POST", "/mental-models", json=page).raise_for_status()
        bank.settle()
        bank.call("POST", "/reflect", json={"query": "What is new?"}).raise_for_status()
        client(f"http://{proxy}").post("/v1/chat/completions", json={"messages": [{"content": "Hello"}]})

        jobs = gate.admin("status")["model"]["jobs"]
        assert [job for job in ("retain", "consolidation", "refresh") if not jobs[job]["calls"]] == []
        checked = gate.cli("check", "--prove")
        assert (checked.returncode, checked.stdout.splitlines()[-1].split()[0]) == (0, "Done"), checked.stdout
