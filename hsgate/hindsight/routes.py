"""Every REST route and MCP tool of Hindsight's: how the gate handles it, and whether it uses the model.

Nothing that comes through the gate overtakes a queued write. What the table lacks is forwarded.
"""

import re
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property, lru_cache
from urllib.parse import unquote

from hsgate.hindsight.jobs import ModelJob

BANK = "/v1/default/banks/{bank_id}"

_MCP = "/mcp/*"


class Handling(StrEnum):
    QUEUED = "queued"
    OVERLAID = "overlaid"
    """The request is forwarded, so that Hindsight judges access, and then applied to the queue or completed from it."""
    DELIVERED_FIRST = "delivered first"
    """The queued writes that the request touches are delivered, and then it is forwarded."""
    FORWARDED = "forwarded"


class Action(Enum):
    """What a request does, whichever protocol it came by."""

    RETAIN = auto()
    UPLOAD = auto()
    RECALL = auto()
    REFLECT = auto()
    VERSION = auto()
    STATS = auto()
    LIST_DOCUMENTS = auto()
    GET_DOCUMENT = auto()
    PATCH_DOCUMENT = auto()
    DELETE_DOCUMENT = auto()
    CLEAR_BANK = auto()
    DELETE_BANK = auto()
    GET_OPERATION = auto()
    CANCEL_OPERATION = auto()
    RETRY_OPERATION = auto()
    DELETE_OPERATION = auto()
    USE_DOCUMENT = auto()
    GET_FACT = auto()
    FACT_HISTORY = auto()
    USE_FACT = auto()
    TRANSFER = auto()
    CHANGE_BANK = auto()
    CHANGE_SETTINGS = auto()
    MCP = auto()
    """A request to the MCP endpoint that is yet to be read, or that calls no tool."""
    OTHER = auto()
    ADMIN = auto()
    MONITORING = auto()


class Touches(Enum):
    """Which queued writes a request must not overtake."""

    NOTHING = auto()
    DOCUMENT = auto()
    FACT = auto()
    """The writes to the fact's document."""
    BANK = auto()
    PROTECTIONS = auto()
    """All of the bank's writes, if the request changes what the bank redacts, blocks or keeps."""


@dataclass(frozen=True, slots=True)
class Rules:
    handling: Handling
    touches: Touches = Touches.NOTHING
    with_empty_queue: bool = False
    """Whether the gate has a part in it even when nothing is queued."""
    body_in_memory: bool = False
    """Whether the gate parses its body, so that the lower limit on size applies."""
    for_a_person: bool = False
    """Whether somebody is waiting for it, so that the drain yields."""
    ends_with_client: bool = False
    """Whether the gate stops when its client leaves, as it does for any read. It changes nothing in the queue."""
    names_a_fact: bool = False
    changes_bank: bool = False
    """Whether it puts what the gate knows of the bank's settings out of date."""
    repeated_after_deadlock: bool = False
    """Whether to repeat it after a deadlock with work that the drain has timed. It does no harm if it is made twice."""
    deletes: bool = False
    """Whether it deletes what it touches, which a restore must not bring back."""
    failure_is_noted: bool = False
    """Whether to note a failure, since a replace is refused after a failed read."""


_QUEUED, _OVERLAID, _DELIVERED_FIRST = Handling.QUEUED, Handling.OVERLAID, Handling.DELIVERED_FIRST
RULES = {
    Action.RETAIN: Rules(_QUEUED, Touches.DOCUMENT, with_empty_queue=True, body_in_memory=True),
    Action.UPLOAD: Rules(_QUEUED, Touches.DOCUMENT, with_empty_queue=True),
    Action.RECALL: Rules(_OVERLAID, for_a_person=True),
    Action.REFLECT: Rules(_OVERLAID, for_a_person=True, ends_with_client=True),
    Action.VERSION: Rules(_OVERLAID, with_empty_queue=True),
    Action.STATS: Rules(_OVERLAID),
    Action.LIST_DOCUMENTS: Rules(_OVERLAID),
    Action.GET_DOCUMENT: Rules(_OVERLAID, Touches.DOCUMENT, failure_is_noted=True),
    Action.PATCH_DOCUMENT: Rules(_OVERLAID, Touches.DOCUMENT, body_in_memory=True, repeated_after_deadlock=True),
    Action.DELETE_DOCUMENT: Rules(_OVERLAID, Touches.DOCUMENT, repeated_after_deadlock=True, deletes=True),
    Action.CLEAR_BANK: Rules(_OVERLAID, Touches.BANK, repeated_after_deadlock=True, deletes=True),
    Action.DELETE_BANK: Rules(
        _OVERLAID, Touches.BANK, with_empty_queue=True, changes_bank=True, repeated_after_deadlock=True, deletes=True
    ),
    Action.GET_OPERATION: Rules(_OVERLAID, with_empty_queue=True),
    Action.CANCEL_OPERATION: Rules(_OVERLAID, with_empty_queue=True),
    Action.RETRY_OPERATION: Rules(_OVERLAID, with_empty_queue=True),
    Action.DELETE_OPERATION: Rules(_OVERLAID, with_empty_queue=True),
    Action.GET_FACT: Rules(_OVERLAID, names_a_fact=True),
    Action.USE_DOCUMENT: Rules(_DELIVERED_FIRST, Touches.DOCUMENT, ends_with_client=True),
    Action.USE_FACT: Rules(
        _DELIVERED_FIRST,
        Touches.FACT,
        body_in_memory=True,
        ends_with_client=True,
        names_a_fact=True,
        repeated_after_deadlock=True,
    ),
    Action.TRANSFER: Rules(_DELIVERED_FIRST, Touches.BANK, ends_with_client=True),
    Action.CHANGE_SETTINGS: Rules(
        _DELIVERED_FIRST,
        Touches.PROTECTIONS,
        with_empty_queue=True,
        body_in_memory=True,
        ends_with_client=True,
        changes_bank=True,
    ),
    Action.FACT_HISTORY: Rules(Handling.FORWARDED, names_a_fact=True),
    Action.CHANGE_BANK: Rules(Handling.FORWARDED, changes_bank=True),
    **dict.fromkeys([Action.MCP, Action.OTHER, Action.ADMIN, Action.MONITORING], Rules(Handling.FORWARDED)),
}


@dataclass(frozen=True, slots=True)
class Route:
    action: Action
    model: str | None = None
    """The `kind` under which its use of the model outside the drain is counted. None if it uses none."""
    changes_facts: bool = False
    """Whether Hindsight would consolidate after it, if it did so by itself."""
    job: ModelJob | None = None
    """The background job whose model calls it asks for."""
    waits_for_the_model: bool = False


_FORWARDED = Route(Action.OTHER)


def _forwarded(methods: str, *paths: str) -> dict[str, Route]:
    return {f"{method} {path}": _FORWARDED for method in methods.split() for path in paths}


_ROUTES = {
    "POST ~/memories": Route(Action.RETAIN, "retain"),
    "POST ~/files/retain": Route(Action.UPLOAD, "files/retain"),
    "POST ~/memories/recall": Route(Action.RECALL),
    "POST ~/reflect": Route(Action.REFLECT, "reflect", waits_for_the_model=True),
    "GET /version": Route(Action.VERSION),
    "GET /v1/version": Route(Action.VERSION),
    "GET ~/stats": Route(Action.STATS),
    "GET ~/documents": Route(Action.LIST_DOCUMENTS),
    "GET ~/documents/{document_id}/chunks": Route(Action.USE_DOCUMENT),
    "GET ~/documents/{document_id}/history": Route(Action.USE_DOCUMENT),
    "POST ~/documents/{document_id}/reprocess": Route(
        Action.USE_DOCUMENT, "reprocess", changes_facts=True, job=ModelJob.RETAIN
    ),
    "GET ~/documents/{document_id}": Route(Action.GET_DOCUMENT),
    "PATCH ~/documents/{document_id}": Route(Action.PATCH_DOCUMENT, changes_facts=True),
    "DELETE ~/documents/{document_id}": Route(Action.DELETE_DOCUMENT, changes_facts=True),
    "DELETE ~/memories": Route(Action.CLEAR_BANK, changes_facts=True),
    "DELETE ~": Route(Action.DELETE_BANK),
    "GET ~/operations/{operation_id}": Route(Action.GET_OPERATION),
    "DELETE ~/operations/{operation_id}": Route(Action.CANCEL_OPERATION),
    "POST ~/operations/{operation_id}/retry": Route(Action.RETRY_OPERATION, "retry"),
    "DELETE ~/operations/{operation_id}/delete": Route(Action.DELETE_OPERATION),
    "GET ~/memories/{memory_id}": Route(Action.GET_FACT),
    "GET ~/memories/{memory_id}/history": Route(Action.FACT_HISTORY),
    "PATCH ~/memories/{memory_id}": Route(Action.USE_FACT, "curation", changes_facts=True),
    "DELETE ~/memories/{memory_id}/observations": Route(Action.USE_FACT, "curation", changes_facts=True),
    "POST ~/clone": Route(Action.TRANSFER, "clone"),
    "POST ~/transfer/export": Route(Action.TRANSFER),
    "POST ~/document-transfer/export": Route(Action.TRANSFER),
    "GET ~/document-transfer": Route(Action.TRANSFER),
    "POST ~/transfer/import": Route(Action.TRANSFER, "import", changes_facts=True),
    "POST ~/document-transfer": Route(Action.TRANSFER, "import", changes_facts=True),
    "PUT ~": Route(Action.CHANGE_BANK),
    "PATCH ~": Route(Action.CHANGE_BANK),
    "PATCH ~/config": Route(Action.CHANGE_SETTINGS),
    "DELETE ~/config": Route(Action.CHANGE_SETTINGS),
    "POST ~/import": Route(Action.CHANGE_SETTINGS, "template", job=ModelJob.REFRESH),
    "DELETE ~/aliases/{alias}": Route(Action.CHANGE_BANK),
    "POST ~/memories/dry-run-extract": Route(
        Action.OTHER, "dry-run-extract", job=ModelJob.RETAIN, waits_for_the_model=True
    ),
    "POST ~/health/llm": Route(Action.OTHER, "health/llm", waits_for_the_model=True),
    "POST ~/consolidate": Route(Action.OTHER, "consolidate", job=ModelJob.CONSOLIDATION),
    "POST ~/consolidation/recover": Route(Action.OTHER, "consolidate", job=ModelJob.CONSOLIDATION),
    "DELETE ~/observations": Route(Action.OTHER, "curation", changes_facts=True),
    "POST ~/mental-models": Route(Action.OTHER, "mental-models", job=ModelJob.REFRESH),
    "POST ~/mental-models/{mental_model_id}/refresh": Route(Action.OTHER, "mental-models", job=ModelJob.REFRESH),
    "POST ~/mental-models/{mental_model_id}/dry-run-refresh": Route(
        Action.OTHER, "mental-models", job=ModelJob.REFRESH, waits_for_the_model=True
    ),
    "POST ~/knowledge-base/pages": Route(Action.OTHER, "knowledge-base", job=ModelJob.REFRESH),
    "PATCH ~/knowledge-base/nodes/{node_id}": Route(Action.OTHER, "knowledge-base", job=ModelJob.REFRESH),
    "GET /metrics": Route(Action.MONITORING),
    **_forwarded("GET", "/health", "/health/ready", "/health/live", "/v1/default/banks", "/v1/bank-template-schema"),
    **_forwarded("GET", "/v1/default/chunks/{chunk_id}", "/v1/default/files/download/{key}"),
    **_forwarded("GET", "~/graph", "~/tags", "~/config", "~/export", "~/operations", "~/stats/memories-timeseries"),
    **_forwarded("GET", "~/memories/list"),
    **_forwarded("GET", "~/entities", "~/entities/graph", "~/entities/{entity_id}", "~/observations/scopes"),
    **_forwarded("GET", "~/mental-models", "~/mental-models/{mental_model_id}/history"),
    **_forwarded("GET", "~/knowledge-base/tree", "~/knowledge-base/export", "~/knowledge-base/search"),
    **_forwarded("GET", "~/knowledge-base/pages/{page_id}", "~/attachments/{attachment_id}"),
    **_forwarded("GET", "~/audit-logs", "~/audit-logs/stats", "~/audit-logs/{log_id}"),
    **_forwarded("GET", "~/llm-requests", "~/llm-requests/stats", "~/webhooks/{webhook_id}/deliveries"),
    **_forwarded("GET POST", "~/aliases", "~/directives", "~/webhooks"),
    **_forwarded("GET PUT", "~/profile"),
    **_forwarded("GET PATCH DELETE", "~/mental-models/{mental_model_id}", "~/directives/{directive_id}"),
    **_forwarded("PATCH DELETE", "~/webhooks/{webhook_id}"),
    **_forwarded("DELETE", "~/knowledge-base/nodes/{node_id}"),
    **_forwarded("PATCH", "~/aliases/{alias}"),
    **_forwarded("POST", "~/prompts/preview", "~/consolidation-strategies/preview", "~/knowledge-base/folders"),
    **_forwarded(
        "POST", "~/mental-models/{mental_model_id}/clear", "~/entities/{entity_id}/regenerate", "~/background"
    ),
}
ROUTES = {name.replace("~", BANK): route for name, route in _ROUTES.items()}

TOOLS = {
    "retain": Route(Action.RETAIN, "mcp"),
    "sync_retain": Route(Action.RETAIN, "mcp"),
    "recall": Route(Action.RECALL),
    "reflect": Route(Action.REFLECT, "mcp", waits_for_the_model=True),
    "get_bank_stats": Route(Action.STATS),
    "list_documents": Route(Action.LIST_DOCUMENTS),
    "get_document": Route(Action.GET_DOCUMENT),
    "delete_document": Route(Action.DELETE_DOCUMENT, changes_facts=True),
    "clear_memories": Route(Action.CLEAR_BANK, changes_facts=True),
    "delete_bank": Route(Action.DELETE_BANK),
    "get_operation": Route(Action.GET_OPERATION),
    "cancel_operation": Route(Action.CANCEL_OPERATION),
    "get_memory": Route(Action.GET_FACT),
    "update_memory": Route(Action.USE_FACT, "mcp", changes_facts=True),
    "invalidate_memory": Route(Action.USE_FACT, "mcp", changes_facts=True),
    "create_bank": Route(Action.CHANGE_BANK),
    "update_bank": Route(Action.CHANGE_SETTINGS),
    **dict.fromkeys(
        ["create_mental_model", "refresh_mental_model", "create_knowledge_page", "update_knowledge_node"],
        Route(Action.OTHER, "mcp", job=ModelJob.REFRESH),
    ),
    **dict.fromkeys(["list_banks", "get_bank", "list_operations", "list_tags", "list_memories"], _FORWARDED),
    **dict.fromkeys(["list_mental_models", "get_mental_model", "update_mental_model"], _FORWARDED),
    **dict.fromkeys(["delete_mental_model", "clear_mental_model"], _FORWARDED),
    **dict.fromkeys(["list_directives", "create_directive", "delete_directive"], _FORWARDED),
    **dict.fromkeys(["get_knowledge_base_tree", "search_knowledge_base", "get_knowledge_page"], _FORWARDED),
    **dict.fromkeys(["create_knowledge_folder", "delete_knowledge_node"], _FORWARDED),
}


@dataclass(frozen=True)
class Target:
    route: Route
    template: str
    """The route's path with placeholders. It is one of a fixed set, so that it can be a metric's label."""
    bank: str = ""
    name: str = ""
    """The document, operation or fact."""
    prefix: str = ""
    """What the path has before the route. It is this route only if that is Hindsight's base path."""

    @property
    def action(self) -> Action:
        return self.route.action

    @cached_property
    def rules(self) -> Rules:
        return RULES[self.route.action]

    @property
    def over_mcp(self) -> bool:
        return self.template == _MCP

    @cached_property
    def reply_is_read(self) -> bool:
        """Whether the gate reads the reply even with nothing queued. Over MCP, only the body shows a failure."""
        outcome_matters = self.rules.failure_is_noted or self.action is Action.CHANGE_SETTINGS
        return self.rules.repeated_after_deadlock or (outcome_matters and self.over_mcp)


UNKNOWN = Target(Route(Action.OTHER), "/*")
_PARTS = re.compile(r"(.*?)(?:/v1/default/banks/([^/]+)(.*)|(/mcp)(?:/([^/]*)/?)?|((?:/v1)?/version))", re.DOTALL)
_PARAMETER = re.compile(r"\{(\w+)\}")


def _patterns() -> dict[tuple[str, str], list[tuple[re.Pattern[str], str, Route]]]:
    """The routes inside a bank that have a parameter, by their method and first segment."""
    found: dict[tuple[str, str], list[tuple[re.Pattern[str], str, Route]]] = {}
    for name, route in ROUTES.items():
        method, template = name.split()
        if template.startswith(BANK) and "{" in (rest := template.removeprefix(BANK)):
            pattern = _PARAMETER.sub(lambda name: "(.+)" if name[1] == "document_id" else "([^/]+)", rest)
            found.setdefault((method, rest.split("/")[1]), []).append((re.compile(pattern, re.DOTALL), template, route))
    return found


_PATTERNS = _patterns()


def find_target(verb: bytes, uri: bytes) -> Target:
    return _target_of_path(verb, uri.partition(b"?")[0])


@lru_cache(maxsize=32)
def _target_of_path(verb: bytes, quoted: bytes) -> Target:
    method = "GET" if verb == b"HEAD" else verb.decode("latin-1")
    path = unquote(quoted.decode("latin-1"))
    if path in ("/healthz", "/readyz", "/metrics"):
        return Target(Route(Action.MONITORING), path)
    if path == "/admin" or path.startswith("/admin/"):
        return Target(Route(Action.ADMIN), "/admin/*")
    if not (parts := _PARTS.fullmatch(path)):
        return Target(UNKNOWN.route, path) if f"{method} {path}" in ROUTES and "{" not in path else UNKNOWN

    prefix, bank, rest, mcp, mcp_bank, version = parts.groups()
    if mcp:
        return Target(Route(Action.MCP), _MCP, mcp_bank or "", "", prefix)
    if version:
        return Target(ROUTES.get(f"{method} {version}", UNKNOWN.route), version, prefix=prefix)
    if "{" not in rest and (route := ROUTES.get(f"{method} {BANK}{rest}")):
        return Target(route, BANK + rest, bank, "", prefix)
    for pattern, template, route in _PATTERNS.get((method, rest[1:].partition("/")[0]), ()):
        if match := pattern.fullmatch(rest):
            return Target(route, template, bank, match[1], prefix)
    return Target(UNKNOWN.route, f"{BANK}/*", bank, "", prefix)
