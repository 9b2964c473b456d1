"""Released gates, run from this repository's history."""

import time

from testkit.processes import ROOT, GateProcess
from tests.install.debian import run

COMMITS = {1: "44f969b", 2: "4eeafb1", 5: "0e3ca05", 8: "69ff450"}
"""The release of each queue format."""


def released_gate(queue_format, folder, upstream, **settings):
    (source := folder / "source").mkdir(parents=True)
    run("sh", "-ec", f"git archive {COMMITS[queue_format]} hsgate twisted | tar -x -C {source}", cwd=ROOT)
    gate = GateProcess(folder, upstream, env={"PYTHONPATH": str(source)})
    if queue_format < 8:
        del gate.settings["embedding_model"]  # Those releases have no such key.
    gate.configure(timezone=f"Etc/GMT{time.gmtime().tm_hour - 12:+}", **settings)  # The first takes only such names.
    return gate
