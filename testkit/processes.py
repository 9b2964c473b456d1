"""Real processes on loopback: the gate through `twistd`, and what it takes to wait for one."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
QUICK = {"spacing_seconds": 0, "op_poll_interval_seconds": 0.03, "poll_interval_seconds": 0.1, "quiet_seconds": 0}
QUICK |= {"settle_seconds": 0}
"""Drain settings for a test about when work goes, which would take minutes on the defaults."""
IMPATIENT = QUICK | {"retry_backoff_seconds": 0.1, "max_attempts": 3, "op_deadline_seconds": 20}
"""The same, for a test about failures."""
_claims = ExitStack()
atexit.register(_claims.close)


def free_port():
    """One below the range that outgoing connections take theirs from, so that it stays free across a restart.

    It is claimed for as long as this process lives, since tests run side by side.
    """
    for port in range(20000 + os.getpid() % 100 * 100, 32000):
        with suppress(OSError), socket.socket() as probe, ExitStack() as unless_claimed:
            claim = unless_claimed.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0hsgate-tests-{port}")
            probe.bind(("127.0.0.1", port))
            _claims.push(unless_claimed.pop_all())
            return port
    raise OSError("no free port")


def wait_for(condition, seconds=60, what=""):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise TimeoutError(f"waited {seconds} s for {what or condition}")


def client(base_url="", **options):
    return httpx.Client(base_url=base_url, trust_env=False, verify=False, **{"timeout": 120} | options)


def resident_mb(pid, field="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_seconds(pid):
    """Of all its threads."""
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


class GateProcess:
    """A gate on the default settings, in a time zone where it is about noon, so that the default window is shut.

    It runs in a folder of its own, so that only the installed package can be what it runs.
    """

    def __init__(self, folder, upstream, env=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.data, self.config = self.folder / "data", self.folder / "config.yaml"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HINDSIGHT_GATE", "PYTHONPATH", "OTEL_"))}
        self.env = inherited | {"HINDSIGHT_GATE_DATA": str(self.data)} | (env or {})
        zone = f"UTC{12 - time.gmtime().tm_hour:+}"
        self.settings = {"listen": f"127.0.0.1:{self.port}", "hindsight_base_url": upstream, "timezone": zone}
        self.settings["embedding_model"] = "none"  # Most tests recall nothing, and each would fetch and load it.
        self.configure(**settings)
        self.command = [BIN / "twistd", "-n", "hsgate", "--config", "config.yaml"]
        self.http = client(self.url)
        self.process = None

    def configure(self, **settings):
        self.settings |= settings
        self.config.write_text(yaml.safe_dump(self.settings))

    def spawn(self, **options):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.env, stdout=log, stderr=log, **options
            )

    def start(self, **options):
        self.spawn(**options)
        wait_for(lambda: self.process.poll() is not None or self.http.get("/healthz").is_success, what="the gate")
        assert self.process.poll() is None, self.log
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait(90)

    def reload(self, **settings):
        """Change settings in the running gate. Returns the line that it logs in answer."""
        self.configure(**settings) if settings else None
        seen = self.log.count("event=reload")
        self.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: [line for line in self.log.splitlines() if "event=reload" in line][seen:])[0]

    def refuses_to_start(self):
        """What it printed as it exited with an error."""
        done = subprocess.run(self.command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1, done
        assert "Traceback" not in done.stdout + done.stderr, done
        return done.stderr

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def token(self):
        return (self.data / "admin.token").read_text().strip()

    def admin(self, path, **body):
        method = "POST" if path in ("flush", "pause", "resume", "retry", "drop", "release") else "GET"
        reply = self.http.request(
            method, f"/admin/{path}", json=body, headers={"Authorization": f"Bearer {self.token}"}
        )
        return reply.raise_for_status().json()

    def flush(self, seconds=120):
        self.admin("flush")
        wait_for(lambda: not self.admin("tally")["flushing"], seconds, "the flush to end")

    def drain(self, seconds=120):
        """Flush until nothing is left but what is set aside."""
        wait_for(lambda: self.flush(seconds) or not self.admin("tally")["writes"], seconds, "an empty queue")

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"hindsight_gate_{name} "))

    def cli(self, *arguments, **options):
        command = [BIN / "hsgate", *arguments]
        return subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, **options)
