"""What the tests of the model proxy share."""

from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import Harness
from tests.support.model_calls import ModelCalls


def proxied(version="1.2.0", server=FakeModel, calls=None, **settings):
    """A gate with the model proxy, its model server, and Hindsight's calls."""
    h = Harness(prepare=lambda hindsight: setattr(hindsight, "version", version), **{"model": MODEL} | settings)
    h.run(1)
    model = server(h)
    return h, model, ModelCalls(model, **calls or {})


def codes(h):
    return [problem["code"] for problem in h.admin("status")["problems"]]


def totals(h, job):
    return h.admin("status")["model"]["jobs"][job]


def waiting(h):
    return h.admin("status")["model"]["waiting"]


def is_all_done(h):
    hindsight = h.hindsight
    hindsight.advance()
    queued = h.disk.db.execute("SELECT 1 FROM writes").fetchone()
    return not (queued or +hindsight.unconsolidated or +hindsight.failed_consolidation)
