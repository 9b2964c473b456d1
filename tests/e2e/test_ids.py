"""An operation's id and a document's id mean what they mean to Hindsight."""

import shutil
import uuid

import pytest

from testkit.bank import Bank
from testkit.processes import QUICK, GateProcess, wait_for
from tests.e2e.conftest import each_release, impatient, reports_pending


@each_release
@pytest.mark.parametrize("deleted", ["through the gate", "around it"])
def test_an_id_is_free_again_once_its_bank_is_deleted(server, gate, bank, deleted):
    chosen, direct = str(uuid.uuid4()), bank.on(server)
    for _ in range(2):
        reply = bank.retain({"content": "text", "document_id": "d"}, operation_id=chosen)
        gate.drain()
        assert (reply.headers["x-hindsight-gate"], direct.text("d")) == ("queued", "text")
        (bank if deleted == "through the gate" else direct).call("DELETE").raise_for_status()
        assert bank.status_of(chosen) == "not_found"


@each_release
@pytest.mark.parametrize("mode", ["append", "replace"])
def test_nothing_that_the_gate_gave_up_on_is_left_to_retry(server, gate, bank, mode):
    gate.reload(drain=QUICK)
    direct = bank.on(server)
    server.control(fail_on="POISON")
    bank.submit("d", "POISON", update_mode=mode)
    gate.flush()
    server.control(fail_on=None)
    bank.append("d", "two")
    gate.drain()
    assert {operation["status"] for operation in direct.operations()} == {"completed"}
    assert direct.text("d") == "POISON\ntwo"


@each_release
@impatient
@reports_pending
def test_the_gates_own_ids_can_be_retried_and_deleted(server, gate, bank):
    def ask(method, operation, verb):
        return bank.call(method, f"/operations/{operation}/{verb}").status_code

    server.control(fail_on="POISON")
    retried, deleted = bank.submit("retried", "POISON"), bank.submit("deleted", "POISON")
    assert [ask("POST", retried, "retry"), ask("DELETE", deleted, "delete")] == [409, 409]
    gate.drain()
    server.control(fail_on=None)
    assert [ask("POST", retried, "retry"), ask("DELETE", deleted, "delete")] == [200, 200]
    gate.drain()
    assert [bank.status_of(each) for each in (retried, deleted)] == ["completed", "not_found"]
    assert (bank.on(server).ids(), gate.metric("queue_dead")) == ({"retried"}, 0)
    assert [ask("POST", retried, "retry"), ask("DELETE", retried, "delete"), ask("POST", retried, "retry")] == [
        409,
        200,
        404,
    ]


@each_release
def test_a_batch_with_no_ids_keeps_the_ids_that_were_shown_even_through_a_restore(server, gate, bank, tmp_path):
    bank.retain({"content": "one"}, {"content": "two"}).raise_for_status()
    shown = {name: bank.text(name) for name in bank.ids()}
    gate.cli("backup", tmp_path / "copy.db", check=True)
    gate.drain()
    gate.stop()
    for file in gate.data.glob("queue.db*"):
        file.unlink()
    shutil.copy(tmp_path / "copy.db", gate.data / "queue.db")
    gate.start().drain()
    direct = bank.on(server)
    assert {name: direct.text(name) for name in direct.ids()} == shown
    assert [bank.document("DELETE", name).status_code for name in shown] == [200] * len(shown)
    assert direct.ids() == set()


@each_release
@impatient
def test_good_text_outlives_a_replace_that_the_model_refuses(server, gate, bank):
    server.control(fail_on="POISON")
    operations = [bank.submit("d", text) for text in ("older", "good", "POISON", "more POISON")]
    gate.drain()
    assert bank.on(server).text("d") == "good"
    assert [bank.status_of(each) for each in operations] == ["completed"] * 2 + ["failed"] * 2


@each_release
@pytest.mark.parametrize("written", ["around the gate", "through it"])
def test_a_bank_deleted_while_its_operation_is_parked_is_free_at_once(server, gate, bank, written):
    direct = bank.on(server)
    gate.reload(drain=QUICK | {"op_poll_interval_seconds": 3})
    server.control(fail_on="POISON")
    bank.submit("d", "POISON")
    gate.admin("flush")
    wait_for(lambda: any(operation.get("next_retry_at") for operation in direct.operations()))
    bank.call("DELETE").raise_for_status()
    (bank if written == "through it" else direct).retain({"content": "new", "document_id": "d"}, **{"async": False})
    gate.drain(30)
    assert direct.text("d") == "new"


@each_release
def test_what_someone_writes_over_a_deleted_document_stays(server, gate, bank):
    direct = bank.on(server)
    server.control(delay=1)
    bank.submit("d", "unwanted")
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    bank.document("DELETE", "d").raise_for_status()
    gate.stop()
    server.control(delay=0)
    direct.settle()
    direct.outcome(direct.submit("d", "theirs"))
    gate.start().drain()
    assert direct.text("d") == "theirs"


@each_release
def test_a_deleted_document_is_not_seen_while_it_lands(server, gate, bank):
    gate.reload(drain=QUICK | {"op_poll_interval_seconds": 600})
    direct = bank.on(server)
    server.control(delay=0.5)
    bank.submit("d", "unwanted bees")
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    bank.document("DELETE", "d").raise_for_status()
    wait_for(lambda: direct.text("d"))
    assert [bank.document(method, "d", json={"tags": []}).status_code for method in ("GET", "PATCH")] == [404, 404]
    assert bank.ids() == set()
    assert bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"] == []
    assert (bank.facts("d"), direct.text("d")) == ([], None)


@each_release
def test_a_restore_shows_nothing_twice_and_brings_back_no_deleted_bank(server, gate, bank, tmp_path):
    deleted = Bank(gate.http)
    for each in (bank, deleted):
        each.append("d", "once")
    restored = GateProcess(tmp_path / "restored", server.url)
    restored.data.mkdir(parents=True)
    gate.cli("backup", restored.data / "queue.db")
    gate.drain()
    deleted.on(server).settle()
    deleted.call("DELETE").raise_for_status()
    with restored:
        assert Bank(restored.http, bank.name).text("d") == "once"
        restored.drain()
        banks = [
            each["bank_id"] for each in server.http.get("/v1/default/banks", params={"q": deleted.name}).json()["banks"]
        ]
        assert (deleted.name in banks, bank.on(server).text("d"), restored.metric("queue_dead")) == (False, "once", 2)
        restored.admin("retry", bank=deleted.name)
        restored.drain()
    assert deleted.on(server).text("d") == "once"
