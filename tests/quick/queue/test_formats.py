"""Queues that releases left, with a write and an operation in every state. Each document is named after its state."""

import json
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from hsgate.queue import backup, file
from hsgate.queue.model import Scope
from testkit.bank import true_status
from tests.support.bodies import ID
from tests.support.harness import Harness

NO_IDS = 22
"""Format 1's write of several items with no id."""


class Released:
    hindsight_version = "1.2.0"

    def __init__(self, number, folder):
        self.number, self.path = number, folder / "queue.db"
        self.left = json.loads(Path(__file__).with_name(f"format_{number}.json").read_text())
        file.prepare(self.path, file.migrations()[:number])
        for table, rows in self.left["tables"].items():  # Each replaces what the triggers of those before it added.
            if table in ("bodies", "chunks"):
                rows = [(*row[:-1], row[-1].encode()) for row in rows]
            with closing(sqlite3.connect(self.path)) as db, db:
                db.execute(f"DELETE FROM {table}")
                db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def change(self, script):
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(script)

    def open(self, path=None):
        def prepare(hindsight):
            hindsight.version = self.hindsight_version
            hindsight.banks = json.loads(json.dumps(self.left["documents"]))
            hindsight.configs["b"], hindsight.fail_on = {"enable_auto_consolidation": False}, "POISON"
            for saved in self.left["operations"]:
                hindsight.resume(**saved)

        file.prepare(path or self.path, file.migrations())
        db = sqlite3.connect(path or self.path, isolation_level=None)
        return Harness(db, {"k"}, seed=1, start=self.left["now"], prepare=prepare, **self.left["settings"])

    def polled(self, h):
        names = self.left["polled_before"]
        return {name: true_status(h.bank("GET", f"/operations/{name}", key="k").json()) for name in names}

    def drained(self, h):
        h.run(2500 * min(self.number, 2))
        for write in h.set_aside():
            if write["document"] != "in doubt":  # Format 1's release gave up on it only in the flushes below.
                h.admin("retry", key="k", write=write["write"])
        for _ in range(3):
            h.flush()
            h.run(300)
        stored = h.hindsight.banks["b"].items()
        return {
            "documents": sorted(["" if len(name) >= 36 else name, e["original_text"], e["tags"]] for name, e in stored),
            "set_aside": [write["document"] for write in h.set_aside()],
            "polled": self.polled(h),
        }


@pytest.fixture(params=[1, 2, 5])
def released(request, tmp_path):
    return Released(request.param, tmp_path)


def test_it_opens_whole_and_drains_to_the_same_result(released):
    h, left = released.open(), released.left
    assert [write["document"] for write in h.admin("writes")["items"]] == [row[0] for row in left["listed_before"]]
    assert (released.polled(h), h.metric("paused"), h.metric("consolidations_owed")) == (left["polled_before"], 1, 1)
    assert h.append("delivered", "one", key="k", envelope={"operation_id": ID}).headers["x-hindsight-gate"] == "replay"
    assert released.drained(h) == left["drained"]
    assert (h.metric("queue_depth"), h.metric("consolidations_owed")) == (0, 0)
    assert h.metric("consolidations_total") > 0
    assert h.append("new", "text", key="k").status == 200


def test_a_migration_that_is_cut_short_anywhere_leaves_a_file_that_opens(released):
    for statements in count(1):
        with closing(sqlite3.connect(released.path, isolation_level=None)) as db:
            begun = count()
            db.set_authorizer(lambda *_, begun=begun, most=statements: int(next(begun) > 25 * most))
            try:
                file.migrate(db, file.migrations())
                break
            except sqlite3.DatabaseError:
                pass
    assert statements > 1
    assert released.drained(released.open()) == released.left["drained"]


def test_a_backup_that_its_own_release_made_restores(released):
    """As that release's `hsgate backup` marks its copy."""
    released.change(f"UPDATE writes SET restored = 1, absent_since = coalesce(absent_since, {released.left['now']})")
    assert released.drained(released.open())["documents"] == released.left["drained"]["documents"]


def test_it_can_be_exported_and_backed_up_before_the_new_gate_has_run(released, tmp_path):
    before, left = released.path.read_bytes(), released.left
    states = {line["items"][0].get("document_id"): line["state"] for line in backup.export(released.path, Scope())}
    names = ("waiting", "set aside", "key refused", "needs repair", "revoked")
    assert [states.get(name) for name in names] == ["waiting", "set_aside", "submitted", "submitted", None]
    assert backup.backup(released.path, tmp_path / "copy.db", left["now"]) == len(left["tables"]["writes"])
    assert released.path.read_bytes() == before
    with file.read_only(tmp_path / "copy.db") as copy:
        assert file.format_of(copy) == released.number
    assert released.drained(released.open(tmp_path / "copy.db"))["documents"] == left["drained"]["documents"]


def test_many_items_with_no_id_take_no_more_room_than_they_did(tmp_path):
    released, texts = Released(1, tmp_path), [f"note {number} {'x' * 500}" for number in range(400)]
    body = json.dumps({"items": [{"content": text, "timestamp": "unset"} for text in texts]}).encode()
    released.change(f"UPDATE bodies SET body = x'{body.hex()}' WHERE seq = {NO_IDS}")
    with closing(sqlite3.connect(released.path, isolation_level=None)) as db:
        pages = db.execute("PRAGMA page_count").fetchone()[0]
        db.execute(f"PRAGMA max_page_count = {4 * pages}")
        file.migrate(db, file.migrations())
    assert "\n".join(texts) in [text for _, text, _ in released.drained(released.open())["documents"]]


@pytest.mark.parametrize("set_aside", [False, True])
def test_items_with_no_id_each_get_their_own_where_hindsight_takes_no_shared_id(tmp_path, set_aside):
    released = Released(1, tmp_path)
    released.change("UPDATE facts SET value = replace(value, '1.2.0', '0.8.6') WHERE name = 'version'")
    released.hindsight_version = "0.8.6"
    if set_aside:
        released.change(
            f"UPDATE writes SET dead = 1 WHERE seq = {NO_IDS}; DELETE FROM documents WHERE place = {NO_IDS}"
        )
    drained = released.drained(h := released.open())
    assert [text for name, text, _ in drained["documents"] if not name] == ["id", "no"]
    assert (drained["polled"], h.metric("queue_depth")) == (released.left["drained"]["polled"], 0)


@pytest.mark.parametrize(("status", "stored", "set_aside"), [("pending", ["no\nid"], 0), (None, [], 1)])
def test_items_with_no_id_that_were_under_way_are_not_stored_twice(tmp_path, status, stored, set_aside):
    released, now = Released(1, tmp_path), 1780315800
    fingerprint = json.dumps({"after": "a digest", "length": 5, "before": None, "twice": None})
    released.change(
        f"""UPDATE writes SET operation = 'op' WHERE seq = {NO_IDS};
            INSERT INTO operations (id, bank, document, fingerprint, opened_at, acknowledged)
            SELECT 'op', bank, document, '{fingerprint}', {now}, 1 FROM writes WHERE seq = {NO_IDS}"""
    )
    if status:
        body = {"items": [{"content": "no"}, {"content": "id"}]}
        saved = {"id": "op", "bank": "b", "kind": "batch_retain", "created": now, "due": now + 50, "body": body}
        released.left["operations"].append(saved)
    h = released.open()
    h.run(2500)
    h.flush()
    assert [each["original_text"] for name, each in h.hindsight.banks["b"].items() if len(name) == 36] == stored
    assert sum(write["write"] == NO_IDS for write in h.set_aside()) == set_aside


def test_the_history_and_the_totals_of_format_5_are_kept(tmp_path):
    released = Released(5, tmp_path)
    tables, h = released.left["tables"], released.open()
    shown = {each["id"]: each for each in h.admin("history")["periods"]}
    for number, *_, delivered, failures, set_aside, seconds, _, _, _ in tables["periods"][:9]:
        kept = [shown[number][key] for key in ("delivered", "failures", "set_aside", "seconds")]
        assert kept == [delivered, failures, set_aside, seconds]
    saved = json.loads(dict(tables["meta"])["savings"])
    assert h.admin("status")["savings"]["seconds"] == pytest.approx(saved["seconds"], abs=1)


def test_a_flush_that_format_8_left_takes_what_was_queued_and_no_more(tmp_path):
    released = Released(5, tmp_path)
    file.prepare(released.path, file.migrations()[:8])
    released.change("""INSERT OR REPLACE INTO meta VALUES ('flushes', '[["b", "waiting"], ["b", "later"]]')""")
    released.left["now"] += 1
    h = released.open()
    h.append("later", "text", key="k")
    h.run(2500)
    assert (h.text("waiting") is not None, h.text("later"), h.meta("flushes")) == (True, None, [])
