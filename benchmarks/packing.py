"""`packed()` against the default collate: one worker, batches of 32, no prefetcher."""

from time import perf_counter

from torch.utils.data import DataLoader

import aprefetch

from .measure import Table, against, interleave, report
from .workloads import Fields


def steady_time(fields, shape, batches, collate_fn):
    dataset = Fields(32 * (batches + 3), fields, shape)
    iterator = iter(DataLoader(dataset, 32, num_workers=1, collate_fn=collate_fn))
    next(iterator)
    start = perf_counter()
    for _ in range(batches):
        next(iterator)
    return (perf_counter() - start) / batches


def compare(workload, *case):
    collates = {"ours": aprefetch.packed(), "default collate": None}
    contenders = {n: lambda fn=fn: steady_time(*case, fn) for n, fn in collates.items()}
    return against(workload, interleave(contenders, 7))


if __name__ == "__main__":
    rows = [row for n in (2, 8, 32) for row in compare(f"{n} small tensors", n, (4,), 1600 // n)]
    rows += compare("224x224 images", 1, (3, 224, 224), 40)
    report([Table("packed()", ["Batch", "Against", "Our time", "Its time", "Our speed"], rows)])
