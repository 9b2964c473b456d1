"""`hsgate service`, with programs that only log their arguments in place of systemctl and launchctl."""

import plistlib
import shlex
import shutil
import subprocess
import sys

import pytest

from testkit.bank import Bank
from testkit.processes import free_port

ON_A_MAC = """
from hsgate.cli import main, user_service
user_service.for_this_system = lambda _: user_service.Launchd()
main.main()
"""
ODD = 'a "b" 100% $HOME'


@pytest.fixture
def gate(new_gate, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in ("systemctl", "launchctl"):
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
        (programs / name).chmod(0o755)
    signal = {"url": "http://127.0.0.1:9/", "metric": "load", "headers": {"Authorization": "${TOKEN}"}}
    model = {"base_url": "http://127.0.0.1:9", "listen": f"127.0.0.1:{free_port()}"}
    env = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": "", "PATH": str(programs), "TOKEN": ODD, "OTHER": "private"}
    gate = new_gate(env=env, busy=[signal], model=model)
    gate.env = env | {"HINDSIGHT_GATE_DATA": str(gate.data), "https_proxy": "http://127.0.0.1:9"}
    return gate


def test_a_user_unit_starts_the_gate_and_its_removal_says_what_is_left(gate, rig, tmp_path):
    gate.config.write_text(gate.config.read_text(), "utf-16")  # As Notepad may save it.
    gate.cli("service", "install", check=True)
    unit = tmp_path / ".config/systemd/user/hsgate.service"
    settings = dict(line.split("=", 1) for line in unit.read_text().splitlines() if "=" in line)
    variables = dict(each.replace("%%", "%").split("=", 1) for each in shlex.split(settings["Environment"]))
    copied = {name: gate.env[name] for name in ("HINDSIGHT_GATE_DATA", "TOKEN", "https_proxy")}
    assert (variables, unit.stat().st_mode & 0o777) == (copied | {"HINDSIGHT_GATE_CONFIG": str(gate.config)}, 0o600)
    if analyze := shutil.which("systemd-analyze"):
        assert "hsgate.service" not in subprocess.run([analyze, "verify", unit], capture_output=True, text=True).stderr

    shell = {name: value for name, value in gate.env.items() if name not in variables}
    gate.command, gate.env = shlex.split(settings["ExecStart"]), shell | variables
    Bank(gate.start().http).submit("d", "Alice keeps bees.")
    gate.stop()
    gate.env = shell
    said = gate.cli("service", "uninstall", check=True).stdout
    for part in (f"1 write in {gate.data} has not", f"_DATA={gate.data}\n", f"--config {gate.config}\n"):
        assert part in said
    for address in (f"{rig.url} in place of {gate.url}", "BASE_URL=http://127.0.0.1:9/v1"):
        assert address in said
    calls = (tmp_path / "calls").read_text().replace("--user ", "").splitlines()
    assert (calls, unit.exists()) == (
        ["daemon-reload", "enable hsgate", "restart hsgate", "disable --now hsgate"],
        False,
    )
    assert "No service is installed" in gate.cli("service", "uninstall").stderr


def test_on_a_mac_it_is_a_launchd_agent(gate, tmp_path):
    def service(action):
        command = [sys.executable, "-c", ON_A_MAC, "service", action]
        return subprocess.run(command, cwd=gate.folder, env=gate.env, capture_output=True, text=True, check=True).stdout

    service("install")
    agent = plistlib.loads((file := tmp_path / "Library/LaunchAgents/hsgate.plist").read_bytes())
    gate.command = agent["ProgramArguments"]
    assert (agent["EnvironmentVariables"]["TOKEN"], gate.start().http.get("/readyz").status_code) == (ODD, 200)
    assert ("Nothing is queued" in service("uninstall"), file.exists()) == (True, False)
    verbs = [line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()]
    assert verbs == ["print", "bootout", "bootstrap", "print", "bootout"]


def test_it_installs_nothing_that_could_not_start(gate, tmp_path):
    assert "hsgate init" in gate.cli("service", "install", "--config", "absent.yaml").stderr
    with gate:
        assert "already running" in gate.cli("service", "install").stderr
    gate.configure(windows="never")
    assert gate.cli("service", "install").returncode == 2
    assert not (tmp_path / ".config").exists()
