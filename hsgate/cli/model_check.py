"""Finding out whether a model server answers at an address, and whether Hindsight's prompts will fit there."""

from contextlib import suppress
from dataclasses import dataclass, replace

from hsgate.gpu import servers
from hsgate.gpu.context import MemoryModel
from hsgate.gpu.servers import ServerKind
from hsgate.hindsight.http import VIA, HttpClient, Reply, ReplyKind, Unavailable

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Examined:
    model: MemoryModel
    error: str | None = None


async def examine(http: HttpClient, known: MemoryModel) -> Examined:
    """Try a server, and load no model. One that asks for a key has answered too. `known` is what the gate has seen."""

    async def get(path: str) -> Reply:
        return await http.request("GET", known.server + path, _TIMEOUT_SECONDS, [("via", VIA)])

    try:
        reply = await get("/v1/models")
    except Unavailable as failure:
        return Examined(known, failure.cause)
    if reply.kind is ReplyKind.LOOP:
        return Examined(known, "it is an hsgate")
    if not (reply.refuses_key or (reply.ok and "data" in reply.json())):
        return Examined(known, f"it does not list its models at /v1/models (HTTP {reply.status})")
    with suppress(Unavailable):
        if (kind := await servers.kind_of(get)) and kind is not ServerKind.OTHER:
            loaded = await servers.loaded_model(kind, get, known.name)
            known = replace(known, kind=kind, context=loaded.context if loaded else known.context)
    return Examined(known)
