"""The stand-in passes a correct hand-over, and reports each classic mistake."""

import pytest
import torch

from .. import standin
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
