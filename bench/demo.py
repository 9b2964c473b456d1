"""Real Hindsight, the stand-in model and the gate, with a day's traffic queued. Ctrl-C removes all of it."""

import signal
import time
from contextlib import suppress

from bench.common import hsgate, scratch, window
from bench.day import day
from testkit.bank import Bank
from testkit.rig import Rig


def send(gate, traffic):
    for name, item in traffic:
        Bank(gate.http, name).retain(item).raise_for_status()


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Hindsight. The first time, this installs it too.", flush=True)
    drain = {"max_attempts": 1, "spacing_seconds": 0.1, "op_poll_interval_seconds": 0.2}
    with suppress(KeyboardInterrupt), Rig() as rig, scratch() as folder:
        rig.control(delay=0.2, fail_on="unreadable")
        with hsgate(folder, rig.url, drain=drain, windows=[window(5 * 3600, 360)[0]]) as gate:
            print("Draining yesterday's traffic, and queueing today's.", flush=True)
            send(gate, [*day(seed=1), ("notes", {"document_id": "Vault/Scan 12.md", "content": "An unreadable scan."})])
            gate.flush()
            send(gate, day(seed=2))
            print(f"\nThe page:  {gate.cli('page').stdout.strip()}")
            print(f"The CLI:   HINDSIGHT_GATE_DATA={gate.data} .venv/bin/hsgate status", flush=True)
            time.sleep(24 * 3600)


if __name__ == "__main__":
    main()
