"""An asyncio prefetch runtime for PyTorch: `async for batch in aprefetch.stream(loader)`."""

from ._batcher import Batcher
from ._channel import Channel
from ._fan_out import FanOut, fan_out
from ._normalize import Normalize
from ._packed import packed
from ._prefetcher import DataPrefetcher
from ._run import run
from ._runtime.errors import Overloaded, Stalled
from ._stats import Stats
from ._stream import Stream, stream
from ._to_host import synchronize, to_host
from ._trace import trace
from ._tune.result import Tuning
from ._tune.search import tune

__all__ = [
    "Batcher",
    "Channel",
    "DataPrefetcher",
    "FanOut",
    "Normalize",
    "Overloaded",
    "Stalled",
    "Stats",
    "Stream",
    "Tuning",
    "fan_out",
    "packed",
    "run",
    "stream",
    "synchronize",
    "to_host",
    "trace",
    "tune",
]
