import gc

import pytest


@pytest.fixture(autouse=True)
def collected(nothing_is_left):
    yield
    gc.collect()  # trainers keep their loaders, and so their workers, in cycles
