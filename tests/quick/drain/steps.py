"""What the tests of batches share."""

from tests.support.harness import Harness

SHORT = [{"start": "01:00", "end": "01:10"}]


def warm(seconds=1, **settings):
    """A gate that has timed one operation."""
    h = Harness(**settings)
    h.hindsight.delay = seconds
    h.replace("lesson", "text")
    h.flush()
    h.hindsight.retains.clear()
    return h


def operations(h):
    return ["".join(item["document_id"] for item in body["items"]) for _, _, body in h.hindsight.retains]


def append_to_each(h, names, bad=""):
    return [h.append(name, "POISON" if name in bad else "once") for name in names]
