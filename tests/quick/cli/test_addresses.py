"""The address at which Hindsight reaches the model proxy."""

import socket
from ipaddress import IPv4Address

import pytest

from hsgate.cli import addresses, hindsight_process

URL = "http://localhost:8888"


def routes(gateway):
    return f"Iface\tDestination\tGateway\neth0\t00000000\t{socket.htonl(int(IPv4Address(gateway))):08X}\t0003\n"


@pytest.mark.parametrize(
    ("gateways", "expected"),
    [
        ([], "127.0.0.1"),
        (["127.0.0.9"], "127.0.0.9"),
        (["127.0.0.9", "192.0.2.1"], "127.0.0.1"),
        (["240.0.0.9"], "127.0.0.1"),
    ],
    ids=["unseen", "in a container", "also on this machine's network", "behind a gateway that is not this machine"],
)
def test_a_hindsight_on_loopback_may_be_in_a_container(tmp_path, gateways, expected):
    processes = {"self": (b"hsgate\0", "192.0.2.1"), "7": (b"vi\0hindsight-api.txt.bak\0", "127.0.0.7")}
    processes |= {f"{n}": (b"python\0/app/bin/hindsight-api\0", gateway) for n, gateway in enumerate(gateways)}
    for name, (command, gateway) in processes.items():
        (tmp_path / name / "net").mkdir(parents=True)
        (tmp_path / name / "cmdline").write_bytes(command)
        (tmp_path / name / "net/route").write_text(routes(gateway))
    assert addresses.host_for(URL, tmp_path) == expected


@pytest.mark.parametrize(
    ("endpoint", "url"),
    [
        ("tcp:9000:interface=0.0.0.0", "http://172.17.0.1:9000"),
        (r"tcp6:9000:interface=\:\:1", "http://[::1]:9000"),
        ("systemd:domain=INET:name=model", "http://172.17.0.1:8890"),
    ],
)
def test_the_line_for_each_kind_of_endpoint(endpoint, url):
    assert addresses.lines_for_hindsight(endpoint, "172.17.0.1")[0] == f"HINDSIGHT_API_LLM_BASE_URL={url}/hindsight/v1"


@pytest.mark.parametrize(
    ("gateway", "group", "said"),
    [
        ("172.17.0.1", "/docker/1", "runs in a container"),
        ("192.0.2.1", "/system.slice/hindsight.service", "`systemctl edit hindsight.service`"),
        ("192.0.2.1", "/user.slice/user@1000.service/hindsight.service", "`systemctl --user edit hindsight.service`"),
        ("192.0.2.1", "/user.slice/user@1000.service/app.slice/terminal.service", "depends on how"),
    ],
)
def test_hindsights_process_may_show_where_its_settings_go(tmp_path, gateway, group, said):
    for name, command, its_gateway in (("self", b"hsgate\0", "192.0.2.1"), ("7", b"hindsight-api\0", gateway)):
        (tmp_path / name / "net").mkdir(parents=True)
        (tmp_path / name / "cmdline").write_bytes(command)
        (tmp_path / name / "net/route").write_text(routes(its_gateway))
        (tmp_path / name / "cgroup").write_text(f"0::{group}\n")
    assert said in hindsight_process.where_settings_go(tmp_path)[0]
