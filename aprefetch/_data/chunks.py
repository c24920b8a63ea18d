"""`chunk_tokens`: join documents, and cut them to one length."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from .. import _checks
from .inputs import input_for
from .part import Input, Part, PartWithState, Samples
from .seat import Seat


def chunk_tokens(documents: Iterable[Any], length: int) -> Part[torch.Tensor]:
    """Return an `IterableDataset` that joins sequences of token ids, and cuts int64 tensors.

    Each worker drops what is left at the end of its pass, which is less than `length`. Nothing is
    put between two documents, so end each with the token that your model expects.
    """
    length = _checks.whole_number("length", length, 1)
    source = input_for("documents", documents)
    return (ChunksWithState if source.has_state else Chunks)(source, length)


class Chunks(Part[torch.Tensor]):
    """Token ids, in tensors of one length."""

    def __init__(self, documents: Input, length: int) -> None:
        super().__init__([documents], "chunks", length)
        self._documents, self._length = documents, length

    def __aprefetch_open__(self, seat: Seat, position: Any) -> Samples[torch.Tensor]:
        """A position is that of the documents, the ids to skip there, and ids that come first.

        The remainder lies within one document. If that can be read again, the state stays small.
        """
        before, used, kept = position or (None, 0, ())
        documents, is_exact = self._documents.open(seat, before), self._documents.is_exact
        ids, length, inner = np.array(kept, np.int64), self._length, documents.position
        is_unread = is_exact and not kept  # the document at `before`
        is_of_it = False  # `ids` are that document's

        def chunks(documents: Samples[Any]) -> Iterator[torch.Tensor]:
            nonlocal before, used, ids, is_unread, is_of_it
            chunk, filled = np.empty(length, np.int64), 0
            with closing(documents):
                while True:
                    while count := min(length - filled, max(len(ids) - used, 0)):
                        chunk[filled : filled + count] = ids[used : used + count]
                        filled, used = filled + count, used + count
                        if filled == length:
                            yield torch.from_numpy(chunk)
                            chunk, filled = np.empty(length, np.int64), 0
                    before, used = inner() if is_exact else None, used * is_unread
                    try:
                        ids, is_unread, is_of_it = _ids_of(next(documents)), False, is_exact
                    except StopIteration:
                        ids = ids[:0]
                        return
                    except BaseException:  # the chunk that was begun is the remainder now
                        ids, is_of_it = chunk[:filled], False
                        raise

        def where() -> Any:
            if is_unread or (is_of_it and used < len(ids)):
                return before, used, ()
            return inner(), 0, tuple(ids[used:].tolist())

        return Samples(chunks(documents), where)


class ChunksWithState(Chunks, PartWithState[torch.Tensor]):
    """The same, of documents that have a state."""


def _ids_of(document: Any) -> np.ndarray:
    if type(document) is list:  # NumPy takes three times as long, to find a type
        with suppress(TypeError, OverflowError):
            return np.asarray(array("q", document))
    ids = document.numpy(force=True) if isinstance(document, torch.Tensor) else np.asarray(document)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            "chunk_tokens takes documents that are flat sequences of whole numbers, such as "
            f"tokenizer(text).input_ids, not {document!r:.80}"
        )
    return ids
