"""Finding out whether a model server answers, whether Hindsight's prompts fit there, and how a test call went."""

from contextlib import suppress
from dataclasses import replace

from hsgate.cli.links import Examined, Link, LinkState
from hsgate.gpu import servers
from hsgate.gpu.context import MemoryModel, ServerKind
from hsgate.hindsight.http import VIA, HttpClient, Reply, ReplyKind, Unavailable

_TIMEOUT_SECONDS = 10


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


def link_of_test_call(outcome: Reply | Unavailable) -> Link:
    """How the extraction went that `check --prove` has asked for."""
    name = "The test call"
    if isinstance(outcome, Unavailable):
        return Link(
            name, LinkState.NOT_SEEN, f"Its outcome is unknown: {outcome.cause}.", "Try again while the model is idle."
        )
    if outcome.ok:
        return Link(name, LinkState.WORKS, "The model gave Hindsight a valid answer.")
    if outcome.status < 500:
        cure = "Set HINDSIGHT_API_KEY." if outcome.refuses_key else "See that Hindsight allows a dry-run extraction."
        return Link(name, LinkState.NOT_SEEN, f"Hindsight refused it with HTTP {outcome.status}.", cure)
    text = f"Hindsight got no valid answer from its model, and said HTTP {outcome.status}."
    return Link(name, LinkState.BROKEN, text, "Read the error in Hindsight's log, or in the model server's.")
