"""What the model proxy itself costs. That needs no real model."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

from bench.common import hsgate, scratch, table
from testkit.processes import cpu_seconds, free_port, wait_for
from tests.support.servers import serving

EVENT = b'data: {"choices":[{"index":0,"delta":{"content":" token"}}],"padding":"%b"}\n\n' % (b"x" * 150)
STREAMS, TOKENS_A_SECOND, SECONDS = 32, 50, 10


def stream_tokens(request):
    tokens, began = int(request.body() or 0), time.monotonic()
    request.head(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
    for number in range(tokens):
        time.sleep(max(began + (number + 1) / TOKENS_A_SECOND - time.monotonic(), 0))
        request.wfile.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
    request.wfile.write(b"0\r\n\r\n")


def first_token_seconds(connection, tokens):
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", str(tokens))
    reply = connection.getresponse()
    first = reply.read(len(EVENT))
    seconds = time.perf_counter() - began
    assert first + reply.read() == EVENT * tokens
    return seconds


def overhead(folder):
    address = f"127.0.0.1:{free_port()}"
    with (
        serving(stream_tokens) as url,
        hsgate(folder, url + "/none", model={"base_url": url, "listen": address}) as gate,
    ):
        wait_for(lambda: gate.admin("status")["searchable"]["by_meaning"])
        with closing(HTTPConnection(url.removeprefix("http://"))) as direct, closing(HTTPConnection(address)) as proxy:
            pairs = [(first_token_seconds(direct, 1), first_token_seconds(proxy, 1)) for _ in range(200)]
        before, began = cpu_seconds(gate.process.pid), time.monotonic()
        with ThreadPoolExecutor(STREAMS) as threads:
            connections = [HTTPConnection(address) for _ in range(STREAMS)]
            list(threads.map(first_token_seconds, connections, [TOKENS_A_SECOND * SECONDS] * STREAMS))
        share = (cpu_seconds(gate.process.pid) - before) / (time.monotonic() - began)
    yield "Added to a person's first token", f"{median(ours - theirs for theirs, ours in pairs) * 1e3:.1f} ms"
    yield f"The gate's CPU for {STREAMS} streams of {TOKENS_A_SECOND} tokens a second", f"{share:.0%} of a core"


def main():
    with scratch() as folder:
        table("The model proxy's own cost", ["Measure", "Result"], overhead(folder / "overhead"))
