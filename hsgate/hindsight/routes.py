"""Which of Hindsight's routes a request is for. Like Hindsight, this decodes the path once and then matches it."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from hsgate.hindsight.table import BANK, ROUTES, Action, Entry

_MCP = "/mcp/*"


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
