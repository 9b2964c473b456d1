import pytest

from testkit.processes import GateProcess
from tests.support.servers import FakeRig


@pytest.fixture
def rig():
    with FakeRig() as rig:
        yield rig


@pytest.fixture
def new_gate(tmp_path, rig):
    """Makes gates in front of the fake, and stops them afterwards."""
    gates = []

    def make(upstream=rig.url, **settings):
        gates.append(GateProcess(tmp_path / str(len(gates)), upstream, **settings))
        return gates[-1]

    yield make
    for gate in gates:
        gate.stop()
