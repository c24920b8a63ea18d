"""`python -m standin [--one-gpu] ARGS...` runs `python ARGS...` on stand-in CUDA devices.

There are four, or one with `--one-gpu`.
"""

import os
import sys

from .build import environment, obstacle

if reason := obstacle():
    sys.exit(reason)
arguments = sys.argv[1:]
if arguments[:1] == ["--one-gpu"]:
    os.environ["ONE_GPU"] = "1"
    del arguments[0]
os.execve(sys.executable, [sys.executable, *arguments], environment())
