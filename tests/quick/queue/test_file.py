import sqlite3
import stat
from contextlib import closing

import pytest
from twisted.internet.defer import Deferred

from hsgate.queue import backup, file
from hsgate.queue.file import StoreError
from hsgate.queue.folder import Folder
from hsgate.queue.model import Scope
from tests.support.harness import Harness


@pytest.fixture
def path(tmp_path):
    file.prepare(tmp_path / "queue.db", file.migrations())
    return tmp_path / "queue.db"


def on_disk(path, **settings):
    return Harness(sqlite3.connect(path, isolation_level=None), **settings)


def test_commits_are_durable(path):
    db = on_disk(path).disk.db
    assert [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")] == ["wal", 2]


def test_retains_that_arrive_during_a_commit_share_the_next_and_are_answered_after_it(h):
    h.replace("d", "known bank")
    commits, run = [], h.disk.runWithConnection

    def commit_and_wait(work):
        stored = run(work)
        commits.append(Deferred().addCallback(lambda _: stored))
        return commits[-1]

    def wait_and_commit(work):
        commits.append(Deferred().addCallback(lambda _: run(work)))
        return commits[-1]

    answers = []
    for number in range(9):
        h.disk.runWithConnection = wait_and_commit if number else commit_and_wait
        answers.append(h.begin("POST", "/v1/default/banks/b/memories", {"items": [{"content": f"{number}\ud800"}]}))
    assert not any(answer.ready() for answer in answers)
    commits[0].callback(None)
    assert [answer.ready() for answer in answers] == [True] + [False] * 8
    commits[1].callback(None)
    assert ([answer().status for answer in answers], len(commits)) == ([200] * 9, 2)


def test_delivered_content_and_keys_leave_the_files_and_the_file_shrinks(path):
    h = on_disk(path)
    empty = path.stat().st_size
    h.replace("big", "SECRET-TEXT " * 100_000, key="SECRET-KEY")
    h.replace("big", "SECRET-TEXT " * 90_000, key="SECRET-KEY")
    h.append("small", "SECRET-TEXT", key="SECRET-KEY")
    assert any(b"SECRET" in file.read_bytes() for file in path.parent.iterdir())
    h.flush()
    h.run(3)
    assert not any(b"SECRET" in file.read_bytes() for file in path.parent.iterdir())
    assert path.stat().st_size == empty


def test_a_stop_does_not_wait_for_a_long_vacuum_and_the_next_start_finishes_it(path):
    h = on_disk(path)
    empty = path.stat().st_size
    h.replace("big", "SECRET-TEXT " * 2_000_000)
    h.document("DELETE", "big")
    h.gate.stopService()
    run = h.disk.runWithConnection
    h.disk.runWithConnection = lambda work: h.sleep(2).addCallback(lambda _: run(work))
    closed = []
    Deferred.fromCoroutine(h.gate.close()).addCallback(closed.append)
    assert (h.run(10, until=lambda: closed), path.stat().st_size > empty) == (True, True)
    h.restart()
    h.run(600)
    assert path.stat().st_size == empty


def test_migrations_run_in_order_keep_the_data_and_are_all_or_nothing(path):
    h = on_disk(path)
    h.replace("d", "kept")
    h.disk.db.close()
    add_column = "ALTER TABLE writes ADD COLUMN novel"
    with pytest.raises(sqlite3.OperationalError):
        file.prepare(path, [*file.migrations(), f"{add_column}; SELECT nonsense"])
    file.prepare(path, [*file.migrations(), add_column])
    h = on_disk(path)
    h.flush()
    assert h.text("d") == "kept"


def newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE theirs (x)")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer, "from a newer release"),
        (foreign, "not an hsgate queue"),
        (lambda path: path.write_bytes(b"not a database" * 100), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:10_000]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8192] + b"\xff" * 8192), "is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is(path, spoil, message):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message):
        file.prepare(path, file.migrations())
    assert path.read_bytes() == before


def test_damage_that_shows_later_stops_the_gate(path):
    h = on_disk(path)
    h.replace("d", "text")
    h.run(3)
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.write(content[:4096] + b"\xff" * (len(content) - 4096))
    h.disk.db.execute("PRAGMA shrink_memory")
    assert (h.replace("e", "text").status, h.damaged) == (503, True)


def test_damage_that_nothing_has_met_is_found_soon_after_the_start(path):
    h = on_disk(path)
    h.replace("d", "x" * 9_000_000)
    h.run(3)
    with path.open("r+b") as queue:
        queue.seek(5_000_000 // 4096 * 4096)
        queue.write(b"\xff" * 4096)
    h = on_disk(path)
    assert (h.replace("e", "text").status, h.damaged) == (200, False)
    h.run(61)
    assert h.damaged


def test_the_folder_is_private(tmp_path):
    folder = Folder(tmp_path / "data")
    folder.claim()
    file.prepare(folder.queue, file.migrations())
    assert folder.admin_token() == folder.admin_token()
    assert {stat.S_IMODE(file.stat().st_mode) & 0o77 for file in (folder.path, *folder.path.iterdir())} == {0}


def test_a_folder_that_others_use_is_not_closed_to_them(tmp_path):
    tmp_path.chmod(0o1777)
    Folder(tmp_path).claim()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_a_restored_backup_delivers_what_is_owed_and_nothing_twice(path, tmp_path):
    h = on_disk(path)
    h.append("delivered", "once")
    h.append("owed", "one")
    h.append("owed", "two", context="its own operation")
    assert backup.backup(path, tmp_path / "copy.db", h.now) == 3
    h.run(5)
    h.flush(bank="b", document="delivered")

    file.prepare(tmp_path / "copy.db", file.migrations())
    h.disk.db = sqlite3.connect(tmp_path / "copy.db", isolation_level=None)
    file.configure(h.disk.db)
    h.restart()
    h.flush()
    assert (h.text("delivered"), h.text("owed")) == ("once", "one\ntwo")
    assert [write["document"] for write in h.set_aside()] == ["delivered"]


def test_an_export_has_no_keys_and_can_be_posted(path):
    h = on_disk(path)
    h.append("a/b", "one", bank="my%20bank", key="SECRET")
    h.append("a/b", "two", bank="my%20bank", key="SECRET")
    lines = list(backup.export(path, Scope()))
    other = Harness()
    assert [other.ask("POST", line["path"], line).status for line in lines] == [200, 200]
    other.flush()
    assert ("SECRET" in str(lines), other.text("a/b", "my bank")) == (False, "one\ntwo")


def test_a_mistake_in_sql_is_a_crash_and_not_a_full_disk(h, log):
    h.replace("d", "text")
    h.disk.spend_reserve = lambda share: pytest.fail("the reserve was spent")
    h.disk.db.execute("ALTER TABLE receipts RENAME TO mistyped")
    assert [h.replace("e", "text").status, h.document("DELETE", "d").status] == [500, 500]
    assert h.ask("GET", "/readyz").status == 200
    assert sum("event=request_error error=SQLITE_ERROR" in line for line in log) == 2
    log.clear()


def test_an_editors_leftovers_are_not_migrations(tmp_path, monkeypatch):
    (tmp_path / "migrations").mkdir()
    for name in ("0001_queue.sql", "0001_queue.sql~", ".#0001_queue.sql", "0001_queue.sql.orig"):
        (tmp_path / "migrations" / name).write_text(name)
    monkeypatch.setattr(file, "__file__", str(tmp_path / "file.py"))
    assert file.migrations() == ["0001_queue.sql"]
