"""Run the CUDA tests and the GPU benchmarks, with no network. Name some parts to run only those.

With no GPU, --quick trains on the CPU, and `python -m standin -m benchmarks.gpu_check` runs
the data path, with modelled times.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch

import standin

from . import cuda_tests, supervisor
from .counts import count_calls
from .report import Report
from .workloads import WORKLOADS

PARTS = [*cuda_tests.PARTS, *WORKLOADS]


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    parser.add_argument("--quick", action="store_true", help="only show that they run")
    parser.add_argument("--counts", action="store_true", help="print the stand-in's call counts")
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or cuda_tests.ROOT / "build",
        help="the folder whose gpu_check.jsonl gains the rows (default: $OUT, else build/)",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if arguments.counts and not standin.ACTIVE:
        parser.error("--counts needs the stand-in: python -m standin -m benchmarks.gpu_check")
    if not (torch.cuda.is_available() or arguments.quick):
        parser.error("no GPU here; use --quick, or python -m standin -m benchmarks.gpu_check")
    return arguments


def rows(arguments):
    parts = arguments.parts or PARTS
    for part in parts:
        if part in cuda_tests.PARTS and not arguments.no_tests:
            yield from cuda_tests.rows(part)
    workloads = [part for part in parts if part in WORKLOADS]
    yield from supervisor.rows(supervisor.jobs(workloads, arguments.quick))


def main():
    arguments = parse()
    if arguments.counts:
        print(json.dumps(count_calls()))
        return
    report = Report(arguments.out, arguments.quick)
    for row in rows(arguments):
        report.add(row)
    if report.failures:
        sys.exit(f"FAILED: {'; '.join(report.failures)}")


if __name__ == "__main__":
    main()
