"""`benchmarks.gpu_check` works, at a tiny size, before anyone takes it to a GPU."""

import json
import math
import os
import signal
import sys
import threading

import pytest
import torch

from benchmarks.gpu_check import supervisor
from benchmarks.gpu_check.contenders import CONTENDERS, LIMIT, Contender
from benchmarks.gpu_check.report import Report
from benchmarks.processes import ROOT, output_of
from standin.build import obstacle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
    pytest.mark.timeout(400),
]
WORKLOADS = ["jpeg", "floats", "tokens", "fields"]
ABSENT = ["torchdata", "tensordict", "trio", "fastapi"]
TIMM, CLASSIC = "timm PrefetchLoader", "classic prefetcher"
FUSED = CONTENDERS[-1].name


def without(packages, folder):
    """Return the environment in which Python, and every Python it starts, lacks the packages."""
    source = f"import sys\nsys.modules.update(dict.fromkeys({packages}))\n"
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def saved(folder):
    return [json.loads(line) for line in (folder / "gpu_check.jsonl").read_text().splitlines()]


def check(folder, *launcher, absent, **environment):
    """Run the workloads. Return the output, the timed rows, and why the others were left out."""
    environment |= without(absent, folder) | {"OUT": str(folder), "OMP_NUM_THREADS": "1"}
    arguments = ["-m", "benchmarks.gpu_check", "--no-tests", "--quick"]
    output = output_of(*launcher, *arguments, **environment)
    rows = saved(folder)
    expected = [(part, contender.name) for part in WORKLOADS for contender in CONTENDERS]
    assert [(row["part"], row["name"]) for row in rows] == expected
    assert all(row["name"] in output and row["note"] in output for row in rows)
    timed = [row for row in rows if row["status"] == "ok"]
    for row in timed:
        assert len(row["seconds"]) == len(row["limit_seconds"]) == 2
        assert row["name"] == LIMIT.name or row["settings"]["workers"] == 1
    left_out = {(row["part"], row["name"]): row["note"] for row in rows if row not in timed}
    return output, timed, left_out


def test_the_workloads_train_on_the_cpu(tmp_path):
    pytest.importorskip("torchvision")
    _, timed, left_out = check(tmp_path, absent=[*ABSENT, "timm"], CUDA_VISIBLE_DEVICES="")
    expected = {(part, name) for part in WORKLOADS for name in (TIMM, CLASSIC, FUSED)}
    assert set(left_out) == expected - {("jpeg", FUSED)}
    assert left_out["jpeg", TIMM] == "timm is not installed"
    assert all(row["hardware"] == "the CPU" and 0 < row["loss"] < math.inf for row in timed)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the check itself runs on this GPU")
def test_the_data_path_runs_on_the_standin_and_its_times_are_called_modelled(tmp_path):
    pytest.importorskip("torchvision")
    if reason := obstacle():
        pytest.skip(reason)
    output, timed, left_out = check(tmp_path, "-m", "standin", absent=ABSENT)
    assert {name for _, name in left_out} == {TIMM, FUSED} and ("jpeg", FUSED) not in left_out
    assert {row["times"] for row in timed} == {"modelled"}
    assert "modelled" in output
    assert "measured" not in output


def hangs(*_):
    threading.Event().wait()


def crashes(*_):
    signal.raise_signal(signal.SIGKILL)


def drops_a_batch(loader, normalize, device):
    return lambda: list(LIMIT.wrap(loader, normalize, device)())[1:]


def add_failing_rows(folder):
    def job(wrap, seconds=100):
        return supervisor.Job("fields", Contender(wrap.__name__, wrap, {}), True, seconds)

    report = Report(folder, quick=True)
    jobs = [job(drops_a_batch), job(hangs, seconds=0), job(crashes), job(LIMIT.wrap)]
    for count, row in enumerate(supervisor.rows(jobs), 1):
        report.add(row)
        assert len(saved(folder)) == count
    assert len(report.failures) == 3


def test_a_row_that_fails_hangs_or_crashes_loses_no_other(tmp_path):
    # In a process of its own, because spawning leaves a resource tracker behind.
    source = f"""
        from pathlib import Path
        from benchmarks.gpu_check.test_gpu_check import add_failing_rows
        add_failing_rows(Path({str(tmp_path)!r}))
    """
    output_of("-c", source, CUDA_VISIBLE_DEVICES="")
    assert [(row["status"], row["note"]) for row in saved(tmp_path)] == [
        ("failed", "RuntimeError: 1 batches came, not 2"),
        ("failed", "no result after 0 s"),
        ("failed", "crashed, exit code -9"),
        ("ok", "workers=1, 2 rounds"),
    ]
