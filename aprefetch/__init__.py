"""An asyncio prefetch runtime for PyTorch: `async for batch in aprefetch.stream(loader)`."""

from ._batch.normalize import Normalize
from ._cache.cache import Cache
from ._cache.shared_list import SharedList
from ._data.buckets import BucketSampler
from ._data.chunks import chunk_tokens
from ._data.mix import mix
from ._data.shards import Shards
from ._device.to_host import synchronize, to_host
from ._errors import Overloaded, Stalled
from ._image.fuse import fuse
from ._image.open_image import open_image
from ._loader.adopt import adopt
from ._loader.loader import DataLoader
from ._observe.stats import Stats
from ._observe.trace import trace
from ._pipeline.fan_out import FanOut, fan_out
from ._pipeline.prefetcher import DataPrefetcher
from ._pipeline.stream import Stream, stream
from ._serving.batcher import Batcher
from ._serving.channel import Channel
from ._sync.run import run
from ._transport.packed import packed
from ._tune.result import Tuning
from ._tune.search import tune

__version__ = "0.3.0"

__all__ = [
    "Batcher",
    "BucketSampler",
    "Cache",
    "Channel",
    "DataLoader",
    "DataPrefetcher",
    "FanOut",
    "Normalize",
    "Overloaded",
    "Shards",
    "SharedList",
    "Stalled",
    "Stats",
    "Stream",
    "Tuning",
    "adopt",
    "chunk_tokens",
    "fan_out",
    "fuse",
    "mix",
    "open_image",
    "packed",
    "run",
    "stream",
    "synchronize",
    "to_host",
    "trace",
    "tune",
]

for _name in __all__:  # so that tracebacks, pickles and help() name no private module
    globals()[_name].__module__ = __name__
del _name
