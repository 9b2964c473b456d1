"""Imports point one way."""

import ast

from testkit.processes import ROOT

LAYERS = [
    *("core", "config", "telemetry", "store", "hindsight", "drain", "memory", "web"),
    *("maintenance", "app", "systemd", "service", "tap", "cli"),
]
IMPURE = {"twisted", "treq", "klein", "sqlite3", "time", "os", "pathlib", "random", "socket"}


def imports():
    for path in (ROOT / "hsgate").rglob("*.py"):
        layer = path.relative_to(ROOT / "hsgate").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, (prefix + alias.name).split(".")) for alias in node.names)


def test_a_layer_imports_only_those_before_it():
    own = {(layer, name[1]) for layer, name in imports() if name[0] == "hsgate"}
    assert own
    assert [pair for pair in own if LAYERS.index(pair[0]) < LAYERS.index(pair[1])] == []


def test_the_core_does_no_io():
    assert {name[0] for layer, name in imports() if layer == "core"} & IMPURE == set()
