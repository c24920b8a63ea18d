"""What users wait for: batches from disk, from a slow store, and at the start of an epoch."""

import contextlib
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter

import psutil

from . import loaders, store
from .apart import apart
from .loaders import OURS, PEERS
from .loading_data import Ready, Waits, touch, workloads
from .measure import Table, interleave, ratio, timed

USUAL = {"1 thread": {"threads": 1}, "2 threads": {"threads": 2}, "2 processes": {"processes": 2}}
SETTINGS = {
    name: {label: partial(peer, **options) for label, options in USUAL.items()}
    for name, peer in PEERS.items()
}
SETTINGS["SPDL"]["2 processes, pools"] = partial(loaders.with_spdl_pools, processes=2)
BACKLOG = 14  # more batches than any contender reads ahead while the others have their turns
STEP = 0.02
SPEEDS = "Speed of loading, relative to PyTorch's DataLoader"


@contextlib.contextmanager
def _steady(make, count):
    """Give a function that times more of one long pass: seconds, and CPU here, per batch."""

    def more(batches):
        for batch in islice(batches, BACKLOG):
            touch(batch)
        start, cpu = perf_counter(), time.process_time()
        for batch in islice(batches, count):
            touch(batch)
        return (perf_counter() - start) / count, (time.process_time() - cpu) / count

    with make() as loader:
        yield partial(more, iter(loader))


def _best_setting(peer, dataset, size, count):
    def trial(name):
        with apart(_steady(partial(SETTINGS[peer][name], dataset, size), count // 2)) as more:
            return min(more()[0] for _ in range(2))

    return min(SETTINGS[peer], key=trial)


def race(makers, dataset, size, count):
    """Return each contender's seconds per batch in each round, and then its CPU."""
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(apart(_steady(partial(make, dataset, size), count)))
            for name, make in makers.items()
        }
        results = interleave(running, rounds=7)
    return [{name: [pair[n] for pair in results[name]] for name in results} for n in (0, 1)]


def loading():
    names = [*OURS, *PEERS]
    speeds, settings, cpu = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for workload, (dataset, size, count) in workloads(folder).items():
            print(f"{workload} ...", file=sys.stderr)
            best = {name: _best_setting(name, dataset, size, count) for name in PEERS}
            makers = {"PyTorch": loaders.pytorch, OURS[0]: loaders.ours, OURS[1]: loaders.streamed}
            makers |= {name: SETTINGS[name][best[name]] for name in PEERS}
            times, used = race(makers, dataset, size, count)
            speeds.append([workload, *(ratio(times["PyTorch"], times[name]) for name in names)])
            settings.append([workload, f"{median(times['PyTorch']) * 1e3:.3g} ms", *best.values()])
            cpu.append([workload, *(f"{median(used[n]) * 1e3:.3g}" for n in ["PyTorch", *OURS])])
    yield Table(SPEEDS, ["Batch", *names], speeds)
    yield Table(
        "The baseline, and each peer's best setting", ["Batch", "PyTorch", *PEERS], settings
    )
    yield Table("CPU in the trainer's process, in ms a batch", ["Batch", "PyTorch", *OURS], cpu)


def no_workers():
    makers = {
        "PyTorch": partial(loaders.pytorch, workers=0),
        "ours": partial(loaders.ours, workers=0),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for workload, (dataset, size, count) in workloads(folder).items():
            times, _ = race(makers, dataset, size, count // 2)
            rows.append([workload, ratio(times["PyTorch"], times["ours"])])
    yield Table("Speed with no workers, relative to PyTorch's with none", ["Batch", OURS[0]], rows)


def beside_the_steps(title, contenders, batches, epochs, rounds):
    """Time whole passes with a blocking step, each first wait included."""

    def train(loader):
        for _ in range(epochs):
            steps = sum(1 for _ in loader if time.sleep(STEP) is None)
            assert steps == batches

    @contextlib.contextmanager
    def timer(contender):
        with contender as loader:
            yield partial(timed, partial(train, loader))

    contenders["alone"] = contextlib.nullcontext(range(batches))
    with contextlib.ExitStack() as stack:
        timers = {
            name: stack.enter_context(apart(timer(each))) for name, each in contenders.items()
        }
        times = interleave(timers, rounds)
    alone = times.pop("alone")
    return Table(title, ["Loader", "Speed"], [[n, ratio(alone, t)] for n, t in times.items()])


def slow_store():
    with store.running() as port:
        blocking, awaited = store.Blocking(port, 32 * 200), store.Async(port, 32 * 200)
        contenders = {
            f"{OURS[0]}, {client} client, {where}": loaders.ours(dataset, 32, n, concurrency=128)
            for n, where in ((1, "one worker"), (0, "no workers"))
            for client, dataset in (("async", awaited), ("blocking", blocking))
        }
        contenders |= {
            f"{OURS[1]}, 64 workers": loaders.streamed(blocking, 32, 64),
            "PyTorch, 64 workers": loaders.pytorch(blocking, 32, 64),
        }
        for name, peer in PEERS.items():
            contenders |= {f"{name}, {n} threads": peer(blocking, 32, n) for n in (64, 128)}
        contenders["SPDL, 128 tasks"] = loaders.with_spdl_tasks(awaited, 32, 128)
        title = "A slow store: speed relative to the steps alone"
        table = beside_the_steps(title, contenders, 200, 1, 3)
    rows = [row for row in table.rows if not row[0].startswith(tuple(PEERS))]
    for name in PEERS:
        own = [row for row in table.rows if row[0].startswith(name)]
        rows.append(max(own, key=lambda row: row[1].median))
    yield table._replace(rows=rows)


def short_epochs():
    dataset = Waits(16 * 5, 0.001)
    contenders = {
        f"{OURS[0]}, with overlap_epochs": loaders.ours(dataset, 16, seed=0, overlap_epochs=True),
        OURS[0]: loaders.ours(dataset, 16),
        OURS[1]: loaders.streamed(dataset, 16),
        "PyTorch": loaders.pytorch(dataset, 16),
    }
    contenders |= {name: peer(dataset, 16, threads=2) for name, peer in PEERS.items()}
    yield beside_the_steps(
        "Epochs of five batches: speed relative to the steps alone", contenders, 5, 10, 3
    )


def growth():
    def run(dataset, workers, concurrency=None):
        """Return a pass's seconds, and the most memory that it added, with its workers' own."""
        here = psutil.Process()
        before, start = here.memory_info().rss, perf_counter()
        with loaders.ours(dataset, 32, workers, shuffle=True, concurrency=concurrency) as loader:
            for _ in loader:
                pass
            seconds = perf_counter() - start
            added = sum(child.memory_full_info().uss for child in here.children())
            return seconds, added + max(here.memory_info().rss - before, 0)

    def ready(batches):
        return Ready(32 * batches, 3, 512, dtype=None)

    cases = {
        "Samples": [(ready(500), 2), (ready(5000), 2)],
        "Workers, and samples with them": [
            (Waits(32 * 20, 0.002), 2),
            (Waits(32 * 200, 0.002), 20),
        ],
        "Concurrency, and samples with it": [
            (Waits(32 * 20, 0.03), 1, 32),
            (Waits(32 * 200, 0.03), 1, 320),
        ],
    }
    rows = []
    for name, pair in cases.items():
        small, large = interleave(
            {n: partial(run, *case) for n, case in enumerate(pair)}, 3
        ).values()
        rows.append([name, *(ratio([r[n] for r in large], [r[n] for r in small]) for n in (0, 1))])
    yield Table(f"{OURS[0]} with ten times the work", ["Ten times the", "Time", "Memory"], rows)
