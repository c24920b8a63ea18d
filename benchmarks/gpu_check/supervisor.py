"""Run the rows in a process that is replaced whenever one fails, crashes or hangs."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from typing import NamedTuple

import torch

from .contenders import CONTENDERS, Contender
from .race import race
from .workloads import LeftOut

# A workload's rows share this, which leaves time within 8 minutes for a new process after each.
PART_SECONDS = 400
START_SECONDS = 60


class Job(NamedTuple):
    workload: str
    contender: Contender
    quick: bool
    seconds: float


def jobs(workloads, quick=False):
    share = PART_SECONDS / len(CONTENDERS)
    return [Job(name, contender, quick, share) for name in workloads for contender in CONTENDERS]


def rows(jobs):
    runner = None
    try:
        for job in jobs:
            runner = runner or Runner()
            result = runner.run(job)
            if result["status"] == "failed":  # a CUDA error would fail every later call too
                runner.stop()
                runner = None
            yield {"part": job.workload, "name": job.contender.name} | result
    finally:
        if runner:
            runner.stop()


class Runner:
    def __init__(self):
        context = multiprocessing.get_context("spawn")  # a fork could not use CUDA
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()
        self._started = False

    def run(self, job):
        try:
            self._started = self._started or self._receive(START_SECONDS)
            self._pipe.send(job)
            return self._receive(job.seconds)
        except TimeoutError as error:
            return {"status": "failed", "note": str(error)}
        except (EOFError, ConnectionError):
            self._process.join(5)
            return {"status": "failed", "note": f"crashed, exit code {self._process.exitcode}"}

    def stop(self):
        if hasattr(os, "killpg"):  # the group holds the loaders' workers too
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(5)
        self._pipe.close()

    def _receive(self, seconds):
        if self._pipe.poll(seconds):
            return self._pipe.recv()
        if not self._process.is_alive():  # its workers can keep the pipe open
            raise EOFError
        raise TimeoutError(f"no result after {seconds:.0f} s")


def _serve(pipe):
    if hasattr(os, "setsid"):
        os.setsid()
    # Loaders would inherit "spawn", and users run the platform's default.
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.set_forkserver_preload([__name__, "torchvision"])  # not once for each worker
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    pipe.send(True)
    with contextlib.suppress(EOFError, ConnectionError):  # the supervisor was killed
        while True:
            pipe.send(_result(pipe.recv(), device))


def _result(job, device):
    try:
        return {"status": "ok"} | race(job, device)
    except LeftOut as reason:
        return {"status": "left out", "note": str(reason)}
    except Exception as error:
        note = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"status": "failed", "note": note, "details": traceback.format_exc()}
