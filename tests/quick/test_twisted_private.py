from twisted.internet.protocol import Factory, Protocol
from twisted.internet.testing import MemoryReactorClock, StringTransport
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.web.client import HTTPConnectionPool
from twisted.web.http import HTTPChannel, Request

from hsgate import twisted_private

HEAD = b"POST /a?b HTTP/1.1\r\nContent-Length: 2\r\n"


class Unanswered(Request):
    def process(self):
        pass


def channel_that_has_read(data):
    channel = HTTPChannel()
    channel.requestFactory = Unanswered
    channel.makeConnection(StringTransport())
    channel.dataReceived(data)
    return channel


def test_the_method_and_uri_are_known_before_the_body():
    assert twisted_private.method_and_uri(channel_that_has_read(HEAD + b"\r\n")) == (b"POST", b"/a?b")


def test_the_heads_size_is_counted_without_line_ends():
    assert twisted_private.head_bytes_received(channel_that_has_read(HEAD)) == len(HEAD) - 4


def test_a_channel_is_answering_only_once_the_body_is_in():
    channels = [channel_that_has_read(HEAD + rest) for rest in (b"\r\n{", b"\r\n{}")]
    assert [twisted_private.is_answering(channel) for channel in channels] == [False, True]


def test_a_request_knows_that_its_client_has_left():
    channel = channel_that_has_read(HEAD + b"\r\n{}")
    (request,) = channel.requests
    assert not twisted_private.is_disconnected(request)
    channel.connectionLost(ConnectionError())
    assert twisted_private.is_disconnected(request)


def test_a_silenced_pool_makes_quiet_connections():
    class Endpoint:
        def connect(self, factory):
            self.factory = factory

    pool, endpoint = HTTPConnectionPool(MemoryReactorClock()), Endpoint()
    twisted_private.silence(pool)
    pool.getConnection("key", endpoint)
    assert endpoint.factory.noisy is False


def test_a_name_that_idna_refuses_is_looked_up_as_it_is():
    asked = []

    class Resolver:
        def resolveHostName(self, receiver, name, **_):
            asked.append(name)

    reactor = MemoryReactorClock()
    reactor.nameResolver = Resolver()
    twisted_private.AnyNameEndpoint(reactor, "hindsight_api", 80).connect(None)
    assert asked == ["hindsight_api"]


def test_such_a_name_is_sent_in_the_handshake():
    """`process/test_addresses.py` shows that it is verified too."""
    options = twisted_private.tls_options_for_any_name("hindsight_api")
    transport = StringTransport()
    TLSMemoryBIOFactory(options, True, Factory.forProtocol(Protocol)).buildProtocol(None).makeConnection(transport)
    assert b"hindsight_api" in transport.value()
    assert b"name.invalid" not in transport.value()
