"""The links of a set-up. Each is seen to work, seen to be broken, or not yet seen."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from enum import StrEnum, auto

from hsgate.gpu.clients import ClientKind
from hsgate.gpu.context import ADVISED_CONTEXT, SMALLEST_CONTEXT, MemoryModel, ServerKind
from hsgate.hindsight.jobs import ADVISED_TIMEOUT
from hsgate.prose import duration, moment

CHAT = "Chat to the proxy"
IGNORE_THE_BASE_URL = ("llamacpp", "litellmrouter")


class LinkState(StrEnum):
    WORKS = auto()
    BROKEN = auto()
    NOT_SEEN = auto()


@dataclass(frozen=True, slots=True)
class Link:
    name: str
    state: LinkState
    text: str
    cure: str = ""


@dataclass(frozen=True, slots=True)
class Examined:
    """What a model server has said of itself, or why it has not answered."""

    model: MemoryModel
    error: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Proxy:
    urls: Sequence[str]
    servers: Sequence[Examined]
    model: MemoryModel | None
    """The model that Hindsight extracts with. None if that is elsewhere, or its server fails."""
    lines: Sequence[str]
    """The line that points Hindsight at it, and the one that sets Hindsight's timeout."""
    should_listen_on: str | None = None
    """An address that Hindsight can reach, if it cannot reach the proxy's."""
    providers: Collection[str] = ()
    """Those that Hindsight's metrics show calls to."""
    proof: bool | None = None
    """Whether a call that Hindsight has just made came through. None if it has made none."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    zone: tzinfo
    url: str
    is_running: bool
    has_run: bool
    seen: Mapping[str, float] = field(default_factory=dict)
    """When a request last came from each `ClientKind`."""
    timeout: float | None = None
    """The timeout of Hindsight's calls, as far as the model proxy knows."""
    problems: Mapping[str, str] = field(default_factory=dict)
    """The texts of the problems in status, by their codes."""
    hindsight_url: str
    hindsight_version: str | None
    hindsight_error: str | None
    proxy: Proxy | None
    test_call: Link | None = None


def links(seen: Observed) -> Iterator[Link]:
    yield _to_the_gate(
        seen, "Clients to the gate", ClientKind.MEMORY, f"Point your agents' Hindsight address at {seen.url}."
    )
    yield _to_hindsight(seen)
    if proxy := seen.proxy:
        yield _from_hindsight(seen, proxy)
        yield from map(_to_the_model, proxy.servers)
        yield from [room_for_prompts(proxy.model)] if proxy.model else ()
        yield _from_chat(seen, proxy)
    yield from [seen.test_call] if seen.test_call else ()


def _to_the_gate(seen: Observed, name: str, client: ClientKind, cure: str) -> Link:
    if not seen.is_running:
        state = LinkState.BROKEN if seen.has_run else LinkState.NOT_SEEN
        return Link(name, state, "The gate does not answer.", "Start the gate.")
    if client not in seen.seen:
        return Link(name, LinkState.NOT_SEEN, "No request has come yet.", cure)
    return Link(name, LinkState.WORKS, f"The last request came on {moment(seen.seen[client], seen.zone)}.")


def _to_hindsight(seen: Observed) -> Link:
    """The link from the gate to Hindsight. It gives no cure, since `advice.py` has those."""
    name = "The gate to Hindsight"
    if seen.hindsight_error:
        return Link(name, LinkState.BROKEN, f"{seen.hindsight_url} {seen.hindsight_error}.")
    if problem := _first_of(seen.problems, "not_hindsight", "unreachable", "unhealthy"):
        return Link(name, LinkState.BROKEN, problem)
    version = f", and is version {seen.hindsight_version}" if seen.hindsight_version else ""
    return Link(name, LinkState.WORKS, f"{seen.hindsight_url} answers{version}.")


def _from_hindsight(seen: Observed, proxy: Proxy) -> Link:
    name, cure = "Hindsight to the proxy", f"Give Hindsight these two lines, and restart it: {' '.join(proxy.lines)}"
    if ignoring := next((each for each in IGNORE_THE_BASE_URL if each in proxy.providers), None):
        text = f"Hindsight's provider `{ignoring}` ignores the base URL."
        return Link(name, LinkState.BROKEN, text, f"Set HINDSIGHT_API_LLM_PROVIDER=openai. {cure}")
    others = " If it has that, see that no job has a base URL of its own, and that its provider is not {} or {}."
    if problem := _first_of(seen.problems, "model_bypassed", "model_as_person"):
        return Link(name, LinkState.BROKEN, problem, cure + others.format(*IGNORE_THE_BASE_URL))
    if proxy.proof is False:
        return Link(
            name, LinkState.BROKEN, "Its call did not come through.", cure + others.format(*IGNORE_THE_BASE_URL)
        )
    if ClientKind.HINDSIGHT in seen.seen:
        text, cure = f"Its last call came on {moment(seen.seen[ClientKind.HINDSIGHT], seen.zone)}.", ""
        if seen.timeout and seen.timeout < ADVISED_TIMEOUT:
            text += f" Its calls can wait for a chat for less than {duration(seen.timeout)}."
            cure = (
                f"Give Hindsight this line too, and restart it: {proxy.lines[1]}. With the provider `ollama`, also "
                f"set model.timeout_seconds to {ADVISED_TIMEOUT} in the gate's config."
            )
        return Link(name, LinkState.WORKS, text, cure)
    if proxy.should_listen_on:
        text = "The proxy listens on loopback, and Hindsight is in a container or on another machine."
        return Link(
            name, LinkState.BROKEN, text, f"Set model.listen to {proxy.should_listen_on}, and restart the gate."
        )
    return Link(name, LinkState.NOT_SEEN, "No call has come yet. `hsgate check --prove` has it make one.", cure)


def _from_chat(seen: Observed, proxy: Proxy) -> Link:
    """The link from chat clients to the model proxy.

    It is no fault if no chat has come, since chat may use another GPU.
    """
    link = _to_the_gate(seen, CHAT, ClientKind.CHAT, "")
    if not seen.is_running or link.state is LinkState.WORKS:
        return link
    urls = " or ".join(f"{url}/v1" for url in proxy.urls)
    return Link(CHAT, link.state, f"{link.text} If your chat uses this GPU, point your chat clients at {urls}.")


def _to_the_model(server: Examined) -> Link:
    name, url = "The proxy to the model", server.model.server
    if server.error:
        cure = "Start the model server, or set model.base_url to where it runs."
        return Link(name, LinkState.BROKEN, f"{url} fails: {server.error}.", cure)
    return Link(name, LinkState.WORKS, f"{url} answers.")


def room_for_prompts(model: MemoryModel) -> Link:
    name, needs = "The model's context", f"Hindsight's prompts need about {ADVISED_CONTEXT:,} tokens."
    if model.context is None and model.kind is ServerKind.OLLAMA:
        text = f"Ollama shows the context only of a loaded model. Its default may be 4,096 tokens, and {needs}"
        return Link(name, LinkState.NOT_SEEN, text, f"{model.how_to_grow()} `hsgate check --prove` then reads it.")
    if model.context is None:
        return Link(name, LinkState.NOT_SEEN, f"The model server does not say how large its context is. {needs}")
    text = f"The model was last seen with a context of {model.context:,} tokens."
    if model.context < SMALLEST_CONTEXT:
        return Link(name, LinkState.BROKEN, f"{text} {needs}", model.how_to_grow())
    if cure := model.how_to_fit_max_tokens():
        return Link(
            name, LinkState.BROKEN, f"{text} {model.kind} refuses a call whose max_tokens does not fit in that.", cure
        )
    if model.context < ADVISED_CONTEXT:
        text += f" A large bank's consolidations may outgrow that. To be safe: {model.how_to_grow()}"
    return Link(name, LinkState.WORKS, text)


def _first_of(problems: Mapping[str, str], *codes: str) -> str | None:
    return next((problems[code] for code in codes if code in problems), None)
