"""Workers that hang. The timeouts are far above what a good batch takes."""

import contextlib
import multiprocessing
import threading
import time

import pytest

from aprefetch import DataLoader

from ..helpers import PATIENCE
from .datasets import rows

pytestmark = pytest.mark.fork
TIMEOUT = 3
WHOLE = [[0, 1], [2, 3], [4, 5], [6, 7]]


class Hangs:
    def __init__(self, times):
        self.left, self.reached = multiprocessing.RawValue("i", times), multiprocessing.Event()
        self.lock = multiprocessing.Lock()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            with self.lock:  # which the next worker needs too
                if self.left.value:
                    self.left.value -= 1
                    self.wait_for_the_disk()
        return index

    def wait_for_the_disk(self):
        self.reached.set()
        threading.Event().wait()


def test_a_hung_worker_is_replaced_and_shown():
    loader = DataLoader(Hangs(1), 2, num_workers=2, timeout=TIMEOUT, retries=1)
    with pytest.warns(RuntimeWarning, match="(?s)timed out.*index 5.*wait_for_the_disk"):
        assert rows(loader) == WHOLE


@pytest.mark.filterwarnings("ignore:.*it was replaced")
def test_a_sample_that_always_hangs_is_named():
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 5.*wait_for_the_disk"):
        list(DataLoader(Hangs(9), 2, num_workers=1, timeout=TIMEOUT, retries=1))


@pytest.mark.parametrize("is_noticed", [True, False])
def test_no_later_epoch_meets_a_hung_persistent_worker(is_noticed):
    dataset = Hangs(1)
    with DataLoader(dataset, 2, num_workers=2, timeout=TIMEOUT, persistent_workers=True) as loader:
        with (
            pytest.raises(RuntimeError, match="timed out")
            if is_noticed
            else contextlib.nullcontext()
        ):
            list(loader) if is_noticed else next(iter(loader))
        assert dataset.reached.wait(PATIENCE)
        with pytest.warns(RuntimeWarning, match="it was replaced"):
            assert rows(loader) == WHOLE


def test_nor_one_that_hangs_in_an_old_batch_while_that_epoch_waits():
    options = {"timeout": TIMEOUT, "persistent_workers": True}
    options["worker_init_fn"] = lambda _: time.sleep(0.3)  # so the hang is younger than the wait
    with DataLoader(Hangs(1), 8, num_workers=1, **options) as loader:
        iter(loader)
        with pytest.warns(RuntimeWarning, match="it was replaced"):
            assert rows(loader) == [[*range(8)]]
