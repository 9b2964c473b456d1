"""Nothing lost and nothing twice, against real Hindsight."""

import itertools
import json
import os
import random
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from hsgate.queue.versions import SPARE_BYTES
from testkit.bank import Bank, append_conversations, prose
from testkit.mcp import Mcp
from testkit.processes import QUICK, GateProcess, wait_for
from testkit.rig import OLDEST
from tests.e2e.conftest import each_release, impatient
from tests.support.disks import fill
from tests.support.harness import ALWAYS
from tests.support.servers import serving


def running_retain(bank):
    def find():
        operations = bank.operations()
        started = any(op["task_type"] == "retain" and op["status"] == "processing" for op in operations)
        return started and next(op["id"] for op in operations if op["task_type"] == "batch_retain")

    return wait_for(find)


@impatient
def test_kills_and_a_restart_of_hindsight_leave_every_turn_once_and_in_order(server, gate, bank):
    kills, chance, done = int(os.environ.get("HSGATE_KILLS", 10)), random.Random(0), threading.Event()
    gate.configure(windows=ALWAYS)
    server.control(delay=0.05)

    def chat(name):
        turns = []
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            item = {"content": f"{name} turn {number}", "document_id": name, "update_mode": "append"}
            chosen = str(uuid.uuid4())
            wait_for(lambda item=item, chosen=chosen: bank.retain(item, operation_id=chosen).is_success, 120)
            turns.append(item["content"])
            time.sleep(0.1)
        return "\n".join(turns)

    with ThreadPoolExecutor() as threads:
        chats = {name: threads.submit(chat, name) for name in ("a", "b", "c")}
        try:
            for kill in range(kills):
                gate.stop(signal.SIGKILL)
                gate.start()
                time.sleep(chance.uniform(0.05, 1))
                if kill == kills // 2:
                    server.stop(signal.SIGKILL)
                    server.start()
        finally:
            done.set()
    gate.drain(300)
    assert {name: bank.on(server).text(name) for name in chats} == {name: chat.result() for name, chat in chats.items()}
    print(f"{kills} kills, {sum(chat.result().count('turn') for chat in chats.values())} turns")


def losing_the_first_reply(server, lost):
    def lossy(request):
        reply = request.for_server(server)()
        has_items = request.path.endswith("/memories") and json.loads(reply.request.content)["items"]
        if has_items and not lost:  # The gate also probes with an empty retain.
            lost.append(reply)
            request.close_connection = True
        else:
            request.reply(reply.status_code, reply.content)

    return serving(lossy)


@each_release
def test_a_lost_reply_leaves_one_copy(server, tmp_path):
    lost = []
    with losing_the_first_reply(server, lost) as url, GateProcess(tmp_path, url) as gate:
        bank = Bank(gate.http)
        bank.append("d", "once")
        gate.drain()
    assert (len(lost), bank.on(server).text("d")) == (1, "once")


def holding_the_first_submit(server, late, paths=None):
    def slow(request):
        paths is None or paths.append(request.path)
        if request.path.endswith("/memories") and not late:
            late.append(request.for_server(server))
            request.close_connection = True
        else:
            request.relay(server)

    return serving(slow)


def test_a_submit_that_arrives_late_does_not_undo_a_banks_delete(server, tmp_path):
    late = []
    with holding_the_first_submit(server, late) as url, GateProcess(tmp_path, url) as gate:
        (bank := Bank(gate.http)).append("d", "once")
        gate.drain()
        with ThreadPoolExecutor() as threads:
            deleted = threads.submit(bank.call, "DELETE")
            wait_for(lambda: deleted.done() or "event=delete_waiting" in gate.log)
            late[0]().raise_for_status()
        deleted.result().raise_for_status()
    bank.on(server).settle()
    assert bank.on(server).text("d") is None


def test_a_submit_that_arrives_after_its_resend_has_failed_leaves_one_copy(server, tmp_path):
    late, paths = [], []

    def has_failed():
        return any(each["status"] in ("failed", "cancelled") for each in direct.operations())

    with holding_the_first_submit(server, late, paths) as url, GateProcess(tmp_path, url) as gate:
        direct = (bank := Bank(gate.http)).on(server)
        server.control(fail_on="once")
        bank.append("d", "once")
        gate.admin("flush")
        wait_for(has_failed)
        paths.clear()
        wait_for(lambda: sum("/operations/" in path for path in paths) > 8)  # The gate has seen it, several times.
        server.control(fail_on=None)
        late[0]().raise_for_status()
        gate.drain()
    direct.settle()
    assert direct.text("d") == "once"


@each_release
@pytest.mark.parametrize("upset", ["overdue", "cancelled", "killed"])
@impatient
def test_doubt_leaves_one_copy(server, gate, bank, upset):
    direct = bank.on(server)
    if upset == "overdue":
        gate.reload(drain=QUICK | {"op_deadline_seconds": 0.3})
    server.control(delay=1.5)
    bank.append("d", "once")
    gate.admin("flush")
    operation = running_retain(direct)
    if upset == "cancelled":
        direct.call("DELETE", f"/operations/{operation}").raise_for_status()
    elif upset == "killed":
        gate.stop(signal.SIGKILL)
        gate.start()
    gate.drain()
    direct.settle()
    assert (direct.text("d"), len(server.calls("extraction"))) == ("once", 1)
    assert gate.metric("drain_timeout_total") == (upset == "overdue")


@each_release
def test_a_53_kb_append_that_fails_halfway_ends_as_one_copy_with_all_its_facts(server, gate, bank):
    earlier, text = prose(5000, 1), f"{prose(46_000, 2)}\nHALFWAY\n{prose(7000, 3)}"
    bank.append("d", earlier)
    gate.flush()
    server.control(fail_on="HALFWAY")
    gate.reload(drain=QUICK)
    bank.append("d", text)
    gate.flush()
    assert gate.metric("drain_failed_total") >= 1
    assert bank.text("d") == f"{earlier}\n{text}"
    server.control(fail_on=None)
    gate.drain()
    direct = bank.on(server)
    direct.outcome(direct.submit("in one go", f"{earlier}\n{text}"))
    assert direct.text("d") == f"{earlier}\n{text}"
    assert len(direct.facts("d")) == len(direct.facts("in one go"))


@each_release
def test_a_long_chat_in_a_dense_script_is_cut_at_the_token_limit(server, gate, bank):
    chance = random.Random(0)
    turns = ["".join(chr(chance.randrange(0x4E00, 0x9000)) for _ in range(200)) for _ in range(40)]
    bank.append("d", "earlier")
    gate.flush()
    for turn in turns:
        bank.append("d", turn)
    gate.flush()
    direct = bank.on(server)
    retains = [direct.operation(op["id"]) for op in direct.operations() if op["task_type"] == "batch_retain"]
    assert max(op["result_metadata"]["total_tokens"] for op in retains) <= 10_000
    assert (direct.text("d"), len(retains)) == ("\n".join(["earlier", *turns]), 3)


@each_release
@impatient
def test_only_the_poison_is_set_aside(server, gate, bank):
    server.control(fail_on="POISON")
    for text in ("one", "POISON", "three"):
        bank.append("d", text)
    gate.drain()
    (write,) = gate.admin("writes", set_aside=True, content=True)["items"]
    assert (bank.on(server).text("d"), write["content"]["items"][0]["content"]) == ("one\nthree", "POISON")


@each_release
def test_a_failed_batch_with_no_ids_leaves_no_second_copy(server, gate, bank):
    gate.reload(drain=QUICK)
    server.control(fail_on="POISON")
    bank.retain({"content": prose(20_000, 1)}, {"content": prose(20_000, 2) + " POISON"}).raise_for_status()
    listed = bank.ids()
    gate.flush()
    server.control(fail_on=None)
    gate.drain()
    assert bank.on(server).ids() == listed


@each_release
@impatient
def test_a_model_that_is_down_spends_no_attempts(server, gate, bank):
    server.control(fail_on=" ", fail_status=503)
    gate.reload(windows=ALWAYS)
    bank.append("d", "once")
    wait_for(lambda: gate.metric("drain_failed_total") >= 6)
    assert gate.admin("writes")["items"][0]["attempts"] == 0
    server.control(fail_on=None)
    wait_for(lambda: gate.metric("queue_depth") == 0)
    assert bank.on(server).text("d") == "once"


@each_release
@pytest.mark.parametrize("path", ["/documents/d", "/memories", ""])
@impatient
def test_a_delete_during_the_operation_is_not_undone(server, gate, bank, path):
    server.control(delay=1)
    bank.append("d", "unwanted")
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    bank.call("DELETE", path).raise_for_status()
    gate.drain()
    assert bank.on(server).text("d") is None


def test_an_operation_that_vanished_is_settled_by_its_document(server, gate, bank):
    direct = bank.on(server)
    server.control(delay=1)
    bank.append("d", "once")
    gate.admin("flush")
    operation = running_retain(direct)
    gate.stop(signal.SIGKILL)
    assert direct.outcome(operation) == "completed"
    direct.call("DELETE", f"/operations/{operation}/delete").raise_for_status()
    gate.start().drain()
    assert (direct.text("d"), gate.metric("queue_dead")) == ("once", 0)


def test_a_replay_adds_nothing_wherever_the_original_went(server, gate, bank):
    def send(to, text, chosen):
        item = {"content": text, "document_id": "d", "update_mode": "append"}
        assert to.retain(item, operation_id=chosen).json()["operation_id"] == chosen

    direct, before_the_swap, after_it = bank.on(server), str(uuid.uuid4()), str(uuid.uuid4())
    send(direct, "one", before_the_swap)
    direct.outcome(before_the_swap)
    for then in (lambda: bank.append("d", "three"), gate.drain, lambda: gate.stop() or gate.start(), gate.drain):
        send(bank, "one", before_the_swap)
        send(bank, "two", after_it)
        then()
    assert direct.text("d") == "one\ntwo\nthree"


@each_release
def test_versions_stay_within_their_bound_and_the_last_good_one_is_found_in_few_tries(server, gate, bank):
    gate.reload(drain=QUICK | {"max_attempts": 1})
    bank.consolidates_by_itself(False)
    empty = gate.metric("queue_bytes")
    for number in range(60):
        bank.submit("d", prose(90_000, number))
    assert gate.metric("queue_bytes") - empty < 4 * 90_000 + SPARE_BYTES

    server.control(fail_on="POISON")
    turns = ["POISON" if number == 5 else f"turn {number}" for number in range(64)]
    for count in range(1, len(turns) + 1):
        bank.submit("d", "\n".join(turns[:count]))
    gate.drain()
    assert (bank.on(server).text("d"), len(bank.facts("d"))) == ("\n".join(turns[:5]), 1)
    assert 1 < gate.metric("submitted_total") <= 8


def test_the_newest_version_that_works_is_stored_where_others_fail_for_their_context(server, gate, bank):
    gate.reload(drain=QUICK | {"max_attempts": 1})
    server.control(fail_on="POISON")
    turns = [f"turn {number}" for number in range(1, 17)]
    for count in range(1, 17):
        bank.submit("d", "\n".join(turns[:count]), context="POISON" if count in (8, 16) else "chat")
    gate.drain()
    assert bank.on(server).text("d") == "\n".join(turns[:15])


def test_a_restore_undoes_no_delete(server, gate, bank, tmp_path):
    direct = bank.on(server)
    for name in ("queued", "delivered", "by a tool", "kept"):
        bank.submit(name, "text")
    gate.cli("backup", tmp_path / "copy.db", check=True)
    for name in ("delivered", "by a tool"):
        gate.cli("flush", bank.name, name, "--wait", check=True)
    for name in ("queued", "delivered"):
        bank.document("DELETE", name).raise_for_status()
    Mcp(bank)("delete_document", document_id="by a tool")
    gate.stop()
    for file in gate.data.glob("queue.db*"):
        file.unlink()
    (tmp_path / "copy.db").rename(gate.data / "queue.db")
    gate.start().drain()
    assert (direct.ids(), gate.metric("queue_dead")) == ({"kept"}, 0)


@each_release
def test_a_flush_succeeds_only_once_the_facts_are_consolidated(server, gate, bank):
    server.control(fail_on="Existing observations")
    bank.submit("d", "text")
    flushed = gate.cli("flush", "--wait")
    assert (flushed.returncode, "consolidat" in flushed.stdout) == (4, True)
    server.control(fail_on=None)
    assert gate.cli("flush", "--wait").stdout == "Flushed.\n"
    counts = bank.call("GET", "/stats").json()
    assert (counts["pending_consolidation"], counts["failed_consolidation"]) == (0, 0)


def test_a_gate_that_was_killed_on_a_full_disk_starts_and_delivers_every_turn_once(server, small_disk, tmp_path):
    turns = [f"turn {number}" for number in range(5)]
    with GateProcess(tmp_path, server.url, env={"HINDSIGHT_GATE_DATA": str(small_disk)}) as gate:
        gate.data, bank = small_disk, Bank(gate.http)
        for turn, name in itertools.product(turns, "abc"):
            bank.append(name, turn)
        fill(small_disk)
        gate.stop(signal.SIGKILL)
        fill(small_disk)
        gate.start()
        fill(small_disk)
        gate.drain()
    direct = bank.on(server)
    assert [(direct.text(name), len(direct.facts(name))) for name in "abc"] == [("\n".join(turns), 1)] * 3
    direct.settle()


@each_release
def test_conversations_that_are_deleted_while_they_are_appended_stay_deleted(server, gate, bank):
    """Releases differ in how they join them in a new document."""
    if server.version == OLDEST:
        pytest.skip("This release takes no items that share an id.")
    append_conversations(bank, "one", "two")
    server.control(delay=3)
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    bank.document("DELETE", "d").raise_for_status()
    gate.drain()
    assert bank.on(server).text("d") is None


@each_release
def test_conversations_that_start_a_document_read_as_directly_and_survive_a_lost_reply(server, tmp_path):
    def shown(bank):
        document, (row,) = bank.document("GET", "d").json(), bank.call("GET", "/documents").json()["items"]
        return document["original_text"], sorted(document["tags"]), sorted(row["tags"]), row["content_hash"]

    if server.version == OLDEST:
        pytest.skip("This release takes no items that share an id.")
    append_conversations(direct := Bank(server.http), "one", "two")
    lost, drain = [], QUICK | {"op_deadline_seconds": 5}
    with losing_the_first_reply(server, lost) as url, GateProcess(tmp_path, url, drain=drain) as gate:
        append_conversations(bank := Bank(gate.http), "one", "two")
        before = shown(bank)
        gate.drain()
        assert (len(lost), gate.metric("queue_writes"), gate.metric("queue_dead")) == (1, 0, 0)
    assert before == shown(bank.on(server)) == shown(direct)
    direct.settle()
    bank.on(server).settle()
