"""`hsgate check` and status, on what they find at Hindsight's address."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

from testkit.bank import Bank
from testkit.processes import BIN, ROOT, GateProcess, free_port, wait_for
from testkit.rig import Rig
from tests.e2e.conftest import each_release, program
from tests.support.servers import serving

CHECK = ("check", "--config", "config.yaml")


def changes(gate):
    return json.loads(gate.cli(*CHECK, "--json").stdout)["changes"]


@each_release
def test_an_address_that_ends_in_v1(server, tmp_path):
    with GateProcess(tmp_path, f"{server.url}/v1") as gate:
        bank = Bank(gate.http)
        bank.append("d", "once")
        gate.admin("flush")
        assert wait_for(lambda: gate.admin("status")["verdict"]["code"] == "not_hindsight")
        assert changes(gate) == [f"Set hindsight_base_url to {server.url}, where Hindsight answers."]
        gate.stop()
        gate.configure(hindsight_base_url=server.url)
        gate.start().drain()
        assert bank.on(server).text("d") == "once"
        bank.on(server).settle()


def test_the_address_of_the_model_server(server, tmp_path):
    checked = GateProcess(tmp_path, server.model_url).cli(*CHECK)
    assert (checked.returncode, "is not Hindsight" in checked.stdout) == (2, True)


def test_it_ends_with_what_to_change(locked_server, tmp_path):
    Bank(locked_server.http, key="right-key").call("PUT", json={}).raise_for_status()
    gate = GateProcess(tmp_path, locked_server.url, drain={"consolidate": True})
    assert "HINDSIGHT_API_KEY" in gate.cli(*CHECK).stdout
    gate.env["HINDSIGHT_API_KEY"] = "right-key"
    assert "Set HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false" in changes(gate)[0]
    gate.configure(drain={})
    assert changes(gate) == ["Start the gate."]


def test_it_names_a_missing_worker_and_a_lost_database(tmp_path):
    with Rig(env={"HINDSIGHT_API_WORKER_ENABLED": "false"}) as rig:
        gate = GateProcess(tmp_path, rig.url)
        assert "set HINDSIGHT_API_WORKER_ENABLED=true" in changes(gate)[0]
        rig.stop_database()
        said = gate.cli(*CHECK).stdout
        assert ("Check Hindsight's database" in said, "hindsight_base_url" in said) == (True, False)


def test_it_names_metrics_that_a_proxy_hides(server, tmp_path):
    def proxy(request):
        request.reply(404, b"") if request.path == "/metrics" else request.relay(server)

    with serving(proxy) as url:
        assert "Let the gate reach Hindsight's /metrics" in GateProcess(tmp_path, url).cli(*CHECK).stdout


def test_a_test_call_that_gets_no_answer_proves_nothing(server, tmp_path):
    def proxy(request):
        if request.path.endswith("/dry-run-extract"):
            request.close_connection = True
        else:
            request.relay(server)

    model = {"base_url": server.model_url, "listen": f"127.0.0.1:{free_port()}"}
    with serving(proxy) as url, GateProcess(tmp_path, url, model=model) as gate:
        report = json.loads(gate.cli("check", "--prove", "--json").stdout)
    assert (report["links"][2]["state"], report["done"]) == ("not_seen", False)
    assert ("Its outcome is unknown" in report["links"][-1]["text"], report["passed"]) == (True, False)


def test_it_fails_on_a_queue_that_the_gate_would_refuse(server, tmp_path):
    gate = GateProcess(tmp_path, server.url)
    gate.data.mkdir()
    with closing(sqlite3.connect(gate.data / "queue.db")) as db:
        db.execute("CREATE TABLE pending (document_id)")
    done = gate.cli(*CHECK)
    assert (done.returncode, "If it is hindsight-gate's, first flush that gate" in done.stdout) == (1, True)


def test_the_readmes_first_commands(server, tmp_path):
    program("curl")
    commands = re.search(r"```sh\n(bank=.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with GateProcess(tmp_path, server.url) as gate:
        commands = commands.replace("hsgate ", f"{BIN}/hsgate ").replace(":8889", f":{gate.port}")
        said = subprocess.run(["sh", "-ec", commands], env=gate.env, capture_output=True, text=True, check=True).stdout
    for expected in ('"queued":true', "1 write to 1 document", "Flushed."):
        assert expected in said
    bank = Bank(server.http, "demo")
    assert [bank.text(name) for name in bank.ids()] == ["Alice keeps bees."]
    bank.settle()
