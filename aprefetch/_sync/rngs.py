"""The states of the global random generators, which all threads share."""

import random
from typing import Any

import numpy as np
import torch

from .._torch_private.dispatch import DRAWS

NUMPY_DRAWS = "draws from NumPy's global generator"
RANDOM_DRAWS = "draws from the global generator of `random`"


def fingerprints() -> dict[str, object]:
    """Return a value for each generator that any use of it changes, by the words for that use."""
    return {
        DRAWS: torch.default_generator.get_state().numpy().tobytes(),
        NUMPY_DRAWS: _comparable(np.random.get_state(legacy=False)),
        RANDOM_DRAWS: random.getstate(),
    }


def used_since(before: dict[str, object]) -> list[str]:
    return [use for use, state in fingerprints().items() if state != before[use]]


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
