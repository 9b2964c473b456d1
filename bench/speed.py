"""Throughput against the baseline and nginx, and latency against real Hindsight."""

import re
import subprocess
import time
from statistics import median

from bench.common import HERE, Stopwatch, baseline, hsgate, instant_hindsight, need, nginx, scratch, table
from bench.day import day, final_documents
from testkit.bank import Bank
from testkit.rig import Rig

ROUNDS, SECONDS = 5, 3
BANK = "/v1/default/banks/bench"


def wrk(url, connections, *options):
    """Requests a second, and the median seconds for one."""
    command = [need("wrk"), "-t1", f"-c{connections}", f"-d{SECONDS}s", "--timeout=10s", "--latency", *options, url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in output and "Socket errors" not in output, output
    time.sleep(0.2)  # Requests that wrk left behind are not the next contestant's to pay for.
    p50, unit = re.search(r"50%\s+([\d.]+)(\w+)", output).groups()
    return float(re.search(r"Requests/sec:\s+(\S+)", output)[1]), float(p50) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


def race(name, urls, path, connections, *options):
    rounds = [{who: wrk(url + path, connections, *options)[0] for who, url in urls.items()} for _ in range(ROUNDS)]
    rates = {who: median(each[who] for each in rounds) for who in urls}
    shown = [f"{rates[who]:,.0f}" if who in rates else "" for who in ("baseline", "hsgate", "nginx")]
    return name, *shown, f"{rates['hsgate'] / rates['baseline']:.1f}"


def throughput(folder):
    subprocess.run([need("cc"), "-shared", "-fPIC", "-o", folder / "slow.so", HERE / "slow_sync.c"], check=True)
    slow = {"LD_PRELOAD": str(folder / "slow.so")}
    with instant_hindsight(folder) as upstream:
        proxy = f"""upstream hindsight {{ server {upstream.removeprefix("http://")}; keepalive 64; }} ---
            location / {{ proxy_pass http://hindsight; proxy_http_version 1.1; proxy_set_header Connection ""; }}"""
        with (
            hsgate(folder / "ours", upstream, slow) as ours,
            baseline(folder / "theirs", upstream, slow) as theirs,
            nginx(folder, proxy) as limit,
        ):
            gates = {"baseline": theirs.url, "hsgate": ours.url}
            rows = [
                race("Passthrough, 4 KB reply, 1 connection", gates | {"nginx": limit}, f"{BANK}/tags", 1),
                race("The same, 32 connections", gates | {"nginx": limit}, f"{BANK}/tags", 32),
                race(
                    "Durable retain of 2 KB, 32 connections, 2 ms fsync",
                    gates,
                    f"{BANK}/memories",
                    32,
                    "-s",
                    HERE / "retain.lua",
                ),
            ]
    table("Requests a second", ["Work", "Baseline", "hsgate", "nginx", "hsgate ÷ baseline"], rows)


def latency(folder):
    with Rig() as rig, hsgate(folder / "latency", rig.url) as gate:
        bank = Bank(rig.http, "bench")
        for _, item in final_documents(day()):
            bank.retain(item).raise_for_status()
        bank.settle()
        watches = {server: Stopwatch(server) for server in (rig, gate)}

        def compare(name, rounds, measure):
            times = {rig: [], gate: []}
            for number in range(rounds):
                for server in (rig, gate) if number % 2 else (gate, rig):
                    times[server].append(measure(server))
                    bank.settle(600)  # Neither is timed while Hindsight works off the other's turn.
            direct, through = median(times[rig]), median(times[gate])
            return name, f"{direct * 1e3:.2f}", f"{through * 1e3:.2f}", f"{through / direct:.3f}"

        def back_to_back(path, script):
            return lambda server: wrk(server.url + BANK + path, 1, "-s", HERE / script)[1]

        def alone(server):
            return watches[server](f"{BANK}/memories", {"items": [{"content": "lorem ipsum " * 170}], "async": True})

        rows = [
            compare("Recall", 4 * ROUNDS, back_to_back("/memories/recall", "recall.lua")),
            compare("Acknowledgement of a 2 KB retain, after a rest", 100, alone),
            compare("The same, back to back", ROUNDS, back_to_back("/memories", "retain.lua")),
        ]
    table("On real Hindsight, 1 connection, p50", ["Request", "Direct, ms", "Through hsgate, ms", "Ratio"], rows)


def main():
    with scratch() as folder:
        throughput(folder)
        latency(folder)
