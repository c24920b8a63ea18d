"""How good a loader `tune` finds."""

import itertools
import statistics
import warnings
from functools import partial

import torch
from torch.utils.data import DataLoader

import aprefetch

from .loading_data import Waits
from .measure import Table, against, interleave, report, timed
from .workloads import Jpegs


def per_batch(loader, batches):
    """Time a pass of so many batches, start-up included."""
    with aprefetch.stream(loader, "cpu") as stream:
        return timed(lambda: sum(1 for _ in itertools.islice(stream, batches))) / batches


def io_bound():
    loader = DataLoader(Waits(100_000, 0.01), batch_size=16)
    tunings = []
    seconds = timed(lambda: tunings.append(aprefetch.tune(loader, budget=12)))
    print(tunings[0], end="\n\n")
    contenders = {
        "ours": partial(per_batch, tunings[0].loader(), 256),
        "single process": partial(per_batch, loader, 10),
    }
    return against(f"10 ms a sample, tuned in {seconds:.1f} s", interleave(contenders, 3))


def jpeg():
    make = partial(DataLoader, Jpegs(32 * 30), 32)
    tuning = aprefetch.tune(make())
    print(tuning, end="\n\n")
    grid = [{}] + [
        {"num_workers": w, "prefetch_factor": p, "persistent_workers": keep}
        for w, p, keep in itertools.product((1, 2, 3, 4), (2, 4), (False, True))
    ]

    def epoch_time(settings):
        loader = make(**settings)
        times = [per_batch(loader, 30) for _ in range(3)]
        return statistics.fmean(times[1:])

    best = min(grid, key=epoch_time)
    print(f"the grid's best: {best}\n")
    loaders = {"ours": tuning.loader(), f"the best of {len(grid)} settings": make(**best)}
    contenders = {name: partial(per_batch, loader, 30) for name, loader in loaders.items()}
    return against("JPEG decoding", interleave(contenders, 9))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    header = ["Dataset", "Against", "Our time", "Its time", "Our speed"]
    report([Table("The tuned loader", header, [*io_bound(), *jpeg()])])
