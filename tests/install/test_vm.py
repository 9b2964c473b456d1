"""`make vm`: the documented install under real systemd, and power cuts. The tests are steps, and run in order."""

import json
import random
import re
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest

from testkit.bank import Bank, prose
from testkit.processes import ROOT, client, wait_for
from testkit.rig import Rig
from tests.install import debian
from tests.install.releases import released_gate
from tests.install.vm import HINDSIGHT, Vm

CUTS_UNDER_LOAD = 9
BACKLOG = {f"note {n}": f"text {n}" for n in range(20_000)}  # So that the migration lasts long enough to be cut.
CLIENT = """
import http.client, os
answered = 0
while not os.path.exists("/run/restarted"):
    connection = http.client.HTTPConnection("127.0.0.1", 8889, timeout=300)
    connection.request("GET", "/readyz")
    assert connection.getresponse().status == 200
    open("/run/asking", "a").close()
    answered += 1
print(answered)
"""
RETAIN = """
from urllib.request import Request, urlopen
body = b'{"items": [{"content": "Alice keeps bees."}]}'
urlopen(Request("http://127.0.0.1:8889/v1/default/banks/b/memories", body, {"Content-Type": "application/json"}))
"""


def documented(heading, page="docs/install.md"):
    """The first block of commands under that heading, to be run in the user's clone."""
    return "cd ~/hsgate\n" + re.search(rf"# {heading}\n.*?```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def leave_a_format_1_queue(folder, hindsight):
    """With the release that wrote that format."""
    with released_gate(1, folder, hindsight.url) as gate:
        items = [{"document_id": name, "content": text} for name, text in BACKLOG.items()]
        for part in (items[:10_000], items[10_000:]):
            Bank(gate.http, "backlog").retain(*part).raise_for_status()
        Bank(gate.http, "chats").append("chat 0", "turn 0")
    return gate.data / "queue.db"


@pytest.fixture(scope="module")
def hindsight():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def vm(tmp_path_factory, hindsight):
    folder = tmp_path_factory.mktemp("vm")
    root = debian.make(folder / "root")
    debian.copy_clone(root / "root/hsgate")
    shutil.copy(leave_a_format_1_queue(folder / "released", hindsight), root / "root/format-1.db")
    debian.write(root / "root/client.py", CLIENT)
    debian.write(root / "etc/hsgate/env", f"HINDSIGHT_GATE_UPSTREAM={HINDSIGHT}\nHINDSIGHT_GATE_TZ=UTC+8\n")
    vm = Vm(root, folder, hindsight.port)
    try:
        vm.boot()
        yield vm
    finally:
        vm.cut_power()


def service(vm, name):
    return vm.run(f"systemctl show --value --property={name} hsgate")


def set_windows(vm, windows):
    vm.run(f"echo 'windows: {windows}' > /etc/hsgate/config.yaml; sync; systemctl reload hsgate")


def logged_in(vm, script):
    """Run it in a new login of a user who is not root."""
    script = f"set -e; PATH=~/.local/bin:$PATH\n{script}"
    return vm.run(f"runuser --login me --command {shlex.quote(script)}")


def test_a_user_installs_it_without_root_finds_it_running_at_the_next_login_and_removes_it(vm):
    vm.run("useradd --create-home me; cp -r /root/hsgate ~me; chown -R me ~me")
    said = logged_in(vm, f"export HINDSIGHT_GATE_UPSTREAM={HINDSIGHT}\n{documented('Set it up', 'README.md')}")
    assert "The gate has been started" in said

    vm.run("loginctl terminate-user me; while systemctl -q is-active user-$(id -u me).slice; do sleep 1; done")
    clean_stops = vm.run("journalctl -g event=stopped -o cat").splitlines()
    assert len(clean_stops) == 1
    said = logged_in(
        vm,
        f"""until systemctl --user -q is-active hsgate; do sleep 1; done
        hsgate pause; python3 -c {shlex.quote(RETAIN)}
        hsgate service uninstall; systemctl --user is-active hsgate || true""",
    )
    for expected in (
        "1 write in /home/me/.local/state/hsgate has not",
        f"{HINDSIGHT} in place of http://127.0.0.1:8889",
    ):
        assert expected in said
    assert said.endswith("inactive")


def test_the_gate_answers_as_soon_as_systemd_calls_it_started(vm):
    ask = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:8889/readyz').status)"
    said = vm.run(f'{documented("Install under systemd")}\npython3 -c "{ask}"')
    assert (f"Found Hindsight at {HINDSIGHT}." in said, said.endswith("200")) == (True, True), said


def test_the_command_line_finds_it(vm):
    assert vm.run("hsgate status").startswith("Healthy")
    checked = vm.run("hsgate check")
    assert vm.run("find /var/lib/hsgate ! -user hsgate") == ""
    for expected in ("/etc/hsgate/config.yaml", "T01:00:00+08:00", f"{HINDSIGHT} answers", "Clients to the gate"):
        assert expected in checked
    assert vm.run("hsgate backup /root/backup.db") == "Copied 0 writes."
    (refusal,) = vm.run("runuser -u nobody hsgate status", status=1).splitlines()
    assert "Run this with sudo" in refusal


def test_reload(vm):
    pid = service(vm, "MainPID")
    for windows, event in (("[]", "reloaded"), ("[late]", "reload_refused"), ("[]", "reloaded")):
        set_windows(vm, windows)
        wait_for(lambda event=event: f"event={event}" in vm.run("journalctl -u hsgate -g event=reload -n 1 || true"))
    assert (json.loads(vm.run("hsgate status --json"))["windows"], service(vm, "MainPID")) == ([], pid)


def test_the_watchdog_leaves_a_healthy_gate_and_restarts_one_that_hangs(vm):
    started = int(service(vm, "ActiveEnterTimestampMonotonic"))
    wait_for(lambda: time.sleep(2) or int(service(vm, "WatchdogTimestampMonotonic")) > started + 60e6, 120)
    assert service(vm, "NRestarts") == "0"
    vm.run(f"kill -STOP {service(vm, 'MainPID')}")
    wait_for(lambda: time.sleep(2) or (service(vm, "NRestarts"), service(vm, "SubState")) == ("1", "running"), 400)
    assert "Watchdog timeout" in vm.run("journalctl -u hsgate")


def test_it_can_listen_on_the_unix_socket_that_the_config_names(vm):
    (address,) = re.findall(r"unix:/[\w/]+\.sock", (ROOT / "config.yaml").read_text())
    vm.run(f"echo 'listen: {address}' >> /etc/hsgate/config.yaml; systemctl restart hsgate")
    assert (vm.run("cat /var/lib/hsgate/address"), vm.run("hsgate status")[:7]) == (address, "Healthy")


def test_with_the_socket_unit_a_restart_refuses_no_client(vm):
    vm.run(documented("Restarts that refuse no client"))
    pid = service(vm, "MainPID")
    answered = vm.run("""
        for client in 1 2 3; do python3 /root/client.py & clients="$clients $!"; done
        until [ -e /run/asking ]; do sleep 1; done; sleep 3
        systemctl restart hsgate; sleep 3; touch /run/restarted
        for client in $clients; do wait $client; done
    """)
    print(f"Requests answered across the restart: {sum(map(int, answered.split()))}.")
    assert service(vm, "MainPID") != pid


def test_a_power_cut_in_the_migration_from_format_1(vm):
    version = "import sqlite3; print(*sqlite3.connect('queue.db').execute('PRAGMA user_version').fetchone())"
    vm.run("""
        systemctl disable --now hsgate.socket hsgate.service
        echo HINDSIGHT_GATE_LISTEN=0.0.0.0:8889 >> /etc/hsgate/env
        cd /var/lib/hsgate; rm queue.db*; install -o hsgate -m 600 /root/format-1.db queue.db; sync
        systemctl start --no-block hsgate
        until [ -s queue.db-wal ]; do sleep 0.05; done; sync queue.db-wal
    """)
    vm.cut_power()
    vm.boot()
    assert vm.run(f'cd /var/lib/hsgate; test -s queue.db-wal; python3 -c "{version}"') == "1"
    vm.run("systemctl enable --now hsgate")
    items = [json.loads(line)["items"][0] for line in vm.run("hsgate export backlog").splitlines()]
    assert {item["document_id"]: item["content"] for item in items} == BACKLOG
    vm.run("hsgate drop backlog --waiting --yes")


class Load:
    """Three chats and an uploader. Each goes on until the power is cut."""

    def __init__(self, url):
        self.bank = Bank(client(url), "chats")
        self.turns, self.uploads = {"chat 0": [0], "chat 1": [], "chat 2": []}, {}
        self.cut = threading.Event()
        self._numbers = count(1)

    def chat(self, name):
        self.bank.append(name, f"turn {(number := next(self._numbers))}")
        self.turns[name].append(number)

    def upload(self):
        text = prose(5000, number := next(self._numbers))
        reply = self.bank.upload(text.encode(), document_id=f"file {number}").raise_for_status()
        assert reply.headers["x-hindsight-gate"] == "queued"
        self.uploads[f"file {number}"] = text

    def repeat(self, send, *arguments):
        try:
            while True:
                send(*arguments)
        except httpx.TransportError:
            assert self.cut.is_set()


def test_power_cuts_under_load_lose_and_double_nothing(vm, hindsight):
    set_windows(vm, "[{start: 00:00, end: 24:00}]\ndrain: {spacing_seconds: 0, submit_timeout_seconds: 10}")
    load, chance = Load(vm.gate_url), random.Random(0)
    for _ in range(CUTS_UNDER_LOAD):
        vm.run("systemctl start hsgate")
        load.cut.clear()
        before = len(load.uploads)
        with ThreadPoolExecutor() as threads:
            senders = [threads.submit(load.repeat, load.chat, name) for name in load.turns]
            senders.append(threads.submit(load.repeat, load.upload))
            try:
                wait_for(lambda before=before: len(load.uploads) > before + 1, 120)
                time.sleep(chance.uniform(0, 4))
            finally:
                load.cut.set()
                vm.cut_power()
        for sender in senders:
            sender.result()
        vm.boot()

    stored = load.bank.on(hindsight)
    assert stored.ids(), "the drain was never at work when the power was cut"
    vm.run("systemctl start hsgate; hsgate flush --wait")
    for name, acknowledged in load.turns.items():
        found = [int(line.split()[1]) for line in stored.text(name).splitlines()]
        assert found == sorted(set(found))
        assert set(acknowledged) <= set(found)
    assert {name: stored.text(name) for name in load.uploads} == load.uploads
    print(f"Found all of {sum(map(len, load.turns.values()))} turns and {len(load.uploads)} uploads.")
