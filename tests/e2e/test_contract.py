import pytest

from tests.contract import *  # noqa: F403


@pytest.fixture(params=["newest", "oldest"])
def server(request):
    return request.getfixturevalue(request.param)
