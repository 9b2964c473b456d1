"""Host names, and a gate that is pointed at itself."""

import json
import ssl

import pytest
import trustme

from testkit.bank import Bank
from testkit.processes import wait_for
from tests.support.servers import serving

DOCKER_NAMES = ["hindsight_api", "my--hindsight", "Stack_hindsight_1.net_", "hindsight-"]


@pytest.fixture
def names(tmp_path):
    """An environment in which those names are loopback's, as Docker's DNS would have it."""
    (tmp_path / "sitecustomize.py").write_text(
        "import socket\n"
        "real = socket.getaddrinfo\n"
        f"socket.getaddrinfo = lambda host, *rest: real('127.0.0.1' if host.lower() in {str(DOCKER_NAMES).lower()} "
        "else host, *rest)\n"
    )
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("name", DOCKER_NAMES)
def test_any_name_that_docker_allows_works(new_gate, rig, names, name):
    url = rig.url.replace("127.0.0.1", name)
    gate = new_gate(url, env=names, busy=[{"url": f"{url}/health", "json": "status", "equals": "busy"}]).start()
    bank = Bank(gate.http)
    bank.submit("d", "some text")
    assert bank.call("POST", "/memories/recall", json={"query": "text"}).json()["results"][0]["queued"]
    gate.drain()
    assert (bank.on(rig).text("d"), gate.http.get("/health").status_code) == ("some text", 200)
    checked = gate.cli("check").stdout
    assert "answers, and is version 1.2.0" in checked
    assert "status is healthy, so the GPU is idle" in checked


@pytest.mark.parametrize(("certified", "status"), [("hindsight_api", 200), ("other_name", 502), ("name.invalid", 502)])
def test_such_a_name_is_verified_over_https(new_gate, names, tmp_path, certified, status):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("idna.encode", lambda name, **_: name.encode())  # trustme holds names to IDNA too.
        authority.issue_cert(certified).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(lambda request: request.reply(200, b"{}"), context) as url:
        env = names | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        gate = new_gate(url.replace("localhost", "hindsight_api"), env=env).start()
        assert [gate.http.get(path).status_code for path in ("/relayed", "/version")] == [status, status]


def test_a_gate_that_is_pointed_at_itself_says_so(new_gate):
    gate = new_gate()
    gate.env["HINDSIGHT_GATE_UPSTREAM"] = gate.url
    assert gate.start().http.get("/health").status_code == 508
    assert wait_for(lambda: "it is an hsgate" in gate.admin("status")["verdict"]["text"])
    checked = gate.cli("check", "--json")
    assert checked.returncode == 2
    assert json.loads(checked.stdout)["changes"][0].startswith("Set HINDSIGHT_GATE_UPSTREAM to")
