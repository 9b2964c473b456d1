"""What the tests of scheduling share."""

from tests.support.harness import Harness

PROBE = {"url": "http://gpu/metrics", "metric": "vllm:num_requests_running", "above": 0}
SHORT = [{"start": "01:00", "end": "01:10"}]


def gpu(h, running):
    h.wire.pages[PROBE["url"]] = f'vllm:num_requests_running{{model_name="m"}} {running}\n'


def starts(h, since=0):
    return [(round(at - since), body["items"][0]["document_id"]) for at, _, body in h.hindsight.retains]


def consolidations(h):
    return [op for op in h.hindsight.ops.values() if op.kind == "consolidation"]


def taught(seconds_per_kb, **settings):
    """A gate that has seen a few operations, and has nothing queued."""
    h = Harness(**settings)
    h.hindsight.seconds_per_byte = seconds_per_kb / 1000
    for size in (3000, 6000, 12000):
        h.replace("lesson", "x" * size)
        h.flush()
    h.hindsight.retains.clear()
    return h
