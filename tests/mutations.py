"""Check that the CUDA tests fail when a safeguard is removed: `python -m tests.mutations`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .helpers import ROOT

# A file, the safeguard in it, and what takes its place.
MUTATIONS = {
    "the event wait": ("_device/ordering.py", "self._copied.wait(self._consumer)", "pass"),
    "record_stream": ("_device/ordering.py", "tensor.record_stream(self._consumer)", "pass"),
    "the thread's set_device": ("_device/cuda.py", "return set_up", "return lambda: None"),
    "the device-memory bound": ("_device/cuda.py", "= copy_streams + 2", "= 10**6"),
    "the wait for a source's stream": ("_device/cuda.py", "staged.handover.accept()", "pass"),
    "holding borrowed pinned memory": ("_device/cuda.py", "if tensors:", "if False:"),
    "sleeping waits": ("_device/ordering.py", "blocking=True", "blocking=False"),
}


def first_failure(file, safeguard, replacement):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("aprefetch", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "aprefetch", file)
        assert path.read_text().count(safeguard) == 1
        path.write_text(path.read_text().replace(safeguard, replacement))
        pytest = ["-m", "pytest", "-qx", "tests/cuda/test_stream.py"]
        command = [sys.executable, "-m", "tests.standin", *pytest]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    failures = (line for line in output.splitlines() if line.startswith(("FAILED", "ERROR")))
    return next(failures, None)


if __name__ == "__main__":
    missed = 0
    for name, mutation in MUTATIONS.items():
        failure = first_failure(*mutation)
        missed += failure is None
        print(f"without {name}: {failure or 'NOT NOTICED'}")
    sys.exit(missed)
