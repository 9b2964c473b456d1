"""Each stated limit, crossed against a gate whose memory and processor time are capped."""

import json
import resource
import select
import socket
import time

from bench.common import hsgate, instant_hindsight, scratch, table
from testkit.processes import resident_mb, wait_for

MIB = 1 << 20
RETAIN = "/v1/default/banks/b/memories"


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (512 * MIB, 512 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def send(gate, path, body=b"", length=None, chunks=0):
    """The status, and the seconds from the first byte sent to the first received."""
    framing = "Transfer-Encoding: chunked" if chunks else f"Content-Length: {length or len(body)}"
    with socket.create_connection(("127.0.0.1", gate.port), timeout=30) as client:
        began = time.perf_counter()
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n{framing}\r\n\r\n".encode() + body
        )
        for _ in range(chunks):
            if select.select([client], [], [], 0)[0]:
                break
            client.sendall(b"%x\r\n%b\r\n" % (MIB, bytes(MIB)))
        return int(client.recv(100).split()[1]), time.perf_counter() - began


def main():
    def one(content, rest=b""):
        return b'{"items": [{"content": "%b"%b}]}' % (content, rest)

    cases = {
        "Retain that declares 10 GiB": {"path": RETAIN, "length": 10 << 30},
        "Chunked retain past 64 MiB": {"path": RETAIN, "chunks": 100},
        "Passthrough that declares 10 GiB": {"path": "/upload", "length": 10 << 30},
        "Chunked passthrough past 1 GiB": {"path": "/upload", "chunks": 1100},
        "100,000 levels of nesting": {"path": RETAIN, "body": one(b"a", b', "x": ' + b"[" * 100_000)},
        "60 MiB of empty arrays": {"path": RETAIN, "body": one(b"a", b', "x": [' + b"[]," * 20 * MIB + b"[]]")},
        "10,001 items": {"path": RETAIN, "body": json.dumps({"items": [{"content": "a"}] * 10_001}).encode()},
        "490,000 tags that are not text": {"path": RETAIN, "body": one(b"a", b', "tags": [' + b"1," * 490_000 + b"1]")},
        "A queue at its limit": {"path": RETAIN, "body": one(b"a" * 2 * MIB), "limits": {"queue_bytes": "1MiB"}},
        "Within the limits: a retain of 63 MiB": {"path": RETAIN, "body": one(b"a" * 63 * MIB)},
    }
    rows = []
    with scratch() as folder, instant_hindsight(folder) as upstream:
        for number, (name, case) in enumerate(cases.items()):
            gate = hsgate(folder / str(number), upstream, limits=case.pop("limits", {})).start(preexec_fn=cap)
            try:
                wait_for(lambda gate=gate: gate.admin("status")["searchable"]["by_meaning"])
                status, seconds = send(gate, **case)
                rows.append((name, status, f"{seconds * 1e3:,.0f}", f"{resident_mb(gate.process.pid, 'VmHWM'):.0f}"))
            finally:
                gate.stop()
    table("Under a cap of 512 MiB and 20 s of CPU", ["Request", "Status", "Answered in, ms", "Peak memory, MB"], rows)
