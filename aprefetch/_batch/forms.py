"""Keys that are equal for samples that may share a batch."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from .tree import Flat, Opaque, Spec, scalars_of


def exact_form(flat: Flat, kind_of: Callable[[type], Any] = lambda kind: kind) -> Any:
    """They have the same containers, keys, lengths, shapes, dtypes and devices."""

    def form(spec: Spec) -> Any:
        if isinstance(spec, int):
            leaf = flat.leaves[spec]
            shape = None if getattr(leaf, "is_nested", False) else leaf.shape
            return type(leaf), leaf.dtype, shape, getattr(leaf, "device", None)
        if isinstance(spec, Opaque):
            return kind_of(type(spec.value))
        if (values := scalars_of(spec)) is not None:
            return spec.kind, tuple(map(kind_of, map(type, values)))
        parts = list(map(form, spec.children))
        return spec.kind, tuple(parts) if spec.keys is None else frozenset(
            zip(spec.keys, parts, strict=True)
        )

    return form(flat.spec)


def any_number(kind: type) -> Any:
    return Number if issubclass(kind, Number | np.bool_) else kind


def loose_form(flat: Flat) -> Any:
    """Only their shapes and the lengths of their sequences differ, as padding can mend."""

    def form(spec: Spec) -> Any:
        if isinstance(spec, int):
            leaf = flat.leaves[spec]
            return type(leaf), leaf.dtype, getattr(leaf, "device", None)
        if isinstance(spec, Opaque):
            return type(spec.value)
        values = scalars_of(spec)
        parts = list(map(form, spec.children) if values is None else map(type, values))
        if spec.keys is not None:
            return spec.kind, frozenset(zip(spec.keys, parts, strict=True))
        return spec.kind, tuple(dict.fromkeys(parts))

    return form(flat.spec)
