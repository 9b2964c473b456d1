"""The contestants, and how results are taken and printed."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path

from hsgate.config.settings import DrainSettings
from hsgate.hindsight.probe import NO_SUCH_OPERATION
from testkit.embedding import model_folder
from testkit.processes import GateProcess, client, cpu_seconds, free_port, wait_for

HERE = Path(__file__).parent


def need(program):
    return shutil.which(program) or shutil.which(program, path="/usr/sbin") or sys.exit(f"install {program} first")


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="hsgate-bench-") as folder:
        yield Path(folder)


def window(starts_in, minutes):
    start = (datetime.now(UTC) + timedelta(seconds=starts_in)).replace(second=0, microsecond=0)
    end = start + timedelta(minutes=minutes)
    return {"start": f"{start:%H:%M}", "end": f"{end:%H:%M}"}, start.timestamp(), end.timestamp()


def hsgate(folder, upstream, env=None, **settings):
    """With the default settings, but for a window that is sure to be closed."""
    own = {"timezone": "UTC", "windows": [window(12 * 3600, 360)[0]], "embedding_model": str(model_folder())}
    return GateProcess(folder, upstream, env, **own | settings)


def wait_until_embedded(gate):
    """The gate must be idle for longer than the indexer rests after a burst, which is up to a second."""
    before = -1
    while (now := cpu_seconds(gate.process.pid)) > before + 0.1:
        before = now
        time.sleep(3)


def baseline(folder, upstream, env=None, **settings):
    drain = DrainSettings().model_dump(exclude_none=True)
    gate = hsgate(folder, upstream, env, **settings | {"drain": drain})
    gate.command = [sys.executable, HERE / "baseline.py", "config.yaml"]
    return gate


@contextmanager
def nginx(folder, location):
    """One worker, with no access log. Gives its URL."""
    port = free_port()
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    upstream, _, rules = location.rpartition("---")
    (folder / f"{port}.conf").write_text(f"""
        daemon off; master_process off; pid {port}.pid; events {{}}
        http {{ access_log off; keepalive_requests 1000000; client_max_body_size 0; {temporary} {upstream}
                server {{ listen 127.0.0.1:{port}; default_type application/json; {rules} }} }}""")
    server = subprocess.Popen([need("nginx"), "-p", folder, "-c", f"{port}.conf", "-e", "stderr"])
    try:
        wait_for(lambda: client().get(f"http://127.0.0.1:{port}/"))
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def instant_hindsight(folder):
    """Answers anything at once with 4 KB, in which every operation is completed. It has no documents."""
    answer = json.dumps({"status": "completed", "padding": "x" * 4000})
    identity = f"""location = {NO_SUCH_OPERATION} {{ return 200 '{{"status": "not_found"}}'; }}"""
    documents = """location ~ /documents/ { return 404 '{"detail": "Document not found"}'; }"""
    return nginx(folder, f"{identity} {documents} location / {{ return 200 '{answer}'; }}")


class Stopwatch:
    """Times requests on one connection, with a client that adds little time of its own."""

    def __init__(self, server, **headers):
        self._connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        self._headers = {"Content-Type": "application/json"} | headers
        self._used_at = 0
        self.content = b""

    def __call__(self, path, body=None, method=None, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        if time.perf_counter() > self._used_at + 4:  # Hindsight closes a connection that is idle for 5 s.
            self._connection.close()
            self._connection.connect()
        began = time.perf_counter()
        self._connection.request(method or ("POST" if data else "GET"), path, data, self._headers | headers)
        reply = self._connection.getresponse()
        self.content = reply.read()
        self._used_at = time.perf_counter()
        assert reply.status == 200, (reply.status, self.content)
        return self._used_at - began


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def table(title, heads, rows):
    print(f"\n{title}\n")
    for row in chain([heads, ["---"] * len(heads)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
