"""Outgoing connections.

Twisted holds every host name to IDNA, which refuses names that Docker allows, such as `hindsight_api`.
The gate's URLs are ASCII, so such a name is used as it is.
"""

from typing import Any

import idna
from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.endpoints import HostnameEndpoint, TCP4ClientEndpoint, wrapClientTLS
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.internet.ssl import optionsForClientTLS
from twisted.web.client import URI, Agent, HTTPConnectionPool
from twisted.web.iweb import IAgent, IAgentEndpointFactory
from zope.interface import implementer

from hsgate import twisted_private
from hsgate.hindsight.verbatim_agent import IDLE_SECONDS, MOST_IDLE, VerbatimAgent

_CONNECT_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.03  # Twisted reports even a refused connection only after this long.


@implementer(IAgentEndpointFactory)
class Connector:
    def __init__(self, reactor: Any) -> None:
        self._reactor = reactor
        self._endpoints: dict[tuple[bytes, bytes, int], IStreamClientEndpoint] = {}

    def agent(self) -> IAgent:
        """An agent for treq."""
        pool = HTTPConnectionPool(self._reactor)
        pool.maxPersistentPerHost, pool.cachedConnectionTimeout = MOST_IDLE, IDLE_SECONDS
        twisted_private.silence(pool)
        agent: IAgent = Agent.usingEndpointFactory(self._reactor, self, pool)
        return agent

    def verbatim_agent(self, url: str, *, persistent: bool = True) -> IAgent:
        """An agent for relaying to one server."""
        return VerbatimAgent(self.endpoint(url), self._reactor, persistent=persistent)

    def endpoint(self, url: str) -> IStreamClientEndpoint:
        return self.endpointForURI(URI.fromBytes(url.encode()))

    def endpointForURI(self, uri: URI) -> IStreamClientEndpoint:
        key = (uri.scheme, uri.host, uri.port)
        if key not in self._endpoints:
            host = uri.host.decode()
            endpoint: Any = HostnameEndpoint
            tls_options: Any = optionsForClientTLS
            if not _twisted_accepts(host):
                endpoint, tls_options = twisted_private.AnyNameEndpoint, twisted_private.tls_options_for_any_name
            plain = endpoint(self._reactor, host, uri.port, _CONNECT_SECONDS, attemptDelay=_NEXT_ADDRESS_SECONDS)
            if isIPAddress(host):  # Looking it up would take a thread.
                plain = TCP4ClientEndpoint(self._reactor, host, uri.port, _CONNECT_SECONDS)
            self._endpoints[key] = wrapClientTLS(tls_options(host), plain) if uri.scheme == b"https" else plain
        return self._endpoints[key]


def _twisted_accepts(host: str) -> bool:
    """Whether Twisted takes a host as it is: a name that IDNA allows, or an address."""
    try:
        idna.encode(host)
    except idna.IDNAError:
        return isIPAddress(host) or isIPv6Address(host)
    return True
