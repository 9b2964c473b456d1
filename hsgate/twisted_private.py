"""Every private name of Twisted's that the gate uses. Each has a test, which shows when an upgrade breaks it."""

from typing import Any

from twisted.internet.endpoints import HostnameEndpoint
from twisted.internet.interfaces import IOpenSSLClientConnectionCreator
from twisted.internet.ssl import optionsForClientTLS
from twisted.web.client import HTTPConnectionPool
from twisted.web.http import HTTPChannel, Request


def method_and_uri(channel: HTTPChannel) -> tuple[bytes, bytes]:
    """The method and target of the request that is being read. Twisted gives them too late to refuse the body."""
    return channel._command, channel._path


def head_bytes_received(channel: HTTPChannel) -> int:
    return int(channel._receivedHeaderSize)


def is_answering(channel: HTTPChannel) -> bool:
    """Whether a whole request has been read, and has yet to be finished."""
    return bool(channel._handlingRequest)


def is_disconnected(request: Request) -> bool:
    return bool(request._disconnected)


def silence(pool: HTTPConnectionPool) -> None:
    """Keep a pool from logging the start and the end of every connection."""
    pool._factory.noisy = False


class AnyNameEndpoint(HostnameEndpoint):
    """An endpoint for an ASCII host name that IDNA refuses."""

    @staticmethod
    def _hostAsBytesAndText(host: Any) -> tuple[bool, bytes, str]:
        return False, host.encode(), host


def tls_options_for_any_name(host: str) -> IOpenSSLClientConnectionCreator:
    """TLS options for an ASCII host name that IDNA refuses. That name is sent, and the certificate must match it."""
    options: Any = optionsForClientTLS("name.invalid")
    options._hostnameBytes, options._hostnameASCII = host.encode(), host
    return IOpenSSLClientConnectionCreator(options)
