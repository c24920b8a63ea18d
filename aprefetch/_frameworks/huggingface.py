"""Hugging Face's streaming datasets."""

from typing import Any


def is_stream(dataset: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__)


def forget_loaded_state(dataset: Any) -> None:
    """Such a dataset would start every later epoch from the loaded state."""
    dataset.load_state_dict(None)
