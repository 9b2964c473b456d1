import base64
import sqlite3

import pytest
from twisted.internet.defer import fail
from twisted.internet.error import ConnectionLost

from hsgate.queue import backup, file
from hsgate.queue.model import Scope
from tests.support.harness import Harness, answer_with, lose_reply


@pytest.fixture
def h():
    h = Harness()
    h.bank("PUT", body={})
    return h


def conversions(h):
    return sum(op.kind == "file_convert_retain" for op in h.hindsight.ops.values())


def test_an_upload_waits_its_turn_among_the_documents_writes(h):
    h.append("d", "superseded")
    (operation,) = h.upload("d", "from the file").json()["operation_ids"]
    h.append("d", "more")
    polled = h.bank("GET", f"/operations/{operation}").json()
    assert (polled["operation_type"], polled["result_metadata"]["document_id"]) == ("file_convert_retain", "d")
    assert (conversions(h), h.bank("GET", "/documents").json()["total"]) == (0, 1)
    h.hindsight.delay = 20
    h.flush()
    assert [item["content"] for item in h.sent] == ["from the file", "more"]
    assert h.text("d") == "from the file\nmore"


@pytest.mark.parametrize("fault", [lose_reply, lambda _: fail(ConnectionLost()), answer_with(500, {})])
def test_an_upload_in_doubt_is_converted_once(h, fault):
    h.upload("other", "earlier")
    h.flush()
    h.upload("d", "text")
    h.on_next("POST", "/files/retain", fault)
    for _ in range(3):
        h.flush()
    assert (h.text("d"), conversions(h), h.metric("queue_depth")) == ("text", 2, 0)


@pytest.mark.parametrize("steps", range(0, 60, 2))
def test_a_kill_at_any_step_of_its_delivery_leaves_one_conversion(h, steps):
    h.upload("d", "text")
    h.admin("flush")
    countdown = iter(range(steps, -1000, -1))
    h.disk.before = h.disk.after = lambda: next(countdown) or setattr(h.life, "dead", True)
    h.run(30)
    h.disk.before = h.disk.after = lambda: None
    h.restart()
    for _ in range(3):
        h.flush()
    assert (h.text("d"), conversions(h), h.metric("queue_depth")) == ("text", 1, 0)


def test_a_file_that_cannot_be_converted_is_set_aside_at_once_and_the_text_before_it_stays(h):
    h.replace("d", "good")
    h.upload("d", "")
    h.flush()
    assert (h.text("d"), [write["error"] for write in h.set_aside()]) == ("good", ["Failed to parse file"])


def test_its_bytes_count_are_backed_up_and_leave_the_disk(tmp_path):
    file.prepare(path := tmp_path / "queue.db", file.migrations())
    h = Harness(sqlite3.connect(path, isolation_level=None), limits={"queue_bytes": "4MB"})
    h.bank("PUT", body={})
    text = "SECRET " * 400_000
    assert [h.upload(name, text).status for name in "de"] == [200, 503]
    h.run(3)
    assert len(text) < h.metric("queue_bytes") < len(text) + 200_000
    backup.backup(path, copy := tmp_path / "copy", h.now)
    (line,) = backup.export(copy, Scope())
    assert base64.b64decode(line["file"]["base64"]).decode() == text
    copy.unlink()
    h.flush()
    h.run(3)
    assert h.text("d") == text
    assert not any(b"SECRET" in each.read_bytes() for each in tmp_path.iterdir())


@pytest.mark.parametrize("reply", [(429, {"detail": "later"}), (503, {"detail": "busy"}), (503, b"<html>")])
@pytest.mark.parametrize("request_", ["POST /files/retain", "GET /operations"])
def test_a_busy_hindsight_costs_an_upload_no_attempt(h, reply, request_):
    h.upload("d", "text")
    for _ in range(8):
        h.wire.meddle = lambda method, target, _: (
            answer_with(*reply)()
            if f"{method} {target}".replace("/v1/default/banks/b", "").startswith(request_)
            else None
        )
        h.admin("flush")
        h.run(400)
    assert [(write["state"] != "set_aside", write["attempts"]) for write in h.admin("writes")["items"]] == [(True, 0)]
    h.wire.meddle = None
    for _ in range(2):
        h.run(100)
        h.flush()
    assert (h.text("d"), conversions(h)) == ("text", 1)


def test_a_flush_ends_though_a_proxy_turns_every_upload_away():
    h = Harness()
    h.bank("PUT", body={})
    h.upload("d", "text")
    h.wire.meddle = lambda method, target, _: answer_with(503, b"<html>")() if target.endswith("/retain") else None
    h.flush()
    (waiting,) = h.admin("documents")["items"]
    assert (waiting["attempts"], "A proxy" in waiting["error"]) == (0, True)
