"""Several documents to an operation, and Hindsight's own retries and restarts."""

import signal
import time

import pytest

from testkit.bank import Bank, prose
from testkit.processes import IMPATIENT, QUICK, GateProcess, wait_for
from testkit.rig import NEWEST, OLDEST, OWN_BACKOFF, Rig
from tests.e2e.conftest import each_release, impatient


@pytest.fixture(scope="module", params=[NEWEST, OLDEST])
def own_server(request):
    """With Hindsight's own retries. These tests restart it."""
    with Rig(request.param, OWN_BACKOFF) as rig:
        yield rig


@pytest.fixture
def warm(own_server, tmp_path):
    """A gate that has timed one operation, and a bank behind it."""
    own_server.control(delay=0, fail_on=None)
    with GateProcess(tmp_path, own_server.url, drain=QUICK | {"retry_backoff_seconds": 0.1, "max_attempts": 2}) as gate:
        (bank := Bank(gate.http)).append("a", "first")
        gate.drain()
        yield gate, bank
    assert "_error " not in gate.log


def shown(bank, name):
    document = bank.document("GET", name).json()
    facts = sorted((fact["text"], fact["tags"], fact["context"], fact["mentioned_at"]) for fact in bank.facts(name))
    return [document[key] for key in ("original_text", "tags", "document_metadata", "retain_params")], facts


@each_release
def test_a_batch_stores_what_one_retain_each_stores(server, gate, bank):
    direct = Bank(server.http)
    for round_ in range(2):
        for number in range(6):
            item = {"tags": [f"t{number}"], "context": f"c{number}", "metadata": {"round": str(round_)}}
            item |= {"timestamp": f"2024-0{round_ + 1}-1{number}T10:00:00Z"}
            item |= {"update_mode": "append" if number % 2 else "replace"}
            text = "nothing to say" if number == 4 else f"Note {number} of round {round_}."
            bank.submit(f"d{number}", text, **item)
            direct.outcome(direct.submit(f"d{number}", text, **item))
        gate.drain()
    assert [shown(bank, f"d{number}") for number in range(6)] == [shown(direct, f"d{number}") for number in range(6)]
    assert gate.metric("submitted_total") == 3
    assert {each["document"] for each in gate.admin("status")["no_facts"]["latest"]} == {"d4"}


def test_a_bad_write_in_a_batch_holds_up_no_other_and_doubles_none(own_server, warm):
    gate, bank = warm
    own_server.control(fail_on="POISON", delay=0.5)
    names = "abcdefghijkl"  # Hindsight 1.2 starts the last four only after the failure.
    for name in names:
        bank.append(name, "POISON" if name == "b" else "once")
    gate.drain(55)  # Hindsight would first retry after 60 s.
    assert [bank.on(own_server).text(name) for name in names] == ["first\nonce", None, *["once"] * 10]
    assert [(w["document"], w["attempts"]) for w in gate.admin("writes?set_aside=true")["items"]] == [("b", 2)]
    assert not [each for each in bank.operations() if each["status"] == "failed"]


def test_no_model_call_follows_a_pause(own_server, warm):
    gate, bank = warm
    own_server.control(fail_on="POISON", delay=1, reset=True)
    bank.append("d", "POISON")
    gate.admin("flush")
    wait_for(own_server.calls)
    gate.admin("pause")
    wait_for(lambda: gate.metric("drain_failed_total"))
    assert len(own_server.calls()) == 1
    assert [each["status"] for each in bank.operations() if each["status"] != "completed"] == []


@each_release
@impatient
def test_hindsights_retries_of_a_batch_double_nothing(server, gate, bank):
    bank.append("a", "first")
    gate.drain()
    server.control(fail_on="POISON", delay=0.3, reset=True)
    for name, text in (("a", "once"), ("b", "POISON")):
        bank.append(name, text)
    gate.admin("flush")
    wait_for(lambda: gate.metric("submitted_total") == 2)
    gate.stop(signal.SIGKILL)
    bank.on(server).settle()
    gate.start()
    assert bank.text("a") == "first\nonce"
    gate.drain()
    assert bank.on(server).text("a") == "first\nonce"


@pytest.mark.parametrize("call", ["extraction", "consolidation"])
def test_work_that_a_restart_orphans_holds_up_no_other_and_can_be_released(own_server, warm, call):
    gate, bank = warm
    own_server.control(delay=3, reset=True)
    bank.append("a", "once")
    gate.admin("flush")
    wait_for(lambda: own_server.calls(call))
    time.sleep(1.5)  # A process's start is known only to the second.
    own_server.stop()
    own_server.control(delay=0)
    own_server.start(HINDSIGHT_API_WORKER_ID=f"worker-of-{bank.name}")
    bank.append("other", "goes on")
    wait_for(lambda: gate.flush() or bank.on(own_server).text("other"))
    assert (
        f"has not finished the {'retain' if call == 'extraction' else call} of {bank.name}" in gate.cli("status").stdout
    )

    released = gate.cli("release", "--workers-restarted")
    if own_server.version == OLDEST:
        assert (released.returncode, "cannot cancel running work" in released.stdout) == (4, True)
        return
    assert released.returncode == 0, released
    gate.drain()
    bank.on(own_server).settle()
    assert (bank.on(own_server).text("a"), gate.admin("status")["stuck"]) == ("first\nonce", [])


def test_work_that_a_restart_has_resumed_is_not_released(tmp_path):
    with Rig(NEWEST, {"HINDSIGHT_API_WORKER_ID": "fixed"}) as rig, GateProcess(tmp_path, rig.url) as gate:
        direct = (bank := Bank(gate.http)).on(rig)
        rig.control(delay=600)
        bank.append("d", "once")
        gate.admin("flush")
        wait_for(lambda: rig.calls("extraction"))
        time.sleep(1.5)  # A process's start is known only to the second.
        rig.stop()
        rig.start()
        wait_for(lambda: len(rig.calls("extraction")) == 2)
        (running,) = [each["id"] for each in direct.operations() if each["status"] == "processing"]
        direct.call("DELETE", f"/operations/{running}").raise_for_status()
        gate.admin("flush")
        wait_for(lambda: time.sleep(1) or gate.admin("status")["stuck"], 180)
        released = gate.cli("release", "--workers-restarted")
        assert (released.returncode, "may still be storing it" in released.stdout) == (4, True)


def test_an_old_write_never_lands_on_a_newer_one_where_the_worker_is_separate(tmp_path):
    def running(document, text):
        rig.control(reset=True)
        bank.submit(document, text)
        gate.admin("flush")
        wait_for(lambda: rig.calls("extraction"))
        rig.control(delay=0)

    no_worker, drain = {"HINDSIGHT_API_WORKER_ENABLED": "false"}, QUICK | {"op_deadline_seconds": 2}
    with Rig(NEWEST, no_worker) as rig, GateProcess(tmp_path, rig.url, drain=drain) as gate:
        direct = (bank := Bank(gate.http)).on(rig)
        with rig.worker("first"):
            rig.control(delay=600)
            running("d", "OLD")
            rig.stop()
            rig.start()
            bank.submit("d", "NEW")
            wait_for(lambda: gate.admin("status")["stuck"])
            assert (gate.cli("release").returncode, direct.text("d")) == (4, None)
            rig.control(finish=True)
            gate.drain()
            assert direct.text("d") == "NEW"

            rig.control(delay=600)
            running("e", "once")
        with rig.worker("second"):
            wait_for(lambda: gate.admin("status")["stuck"])
            gate.cli("release", "--workers-restarted", check=True)
            gate.drain()
            assert (direct.text("d"), direct.text("e")) == ("NEW", "once")


def test_a_few_bad_documents_do_not_pass_for_an_outage(server, gate, bank):
    server.control(fail_on="POISON", fail_status=500)
    for number in range(12):
        bank.submit(f"d{number}", "good" if number % 3 == 2 else "POISON")
    gate.reload(drain=IMPATIENT | {"batch_seconds": 0})
    gate.flush()
    assert bank.on(server).ids() == {"d2", "d5", "d8", "d11"}
    gate.drain()
    assert (gate.metric("queue_dead"), "event=outage" in gate.log) == (8, False)


@pytest.mark.parametrize("version", [NEWEST, OLDEST])
def test_with_a_providers_batch_api_every_document_gets_its_own_facts(tmp_path, version):
    env = {"HINDSIGHT_API_RETAIN_BATCH_ENABLED": "true", "HINDSIGHT_API_RETAIN_BATCH_POLL_INTERVAL_SECONDS": "1"}
    with Rig(version, env) as rig, GateProcess(tmp_path, rig.url, drain=QUICK) as gate:
        direct = (bank := Bank(gate.http)).on(rig)
        bank.consolidates_by_itself(False)
        notes = [f"note-{number}." for number in range(24)]
        bank.retain({"content": notes[0]}, {"content": notes[1]}).raise_for_status()
        for note in notes[2:]:
            bank.submit(note, note)
        shared_id = [{"content": text, "document_id": "d"} for text in ("one", "two")]
        assert [each.retain(*shared_id, **{"async": False}).status_code for each in (direct, bank)] == [400, 400]
        gate.drain()
        facts = {direct.text(name): [fact["text"].split()[-1] for fact in direct.facts(name)] for name in direct.ids()}
        assert facts == {note: [note] for note in notes}


def test_a_bank_is_consolidated_where_its_settings_cannot_be_read(tmp_path):
    off = {"HINDSIGHT_API_ENABLE_BANK_CONFIG_API": "false", "HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION": "false"}
    with Rig(OLDEST, off) as rig, GateProcess(tmp_path, rig.url, drain=QUICK | {"consolidate": True}) as gate:
        (bank := Bank(gate.http)).submit("d", "text")
        gate.flush()
        assert len(rig.calls("consolidation")) == 1
        bank.document("DELETE", "d").raise_for_status()
        wait_for(lambda: gate.metric("consolidations_owed") == 1)


@each_release
@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_document_of_a_failed_batch_gets_every_fact_that_it_would_have_had_alone(server, gate, bank, mode):
    text, direct = f"{prose(9000, 1)}\nLATE\n{prose(1500, 2)}", Bank(server.http)
    for each in (bank, direct):
        each.configure(retain_chunk_batch_size=2)
    direct.outcome(direct.submit("long", text, update_mode=mode))
    gate.reload(drain=QUICK | {"op_deadline_seconds": 8})  # It bounds the wait for the rest of a failed batch.
    bank.submit("lesson", "text")
    gate.drain()

    server.control(fail_on="LATE", fail_delay=3)  # So that the earlier chunks are stored by then.
    bank.submit("long", text, update_mode=mode)
    bank.submit("note", "Alice keeps bees.")
    gate.admin("flush")
    wait_for(lambda: bank.on(server).text("long") and gate.metric("submitted_total") == 2)
    wait_for(lambda: not [each for each in bank.operations() if each["status"] in ("pending", "processing")])
    assert 0 < len(bank.facts("long")) < len(direct.facts("long"))
    server.control(fail_on=None, fail_delay=0)
    gate.drain()
    assert sorted(fact["text"] for fact in bank.facts("long")) == sorted(fact["text"] for fact in direct.facts("long"))
    assert (bank.on(server).text("long"), len(bank.facts("note")), gate.metric("queue_dead")) == (text, 1, 0)
