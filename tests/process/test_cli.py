import json

import pytest

from testkit.bank import Bank
from testkit.processes import QUICK
from tests.support.servers import serving

ODD_ID = "odd\x9b2J\nid"


@pytest.fixture
def gate(new_gate):
    return new_gate(
        drain=QUICK | {"max_attempts": 1}, windows=[{"start": "03:00", "end": "03:01", "days": ["sun"]}]
    ).start()


def test_an_operators_five_minutes(gate, rig):
    bank = Bank(gate.http, "b", key="old-key")
    rig.control(keys={"old-key"})
    bank.append("chat", "private words")
    bank.submit(ODD_ID, "POISON")
    rig.control(fail_on="POISON")

    assert "Paused until" in gate.cli("pause", "2h").stdout
    assert "2 writes to 2 documents" in gate.cli("status", "--config", "config.yaml").stdout
    assert gate.cli("resume").stdout == "Resumed.\n"
    assert "--after 1" in gate.cli("list", "--limit", "1").stdout
    assert r"odd\x9b2J\nid" in gate.cli("list", "--after", "1").stdout
    assert "private words" not in gate.cli("show", "b", "chat").stdout
    assert "private words" in gate.cli("show", "b", "chat", "--content").stdout
    exported = gate.cli("export").stdout
    assert ("old-key" in exported, json.loads(exported.splitlines()[0])["path"]) == (
        False,
        "/v1/default/banks/b/memories",
    )

    assert gate.cli("flush", "b", "chat", "--wait").returncode == 0
    assert gate.cli("flush", "--wait").returncode == 4
    assert "Error code: 400" in gate.cli("list", "--set-aside").stdout
    rig.control(fail_on=None, keys={"new-key"})
    assert json.loads(gate.cli("retry", "--new-key", "--json", input="new-key\n").stdout)["changed"] == 1
    gate.flush()
    assert rig.hindsight.text("b", ODD_ID) == "POISON"
    assert json.loads(gate.cli("status", "--json").stdout)["savings"]["writes"] == 2
    assert gate.cli("page").stdout == f"{gate.url}/admin/#token={gate.token}\n"


def test_a_new_key_is_for_one_caller(gate, rig):
    rig.control(keys={"first", "second"})
    Bank(gate.http).call("GET", "/stats")  # Its 401 tells the gate that keys are needed.
    for key in ("first", "second"):
        Bank(gate.http, f"bank-of-{key}", key).submit("d", "text")
    rig.control(keys={"new-key"})
    gate.flush()
    asked = gate.cli("retry", "--new-key", input="new-key\n")
    (caller,) = [line.split()[1] for line in asked.stderr.splitlines() if "bank-of-second" in line]
    assert (asked.returncode, gate.metric("queue_dead")) == (2, 2)
    assert gate.cli("retry", "--new-key", "--caller", caller, input="new-key\n").stdout == "Queued again: 1 write.\n"
    gate.flush()
    assert [rig.hindsight.text(f"bank-of-{key}", "d") for key in ("first", "second")] == [None, "text"]


def test_it_finds_the_gate_despite_a_bad_config_or_a_missing_address(gate):
    (gate.folder / "bad.yaml").write_text("windos: []")
    assert gate.cli("status", "--config", "bad.yaml").returncode == 0
    (gate.data / "address").unlink()
    assert gate.cli("status", "--config", "config.yaml").returncode == 0


def test_drop_asks_first(gate):
    Bank(gate.http, "b").submit("d", "text")
    assert gate.cli("drop").returncode == 2
    declined = gate.cli("drop", "b", "--waiting", input="n\n")
    assert ("Drop 1 write (" in declined.stderr, declined.returncode, gate.metric("queue_depth")) == (True, 1, 1)
    assert (gate.cli("drop", "b", "--waiting", input="y\n").returncode, gate.metric("queue_depth")) == (0, 0)


def test_a_backup_of_a_running_gate_restores(gate, new_gate, rig):
    bank = Bank(gate.http)
    bank.append("d", "once")
    restored = new_gate()
    restored.data.mkdir()
    assert gate.cli("backup", restored.data / "queue.db").stdout == "Copied 1 write.\n"
    assert "File exists" in gate.cli("backup", restored.data / "queue.db").stderr
    restored.start().flush()
    assert bank.on(rig).text("d") == "once"


def test_with_no_gate_running(new_gate):
    gate = new_gate(
        timezone="UTC",
        busy=[{"url": "http://127.0.0.1:1/metrics", "metric": "load"}],
        windows=[{"start": "1:00", "end": "2:00"}],
    )
    assert gate.cli("status").returncode == 3
    checked = gate.cli("check", "--config", "config.yaml")
    assert checked.returncode == 1
    for expected in ("T01:00:00+00:00 to ", "answers, and is version 1.2.0", "ConnectionRefusedError"):
        assert expected in checked.stdout
    gate.configure(timezone="Mars")
    refused = gate.cli("check", "--config", "config.yaml")
    assert (refused.returncode, "timezone: write an IANA" in refused.stderr) == (2, True)


def test_check_fails_on_a_signal_that_cannot_be_read(new_gate):
    with serving(lambda request: request.reply(400, b"{}")) as url:
        checked = new_gate(busy=[{"url": url, "metric": "load"}]).cli("check", "--config", "config.yaml")
    assert (checked.returncode, "Mend the signal load" in checked.stdout) == (1, True)
