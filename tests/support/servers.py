"""Small HTTP servers in a thread of the test."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from testkit.processes import client
from tests.support.fake_hindsight import FakeHindsight


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return lambda: self.server.answer(self)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def wait_for_hang_up(self):
        with suppress(ConnectionResetError):
            self.rfile.read()
        return b""

    def head(self, status, *headers):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def reply(self, status, body, *headers):
        self.head(status, ("Content-Length", len(body)), *headers)
        self.wfile.write(body)

    def for_server(self, server):
        """A function that sends this request to `server`, now or later."""
        headers = {"Content-Type": "application/json"}
        return partial(server.http.request, self.command, self.path, content=self.body(), headers=headers)

    def relay(self, server):
        reply = self.for_server(server)()
        self.reply(reply.status_code, reply.content)


@contextmanager
def serving(answer, tls=None):
    """Calls `answer(handler)` for each request, and gives the server's URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.answer = answer
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"{'https://localhost' if tls else 'http://127.0.0.1'}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class FakeRig:
    """The fake behind a socket, with the face of `rig.Rig`."""

    version = "fake"

    def __init__(self, keys=None):
        self.hindsight = FakeHindsight(time.time, keys)
        self.hindsight.retry_backoff = 0.4
        self._lock = threading.Lock()
        self._serving = serving(self._answer)

    def __enter__(self):
        self.url = self._serving.__enter__()
        self.http = client(self.url)
        return self

    def __exit__(self, *error):
        self._serving.__exit__(*error)

    def control(self, reset=False, **changes):
        vars(self.hindsight).update(changes)

    def postdate(self, bank, document, seconds):
        self.hindsight.postdate(bank, document, seconds)

    def _answer(self, request):
        headers, body = {name.lower(): value for name, value in request.headers.items()}, request.body()
        with self._lock:
            status, value = self.hindsight.handle(request.command, request.path, headers, body)
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
        request.reply(status, data, ("Content-Type", "application/json"), ("Date", request.date_time_string()))
