import pytest

from tests.contract import *  # noqa: F403
from tests.support.servers import FakeRig


@pytest.fixture(scope="module")
def server():
    with FakeRig() as rig:
        yield rig


@pytest.fixture
def locked_server():
    with FakeRig(keys={"right-key"}) as rig:
        yield rig
