"""A Hindsight that needs a key: while it is down, and when the key changes."""

import httpx
import pytest

from testkit.bank import Bank
from testkit.processes import QUICK, GateProcess, wait_for
from testkit.rig import NEWEST, WITH_KEY, WITH_TENANTS, Rig
from tests.support.bodies import ID


def test_only_a_key_that_hindsight_has_accepted_is_acknowledged(locked_server, tmp_path):
    with GateProcess(tmp_path, locked_server.url, drain=QUICK | {"consolidate": True}) as gate:
        bank = Bank(gate.http, key="Bearer right-key")
        stranger = Bank(gate.http, bank.name, "wrong")
        assert stranger.retain({"content": "text"}).status_code == 401
        bank.append("d", "one")
        Bank(gate.http, bank.name, "right-key").append("d", "two")
        assert [stranger.document(method, "d").status_code for method in ("GET", "DELETE")] == [401, 401]

        locked_server.stop()
        gate.stop()
        gate.start()
        refused = [Bank(gate.http, bank.name, key).retain({"content": "x"}).status_code for key in ("wrong", None)]
        assert refused == [503, 503]
        bank.append("e", "sent in an outage")
        assert [gate.http.post(f"/admin/{verb}").status_code for verb in ("flush", "pause", "resume")] == [401] * 3
        assert gate.http.get("/version").json()["api_version"] == locked_server.version
        assert bank.document("GET", "d").status_code == 502
        assert bank.retain({"content": "built on a failed read", "document_id": "d"}).status_code == 503
        with pytest.raises(httpx.HTTPStatusError, match="502"):
            bank.document("DELETE", "d").raise_for_status()
        locked_server.start()
        gate.drain()
        assert (bank.text("d"), gate.metric("submitted_total"), gate.metric("queue_dead")) == ("one\ntwo", 2, 0)
        assert bank.text("e") == "sent in an outage"
    assert b"right-key" not in b"".join(path.read_bytes() for path in gate.data.iterdir()) + gate.log.encode()


def test_a_revoked_key_is_refused_and_a_new_one_is_for_one_caller(tmp_path):
    def change_key(key):
        rig.stop()
        rig.start(HINDSIGHT_API_TENANT_API_KEY=key)

    def retain(bank):
        return bank.retain({"content": "text", "document_id": "d"}).status_code

    with Rig(NEWEST, WITH_KEY) as rig, GateProcess(tmp_path, rig.url) as gate:
        first, second = Bank(gate.http, "first", "right-key"), Bank(gate.http, "second", "second-key")
        assert retain(first) == 200
        change_key("second-key")
        wait_for(lambda: retain(first) == 401, 60)

        assert retain(second) == 200
        change_key("third-key")
        assert (second.call("GET", "/tags").status_code, retain(second)) == (401, 401)

        gate.flush()
        asked = gate.cli("retry", "--new-key", input="third-key\n")
        (caller,) = [line.split()[1] for line in asked.stderr.splitlines() if "second" in line]
        assert asked.returncode == 2
        gate.cli("retry", "--new-key", "--caller", caller, input="third-key\n", check=True)
        gate.drain()
        assert [Bank(rig.http, name, "third-key").text("d") for name in ("first", "second")] == [None, "text"]


def test_order_deletes_and_ids_outlive_a_key_and_no_other_tenant_touches_them(tmp_path):
    def keys(mine):
        return {"HINDSIGHT_API_TENANT_KEYS": f"{mine}=public neighbour=neighbour"}

    replayed = {"content": "once", "document_id": "replayed", "update_mode": "append"}
    with Rig(NEWEST, WITH_TENANTS | keys("old")) as rig, GateProcess(tmp_path, rig.url) as gate:
        old, new, neighbour = (Bank(gate.http, "b", key) for key in ("old", "new", "neighbour"))
        old.append("appended", "one")
        old.submit("replaced", "one")
        old.submit("deleted", "one")
        old.retain(replayed, operation_id=ID).raise_for_status()
        Bank(gate.http, "gone", "old").submit("d", "one")
        rig.stop()
        rig.start(**keys("new"))

        for name in ("appended", "replaced"):
            new.append(name, "two")
            neighbour.submit(name, "theirs")
        assert new.retain(replayed, operation_id=ID).headers["x-hindsight-gate"] == "replay"
        new.document("DELETE", "deleted").raise_for_status()
        Bank(gate.http, "gone", "new").call("DELETE").raise_for_status()
        neighbour.submit("replayed", "theirs")
        gate.flush()
        assert (neighbour.text("replayed"), neighbour.call("DELETE").status_code) == ("theirs", 200)
        assert new.document("GET", "appended").status_code == 503
        assert new.call("GET", "/documents").headers["x-hindsight-gate-omitted"] == "other-key"

        gate.cli("retry", "--new-key", input="new\n", check=True)
        gate.drain()
        direct = new.on(rig)
        stored = {name: direct.text(name) for name in direct.ids()}
        assert stored == {"appended": "one\ntwo", "replaced": "one\ntwo", "replayed": "once"}
        assert Bank(rig.http, "gone", "new").call("GET", "/config").status_code == 404
