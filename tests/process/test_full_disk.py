"""On a small disk that is really full."""

import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from hsgate.queue import file
from hsgate.queue.folder import Folder
from testkit.bank import Bank
from testkit.processes import wait_for
from tests.support.disks import fill
from tests.support.harness import Harness


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_it_starts_and_drains_while_another_process_takes_all_the_room(small_disk, new_gate, rig, stop):
    gate = new_gate(env={"HINDSIGHT_GATE_DATA": str(small_disk)})
    gate.data = small_disk
    bank = Bank(gate.start().http)
    for number in range(40):
        bank.submit(f"d{number}", "x" * 20_000)
    for act in (lambda: gate.admin("pause"), lambda: time.sleep(2.5), lambda: gate.stop(stop), gate.start) * 2:
        fill(small_disk)
        act()
    fill(small_disk)
    gate.drain()
    assert len(rig.hindsight.banks[bank.name]) == 40


def test_a_really_full_disk(small_disk, new_gate, rig):
    gate = new_gate(env={"HINDSIGHT_GATE_DATA": str(small_disk)})
    gate.data = small_disk
    bank = Bank(gate.start().http)
    bank.submit("large", "x" * 12_000_000)
    wait_for(lambda: not (small_disk / "queue.db-wal").stat().st_size)  # The gate has given back what it can.
    fill(small_disk)
    statuses = [bank.retain({"content": "x" * 500_000, "document_id": f"d{n}"}).status_code for n in range(30)]
    assert (statuses[-1], gate.http.get("/readyz").status_code) == (503, 503)
    assert bank.call("POST", "/memories/recall", json={"query": "q"}).status_code == 200
    gate.drain()
    assert set(rig.hindsight.banks[bank.name]) == {"large"} | {f"d{n}" for n in range(30) if statuses[n] == 200}
    wait_for(lambda: bank.retain({"content": "room again"}).is_success, 15)


def test_it_drains_after_it_was_killed_while_starting_and_lost_the_room_that_it_had_made(small_disk, new_gate, rig):
    gate = new_gate(env={"HINDSIGHT_GATE_DATA": str(small_disk)})
    gate.data = small_disk
    bank = Bank(gate.start().http)
    bank.submit("d", "text")
    gate.stop()
    fill(small_disk)
    claim = "import pathlib, sys, hsgate.queue.folder as f; f.Folder(pathlib.Path(sys.argv[1])).claim()"
    subprocess.run([sys.executable, "-c", claim, small_disk], check=True)
    fill(small_disk)
    gate.start().drain()
    assert bank.on(rig).text("d") == "text"


def test_it_drains_though_another_process_takes_the_room_just_as_it_is_made(small_disk):
    folder = Folder(small_disk)
    file.prepare(folder.queue, file.migrations())
    with closing(sqlite3.connect(folder.queue, isolation_level=None)) as db:
        h, shares = Harness(db), []

        def spend_and_lose_the_first(share):
            folder.spend_reserve(share)
            shares.append(share)
            if len(shares) == 1:
                fill(small_disk)

        h.disk.hold_reserve, h.disk.spend_reserve = folder.hold_reserve, spend_and_lose_the_first
        h.replace("d", "text")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert folder.hold_reserve()
        fill(small_disk)
        h.flush()
        assert (h.text("d"), len(shares) > 1) == ("text", True)
