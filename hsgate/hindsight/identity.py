"""Whether what answers at an address is Hindsight.

`/version` alone does not tell. Hindsight also answers it under `/v1`, and a reverse proxy may not route it at all.
So the gate asks about an operation that no bank has.
"""

from collections.abc import Awaitable, Callable

from hsgate.hindsight.client import path_of
from hsgate.hindsight.http import LOOP_DETECTED, Reply

NO_SUCH_OPERATION = path_of("hsgate", "operations", "00000000-0000-0000-0000-000000000000")


async def wrong_server(reply: Reply, ask_version: Callable[[], Awaitable[Reply]]) -> str | None:
    """Why this reply to `NO_SUCH_OPERATION` is not Hindsight's. None if it may be."""
    said = reply.json()
    if reply.status == LOOP_DETECTED:
        return "it is an hsgate"
    if said.get("status") == "not_found" or str(said.get("detail")).startswith("Authentication failed"):
        return None
    if reply.unavailable:
        return None
    if reply.absent or reply.status in (400, 401, 403, 422):  # An extension or a proxy may refuse in its own words.
        version = await ask_version()
        if "api_version" in version.json() or version.status in (401, 403):
            return None
    return f"it answers Hindsight's routes with HTTP {reply.status}" + (", but not as Hindsight does" * reply.ok)
