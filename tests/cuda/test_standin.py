"""The stand-in passes a correct hand-over, reports each classic mistake, and fails as CUDA does."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import standin

from ..helpers import run_python
from .gpu import DEVICE, standin_only, synchronize_all

pytestmark = standin_only
MISTAKES = ["no wait", "event before copy", "no record_stream", "pinned buffer rewritten"]


@pytest.mark.parametrize("mistake", [None, *MISTAKES])
def test_a_mistake_is_reported_as_a_race(mistake):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    out = torch.empty(2, 256, device=DEVICE)
    for number in range(2):
        host = torch.full((256,), float(number)).pin_memory()
        with torch.cuda.stream(side):
            copied = side.record_event()
            batch = host.to(DEVICE, non_blocking=True)
            if mistake != "event before copy":
                copied.record()
        if mistake == "pinned buffer rewritten":
            host.fill_(-1)
        if mistake != "no wait":
            copied.wait(main)
        if mistake != "no record_stream":
            batch.record_stream(main)
        out[number].copy_(batch)
        del batch
    synchronize_all()
    assert bool(standin.races()) == bool(mistake)
    assert mistake or out.cpu()[:, 0].tolist() == [0, 1]


def test_a_forked_child_cannot_call_cuda():
    runtime = torch.cuda.cudart()
    torch.cuda.current_stream()
    host = torch.empty(4096, dtype=torch.uint8)
    if not (child := os.fork()):
        os._exit(int(runtime.cudaHostRegister(host.data_ptr(), 4096, 1)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # cudaErrorInitializationError
    assert standin.calls_in_forks() == 1


def test_it_can_show_one_gpu():
    code = "import torch; print(torch.cuda.device_count())"
    assert run_python("-m", "standin", "--one-gpu", "-c", code) == "1\n"


@pytest.mark.parametrize("cause", ["told to", "same range", "starts inside", "runs into it"])
def test_a_failed_registration_leaves_its_error_pending_on_that_thread_alone(cause):
    runtime, tensor = torch.cuda.cudart(), torch.empty(4, device=DEVICE)
    host = torch.empty(2**14, dtype=torch.uint8)
    middle = host.data_ptr() + 2**12
    assert int(runtime.cudaHostRegister(middle, 2**12, 1)) == 0
    standin.configure(registering_fails=cause == "told to")
    offset = {"told to": 2**13, "same range": 0, "starts inside": 8, "runs into it": -8}[cause]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.cuda.set_device, DEVICE).result()
        assert int(thread.submit(runtime.cudaHostRegister, middle + offset, 2**12, 1).result())
        tensor.add_(1)
        with pytest.raises(RuntimeError, match="CUDA error"):
            thread.submit(tensor.add_, 1).result()
        thread.submit(tensor.add_, 1).result()
    assert int(runtime.cudaHostUnregister(middle)) == 0
