"""What a backlog of 100,000 documents and 1 GB costs, against one of 1,000."""

import json
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from bench.common import Stopwatch, hsgate, instant_hindsight, percentile, scratch, table, wait_until_embedded
from hsgate.config.settings import Settings
from hsgate.queue import file, intake, parse
from hsgate.queue.model import Caller
from hsgate.schedule import backlog, policy
from hsgate.schedule.windows import Schedule
from testkit.bank import Bank
from testkit.processes import QUICK, cpu_seconds, resident_mb, wait_for
from testkit.rig import Rig

SMALL, LARGE, BANKS = 1000, 100_000, 10
TEXT = "lorem ipsum " * 833
RETAIN = "/v1/default/banks/bank-0/memories"


def retain(document, size, **item):
    return {"items": [{"document_id": document, "content": "lorem ipsum " * (size // 12), **item}], "async": True}


def fill(gate, writes, banks=BANKS):
    """Through the gate's own intake, but without HTTP, which would take minutes."""
    gate.data.mkdir()
    file.prepare(gate.data / "queue.db", file.migrations())
    rules = parse.ParseRules(64, 100, 1 << 20)
    with closing(sqlite3.connect(gate.data / "queue.db")) as db, db:
        db.row_factory = sqlite3.Row
        for number, (name, text, mode) in enumerate(writes):
            body = json.dumps(retain(name, 0, content=text, update_mode=mode)).encode()
            parsed = parse.parse_retain(body, "application/json", rules, time.time(), lambda: str(uuid.uuid4()))
            intake.store_retains(
                db, [intake.Arrival(parsed, f"bank-{number % banks}", Caller.of([]), time.time(), time.time())], 1 << 40
            )


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def choosing(gate):
    settings = Settings(windows=[{"start": "00:00", "end": "24:00"}])
    situation = policy.Situation(time.time(), Schedule.of(settings), settings.drain)
    with file.read_only(gate.data / "queue.db") as db:
        return min(
            timed(lambda: policy.choose(backlog.candidates(db, time.time(), [], [], {}).documents, situation))
            for _ in range(3)
        )


def costs(small, large):
    for gate in (small, large):
        wait_until_embedded(gate)
    watches = {gate: Stopwatch(gate, Authorization=f"Bearer {gate.token}") for gate in (small, large)}
    retains = {gate: Stopwatch(gate) for gate in (small, large)}
    work = {
        "Retain of 2 KB": (300, lambda gate: retains[gate](RETAIN, retain(str(uuid.uuid4()), 2000))),
        "Choosing the next operation": (30, choosing),
        "`/metrics`": (100, lambda gate: watches[gate]("/metrics")),
        "`status`": (100, lambda gate: watches[gate]("/admin/status")),
        "A page of `list`": (100, lambda gate: watches[gate]("/admin/documents?after=500")),
        "Start-up": (7, lambda gate: gate.stop() or timed(gate.start)),
    }
    rows = []
    for name, (times, measure) in work.items():
        few, many = map(median, zip(*[(measure(small), measure(large)) for _ in range(times)], strict=True))
        rows.append((name, f"{few * 1e3:.2f}", f"{many * 1e3:.2f}", f"{many / few:.2f}"))
    return rows


def file_mb(gate):
    return sum(path.stat().st_size for path in gate.data.glob("queue.db*")) / 1e6


def shrunk(gate):
    """Waits until the file has no free pages."""
    with file.read_only(gate.data / "queue.db") as db:
        wait_for(lambda: time.sleep(1) or not db.execute("PRAGMA freelist_count").fetchall()[0][0], 3600)


def idle_share(gate, seconds=60):
    before = cpu_seconds(gate.process.pid)
    time.sleep(seconds)
    return (cpu_seconds(gate.process.pid) - before) / seconds


def slowest_beside_the_check(gate):
    """A minute after its start, the gate checks the whole file."""
    gate.stop()
    gate.start()
    time.sleep(55)
    watch = Stopwatch(gate)
    return max(time.sleep(0.02) or watch(RETAIN, retain("note", 2000)) for _ in range(1200))


def last_append_over_first(gate):
    """Each of the last appends to one document is paired with a first append to another."""
    watch = Stopwatch(gate)

    def append(document):
        return watch(RETAIN, retain(document, 200, update_mode="append"))

    for _ in range(9800):
        append("chat")
    last, first = map(median, zip(*[(append("chat"), append(f"chat-{n}")) for n in range(200)], strict=True))
    return last / first


def large_replaces(gate):
    """Recall's p99 without and with them, which go to another bank, and how much the file grew."""
    body, replacing, done = json.dumps(retain("session", 8_000_000)).encode(), threading.Event(), threading.Event()
    recall, before = Stopwatch(gate), file_mb(gate)

    def replace():
        watch, count = Stopwatch(gate), 0
        while replacing.wait() and not done.is_set():
            count += bool(watch(RETAIN.replace("bank-0", "bank-1"), body))
        return count

    def recalls():
        return [recall("/v1/default/banks/bank-0/memories/recall", {"query": "bees"}) for _ in range(100)]

    with ThreadPoolExecutor() as threads:
        replaces, alone, beside = threads.submit(replace), [], []
        recalls()
        for _ in range(5):
            alone += recalls()
            replacing.set()
            beside += recalls()
            replacing.clear()
            time.sleep(0.5)
        done.set()
        replacing.set()
    time.sleep(3)
    return percentile(alone, 0.99), percentile(beside, 0.99), replaces.result(), file_mb(gate) - before


def main():
    with scratch() as folder, instant_hindsight(folder) as upstream:
        small, large = hsgate(folder / "small", upstream), hsgate(folder / "large", upstream)
        for gate, count in ((small, SMALL), (large, LARGE)):
            fill(gate, [(str(uuid.uuid4()), TEXT, "replace") for _ in range(count)])
        with small, large:
            table("Median cost", ["Work", f"{SMALL:,} documents, ms", f"{LARGE:,}, ms", "Ratio"], costs(small, large))
            rows = [("The slowest retain while the file is checked", f"{slowest_beside_the_check(large) * 1e3:.0f} ms")]
            rows.append(("The 10,000th append ÷ a first", f"{last_append_over_first(large):.2f}"))
            time.sleep(3)
            rows.append(("CPU while waiting for the window", f"{idle_share(large):.2%} of a core"))
            rows.append(
                ("Peak resident memory for all of the above", f"{resident_mb(large.process.pid, 'VmHWM'):.0f} MB")
            )

        with Rig() as rig:
            large.configure(hindsight_base_url=rig.url)
            with large:
                bank = Bank(rig.http, "bank-0")
                bank.outcome(bank.submit("d", "Alice keeps bees"))
                alone, beside, count, growth = large_replaces(large)
                peak, after = (resident_mb(large.process.pid, field) for field in ("VmHWM", "VmRSS"))
                indexing = Stopwatch(large)("/v1/default/banks/bank-1/memories/recall", {"query": "bees"})
        rows += [
            (
                "Recall's p99 alone, and beside back-to-back 8 MB replaces",
                f"{alone * 1e3:.0f} ms, {beside * 1e3:.0f} ms",
            ),
            ("The next recall in their own bank, which indexes the 8 MB", f"{indexing:.1f} s"),
            (f"Growth of the file after {count} of them", f"{growth:.1f} MB"),
            ("Resident memory at their peak, and after them", f"{peak:.0f} MB, {after:.0f} MB"),
        ]

        # With no model to wait for, counting each batch's tokens would take nearly all of the time.
        drain = QUICK | {"op_poll_interval_seconds": 0.0001, "max_append_tokens": 2_000_000}
        large.configure(hindsight_base_url=upstream, drain=drain)
        with large:
            full = file_mb(large)
            large.admin("flush")
            wait_for(lambda: time.sleep(5) or not large.admin("tally")["flushing"], 3600)
            assert large.metric("queue_writes") == 0
            rows.append(
                ("The file before the drain, and the moment that it ends", f"{full:,.0f} MB, {file_mb(large):,.0f} MB")
            )
            rows.append(
                (
                    "How long it then shrinks, and to what",
                    f"{timed(lambda: shrunk(large)):.0f} s, {file_mb(large):.0f} MB",
                )
            )
            rows.append(("Peak resident memory while draining", f"{resident_mb(large.process.pid, 'VmHWM'):.0f} MB"))
        table(f"With {LARGE:,} documents queued", ["Measure", "Result"], rows)
