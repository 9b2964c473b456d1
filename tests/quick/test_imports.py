"""Imports point one way, and the modules that decide do no I/O."""

import ast

import pytest

from testkit.processes import ROOT

PACKAGES = """errors times prose clock locks twisted_private telemetry tasks config queue core maintenance hindsight gpu
schedule drain bank recall status web model_proxy app service world tap cli __main__""".split()  # noqa: SIM905
PURE = {
    *("errors", "times", "prose", "config.conditions", "config.settings", "config.window", "config.zones"),
    *("queue.fingerprints", "queue.lifecycle", "queue.merge", "queue.model", "queue.parse", "queue.schema"),
    *(
        "queue.text",
        "queue.long_texts",
        "hindsight.backoff",
        "hindsight.bank_settings",
        "hindsight.capabilities",
        "hindsight.reports",
        "hindsight.routes",
    ),
    *("gpu.activity", "schedule.batches", "schedule.durations", "schedule.policy", "schedule.windows"),
    *("drain.failures", "drain.judge", "drain.machine", "bank.comparison", "bank.overlay", "bank.tags"),
    *(
        "recall.retagging",
        "recall.passages",
        "recall.query",
        "recall.ranking",
        "recall.relevance",
        "recall.transcripts",
    ),
    *(
        "recall.words",
        "status.estimate",
        "status.report",
        "gpu.readings",
        "gpu.load",
        "drain.periods",
        "gpu.clients",
        "cli.advice",
        "cli.links",
        "status.checks",
        "status.outlook",
        "status.present",
        "status.records",
    ),
    *("hindsight.jobs", "gpu.usage", "gpu.slots"),
    *("model_proxy.concurrency", "model_proxy.drafts", "model_proxy.slices"),
    *("model_proxy.admission", "model_proxy.paths", "model_proxy.streams", "model_proxy.permits"),
    *(
        "recall.forms",
        "recall.lexicon",
        "recall.periods",
        "recall.meaning",
        "recall.vectors",
        "recall.unconsolidated",
        "gpu.context",
        "gpu.waits",
        "gpu.arbiter",
        "model_proxy.deadlines",
    ),
}
IMPURE = {"twisted", "treq", "klein", "sqlite3", "time", "os", "pathlib", "random", "socket"}
MODULES = {
    ".".join(path.relative_to(ROOT / "hsgate").with_suffix("").parts): path for path in (ROOT / "hsgate").rglob("*.py")
}


def imports(module):
    """The gate's own modules that it imports, and the top-level names of all others."""
    own, others = set(), set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                top, _, rest = name.partition(".")
                if top == "hsgate":
                    own.add(rest if rest in MODULES else rest.rpartition(".")[0])
                else:
                    others.add(top)
    return own, others


def package_of(module):
    return module.partition(".")[0]


def test_a_package_imports_only_those_before_it():
    pairs = {(package_of(module), package_of(used)) for module in MODULES for used in imports(module)[0]}
    assert len(pairs) > 50
    assert [pair for pair in pairs if PACKAGES.index(pair[0]) < PACKAGES.index(pair[1])] == []


@pytest.mark.parametrize("module", sorted(PURE))
def test_a_pure_module_imports_only_pure_ones(module):
    own, others = imports(module)
    assert (own - PURE, others & IMPURE) == (set(), set())


def test_a_bank_knows_no_protocol():
    sources = [MODULES[module].read_text() for module in MODULES if package_of(module) in ("bank", "recall")]
    assert sources
    assert [word for word in ("twisted.web", "klein", "treq", "Reply") if word in "".join(sources)] == []


@pytest.mark.parametrize("module", ["web.server", "web.relay", "web.exchange"])
def test_the_server_and_the_relay_know_nothing_of_hindsights_routes(module):
    own = {used for used in imports(module)[0] if package_of(used) not in ("web", "errors", "telemetry", "core")}
    assert own <= {"hindsight.http", "twisted_private"}


def test_only_one_module_uses_private_names_of_other_code():
    def private_names(module):
        attributes = [
            node for node in ast.walk(ast.parse(MODULES[module].read_text())) if isinstance(node, ast.Attribute)
        ]
        foreign = [node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls", "os")]
        public = ("__", "_replace", "_asdict")  # A named tuple's methods begin with an underscore.
        return [name for name in foreign if name.startswith("_") and not name.startswith(public)]

    assert [module for module in MODULES if private_names(module)] == ["twisted_private"]
