"""Run a contender in a process of its own, away from the others' threads, forks and memory."""

import contextlib
import multiprocessing
import os
import traceback

import psutil


def _serve(contender, connection):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # some peers are noisy when stopped in mid-pass
    try:
        with contender as measure:
            while True:
                connection.recv()
                connection.send(measure())
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))


@contextlib.contextmanager
def apart(contender):
    """Enter a context manager there, and give a function that calls the one that it gives."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(contender, far))
    process.start()

    def measure():
        near.send(None)
        if not near.poll(300):
            raise TimeoutError("a contender gave no result in five minutes")
        if isinstance(result := near.recv(), Exception):
            raise result
        return result

    try:
        yield measure
    finally:
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                # A resource tracker outlives the rest, to remove the shared memory that they left.
                if "resource_tracker" not in " ".join(each.cmdline()):
                    each.kill()
        process.join()
