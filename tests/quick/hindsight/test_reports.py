"""What Hindsight's statuses mean."""

import pytest

from hsgate.hindsight.reports import Status, read_status


@pytest.mark.parametrize(
    ("said", "children", "status"),
    [
        ("pending", ["processing"], Status.RUNNING),
        ("something new", [], Status.RUNNING),
        ("completed", ["completed"], Status.DONE),
        ("failed", ["failed"], Status.FAILED),
        ("failed", ["failed", "pending"], Status.RUNNING),
        ("cancelled", ["processing"], Status.RUNNING),
        ("cancelled", ["completed"], Status.DONE),
        ("cancelled", ["cancelled"], Status.STOPPING),
        ("cancelled", [], Status.STOPPING),
        ("not_found", [], Status.MISSING),
    ],
)
def test_the_status_contract(said, children, status):
    assert read_status({"status": said, "child_operations": [{"status": child} for child in children]}).status is status
