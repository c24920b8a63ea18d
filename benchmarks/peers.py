"""`make bench`: aprefetch beside its peers. Name some sections to run only those."""

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch

import standin
from standin.build import obstacle

from . import chart
from .caching import auto_workers, caching, shared_list
from .gpu_check import supervisor
from .gpu_check.workloads import WORKLOADS
from .images import PHOTOS, images
from .loading import SPEEDS, growth, loading, no_workers, short_epochs, slow_store
from .measure import Table, ratio, report, run_sections
from .prefetching import end_to_end, gil, hand_off, lateness, overlap, scaling, tabular
from .resuming import resuming
from .streams import streams


def _share_of_the_limit(row):
    if row["status"] != "ok":
        return "{status}: {note}".format_map(row)
    return ratio(row["limit_seconds"], row["seconds"])


def gpu():
    if torch.cuda.is_available():
        where = "modelled" if standin.ACTIVE else f"on {torch.cuda.get_device_name()}"
        for workload in WORKLOADS:
            rows = supervisor.rows(supervisor.jobs([workload]))
            shares = [[row["name"], _share_of_the_limit(row)] for row in rows]
            yield Table(f"{workload}, {where}", ["Contender", "Share of the limit"], shares)
    elif reason := obstacle():
        yield Table("On a GPU", ["Times", "Call counts"], [["not measured", reason]])
    else:
        command = [sys.executable, "-m", "standin", "-m", "benchmarks.gpu_check", "--counts"]
        for workload, counts in json.loads(subprocess.check_output(command)).items():
            title = f"{workload}, on the stand-in; times on a GPU are not measured"
            yield Table(title, ["Contender", "Copies/CUDA calls a batch"], counts.items())


def _program(name):
    """Return a section that runs a benchmark which needs a process of its own."""

    def section():
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
        return []

    section.__name__ = name
    return section


SECTIONS = [images, loading, no_workers, caching, shared_list, auto_workers, streams]
SECTIONS += [slow_store, short_epochs, resuming, growth, gpu]
SECTIONS += [end_to_end, tabular, gil, overlap, lateness, scaling, hand_off]
SECTIONS += map(_program, ["packing", "serving", "channels", "tuning", "soak"])


def charted(tables, path):
    found = {}
    for table in tables:
        yield table
        found[table.title] = table
        if table.title in (PHOTOS, SPEEDS) and {PHOTOS, SPEEDS} <= found.keys():
            chart.draw(found[PHOTOS], found[SPEEDS], path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default="build/loading.png", help="where to draw")
    tables = run_sections(SECTIONS, parser)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)  # one core for the step, and the rest for loading
    report(charted(tables, parser.parse_intermixed_args().chart))
