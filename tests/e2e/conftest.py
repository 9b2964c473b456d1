import os
import shutil
import time
from contextlib import contextmanager

import pytest

from testkit.bank import Bank
from testkit.processes import IMPATIENT, GateProcess, wait_for
from testkit.rig import NEWEST, OLDEST, WITH_KEY, Rig

RELEASES = os.environ.get("HSGATE_RELEASES", f"{NEWEST} {OLDEST}").split()


@pytest.fixture(scope="session")
def newest():
    with Rig(NEWEST) as rig:
        yield rig


@pytest.fixture(scope="session")
def oldest():
    with Rig(OLDEST) as rig:
        yield rig


@pytest.fixture(scope="session", params=RELEASES)
def locked_server(request):
    with Rig(request.param, WITH_KEY) as rig:
        yield rig


@contextmanager
def rig_for(request):
    """The release that is the fixture's parameter. The newest and the oldest are shared between tests."""
    version = getattr(request, "param", NEWEST)
    if shared := {NEWEST: "newest", OLDEST: "oldest"}.get(version):
        yield request.getfixturevalue(shared)
    else:
        with Rig(version) as rig:
            yield rig


@pytest.fixture
def server(request):
    """The newest Hindsight, unless the test is marked with `each_release`."""
    with rig_for(request) as rig:
        # An earlier test's work may still be running.
        wait_for(lambda: all(call["end"] and call["end"] < time.time() - 0.3 for call in rig.calls()))
        rig.control(delay=0, fail_on=None, fail_status=400, fail_delay=0, reset=True)
        yield rig
        rig.control(delay=0, fail_on=None, by_marks=False)


each_release = pytest.mark.parametrize("server", RELEASES, indirect=True)
impatient = pytest.mark.settings(drain=IMPATIENT)
reports_pending = pytest.mark.settings(report_queued_as_completed=False)


@pytest.fixture
def gate(server, tmp_path, request):
    """A gate on the default settings, unless the test is marked with others."""
    settings = {key: value for mark in request.node.iter_markers("settings") for key, value in mark.kwargs.items()}
    with GateProcess(tmp_path, server.url, **settings) as gate:
        yield gate
    assert "Traceback" not in gate.log
    assert "_error " not in gate.log


@pytest.fixture
def bank(server, gate):
    yield (bank := Bank(gate.http))
    gate.stop()
    server.control(delay=0, fail_on=None)
    bank.on(server).settle()  # Or its work would show among the next test's model calls.


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
