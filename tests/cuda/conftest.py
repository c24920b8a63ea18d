import pytest
import torch

from .. import standin
from ..helpers import wait_until_clean
from .gpu import DEVICE, synchronize_all


@pytest.fixture(autouse=True)
def no_races():
    with torch.cuda.device(DEVICE):
        yield
        wait_until_clean()
        synchronize_all()
    if standin.ACTIVE:
        standin.configure()
        assert standin.races() == []
