"""Run `tests/cuda` a file to a process, so that a crash loses only that file's row."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

import torch

ROOT = Path(__file__).resolve().parents[2]
HARDWARE = ROOT / "tests/cuda/test_hardware.py"
PARTS = {
    "tests": sorted(set(HARDWARE.parent.glob("test_*.py")) - {HARDWARE}),
    "hardware": [HARDWARE],
}
PART_SECONDS = 450
RESERVED_SECONDS = 25  # for each later file, which a hang must not use up


def rows(part):
    files, deadline = PARTS[part], monotonic() + PART_SECONDS
    for number, file in enumerate(files, 1):
        seconds = deadline - monotonic() - RESERVED_SECONDS * (len(files) - number)
        yield {"part": part, "name": file.name} | _run(file, seconds)


def _run(file, seconds):
    if not torch.cuda.is_available():
        return {"status": "left out", "note": "there is no GPU"}
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--color=no", file]
    # pytest-timeout and pytest-asyncio may be missing, and their settings are then unknown ones.
    command += ["-W", "ignore::pytest.PytestConfigWarning"]
    command += ["-W", "ignore::pytest.PytestUnknownMarkWarning"]
    if importlib.util.find_spec("pytest_asyncio") is None:
        command += ["-p", f"{__package__}.async_plugin"]
    # Not a pipe, which a worker that outlives the tests would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            code = subprocess.call(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds)
        except subprocess.TimeoutExpired:
            code = None
        log.seek(0)
        output = log.read()
    if code is None:
        note = f"no result after {seconds:.0f} s"
    elif code in (0, 1):
        note = output.strip().rpartition("\n")[2].strip("= ")
    else:
        note = f"exit code {code}"
    return {"status": "ok" if code == 0 else "failed", "note": note, "details": output}
