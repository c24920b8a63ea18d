"""One row: find a contender's best settings, then time it in turn with the limit."""

import gc
import math
import tempfile
from pathlib import Path
from time import perf_counter

import torch
from torch.utils.data import DataLoader

import aprefetch
import standin

from .contenders import LIMIT
from .workloads import WORKLOADS

ROUNDS = 5


class Loop:
    """A training loop that one contender feeds. Its workers last as long as it does."""

    def __init__(self, workload, step, device, contender, workers=0, pin_memory=False, **options):
        gc.collect()  # or a worker might free the last loop's CUDA tensors, which aborts it
        loader = DataLoader(
            workload.dataset,
            workload.batch_size,
            shuffle=True,
            collate_fn=workload.collate_fn,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory and device.type == "cuda",
        )
        self._workload, self._step, self._device = workload, step, device
        workload.set_length(workload.batches)
        self._new_pass = contender.wrap(loader, workload.normalize, device, **options)

    def time(self, share=1.0):
        """Return the seconds per step over a share of a full pass, its first wait included."""
        count = max(int(self._workload.batches * share), 2)
        self._workload.set_length(count)
        start = perf_counter()
        batches = self._new_pass()
        if hasattr(batches, "__aiter__"):
            losses = aprefetch.run(self._train(batches))
        else:
            losses = [self._step(batch) for batch in batches]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        seconds = perf_counter() - start
        if len(losses) != count:
            raise RuntimeError(f"{len(losses)} batches came, not {count}")
        self.loss = None if standin.ACTIVE else losses[-1].item()
        if self.loss is not None and not math.isfinite(self.loss):
            raise RuntimeError(f"the loss became {self.loss}")
        return seconds / count

    async def _train(self, batches):
        return [self._step(batch) async for batch in batches]


def race(job, device):
    start = perf_counter()

    def has_used(share):
        return perf_counter() - start > share * job.seconds

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if standin.ACTIVE:
        standin.configure(bandwidth=12e9)
    with tempfile.TemporaryDirectory(prefix="gpu_check-") as folder:
        workload = WORKLOADS[job.workload](job.quick, Path(folder))
        step = _modelled_step(workload) if standin.ACTIVE else workload.trainer(device)

        def warm_loop(contender, settings):
            loop = Loop(workload, step, device, contender, **settings)
            loop.time(0.25)
            return loop

        limit = warm_loop(LIMIT, {})
        best, untried = _best_settings(
            job.contender,
            workload.workers,
            trial=lambda settings: warm_loop(job.contender, settings).time(0.5),
            is_late=lambda: has_used(0.45),
        )
        loop = warm_loop(job.contender, best)
        seconds, limit_seconds = [], []
        # Quartiles need two rounds. A slow machine gets no more, so that the row ends in time.
        while len(seconds) < 2 or not (job.quick or len(seconds) == ROUNDS or has_used(0.75)):
            limit_seconds.append(limit.time(0.25))
            seconds.append(loop.time())
    if standin.ACTIVE and (races := standin.races()):
        raise RuntimeError(f"races: {races}")
    notes = [f"{name}={value}" for name, value in best.items()] + [f"{len(seconds)} rounds"]
    if untried:
        notes.append(f"no time to try {untried} other settings")
    return {
        "note": ", ".join(notes),
        "settings": best,
        "seconds": seconds,
        "limit_seconds": limit_seconds,
        "loss": loop.loss,
    }


def _best_settings(contender, worker_counts, trial, is_late):
    """Keep each change that is faster. Return the result, and how many there was no time for."""
    if contender == LIMIT:
        return {}, 0
    first, *others = [{"workers": count} for count in worker_counts]
    best, changes = first | contender.settings, [*others, *contender.alternatives]
    fastest = trial(best) if changes else None
    while changes and not is_late():
        settings = best | changes.pop(0)
        if (seconds := trial(settings)) < fastest:
            best, fastest = settings, seconds
    return best, len(changes)


def _modelled_step(workload):
    """The stand-in runs no model, so declare a read of each tensor and take a step's time."""

    def step(batch):
        tensors = list(batch.values()) if isinstance(batch, dict) else batch
        for tensor in tensors:
            standin.kernel(tensor, seconds=workload.modelled_seconds / len(tensors))

    return step
