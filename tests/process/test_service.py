"""Starting, reloading and stopping."""

import os
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from testkit.bank import Bank
from testkit.processes import wait_for
from tests.support.servers import serving


def test_one_line_says_where_and_when_and_no_file_is_left_in_the_folder(new_gate):
    gate = new_gate(windows=[{"start": "03:00", "end": "03:01", "days": ["sun"]}], timezone="Asia/Tokyo").start()
    (line,) = [line for line in gate.log.splitlines() if "event=started" in line]
    assert f"listen={gate.url} queue={gate.data}/queue.db next_window=" in line
    assert line.endswith(("T03:00:00+09:00", "=now"))
    assert {path.name for path in gate.folder.iterdir()} == {"config.yaml", "data", "log"}


def test_what_stops_a_start_is_said_in_one_line(new_gate):
    running = new_gate().start()
    damaged = new_gate()
    damaged.data.mkdir()
    (damaged.data / "queue.db").write_bytes(b"junk" * 1000)
    unloadable = new_gate().start()
    unloadable.stop()
    with closing(sqlite3.connect(unloadable.data / "queue.db")) as db, db:
        db.execute("INSERT INTO meta VALUES ('flushes', 'not JSON')")
    for gate, message in (
        (unloadable, "queue.db (JSONDecodeError)"),
        (new_gate(env={"HINDSIGHT_GATE_DATA": str(running.data)}), "Another gate is using"),
        (new_gate(listen=f"127.0.0.1:{running.port}"), "listen: cannot listen on"),
        (new_gate(listen="tcp:nonsense"), "listen: cannot listen on"),
        (new_gate(windos=[]), "did you mean windows?"),
        (damaged, "is damaged"),
    ):
        (line,) = gate.refuses_to_start().splitlines()
        assert message in line


def test_a_daemon_keeps_its_queue_to_itself(new_gate):
    daemon = new_gate()
    subprocess.run([part for part in daemon.command if part != "-n"], cwd=daemon.folder, env=daemon.env, check=True)
    try:
        wait_for(lambda: daemon.http.get("/healthz"))
        assert "Another gate" in new_gate(env={"HINDSIGHT_GATE_DATA": str(daemon.data)}).refuses_to_start()
    finally:
        os.kill(int((daemon.folder / "twistd.pid").read_text()), signal.SIGTERM)


def test_an_acknowledged_write_survives_kill_9(new_gate, rig):
    gate = new_gate().start()
    bank = Bank(gate.http)
    bank.append("d", "once")
    gate.stop(signal.SIGKILL)
    gate.start().flush()
    assert bank.on(rig).text("d") == "once"


def test_sighup_reloads_and_a_bad_file_changes_nothing(new_gate):
    gate = new_gate().start()
    Bank(gate.http).submit("d", "text")
    gate.configure(windows=[{"start": "00:00", "end": "24:00"}], listen="127.0.0.1:1")
    assert "needs_restart=listen" in gate.reload()
    wait_for(lambda: gate.metric("queue_depth") == 0)
    gate.configure(windows=[{"start": "late"}])
    assert "event=reload_refused" in gate.reload()
    assert gate.metric("in_window") == 1


def test_sigterm_finishes_the_requests_in_progress(new_gate):
    arrived = threading.Event()

    def answer(request):
        if request.path == "/slow":
            arrived.set()
            time.sleep(1)
        request.reply(200, b"x" * 5_000_000)

    with serving(answer) as url, ThreadPoolExecutor() as threads:
        gate = new_gate(url).start()
        reply = threads.submit(gate.http.get, "/slow")
        arrived.wait(5)
        for _ in range(5000):  # Further signals change nothing, however soon they follow the first.
            gate.process.terminate()
        gate.stop()
        assert (len(reply.result().content), gate.process.returncode) == (5_000_000, -signal.SIGTERM)
        assert ("Traceback" in gate.log, gate.log.count("Received SIGTERM")) == (False, 1)


def test_systemd_hears_of_readiness_health_and_stopping(new_gate, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("n") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path)
        systemd.settimeout(10)
        gate = new_gate(env={"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "3000000"}).start()
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        gate.stop()
        assert b"STOPPING=1" in iter(lambda: systemd.recv(99), None)


def test_with_an_activated_socket_a_client_waits_through_a_restart(new_gate):
    gate = new_gate(listen="systemd:domain=INET:name=http", env={"LISTEN_FDS": "1", "LISTEN_FDNAMES": "http"})
    with socket.create_server(("127.0.0.1", gate.port)) as held, ThreadPoolExecutor() as threads:
        gate.command = ["bash", "-c", f'LISTEN_PID=$$ exec "$@" 3<&{held.fileno()}', "-", *gate.command]
        gate.start(pass_fds=[held.fileno()]).stop()
        reply = threads.submit(httpx.get, f"{gate.url}/healthz", timeout=30, trust_env=False)
        gate.start(pass_fds=[held.fileno()])
        assert (reply.result().status_code, gate.cli("status").returncode) == (200, 0)


def test_the_command_line_finds_a_gate_on_a_unix_socket(new_gate):
    gate = new_gate(listen="unix:gate.sock")
    gate.spawn()
    assert wait_for(lambda: gate.cli("status").stdout).startswith("Healthy")


STEPPED_CLOCK = """
import pathlib, time
real, stepped = time.time, pathlib.Path(__file__).with_name("stepped")
time.time = lambda: real() - 3600 * stepped.exists()
"""


def test_the_drain_goes_on_when_the_clock_steps_back(new_gate, rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STEPPED_CLOCK)
    gate = new_gate(env={"PYTHONPATH": str(tmp_path)}).start()
    rig.control(delay=0.5)
    bank = Bank(gate.http)
    bank.submit("d", "text")
    gate.admin("flush")
    (tmp_path / "stepped").touch()
    assert gate.admin("status")["now"] < time.time() - 3500
    gate.drain(20)
    assert bank.on(rig).text("d") == "text"
