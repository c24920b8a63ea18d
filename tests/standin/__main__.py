"""`python -m tests.standin ARGS...` runs `python ARGS...` with four stand-in CUDA devices."""

import os
import sys

from .build import environment, obstacle

if reason := obstacle():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
