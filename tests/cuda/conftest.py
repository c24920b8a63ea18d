import pytest
import torch

import standin

from ..helpers import wait_until_clean
from .gpu import DEVICE, full_speed, synchronize_all


@pytest.fixture(autouse=True)
def no_races():
    with torch.cuda.device(DEVICE):
        yield
        wait_until_clean()
        synchronize_all()
    full_speed()
    if standin.ACTIVE:
        assert (standin.races(), standin.calls_in_forks()) == ([], 0)
