"""Which of Hindsight's routes a request is for. Like Hindsight, this decodes the path once and then matches it."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import unquote


class Route(Enum):
    ADMIN = auto()
    MONITORING = auto()
    RETAIN = auto()
    RECALL = auto()
    VERSION = auto()
    STATS = auto()
    LIST_DOCUMENTS = auto()
    GET_DOCUMENT = auto()
    PATCH_DOCUMENT = auto()
    DELETE_DOCUMENT = auto()
    CLEAR_BANK = auto()
    DELETE_BANK = auto()
    CHANGE_BANK = auto()
    RETRY_OPERATION = auto()
    DELETE_OPERATION = auto()
    GET_OPERATION = auto()
    CANCEL_OPERATION = auto()
    UNPACED = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Target:
    route: Route
    template: str
    """One of a fixed set, so that it can be a metric's label."""
    bank: str = ""
    name: str = ""
    """The document or operation."""


_BANK = "/v1/default/banks/{bank_id}"
_IN_BANK = re.compile(r"/v1/default/banks/([^/]+)(.*)", re.DOTALL)
_FIXED = {
    (b"POST", "/memories"): Route.RETAIN,
    (b"POST", "/memories/recall"): Route.RECALL,
    (b"POST", "/reflect"): Route.RECALL,
    (b"POST", "/files/retain"): Route.UNPACED,
    (b"GET", "/stats"): Route.STATS,
    (b"GET", "/documents"): Route.LIST_DOCUMENTS,
    (b"DELETE", "/memories"): Route.CLEAR_BANK,
    (b"DELETE", ""): Route.DELETE_BANK,
    **dict.fromkeys(
        [(b"PUT", ""), (b"PATCH", ""), (b"PATCH", "/config"), (b"DELETE", "/config"), (b"POST", "/import")],
        Route.CHANGE_BANK,
    ),
}
_NAMED = [
    (method, re.compile(pattern, re.DOTALL), template, route)
    for method, pattern, template, route in (
        (b"GET", "/documents/(.+)/chunks", "/documents/{document_id}/chunks", Route.OTHER),
        (b"GET", "/documents/(.+)/history", "/documents/{document_id}/history", Route.OTHER),
        (b"POST", "/documents/(.+)/reprocess", "/documents/{document_id}/reprocess", Route.UNPACED),
        (b"GET", "/documents/(.+)", "/documents/{document_id}", Route.GET_DOCUMENT),
        (b"PATCH", "/documents/(.+)", "/documents/{document_id}", Route.PATCH_DOCUMENT),
        (b"DELETE", "/documents/(.+)", "/documents/{document_id}", Route.DELETE_DOCUMENT),
        (b"GET", "/operations/([^/]+)", "/operations/{operation_id}", Route.GET_OPERATION),
        (b"DELETE", "/operations/([^/]+)", "/operations/{operation_id}", Route.CANCEL_OPERATION),
        (b"DELETE", "/aliases/([^/]+)", "/aliases/{alias}", Route.CHANGE_BANK),
        (b"POST", "/operations/([^/]+)/retry", "/operations/{operation_id}/retry", Route.RETRY_OPERATION),
        (b"DELETE", "/operations/([^/]+)/delete", "/operations/{operation_id}/delete", Route.DELETE_OPERATION),
    )
]
_AREAS = frozenset(
    {"aliases", "config", "consolidate", "directives", "entities", "graph", "knowledge-base", "memories"}
    | {"mental-models", "observations", "operations", "tags", "webhooks"}
)


def classify(method: bytes, uri: bytes) -> Target:
    path = unquote(uri.partition(b"?")[0].decode("latin-1"))
    if in_bank := _IN_BANK.fullmatch(path):
        bank, rest = in_bank.groups()
        if route := _FIXED.get((method, rest)):
            return Target(route, _BANK + rest, bank)
        for its_method, pattern, template, route in _NAMED:
            if method == its_method and (match := pattern.fullmatch(rest)):
                return Target(route, _BANK + template, bank, match[1])
        area = rest[1:].partition("/")[0]
        return Target(Route.OTHER, f"{_BANK}/{area}/*" if area in _AREAS else f"{_BANK}/*", bank)
    if path in ("/healthz", "/readyz", "/metrics"):
        return Target(Route.MONITORING, path)
    if path == "/admin" or path.startswith("/admin/"):
        return Target(Route.ADMIN, "/admin/*")
    if path == "/mcp" or path.startswith("/mcp/"):
        return Target(Route.UNPACED if method == b"POST" else Route.OTHER, "/mcp/*")
    if path == "/version" and method == b"GET":
        return Target(Route.VERSION, path)
    return Target(Route.OTHER, path if path in ("/health", "/v1/default/banks") else "/*")
