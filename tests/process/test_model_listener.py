"""The model proxy on real sockets."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from testkit.processes import QUICK, client, free_port, resident_mb, wait_for
from tests.support.servers import serving

CHAT = "/v1/chat/completions"


@pytest.fixture
def proxy(new_gate):
    def make(url):
        port = free_port()
        gate = new_gate(drain=QUICK, model={"base_url": f"{url}/v1", "listen": f"127.0.0.1:{port}"})
        gate.model, gate.model_port = client(f"http://127.0.0.1:{port}"), port
        return gate

    return make


def test_a_persons_stream_is_relayed_verbatim_as_it_comes_and_ends_with_its_client(proxy):
    seen, closed = [], threading.Event()

    def answer(request):
        seen.append((request.path, request.headers["Authorization"], request.body()))
        request.head(200, ("Content-Type", "text/event-stream"), ("Connection", "close"))
        request.wfile.write(b"data:  first \xff\n\n")
        request.rfile.read()
        closed.set()

    with serving(answer) as url, proxy(url) as gate:
        body, key = b'{ "stream":true, "secret words": 1 }', {"Authorization": "Bearer the-key"}
        with gate.model.stream("POST", f"{CHAT}?a=%2f", content=body, headers=key) as reply:
            assert next(reply.iter_raw()) == b"data:  first \xff\n\n"
        assert closed.wait(10)
        assert seen == [(f"{CHAT}?a=%2f", "Bearer the-key", body)]
    kept = b"".join(path.read_bytes() for path in gate.data.iterdir()) + gate.log.encode()
    assert [word for word in (b"the-key", b"secret words") if word in kept] == []


@pytest.mark.parametrize("server", ["llama.cpp", "vllm", "other", "no streams", "cut short"])
def test_a_background_call_goes_as_a_stream_where_the_server_needs_that(proxy, server):
    bodies, whole = [], {"choices": [{"message": {"content": "ok"}}]}

    def answer(request):
        named = ("Server", server)
        if request.command == "GET":
            return request.reply(200, json.dumps({"data": [{"owned_by": server}]}).encode(), named)
        bodies.append(body := json.loads(request.body()) | {"key": request.headers["Authorization"]})
        if not body.get("stream"):
            return request.reply(200, json.dumps(whole).encode(), named)
        if server == "no streams":
            return request.reply(500, b'{"error": "Cannot use tools with stream"}', named)
        choice = {"delta": {"content": "ok"}, "finish_reason": None if server == "cut short" else "stop"}
        event = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
        return request.reply(200, event, named, ("Content-Type", "text/event-stream"))

    with serving(answer) as url, proxy(url) as gate:
        reply = gate.model.post(f"/background{CHAT}", json={"messages": []}, headers={"Authorization": "k"})
    assert ("stream" in bodies[0], "return_progress" in bodies[0]) == (server != "vllm", server == "llama.cpp")
    assert bodies[0]["key"] == "k"
    assert reply.status_code == (502 if server == "cut short" else 200)
    assert server == "cut short" or reply.json()["choices"][0]["message"]["content"] == "ok"


def test_a_chat_goes_on_when_the_queue_is_damaged(proxy):
    with serving(lambda request: request.reply(200, request.body())) as url:
        gate = proxy(url)
        gate.data.mkdir()
        (gate.data / "queue.db").write_bytes(b"not a database" * 100)
        gate.spawn()
        assert wait_for(lambda: gate.model.post(CHAT, content=b"hello")).text == "hello"
        assert "only_model_proxy" in gate.log
        gate.stop()
    assert (gate.process.returncode in (0, -signal.SIGTERM), "Traceback" in gate.log) == (True, False)
    assert (gate.data / "queue.db").read_bytes() == b"not a database" * 100


def test_check_fails_without_the_model_server_and_a_chat_is_told_why(proxy):
    with proxy(f"http://127.0.0.1:{free_port()}") as gate:
        checked = gate.cli("check")
        assert (checked.returncode, "Start the model server" in checked.stdout) == (1, True)
        for body in (b"{}", iter([b"of no stated length"])):
            reply = gate.model.post(CHAT, content=body)
            assert (reply.status_code, "model server" in reply.text) == (502, True)


@pytest.mark.parametrize("has_begun", [False, True])
def test_an_aborted_call_is_closed_and_sent_again(proxy, has_begun):
    seen = []

    def answer(request):
        name = json.loads(request.body() or b"{}").get("name")
        seen.append(name)
        if name == "background" and seen.count(name) == 1:
            if has_begun:
                request.head(200, ("Content-Type", "text/event-stream"), ("Connection", "close"))
            with suppress(ConnectionResetError):
                request.rfile.read()
            seen.append("closed")
        else:
            request.reply(200, b'{"whole": true}')

    with serving(answer) as url, proxy(url) as gate, ThreadPoolExecutor() as threads:
        background = threads.submit(gate.model.post, f"/background{CHAT}", json={"name": "background"})
        wait_for(lambda: "background" in seen)
        gate.model.post(CHAT, json={"name": "person"}).raise_for_status()
        assert background.result().json() == {"whole": True}
    assert (seen[-1], seen.count("background"), "closed" in seen) == ("background", 2, True)


def test_an_error_in_mid_stream_keeps_its_message_and_is_not_sent_again(proxy):
    posts = []

    def answer(request):
        posts.append(request.body())
        request.head(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
        event = b'data: {"error": {"message": "no healthy upstream"}}\n\n'
        request.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        request.close_connection = True

    with serving(answer) as url, proxy(url) as gate:
        reply = gate.model.post(f"/background{CHAT}", json={"messages": []})
    assert (reply.json()["error"]["message"], sum(map(bool, posts))) == ("no healthy upstream", 1)


def test_a_websocket_is_relayed_and_only_its_messages_count_as_a_person(proxy):
    def echo(request):
        request.head(101, ("Upgrade", request.headers["Upgrade"]), ("Connection", request.headers["Connection"]))
        with suppress(ConnectionResetError):
            while data := request.connection.recv(99):
                request.wfile.write(data)

    with serving(echo) as url, proxy(url) as gate, socket.create_connection(("127.0.0.1", gate.model_port)) as own:
        own.sendall(
            b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        )
        assert own.recv(999).startswith(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket")
        own.sendall(b"\x81\x02hi")
        assert (own.recv(99), gate.admin("status")["model"]["people"]) == (b"\x81\x02hi", 0)


def test_an_upload_of_any_size_is_relayed_as_a_stream(proxy):
    pieces, piece = 1100, b"x" * (1 << 20)

    def count(request):
        size = sum(len(request.rfile.read(len(piece))) for _ in range(pieces))
        request.reply(201, b"%d" % size)

    with serving(count) as url, proxy(url) as gate:
        before, length = resident_mb(gate.process.pid, "VmHWM"), {"Content-Length": str(pieces * len(piece))}
        reply = gate.model.post("/api/blobs/sha256:0", content=(piece for _ in range(pieces)), headers=length)
        assert (reply.status_code, reply.text) == (201, length["Content-Length"])
        assert resident_mb(gate.process.pid, "VmHWM") < before + 20


def test_with_activated_sockets_an_answer_finishes_and_the_next_chat_waits_through_a_restart(new_gate):
    may_answer, arrived, port = threading.Event(), threading.Event(), free_port()

    def answer(request):
        arrived.set()
        may_answer.wait(30)
        request.reply(200, request.body())

    with (
        serving(answer) as url,
        socket.create_server(("127.0.0.1", port)) as held,
        ThreadPoolExecutor() as threads,
        client(f"http://127.0.0.1:{port}") as model,
    ):
        settings = {"base_url": url, "listen": "systemd:domain=INET:name=model"}
        gate = new_gate(model=settings, env={"LISTEN_FDS": "1", "LISTEN_FDNAMES": "model"})
        gate.command = ["bash", "-c", f'LISTEN_PID=$$ exec "$@" 3<&{held.fileno()}', "-", *gate.command]
        gate.start(pass_fds=[held.fileno()])
        first = threads.submit(model.post, CHAT, content=b"first")
        assert arrived.wait(30)
        gate.process.terminate()
        wait_for(lambda: "Received SIGTERM" in gate.log)
        may_answer.set()
        gate.process.wait(30)
        second = threads.submit(model.post, CHAT, content=b"second")
        gate.start(pass_fds=[held.fileno()])
        assert (first.result().text, second.result().text) == ("first", "second")
