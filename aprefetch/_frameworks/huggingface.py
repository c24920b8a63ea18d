"""Hugging Face's streaming datasets."""

from typing import Any


def forget_loaded_state(dataset: Any) -> None:
    """Such a dataset would start every later epoch from the loaded state."""
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__):
        dataset.load_state_dict(None)
