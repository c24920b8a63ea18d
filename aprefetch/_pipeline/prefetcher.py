"""`DataPrefetcher`: the interface of the classic `data_prefetcher` class."""

from collections.abc import Iterable
from typing import Any

from .._device.resolve import DeviceLike
from .._torch_private.dynamo import untraced
from .stream import stream


@untraced
class DataPrefetcher:
    """One pass over `loader`, read with `.next()`. It takes the options of `stream`."""

    def __init__(self, loader: Iterable[Any], device: DeviceLike = None, **options: Any) -> None:
        self._batches = iter(stream(loader, device, **options))
        self._at_end: tuple[None, ...] | None = (None, None)

    def next(self) -> Any:
        """Return the next batch.

        At the end, return a None per part after tuple or list batches, `(None, None)` after no
        batches, and otherwise None.
        """
        try:
            batch = next(self._batches)
        except StopIteration:
            return self._at_end
        self._at_end = (None,) * len(batch) if isinstance(batch, tuple | list) else None
        return batch
