"""`hsgate check` and status, on what they find at Hindsight's address."""

import re
import subprocess

from testkit.bank import Bank
from testkit.processes import BIN, ROOT, GateProcess, wait_for
from tests.e2e.conftest import both_releases, program


def last_line(gate):
    return gate.cli("check", "--config", "config.yaml").stdout.splitlines()[-1]


@both_releases
def test_an_address_that_ends_in_v1(server, tmp_path):
    with GateProcess(tmp_path, f"{server.url}/v1") as gate:
        bank = Bank(gate.http)
        bank.append("d", "once")
        gate.admin("flush")
        assert wait_for(lambda: gate.admin("status")["verdict"]["code"] == "not_hindsight")
        assert last_line(gate) == f"Change      Set hindsight_base_url to {server.url}, where Hindsight answers."
        gate.stop()
        gate.configure(hindsight_base_url=server.url)
        gate.start().drain()
        assert bank.on(server).text("d") == "once"
        bank.on(server).settle()


def test_the_address_of_the_model_server(server, tmp_path):
    checked = GateProcess(tmp_path, server.model_url).cli("check", "--config", "config.yaml")
    assert (checked.returncode, "is not Hindsight" in checked.stdout) == (2, True)


def test_it_ends_with_what_to_change(locked_server, tmp_path):
    Bank(locked_server.http, key="right-key").call("PUT", json={}).raise_for_status()
    gate = GateProcess(tmp_path, locked_server.url, drain={"consolidate": True})
    assert "HINDSIGHT_API_KEY" in gate.cli("check", "--config", "config.yaml").stdout
    gate.env["HINDSIGHT_API_KEY"] = "right-key"
    assert "Set HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false" in last_line(gate)
    gate.configure(drain={})
    assert last_line(gate) == "Change      Nothing."


def test_the_readmes_first_commands(server, tmp_path):
    program("curl")
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with GateProcess(tmp_path, server.url) as gate:
        commands = commands.replace(".venv/bin", str(BIN)).replace(":8889", f":{gate.port}")
        said = subprocess.run(["sh", "-ec", commands], env=gate.env, capture_output=True, text=True, check=True).stdout
    for expected in ("config.yaml", "Change  ", '"queued":true', "1 write to 1 document", "Flushed."):
        assert expected in said
    bank = Bank(server.http, "demo")
    assert [bank.text(name) for name in bank.ids()] == ["Alice keeps bees."]
    bank.settle()
