"""The gate without what only Linux has, as on macOS, and without onnxruntime."""

import fcntl
import sqlite3
import sys
import threading
from contextlib import closing

from hsgate.queue import file
from hsgate.queue.delete_log import DeleteLog
from hsgate.queue.folder import Folder
from testkit.bank import Bank
from testkit.processes import wait_for

WITHOUT_LINUX = """
import select, sys, time
from twisted.internet import selectreactor

def refuse_proc(event, arguments):
    if event in ("open", "os.scandir") and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(refuse_proc)
vars(time).pop("CLOCK_BOOTTIME", None)
vars(select).pop("epoll", None)
sys.modules["onnxruntime"] = None
selectreactor.install()

from hsgate.cli.main import main
main()
"""


def test_it_queues_recalls_and_delivers(new_gate, rig):
    gate = new_gate(embedding_model="own/model")
    gate.command = [sys.executable, "-c", WITHOUT_LINUX, "run"]
    (bank := Bank(gate.start().http)).submit("d", "Alice keeps bees.")
    assert bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"][0]["queued"]
    wait_for(lambda: "needs onnxruntime, which is not installed" in gate.cli("status").stdout.replace("\n", " "))
    assert Folder(gate.data).is_claimed()
    gate.drain()
    gate.stop()
    assert (set(rig.hindsight.banks[bank.name]), Folder(gate.data).is_claimed()) == ({"d"}, False)
    assert "SelectReactor" in gate.log and "Traceback" not in gate.log


def test_the_queue_and_the_log_of_deletes_ask_for_a_full_sync(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "queue.db")) as db:
        file.configure(db)
        assert db.execute("PRAGMA fullfsync").fetchone()[0] == 1
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    DeleteLog(tmp_path / "deletes.log").begin("an id")
    assert commands == [51]


def test_a_look_for_a_running_gate_does_not_stop_one_that_is_starting(tmp_path):
    look = (tmp_path / "queue.lock").open("w")
    fcntl.flock(look, fcntl.LOCK_SH)
    threading.Timer(0.05, look.close).start()
    Folder(tmp_path).claim()
    assert Folder(tmp_path).is_claimed()
