"""The relay's HTTP client, byte by byte."""

import pytest
from twisted.internet.defer import Deferred, succeed
from twisted.internet.error import ConnectionDone
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.python.failure import Failure
from twisted.web.http_headers import Headers

from hsgate.hindsight.http import Unavailable, reply_to
from hsgate.hindsight.verbatim_agent import IDLE_SECONDS, VerbatimAgent
from hsgate.web.relay import SmallBody

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n"


class Server:
    def __init__(self):
        self.connections, self.clock = [], Clock()
        self.agent = VerbatimAgent(self, self.clock, persistent=True)

    def connect(self, factory):
        self.connections.append(connection := factory.buildProtocol(None))
        connection.makeConnection(StringTransport())
        return succeed(connection)

    def ask(self, method=b"GET", body=None):
        """A list that comes to hold the reply or the error."""
        outcome = []
        self.asking = Deferred.fromCoroutine(reply_to(self.agent.request(method, b"/a%2Fb?c=[]", Headers(), body)))
        self.asking.addErrback(lambda why: why.value).addCallback(outcome.append)
        return outcome

    def send(self, data, size=1 << 30):
        for start in range(0, len(data), size):
            self.connections[-1].dataReceived(data[start : start + size])

    def close(self):
        self.connections[-1].connectionLost(Failure(ConnectionDone()))


@pytest.fixture
def server():
    return Server()


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("method", "answer", "body"),
    [
        (b"GET", OK, b"ok"),
        (b"GET", CHUNKED + b"0\r\nTrailer: dropped\r\n\r\n", b"ok"),
        (b"GET", b"HTTP/1.1 103 Early Hints\r\nLink: dropped\r\n\r\n" + OK, b"ok"),
        (b"GET", b"HTTP/1.1 204 No Content\r\n\r\n", b""),
        (b"HEAD", OK[:-2], b""),
    ],
)
def test_an_answer_ends_where_it_should_and_leaves_its_connection_for_the_next(server, method, answer, body, size):
    for _ in range(2):
        outcome = server.ask(method)
        server.send(answer, size)
        assert outcome[0].body == body
        assert "dropped" not in repr(outcome[0].headers)
    assert len(server.connections) == 1


def test_the_request_goes_as_it_was_given(server):
    server.ask(b"POST", SmallBody(b"{}"))
    assert server.connections[0].transport.value() == b"POST /a%2Fb?c=[] HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"


def test_an_answer_with_no_length_ends_with_its_connection(server):
    outcome = server.ask()
    server.send(b"HTTP/1.0 200 OK\r\n\r\nok")
    assert not outcome
    server.close()
    assert outcome[0].body == b"ok"


@pytest.mark.parametrize(
    "answer",
    [
        *(b"", OK[:20], OK[:-1], CHUNKED, CHUNKED + b"oops\r\n", b"SSH-2.0\r\n"),
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nok",
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    ],
)
def test_an_answer_that_is_cut_short_or_is_not_http_is_a_failure(server, answer):
    outcome = server.ask()
    server.send(answer)
    server.close()
    assert isinstance(outcome[0], Unavailable)


def test_a_head_without_end_is_refused(server):
    server.ask()
    server.send(b"HTTP/1.1 200 OK\r\nName: " + b"x" * (2 << 20), 1 << 16)
    assert server.connections[0].transport.disconnected


@pytest.mark.parametrize(
    ("method", "answer", "wait"),
    [
        (b"GET", OK + OK.replace(b"ok", b"no"), 0),
        (b"HEAD", OK, 0),
        (b"GET", OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"), 0),
        (b"GET", OK, IDLE_SECONDS),
    ],
)
def test_a_connection_that_might_give_the_wrong_answer_or_none_is_not_used_again(server, method, answer, wait):
    outcome = server.ask(method)
    server.send(answer)
    assert outcome[0].body == (b"ok" if method == b"GET" else b"")
    server.clock.advance(wait)
    server.ask()
    assert [each.transport.disconnecting for each in server.connections] == [True, False]


def test_nor_is_one_that_was_answered_before_its_request_was_all_sent(server):
    body = SmallBody(b"long")
    body.startProducing = lambda _: Deferred()
    outcome = server.ask(b"POST", body)
    server.send(OK)
    assert (outcome[0].body, server.connections[0].transport.disconnected) == (b"ok", True)


@pytest.mark.parametrize(("method", "connections"), [(b"GET", 2), (b"POST", 1), (b"DELETE", 1)])
def test_only_a_read_is_sent_again_when_a_kept_connection_turns_out_closed(server, method, connections):
    server.ask()
    server.send(OK)
    server.ask(method)
    server.close()
    assert len(server.connections) == connections


@pytest.mark.parametrize("received", [b"", CHUNKED])
def test_cancelling_closes_the_connection_and_sends_nothing_again(server, received):
    server.ask()
    server.send(OK)
    server.ask()
    server.send(received)
    server.asking.cancel()
    server.close()
    assert [each.transport.disconnecting for each in server.connections] == [True]
