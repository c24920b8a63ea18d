"""Check that the CUDA tests fail when a safeguard is removed: `python -m tests.mutations`."""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from standin.build import obstacle

from .helpers import ROOT

ORDERING, CUDA, MOVER = "_device/ordering.py", "_device/cuda.py", "_device/mover.py"
STAGING, SENDER, RECEIVER = "_device/staging.py", "_transport/sender.py", "_transport/receiver.py"
# A file, the safeguard in it, what takes its place, and the tests (as for -k) that must notice.
MUTATIONS = {
    "the event wait": (ORDERING, "self.ready.wait(self._consumer)", "pass", "never_synchronises"),
    "record_stream": (ORDERING, "tensor.record_stream(self._consumer)", "pass", "reused_early"),
    "the thread's set_device": (MOVER, "self.gpu is not None", "False", "callers_gpu"),
    "the device-memory bound": (CUDA, "= copy_streams + 2", "= 10**6", "memory_is_bounded"),
    "the wait for a source's stream": (CUDA, "staged.handover.accept()", "pass", "yielded_them"),
    "holding borrowed pinned memory": (CUDA, "if staged.untracked:", "if False:", "held_until"),
    "holding a slot": (CUDA, "if staged.untracked:", "if False:", "slot_is_leased"),
    "hiding registered slots": (RECEIVER, "slot.is_pinned() and", "False and", "never_gets"),
    "finding hidden tensors": (
        SENDER,
        "bool(layout.leases or pins) and",
        "False and",
        "hidden_in_an_object",
    ),
    "sleeping waits": (ORDERING, "blocking=True", "blocking=False", "nothing_spins"),
    "protecting events from forks": (ORDERING, "protect(self)", "pass", "test_forks"),
    "protecting device memory": (ORDERING, "protect(storage :=", "(storage :=", "test_forks"),
    "protecting pinned memory": (STAGING, "protect_memory(buffers", "list(buffers", "packed_buf"),
    "protecting downloads": ("_device/download.py", "protect_memory([", "list([", "test_forks"),
    "looking inside a result": (
        "_batch/reachable.py",
        "pending += gc.get_referents(value)",
        "pass",
        "wrapped",
    ),
    "ordering other devices": (ORDERING, "self._elsewhere.accept()", "pass", "another_device"),
    "a pool of our own": (CUDA, "_PRIORITY = -2", "_PRIORITY = 0", "a_users_stream"),
    "catching up with the consumer": (CUDA, "queued.wait(", "(", "outlives_its_pass"),
    "the default device": (
        "_torch_private/tensors.py",
        "mode in default:",
        "mode in ():",
        "default_device",
    ),
    "the device's clock": ("_device/clock.py", "self._total +=", "_ =", "time_on_the_device"),
}


def first_failure(file, safeguard, replacement, tests):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("aprefetch", "standin", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "aprefetch", file)
        assert path.read_text().count(safeguard) == 1, safeguard
        path.write_text(path.read_text().replace(safeguard, replacement))
        runtime = [] if torch.cuda.is_available() else ["-m", "standin"]
        command = [sys.executable, *runtime, "-m", "pytest", "-qx", "tests/cuda", "-k", tests]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode == -signal.SIGSEGV:  # as when a copy reads a slot that has been unmapped
        return "a segmentation fault"
    failures = (line for line in run.stdout.splitlines() if re.match(r"(FAILED|ERROR) .*::", line))
    return next(failures, None)


if __name__ == "__main__":
    if not torch.cuda.is_available() and (reason := obstacle()):
        print(f"skipped: no GPU, and {reason}")  # test_on_standin.py fails where that matters
        sys.exit()
    names, missed = sys.argv[1:] or list(MUTATIONS), 0
    with ThreadPoolExecutor(2) as pool:
        failures = pool.map(lambda name: first_failure(*MUTATIONS[name]), names)
        for name, failure in zip(names, failures, strict=True):
            missed += failure is None
            print(f"without {name}: {failure or 'NOT NOTICED'}", flush=True)
    sys.exit(missed)
