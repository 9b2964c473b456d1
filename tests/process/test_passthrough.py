import gzip
import hashlib
import queue
import resource
import select
import socket
import ssl
import sys
import threading
import time
from contextlib import ExitStack
from http.client import HTTPConnection, IncompleteRead

import pytest
import trustme

from testkit.processes import GateProcess, free_port, resident_mb
from tests.support.servers import serving

MB = 1 << 20
GATES_OWN_CHECKS = ("/prefix/version", "/prefix/health", "/prefix/v1/default/banks/hsgate/")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")


class Upstream:
    def __init__(self):
        self.answer = None
        self.seen = queue.Queue()

    def __call__(self, request):
        if request.path.startswith(GATES_OWN_CHECKS):
            request.reply(200, b"{}")
        else:
            self.seen.put(self.answer(request))


@pytest.fixture(scope="module")
def upstream():
    upstream = Upstream()
    with serving(upstream) as upstream.url:
        yield upstream


@pytest.fixture(scope="module")
def gate(upstream, tmp_path_factory):
    limits = {"retain_body_bytes": MB, "passthrough_body_bytes": 300 * MB}
    folder = tmp_path_factory.mktemp("gate")
    with GateProcess(folder, upstream.url + "/prefix/", proxy_timeout_seconds=1, limits=limits) as gate:
        yield gate
    assert "Traceback" not in gate.log


@pytest.fixture
def connection(gate, upstream):
    upstream.seen = queue.Queue()
    connection = HTTPConnection("127.0.0.1", gate.port, timeout=30)
    yield connection
    connection.close()


def test_a_request_and_its_reply_go_verbatim(connection, upstream):
    target, packed = "/v1/a%2Fb//c;d/../%ff?x=%7e&x=a+b&y=[|]&&z", gzip.compress(b"text" * 1000)
    returned = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]

    def answer(request):
        body = request.body()
        request.reply(418, packed, *returned)
        return request.command, request.path, sorted(request.headers.items()), body

    upstream.answer = answer
    for _ in range(2):  # The first reply's cookies must not come back with the second request.
        connection.putrequest("PROPFIND", target, skip_accept_encoding=True)
        for header in (
            ("X-Twice", "1"),
            ("X-Twice", "2"),
            ("Content-Length", "3"),
            ("Connection", "X-Hop"),
            ("X-Hop", "1"),
        ):
            connection.putheader(*header)
        connection.endheaders(b"\x00\xff!")
        reply = connection.getresponse()
        assert (reply.status, reply.read()) == (418, packed)
        assert sorted(reply.getheaders()) == sorted([*returned, ("Content-Length", str(len(packed)))])
        forwarded = [
            ("Content-Length", "3"),
            ("Host", upstream.url[7:]),
            ("Via", "1.1 hsgate"),
            ("X-Twice", "1"),
            ("X-Twice", "2"),
        ]
        assert upstream.seen.get(timeout=5) == ("PROPFIND", "/prefix" + target, forwarded, b"\x00\xff!")


@pytest.mark.parametrize(("method", "status", "length"), [("HEAD", 200, "7"), ("GET", 204, None), ("GET", 304, None)])
def test_a_reply_with_no_body_gets_no_length_of_the_gates(connection, upstream, method, status, length):
    upstream.answer = lambda request: request.head(status, *([("Content-Length", length)] if length else []))
    connection.request(method, "/x")
    reply = connection.getresponse()
    assert (reply.status, reply.getheader("Content-Length"), reply.read()) == (status, length, b"")


def test_a_redirect_is_not_followed_and_does_not_lead_around_the_gate(gate, upstream):
    for location, shown in (
        ("https://other.example/x", "https://other.example/x"),
        (f"{upstream.url}/prefix/mcp/", "/mcp/"),
    ):
        upstream.answer = lambda request, location=location: request.reply(307, b"", ("Location", location))
        assert gate.http.get("/mcp").headers["location"] == shown


def test_an_event_stream_flows_at_once_outlasts_the_timeout_and_ends_with_its_client(connection, upstream):
    go_on = queue.Queue()

    def answer(request):
        if request.path == "/prefix/silent":
            return request.wait_for_hang_up()
        request.head(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
        request.wfile.write(go_on.get(timeout=10))
        return request.rfile.read(1)

    upstream.answer = answer
    connection.request("GET", "/mcp/b/")
    reply = connection.getresponse()
    silent = HTTPConnection(connection.host, connection.port)
    silent.request("GET", "/silent")
    assert (silent.getresponse().status, upstream.seen.get(timeout=5)) == (504, b"")  # The timeout has passed.
    go_on.put(b"9\r\ndata: 1\n\n\r\n")
    assert reply.readline() == b"data: 1\n"
    connection.close()
    assert upstream.seen.get(timeout=5) == b""


def test_a_disconnect_before_the_reply_reaches_hindsight(new_gate):
    arrived, closed = queue.Queue(), queue.Queue()

    def answer(request):
        if request.path == "/slow":
            arrived.put(True)
            closed.put(select.select([request.connection], [], [], 10)[0])

    with serving(answer) as url, socket.create_connection(("127.0.0.1", new_gate(url).start().port)) as client:
        client.sendall(b"GET /slow HTTP/1.1\r\nHost: x\r\n\r\n")
        arrived.get(timeout=5)
        client.close()
        assert closed.get(timeout=5)


@pytest.mark.parametrize("then", ["closes", "falls silent"])
def test_a_cut_reply_does_not_look_whole(connection, upstream, then):
    def answer(request):
        request.head(200, ("Transfer-Encoding", "chunked"))
        request.wfile.write(b"4\r\nhalf\r\n")
        request.close_connection = True
        time.sleep(0.1) if then == "closes" else request.rfile.read(1)

    upstream.answer = answer
    connection.request("GET", "/x")
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        connection.getresponse().read()


def test_silence_is_504_and_no_hindsight_is_502(gate, upstream, new_gate):
    upstream.answer = lambda request: request.rfile.read(1)
    silent, absent = gate.http.get("/x"), new_gate(f"http://127.0.0.1:{free_port()}").start().http.get("/x")
    assert [(reply.status_code, "Hindsight" in reply.json()["detail"]) for reply in (silent, absent)] == [
        (504, True),
        (502, True),
    ]


@needs_proc
def test_memory_stays_flat_on_a_large_upload_and_a_slow_reader(gate, connection, upstream):
    can_write_no_more = threading.Event()

    def answer(request):
        received = hashlib.sha256()
        for _ in range(200):
            received.update(request.rfile.read(MB))
        request.head(200, ("Content-Length", 200 * MB))
        for _ in range(200):
            if not select.select([], [request.connection], [], 0.2)[1]:
                can_write_no_more.set()
            request.wfile.write(b"y" * MB)
        can_write_no_more.set()
        return received.digest()

    upstream.answer = answer
    gate.configure(proxy_timeout_seconds=60)
    gate.reload()
    before = resident_mb(gate.process.pid, "VmHWM")
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    connection.request("POST", "/v1/default/banks/b/files/retain", (b"x" * MB for _ in range(200)), headers)
    reply = connection.getresponse()
    assert can_write_no_more.wait(60)
    assert sum(map(len, iter(lambda: reply.read(MB), b""))) == 200 * MB
    assert upstream.seen.get(timeout=5) == hashlib.sha256(b"x" * 200 * MB).digest()
    assert resident_mb(gate.process.pid, "VmHWM") - before < 20
    gate.configure(proxy_timeout_seconds=1)
    gate.reload()


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 2000000\r\nExpect: 100-continue\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n200000\r\n" + b"x" * (MB + 1),
    ],
    ids=["by length", "chunked"],
)
def test_a_body_past_the_limit_is_refused_before_it_ends(gate, rest):
    with socket.create_connection(("127.0.0.1", gate.port), timeout=5) as client:
        client.sendall(b"POST /v1/default/banks/b/memories HTTP/1.1\r\nHost: x\r\n" + rest)
        assert client.recv(1000).startswith(b"HTTP/1.1 413 ")


def test_https_is_verified(new_gate, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(lambda request: request.reply(200, b'{"api_version": "1.2.0"}'), context) as url:
        for env, status in (({"SSL_CERT_FILE": str(tmp_path / "ca.pem")}, 200), ({}, 502)):
            gate = new_gate(url, env=env).start()
            assert [gate.http.get(path).status_code for path in ("/relayed", "/version")] == [status, status]


@pytest.mark.parametrize(("size", "status"), [(20_000, 200), (200_000, 431)])
def test_a_long_header_passes_or_is_refused_in_words(connection, upstream, size, status):
    upstream.answer = lambda request: request.reply(200, b"%d" % len(request.headers["X-Long"]))
    connection.request("GET", "/x", headers={"X-Long": "x" * size})
    reply = connection.getresponse()
    assert (reply.status, reply.read()[:5]) == (status, b"20000" if status == 200 else b'{"det')


def test_idle_connections_make_room_and_busy_ones_are_left(new_gate):
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    go_on = threading.Event()

    def answer(request):
        request.reply(200, b"{}" if request.path != "/slow" or go_on.wait(60) else b"")

    with serving(answer) as url, ExitStack() as sockets:
        gate = new_gate(url).start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
        busy = HTTPConnection("127.0.0.1", gate.port)
        busy.request("GET", "/slow")
        for _ in range(50):  # A few at a time, or the kernel would make those beyond its backlog wait for a second.
            for _ in range(40):
                sockets.enter_context(socket.create_connection(("127.0.0.1", gate.port)))
            assert gate.http.get("/healthz", headers={"Connection": "close"}).status_code == 200
        go_on.set()
        assert busy.getresponse().status == 200
    assert len(gate.log.splitlines()) < 20
