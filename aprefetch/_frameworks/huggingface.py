"""Hugging Face's streaming datasets."""

from typing import Any


def is_stream(dataset: Any) -> bool:
    names = ((kind.__module__, kind.__name__) for kind in type(dataset).__mro__)
    return ("datasets.iterable_dataset", "IterableDataset") in names


def forget_loaded_state(dataset: Any) -> None:
    """Such a dataset would start every later epoch from the loaded state."""
    dataset.load_state_dict(None)


def shuffles(dataset: Any) -> bool:
    """Tell whether a stream may have a shuffle buffer, which its state leaves out."""
    pending = [getattr(dataset, "_ex_iterable", None)] if is_stream(dataset) else []
    while pending:
        if (stage := pending.pop()) is None or "BufferShuffled" in type(stage).__name__:
            return True
        pending += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
        pending += getattr(stage, "ex_iterables", [])
    return False
