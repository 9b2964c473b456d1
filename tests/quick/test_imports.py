"""Imports point one way."""

import ast

from testkit.processes import ROOT

LAYERS = [
    *("core", "clock", "config", "telemetry", "store", "hindsight", "drain", "memory", "recall", "web"),
    *("maintenance", "app", "systemd", "service", "world", "tap", "cli"),
]
IMPURE = {"twisted", "treq", "klein", "sqlite3", "time", "os", "pathlib", "random", "socket"}


def imports():
    for path in (ROOT / "hsgate").rglob("*.py"):
        module = path.relative_to(ROOT / "hsgate").with_suffix("")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, (prefix + alias.name).split(".")) for alias in node.names)


def test_a_layer_imports_only_those_before_it():
    own = {(path.parts[0], name[1]) for path, name in imports() if name[0] == "hsgate"}
    assert own
    assert [pair for pair in own if LAYERS.index(pair[0]) < LAYERS.index(pair[1])] == []


def test_the_core_does_no_io():
    assert {name[0] for path, name in imports() if path.parts[0] == "core"} & IMPURE == set()


def test_within_the_web_only_the_admin_api_touches_the_store():
    assert {path.parts[1] for path, name in imports() if path.parts[0] == "web" and name[1:2] == ["store"]} == {"admin"}


def test_memory_knows_no_protocol():
    used = {".".join(name) for path, name in imports() if path.parts[0] == "memory"}
    assert not [name for name in used if name.startswith(("twisted.web", "klein", "treq")) or name.endswith(".Reply")]
