"""For its own writes, a caller sees the bank as if the queue had drained."""

import pytest
from twisted.internet.task import deferLater

from hsgate.queue.text import digest
from tests.quick.bank.steps import listed, shown, start
from tests.support.harness import Harness


def test_read_add_replace_keeps_every_turn(h):
    for turn in ("one", "two", "three"):
        h.replace("d", f"{shown(h, 'd') or ''}{turn} ")
    h.flush()
    assert h.text("d") == "one two three "


def test_a_read_is_right_before_during_and_after_an_operation():
    h = Harness(drain={"op_poll_interval_seconds": 50})
    h.append("d", "one")
    start(h, delay=10)
    h.append("d", "two", tags=["t"])
    h.admin("flush")
    for _ in range(12):
        document = h.document("GET", "d").json()
        assert (document["original_text"], document["tags"]) == ("one\ntwo", ["t"])
        h.run(10)
    assert h.metric("queue_depth") == 0


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_patch_is_not_undone(h, in_flight):
    h.replace("d", "text", tags=["old"], envelope={"document_tags": ["older"]})
    if in_flight:
        start(h)
    assert h.document("PATCH", "d", {}).status == 422
    assert h.document("PATCH", "d", {"tags": ["new"]}).json() == {"success": True}
    assert listed(h, "tags=new") == (["d"], 1)
    h.flush()
    assert h.hindsight.banks["b"]["d"]["tags"] == ["new"]


def test_a_caller_sees_and_removes_only_its_own_and_only_if_hindsight_agrees():
    h = Harness(keys={"mine", "theirs"})
    accepted = h.replace("d", "private", key="mine")
    h.admin("pause")
    assert h.status_of(accepted, key="theirs") == "pending"  # An id belongs to the bank.
    for method, route, status in (
        ("GET", "/documents/d", 503),
        ("GET", "/documents", 200),
        ("DELETE", "/memories", 503),
    ):
        answer = h.bank(method, route, key="theirs")
        assert (answer.status, b"private" in answer.body) == (status, False)
        assert h.bank(method, route, key="wrong").status == 401
    h.hindsight.keys = set()
    assert {h.document(method, "d", key="mine").status for method in ("GET", "DELETE")} == {401}
    h.wire.down = True
    assert {h.document(method, "d", key="mine").status for method in ("GET", "DELETE")} == {502}
    assert h.metric("queue_depth") == 1


def test_with_nothing_queued_the_database_is_not_read(h):
    h.replace("d", "text")
    h.flush()
    h.replace("d", "text", bank="elsewhere")
    uses = h.disk.uses
    for method, rest in (("GET", "/documents/d"), ("GET", "/documents"), ("GET", "/stats")):
        assert h.bank(method, rest).status == 200
    assert h.ask("GET", "/healthz").status == 200
    assert h.disk.uses == uses


def test_version_outlives_hindsight_and_a_restart(h):
    good = h.ask("GET", "/version").json()
    h.wire.down = True
    h.restart()
    assert h.ask("GET", "/version").json() == good


def test_a_replace_after_a_failed_read_is_refused(h):
    h.wire.down = True
    assert h.document("GET", "d").status == 502
    assert [h.replace("d", "x").status, h.append("d", "x").status, h.replace("e", "x").status] == [503, 200, 200]
    h.wire.down = False
    h.document("GET", "d")
    assert h.replace("d", "x").status == 200


def test_a_batch_that_shares_an_id_stays_whole_and_synchronous(h):
    items = [{"content": text, "document_id": "d", "tags": [text]} for text in ("one", "two")]
    h.bank("POST", "/memories", {"items": items})
    h.flush()
    ((_, _, body),) = h.hindsight.retains
    assert (body["async"], [item["tags"] for item in body["items"]]) == (False, [["one"], ["two"]])


@pytest.mark.parametrize("route", ["/documents/d", "/documents"])
def test_a_slow_read_is_right_though_the_drain_overtakes_it(h, route):
    h.append("d", "one")
    h.append("d", "two", context="its own operation")

    def late(deliver):
        reply = deliver()
        return deferLater(h.clock, 20, lambda: reply)

    h.on_next("GET", route, late)
    reading = h.begin("GET", f"/v1/default/banks/b{route}")
    h.flush()
    h.run(30)
    answer = reading().json()
    assert answer.get("items", [answer])[0]["content_hash"] == digest("one\ntwo")


def test_it_takes_no_request_before_it_has_asked_whether_callers_differ(h):
    h.disk.db.execute("DELETE FROM meta WHERE name = 'needs_key'")
    h.wire.meddle = lambda method, target, deliver: deferLater(h.clock, 0.5, deliver)
    h.restart()
    assert not h.gate.running
    h.run(5, until=lambda: h.gate.running)
    assert h.meta("needs_key") is False
