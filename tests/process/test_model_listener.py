"""The model proxy on real sockets."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from testkit.processes import client, free_port, wait_for
from tests.support.servers import serving

CHAT = "/v1/chat/completions"


@pytest.fixture
def proxy(new_gate):
    def make(url):
        port = free_port()
        gate = new_gate(model={"base_url": f"{url}/v1", "listen": f"127.0.0.1:{port}", "timeout_seconds": 3600})
        gate.model = client(f"http://127.0.0.1:{port}")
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


@pytest.mark.parametrize("server", ["llama.cpp", "other", "no streams", "cut short"])
def test_a_background_call_goes_as_a_stream_where_it_can(proxy, server):
    bodies, whole = [], {"choices": [{"message": {"content": "ok"}}]}

    def answer(request):
        named = ("Server", server)
        if request.command == "GET":
            return request.reply(401, b"{}", named)
        bodies.append(body := json.loads(request.body()) | {"key": request.headers["Authorization"]})
        if not body.get("stream"):
            return request.reply(200, json.dumps(whole).encode(), named)
        if server == "no streams":
            return request.reply(500, b'{"error": "Cannot use tools with stream"}', named)
        choice = {"delta": {"content": "ok"}, "finish_reason": None if server == "cut short" else "stop"}
        event = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
        return request.reply(200, event, named, ("Content-Type", "text/event-stream"))

    with serving(answer) as url, proxy(url) as gate:
        reply = gate.model.post(f"/retain{CHAT}", json={"messages": []}, headers={"Authorization": "k"})
    assert (bodies[0]["stream"], bodies[0]["key"], "return_progress" in bodies[0]) == (True, "k", server == "llama.cpp")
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
        for path in (CHAT, f"/retain{CHAT}"):
            reply = gate.model.post(path, json={"messages": []})
            assert (reply.status_code, "model server" in reply.json()["error"]["message"]) == (502, True)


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
        background = threads.submit(gate.model.post, f"/retain{CHAT}", json={"name": "background"})
        wait_for(lambda: "background" in seen)
        gate.model.post(CHAT, json={"name": "person"}).raise_for_status()
        assert background.result().json() == {"whole": True}
    assert (seen[-1], seen.count("background"), "closed" in seen) == ("background", 2, True)
