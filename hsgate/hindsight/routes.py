"""Every REST route and MCP tool of Hindsight's: how the gate handles it, and whether it uses the model.

Nothing that comes through the gate overtakes a queued write. What the table lacks is forwarded.
"""

import re
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property
from urllib.parse import unquote

BANK = "/v1/default/banks/{bank_id}"

_MCP = "/mcp/*"


class Handling(StrEnum):
    QUEUED = "queued"
    OVERLAID = "overlaid"
    """Forwarded, so that Hindsight judges access. Then it is applied to the queue, or the queue to its answer."""
    DELIVERED_FIRST = "delivered first"
    """The queued writes that it touches are delivered, and then it is forwarded."""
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
    MCP = auto()
    """A message that is yet to be read, or that calls no tool."""
    OTHER = auto()
    ADMIN = auto()
    MONITORING = auto()

    @cached_property
    def handling(self) -> Handling:
        if self in (Action.RETAIN, Action.UPLOAD):
            return Handling.QUEUED
        if self in (Action.USE_DOCUMENT, Action.USE_FACT, Action.TRANSFER):
            return Handling.DELIVERED_FIRST
        forwarded = (Action.CHANGE_BANK, Action.FACT_HISTORY, Action.MCP, Action.OTHER)
        return Handling.FORWARDED if self in forwarded else Handling.OVERLAID


@dataclass(frozen=True, slots=True)
class Entry:
    action: Action
    model: str | None = None
    """Set if it uses the model, to the `kind` under which it is counted when it does so outside the drain."""
    changes_facts: bool = False
    """Hindsight would consolidate after it, if it did so by itself."""


A, _FORWARDED = Action, Entry(Action.OTHER)


def _forwarded(methods: str, *paths: str) -> dict[str, Entry]:
    return {f"{method} {path}": _FORWARDED for method in methods.split() for path in paths}


_ROUTES = {
    "POST ~/memories": Entry(A.RETAIN, "retain"),
    "POST ~/files/retain": Entry(A.UPLOAD, "files/retain"),
    "POST ~/memories/recall": Entry(A.RECALL),
    "POST ~/reflect": Entry(A.REFLECT, "reflect"),
    "GET /version": Entry(A.VERSION),
    "GET /v1/version": Entry(A.VERSION),
    "GET ~/stats": Entry(A.STATS),
    "GET ~/documents": Entry(A.LIST_DOCUMENTS),
    "GET ~/documents/{document_id}/chunks": Entry(A.USE_DOCUMENT),
    "GET ~/documents/{document_id}/history": Entry(A.USE_DOCUMENT),
    "POST ~/documents/{document_id}/reprocess": Entry(A.USE_DOCUMENT, "reprocess", changes_facts=True),
    "GET ~/documents/{document_id}": Entry(A.GET_DOCUMENT),
    "PATCH ~/documents/{document_id}": Entry(A.PATCH_DOCUMENT, changes_facts=True),
    "DELETE ~/documents/{document_id}": Entry(A.DELETE_DOCUMENT, changes_facts=True),
    "DELETE ~/memories": Entry(A.CLEAR_BANK, changes_facts=True),
    "DELETE ~": Entry(A.DELETE_BANK),
    "GET ~/operations/{operation_id}": Entry(A.GET_OPERATION),
    "DELETE ~/operations/{operation_id}": Entry(A.CANCEL_OPERATION),
    "POST ~/operations/{operation_id}/retry": Entry(A.RETRY_OPERATION, "retry"),
    "DELETE ~/operations/{operation_id}/delete": Entry(A.DELETE_OPERATION),
    "GET ~/memories/{memory_id}": Entry(A.GET_FACT),
    "GET ~/memories/{memory_id}/history": Entry(A.FACT_HISTORY),
    "PATCH ~/memories/{memory_id}": Entry(A.USE_FACT, "curation", changes_facts=True),
    "DELETE ~/memories/{memory_id}/observations": Entry(A.USE_FACT, "curation", changes_facts=True),
    "POST ~/clone": Entry(A.TRANSFER, "clone"),
    "POST ~/transfer/export": Entry(A.TRANSFER),
    "POST ~/document-transfer/export": Entry(A.TRANSFER),
    "GET ~/document-transfer": Entry(A.TRANSFER),
    "POST ~/transfer/import": Entry(A.TRANSFER, "import", changes_facts=True),
    "POST ~/document-transfer": Entry(A.TRANSFER, "import", changes_facts=True),
    "PUT ~": Entry(A.CHANGE_BANK),
    "PATCH ~": Entry(A.CHANGE_BANK),
    "PATCH ~/config": Entry(A.CHANGE_BANK),
    "DELETE ~/config": Entry(A.CHANGE_BANK),
    "POST ~/import": Entry(A.CHANGE_BANK, "template"),
    "DELETE ~/aliases/{alias}": Entry(A.CHANGE_BANK),
    "POST ~/memories/dry-run-extract": Entry(A.OTHER, "dry-run-extract"),
    "POST ~/health/llm": Entry(A.OTHER, "health/llm"),
    "POST ~/consolidate": Entry(A.OTHER, "consolidate"),
    "POST ~/consolidation/recover": Entry(A.OTHER, "consolidate"),
    "DELETE ~/observations": Entry(A.OTHER, "curation", changes_facts=True),
    "POST ~/mental-models": Entry(A.OTHER, "mental-models"),
    "POST ~/mental-models/{mental_model_id}/refresh": Entry(A.OTHER, "mental-models"),
    "POST ~/mental-models/{mental_model_id}/dry-run-refresh": Entry(A.OTHER, "mental-models"),
    "POST ~/knowledge-base/pages": Entry(A.OTHER, "knowledge-base"),
    "GET /metrics": Entry(A.MONITORING),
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
    **_forwarded("PATCH DELETE", "~/knowledge-base/nodes/{node_id}", "~/webhooks/{webhook_id}"),
    **_forwarded("PATCH", "~/aliases/{alias}"),
    **_forwarded("POST", "~/prompts/preview", "~/consolidation-strategies/preview", "~/knowledge-base/folders"),
    **_forwarded(
        "POST", "~/mental-models/{mental_model_id}/clear", "~/entities/{entity_id}/regenerate", "~/background"
    ),
}
ROUTES = {route.replace("~", BANK): entry for route, entry in _ROUTES.items()}

TOOLS = {
    "retain": Entry(A.RETAIN, "mcp"),
    "sync_retain": Entry(A.RETAIN, "mcp"),
    "recall": Entry(A.RECALL),
    "reflect": Entry(A.REFLECT, "mcp"),
    "get_bank_stats": Entry(A.STATS),
    "list_documents": Entry(A.LIST_DOCUMENTS),
    "get_document": Entry(A.GET_DOCUMENT),
    "delete_document": Entry(A.DELETE_DOCUMENT, changes_facts=True),
    "clear_memories": Entry(A.CLEAR_BANK, changes_facts=True),
    "delete_bank": Entry(A.DELETE_BANK),
    "get_operation": Entry(A.GET_OPERATION),
    "cancel_operation": Entry(A.CANCEL_OPERATION),
    "get_memory": Entry(A.GET_FACT),
    "update_memory": Entry(A.USE_FACT, "mcp", changes_facts=True),
    "invalidate_memory": Entry(A.USE_FACT, "mcp", changes_facts=True),
    "create_bank": Entry(A.CHANGE_BANK),
    "update_bank": Entry(A.CHANGE_BANK),
    **dict.fromkeys(["create_mental_model", "refresh_mental_model", "create_knowledge_page"], Entry(A.OTHER, "mcp")),
    **dict.fromkeys(["list_banks", "get_bank", "list_operations", "list_tags", "list_memories"], _FORWARDED),
    **dict.fromkeys(["list_mental_models", "get_mental_model", "update_mental_model"], _FORWARDED),
    **dict.fromkeys(["delete_mental_model", "clear_mental_model"], _FORWARDED),
    **dict.fromkeys(["list_directives", "create_directive", "delete_directive"], _FORWARDED),
    **dict.fromkeys(["get_knowledge_base_tree", "search_knowledge_base", "get_knowledge_page"], _FORWARDED),
    **dict.fromkeys(["create_knowledge_folder", "update_knowledge_node", "delete_knowledge_node"], _FORWARDED),
}


@dataclass(frozen=True, slots=True)
class Target:
    entry: Entry
    template: str
    """One of a fixed set, so that it can be a metric's label."""
    bank: str = ""
    name: str = ""
    """The document, operation or fact."""
    prefix: str = ""
    """What the path has before the route. It is this route only if that is Hindsight's base path."""

    @property
    def action(self) -> Action:
        return self.entry.action

    @property
    def over_mcp(self) -> bool:
        return self.template == _MCP


UNKNOWN = Target(Entry(Action.OTHER), "/*")
_PARTS = re.compile(r"(.*?)(?:/v1/default/banks/([^/]+)(.*)|(/mcp)(?:/([^/]*)/?)?|((?:/v1)?/version))", re.DOTALL)
_PARAMETER = re.compile(r"\{(\w+)\}")


def _patterns() -> dict[tuple[str, str], list[tuple[re.Pattern[str], str, Entry]]]:
    """The routes inside a bank that have a parameter, by their method and first segment."""
    found: dict[tuple[str, str], list[tuple[re.Pattern[str], str, Entry]]] = {}
    for route, entry in ROUTES.items():
        method, template = route.split()
        if template.startswith(BANK) and "{" in (rest := template.removeprefix(BANK)):
            pattern = _PARAMETER.sub(lambda name: "(.+)" if name[1] == "document_id" else "([^/]+)", rest)
            found.setdefault((method, rest.split("/")[1]), []).append((re.compile(pattern, re.DOTALL), template, entry))
    return found


_PATTERNS = _patterns()


def classify(verb: bytes, uri: bytes) -> Target:
    method, path = verb.decode("latin-1"), unquote(uri.partition(b"?")[0].decode("latin-1"))
    if path in ("/healthz", "/readyz", "/metrics"):
        return Target(Entry(Action.MONITORING), path)
    if path == "/admin" or path.startswith("/admin/"):
        return Target(Entry(Action.ADMIN), "/admin/*")
    if not (parts := _PARTS.fullmatch(path)):
        return Target(UNKNOWN.entry, path) if f"{method} {path}" in ROUTES and "{" not in path else UNKNOWN

    prefix, bank, rest, mcp, mcp_bank, version = parts.groups()
    if mcp:
        return Target(Entry(Action.MCP if method == "POST" else Action.OTHER), _MCP, mcp_bank or "", "", prefix)
    if version:
        return Target(ROUTES.get(f"{method} {version}", UNKNOWN.entry), version, prefix=prefix)
    if "{" not in rest and (entry := ROUTES.get(f"{method} {BANK}{rest}")):
        return Target(entry, BANK + rest, bank, "", prefix)
    for pattern, template, entry in _PATTERNS.get((method, rest[1:].partition("/")[0]), ()):
        if match := pattern.fullmatch(rest):
            return Target(entry, template, bank, match[1], prefix)
    return Target(UNKNOWN.entry, f"{BANK}/*", bank, "", prefix)
