import re

import pytest
from twisted.logger import globalLogPublisher

from tests.support.harness import Harness


@pytest.fixture
def h():
    """A gate with the default settings, at noon."""
    return Harness()


@pytest.fixture(autouse=True)
def log():
    """The lines that the gate logs. No test may make it log an error that it did not expect."""
    lines = []

    def observe(event):
        lines.append(event.get("line") or str(event))

    globalLogPublisher.addObserver(observe)
    yield lines
    globalLogPublisher.removeObserver(observe)
    assert not [line for line in lines if re.match(r"event=(?!queue_)\w+_error ", line)]
