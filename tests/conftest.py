import gc

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.disks"]
pytest.register_assert_rewrite("tests.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=80)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=100_000)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each seed of the simulation begins with a collection, which would go through all the imports.
