"""Who may use the admin API."""

import hmac
from collections.abc import Sequence
from enum import IntEnum
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

from twisted.internet.address import UNIXAddress

from hsgate.errors import GateError
from hsgate.web.exchange import header, host_of, is_address
from hsgate.web.server import GateRequest


class Access(IntEnum):
    TRUSTED = 1
    """Access to the bare counts and, where Hindsight itself needs no key, to flush, pause and resume."""
    TOKEN = 2


def require(request: GateRequest, needed: Access, token: str, trusted: Sequence[IPv4Network | IPv6Network]) -> Access:
    if _from_another_site(request):
        raise GateError(403, "Requests from other sites are refused.")
    offered = header(request, b"authorization").removeprefix("Bearer ").strip()
    if hmac.compare_digest(offered.encode(), token.encode()):
        return Access.TOKEN
    if needed is Access.TRUSTED and _from_trusted_network(request, trusted):
        # A site can point a name of its own at this address, and so pass for the same site.
        if header(request, b"origin") and not is_address(host_of(header(request, b"origin"))):
            raise GateError(403, "A browser that reaches the gate by name needs the token.")
        return Access.TRUSTED
    raise GateError(401, "Send the token from admin.token, in the data folder, as `Authorization: Bearer TOKEN`.")


def _from_another_site(request: GateRequest) -> bool:
    if site := header(request, b"sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = header(request, b"origin")
    return bool(origin) and origin.partition("://")[2] != header(request, b"host")


def _from_trusted_network(request: GateRequest, trusted: Sequence[IPv4Network | IPv6Network]) -> bool:
    if any(header(request, name) for name in (b"forwarded", b"x-forwarded-for", b"x-real-ip")):
        return False  # The peer is a proxy, and says nothing of who is behind it.
    peer = request.getClientAddress()
    address = ip_address("127.0.0.1" if isinstance(peer, UNIXAddress) else peer.host)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return any(address in network for network in trusted)
