"""Finding out whether a model server answers at an address."""

from hsgate.hindsight.http import VIA, HttpClient, ReplyKind, Unavailable
from hsgate.model_proxy.upstream import is_llama_cpp
from hsgate.queue.model import Json

_TIMEOUT_SECONDS = 10


async def examine(http: HttpClient, url: str) -> Json:
    """Try the model server by listing its models, which loads none. A server that asks for a key has answered too."""
    found: Json = {"url": url, "error": None, "is_llama_cpp": False}
    try:
        reply = await http.request("GET", f"{url}/v1/models", _TIMEOUT_SECONDS, [("via", VIA)])
    except Unavailable as failure:
        return found | {"error": failure.cause}
    found["is_llama_cpp"] = is_llama_cpp(reply.headers)
    if reply.kind is ReplyKind.LOOP:
        found["error"] = "it is an hsgate"
    elif not (reply.refuses_key or (reply.ok and "data" in reply.json())):
        found["error"] = f"it does not list its models at /v1/models (HTTP {reply.status})"
    return found
