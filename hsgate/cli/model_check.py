"""What `hsgate check` finds of the model server, and how Hindsight is to be pointed at the proxy."""

import re
import socket
from collections.abc import Iterator

from hsgate.config.settings import ModelSettings
from hsgate.hindsight.http import VIA, HttpClient, ReplyKind, Unavailable
from hsgate.queue.model import Json

_TIMEOUT_SECONDS = 10
WITHOUT_THE_PROXY = (
    "The model proxy is off. On llama.cpp or Ollama, set HINDSIGHT_API_RETAIN_LLM_MAX_CONCURRENT=1 on Hindsight, "
    "or each of the server's slots evaluates Hindsight's instructions again."
)
FOR_LLAMA_CPP = (
    "So that a person does not wait for an aborted call, start llama-server with a cache for each slot (-np 4, "
    "which divides -c by four) and a small batch (-b 4 on a CPU). "
    "Set HINDSIGHT_API_LLM_STRICT_SCHEMA=true on Hindsight, so that all its instructions stay in the server's cache."
)


async def examine(http: HttpClient, model: ModelSettings) -> Json:
    """Try the model server by listing its models, which loads none. A server that asks for a key has answered too."""
    found: Json = {"url": model.base_url, "error": None, "is_llama_cpp": False}
    try:
        reply = await http.request("GET", f"{model.base_url}/v1/models", _TIMEOUT_SECONDS, [("via", VIA)])
    except Unavailable as failure:
        found["error"] = failure.cause
    else:
        found["is_llama_cpp"] = reply.headers.getRawHeaders("server", [""])[0] == "llama.cpp"
        if reply.kind is ReplyKind.LOOP:
            found["error"] = "it is an hsgate"
        elif not (reply.refuses_key or (reply.ok and "data" in reply.json())):
            found["error"] = f"it does not list its models at /v1/models (HTTP {reply.status})"
    return found | {"hindsight_settings": [line_for_hindsight(model)]}


def changes(found: Json) -> Iterator[str]:
    if found["error"]:
        yield "Start the model server, or set model.base_url to where it runs."


def line_for_hindsight(model: ModelSettings) -> str:
    return f"HINDSIGHT_API_LLM_BASE_URL={_address(model.listen)}/hindsight/v1"


def _address(endpoint: str) -> str:
    if not (match := re.fullmatch(r"tcp6?:(\d+):interface=(.*)", endpoint)):
        return "http://PROXY"
    host = match[2].replace("\\", "")
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{match[1]}" if ":" in host else f"http://{host}:{match[1]}"
