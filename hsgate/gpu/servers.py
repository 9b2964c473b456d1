"""Asking a model server what it is, and what it has loaded. None of these questions loads a model."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import quote

from hsgate.gpu.context import ServerKind
from hsgate.hindsight.http import Reply
from hsgate.queue.model import Json

Get = Callable[[str], Awaitable[Reply]]

_BY_OWNER = {
    "llamacpp": ServerKind.LLAMA_CPP,
    "vllm": ServerKind.VLLM,
    "sglang": ServerKind.SGLANG,
    "llama-swap": ServerKind.LLAMA_SWAP,
}


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model that the server itself has in memory. What the server does not say is None."""

    context: int | None = None
    slots: int | None = None
    file: str | None = None


async def kind_of(get: Get) -> ServerKind | None:
    """None if the server is not yet ready to say."""
    listing = await get("/v1/models")
    if listing.headers.getRawHeaders(b"server") == [b"llama.cpp"]:
        return ServerKind.LLAMA_CPP
    if listing.status >= 500:
        return None
    owners = {str(each.get("owned_by")) for each in _entries(listing, "data")}
    if len(owners) == 1 and (kind := _BY_OWNER.get(owners.pop())):
        return kind
    if isinstance((await get("/api/ps")).json().get("models"), list):
        return ServerKind.OLLAMA
    is_lm_studio = any("state" in each for each in _entries(await get("/api/v0/models"), "data"))
    return ServerKind.LM_STUDIO if is_lm_studio else ServerKind.OTHER


async def loaded_model(kind: ServerKind | None, get: Get, name: str | None) -> LoadedModel | None:
    """The model of that name, if it is loaded. With no name, the loaded model that has the largest context.

    A model that the server only passes on to another machine is never loaded, and neither is any of a gateway's.
    """
    match kind:
        case ServerKind.LLAMA_CPP:  # Only a router heeds the name.
            said = (await get(f"/props?autoload=false&model={quote(name or '', errors='replace')}")).json()
            context = _number((said.get("default_generation_settings") or {}).get("n_ctx"))
            is_loaded = context and not said.get("is_sleeping")
            return LoadedModel(context, _number(said.get("total_slots")), said.get("model_path")) if is_loaded else None
        case ServerKind.OLLAMA:
            entries, field = await _loaded_by_ollama(get, name), "context_length"
        case ServerKind.VLLM | ServerKind.SGLANG:
            entries, field = _named(_entries(await get("/v1/models"), "data"), "id", name), "max_model_len"
        case ServerKind.LM_STUDIO:
            listed = _named(_entries(await get("/api/v0/models"), "data"), "id", name)
            entries, field = [each for each in listed if each.get("state") == "loaded"], "loaded_context_length"
        case ServerKind.LLAMA_SWAP:
            return LoadedModel() if _named(_entries(await get("/running"), "running"), "model", name) else None
        case _:
            return None
    models = [LoadedModel(_number(each.get(field))) for each in entries]
    return max(models, key=lambda model: model.context or 0, default=None)


async def _loaded_by_ollama(get: Get, name: str | None) -> list[Json]:
    """A model is listed under the name by which it was loaded, so a copy is found by its digest."""
    name = name if name is None or ":" in name else f"{name}:latest"
    loaded = _entries(await get("/api/ps"), "models")
    if (found := _named(loaded, "name", name)) or not loaded:
        return found
    digests = [each.get("digest") for each in _named(_entries(await get("/api/tags"), "models"), "name", name)]
    return [each for each in loaded if each.get("digest") in digests]


def _entries(reply: Reply, field: str) -> list[Json]:
    listed = reply.json().get(field)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _named(entries: list[Json], field: str, name: str | None) -> list[Json]:
    return [each for each in entries if name is None or str(each.get(field)).lower() == name.lower()]


def _number(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
