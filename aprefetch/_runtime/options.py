"""The checked options of a stream or fan-out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

Mode: TypeAlias = Literal["round_robin", "first_free", "broadcast", "split"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    depth: int = 8
    max_bytes: int | None = 512 * 2**20
    copy_streams: int = 2
    transform: Callable[[Any], Any] | None = None
    keep_on_host: Collection[str | int] = ()
    snapshot: bool | None = None
    pin: bool = True
    timeout: float | None = None
    checkpoint: bool = False
    mode: Mode = "round_robin"
    drop_last: bool = False


class StreamKeywords(TypedDict, total=False):
    """For type checkers: the options of `stream` that do not change the type of a batch."""

    depth: int
    max_bytes: int | None
    copy_streams: int
    keep_on_host: Collection[str | int]
    snapshot: bool | None
    pin: bool
    timeout: float | None
    checkpoint: bool
