"""What one heavy request costs the retains that arrive beside it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from bench.common import Stopwatch, hsgate, scratch, table, wait_until_embedded
from bench.scale import LARGE, TEXT, fill, retain
from testkit.bank import Bank
from testkit.processes import client, resident_mb
from testkit.rig import Rig

OTHER = "/v1/default/banks/other/memories"


def beside(gate, name, request):
    watch, taken = Stopwatch(gate), []
    watch(OTHER, retain("d", 2000))
    with ThreadPoolExecutor() as threads:
        began, heavy = time.perf_counter(), threads.submit(request)
        while not heavy.done():
            taken.append(watch(OTHER, retain("d", 2000)))
            time.sleep(0.005)
        heavy.result().raise_for_status()
    return name, f"{time.perf_counter() - began:.2f}", f"{max(taken) * 1e3:.0f}"


def peak_mb(folder, upstream, at_once, *, is_in_use=False):
    """The peak until the retains have been indexed. A gate that is in use has its embedding model loaded."""
    body = json.dumps(retain(None, 50_000_000)).encode()

    def send(_):
        headers = {"Content-Type": "application/json"}
        client(gate.url).post(OTHER, content=body, headers=headers).raise_for_status()

    with hsgate(folder / f"{at_once}-{is_in_use}", upstream) as gate, ThreadPoolExecutor(20) as threads:
        if is_in_use:
            Stopwatch(gate)(OTHER, retain("d", 2000))
        wait_until_embedded(gate)
        list(threads.map(send, range(at_once)))
        wait_until_embedded(gate)
        return round(resident_mb(gate.process.pid, "VmHWM"))


def memory(folder, upstream):
    rows = [
        (name, *(peak_mb(folder, upstream, count, is_in_use=is_in_use) for count in (0, 1, 20)))
        for name, is_in_use in {"Nothing": False, "One write": True}.items()
    ]
    table("Peak memory, MB", ["Queued before", "Idle", "One retain of 50 MB", "Twenty at once"], rows)


def main():
    with scratch() as folder, Rig() as rig:
        gate = hsgate(folder / "large", rig.url)
        fill(
            gate,
            [(f"d{n}", TEXT, "replace") for n in range(LARGE)] + [("chat", TEXT[:200], "append")] * 50_000,
            banks=1,
        )
        with gate:
            bank = Bank(client(gate.url), "bank-0")
            rows = [
                beside(gate, "Read a document with 50,000 appends", lambda: bank.document("GET", "chat")),
                beside(gate, "List the bank", lambda: bank.call("GET", "/documents")),
                beside(gate, "Search it with `q`", lambda: bank.call("GET", "/documents?q=needle")),
                beside(gate, "Delete it", lambda: bank.call("DELETE")),
            ]
        table(f"A bank with {LARGE:,} queued documents", ["Request", "Takes, s", "Slowest other retain, ms"], rows)
        memory(folder, rig.url)
