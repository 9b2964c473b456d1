"""A queue that release 0.1.0 left, with a write in every state. Each document is named after its state."""

import json
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from hsgate.queue import backup, file
from hsgate.queue.model import Scope
from tests.support.bodies import ID
from tests.support.harness import Harness

RELEASED = json.loads(Path(__file__).with_name("format_1.json").read_text())


@pytest.fixture
def path(tmp_path):
    file.prepare(path := tmp_path / "queue.db", file.migrations()[:1])
    with closing(sqlite3.connect(path)) as db, db:
        for table, rows in RELEASED["tables"].items():  # Each replaces what the triggers of those before it added.
            db.execute(f"DELETE FROM {table}")
            if table == "bodies":
                rows = [(seq, body.encode()) for seq, body in rows]
            db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return path


def opened(path):
    def prepare(hindsight):
        hindsight.banks = json.loads(json.dumps(RELEASED["documents"]))
        hindsight.configs["b"], hindsight.fail_on = {"enable_auto_consolidation": False}, "POISON"
        for saved in RELEASED["operations"]:
            hindsight.resume(**saved)

    file.prepare(path, file.migrations())
    db = sqlite3.connect(path, isolation_level=None)
    return Harness(db, {"k"}, seed=1, start=RELEASED["now"], prepare=prepare, **RELEASED["settings"])


def polled(h):
    return {name: h.bank("GET", f"/operations/{name}", key="k").json()["status"] for name in RELEASED["polled_before"]}


def drained(h):
    h.run(2500)
    for write in h.set_aside():
        if write["document"] != "in doubt":  # That release gave up on it only in the flushes below.
            h.admin("retry", key="k", write=write["write"])
    for _ in range(3):
        h.flush()
        h.run(300)
    stored = h.hindsight.banks["b"].items()
    return {
        "documents": sorted([name * (len(name) != 36), each["original_text"], each["tags"]] for name, each in stored),
        "set_aside": [write["document"] for write in h.set_aside()],
        "polled": polled(h),
    }


def test_it_opens_whole_and_drains_to_the_same_result(path):
    h = opened(path)
    assert [write["document"] for write in h.admin("writes")["items"]] == [row[0] for row in RELEASED["listed_before"]]
    assert (polled(h), h.metric("paused"), h.metric("consolidations_owed")) == (RELEASED["polled_before"], 1, 1)
    assert h.append("delivered", "one", key="k", envelope={"operation_id": ID}).headers["x-hindsight-gate"] == "replay"
    assert drained(h) == RELEASED["drained"]
    assert (h.metric("queue_depth"), h.metric("consolidations_owed")) == (0, 0)
    assert h.metric("consolidations_total") > 0
    assert h.append("new", "text", key="k").status == 200


def test_a_migration_that_is_cut_short_anywhere_leaves_a_file_that_opens(path):
    for statements in count(1):
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            begun = count()
            db.set_authorizer(lambda *_, begun=begun, most=statements: int(next(begun) > 25 * most))
            try:
                file.migrate(db, file.migrations())
                break
            except sqlite3.DatabaseError:
                pass
    assert statements > 10
    assert drained(opened(path)) == RELEASED["drained"]


def test_a_backup_in_format_1_restores(path):
    with closing(sqlite3.connect(path)) as db, db:  # As that release's `hsgate backup` marks its copy.
        db.execute("UPDATE writes SET restored = 1, absent_since = coalesce(absent_since, ?)", (RELEASED["now"],))
    assert drained(opened(path))["documents"] == RELEASED["drained"]["documents"]


def test_it_can_be_exported_and_backed_up_before_the_new_gate_has_run(path, tmp_path):
    before = path.read_bytes()
    states = {line["items"][0].get("document_id"): line["state"] for line in backup.export(path, Scope())}
    assert [states.get(name) for name in ("waiting", "set aside", "key refused", "needs repair", "revoked")] == [
        *("waiting", "set_aside", "submitted", "submitted", None)
    ]
    assert backup.backup(path, tmp_path / "copy.db", RELEASED["now"]) == len(RELEASED["tables"]["writes"])
    assert path.read_bytes() == before
    assert drained(opened(tmp_path / "copy.db"))["documents"] == RELEASED["drained"]["documents"]
