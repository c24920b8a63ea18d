"""How to open each kind of container, and to make another like it around new children."""

import contextlib
import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._torch_private.tensors import pytree_parts

Make = Callable[[list[Any]], Any]
_REACH = 6
_NEVER_OPENED = (type, ModuleType, torch.nn.Module, torch.Size, np.ndarray)


class Opened(NamedTuple):
    """A container's children, and what makes another like it."""

    make: Make
    keys: Sequence[Any] | None  # None where children are known by position alone
    children: Sequence[Any]
    by_attribute: bool = False


def moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def open_container(value: Any, pry: bool) -> Opened | None:
    """Open anything but a plain list, tuple or dict; return None for a leaf.

    With `pry`, an object of an unknown class counts as a container if it holds a tensor.
    """
    if isinstance(value, _NEVER_OPENED):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Opened(partial(_like_tuple, value), value._fields, value, by_attribute=True)
    if (registered := pytree_parts(value)) is not None:
        children, make = registered
        keyed = isinstance(value, Mapping) and len(keys := list(value.keys())) == len(children)
        return Opened(make, keys if keyed else _field_names(value, children), children)
    if isinstance(value, tuple):
        return Opened(partial(_like_tuple, value), None, value)
    if isinstance(value, list | deque | UserList):
        return Opened(partial(_like_list, value), None, value)
    if (
        isinstance(value, dict)
        and moves_itself(value)
        and getattr(value, "__dict__", 0) is not value
    ):
        extras = {name: x for name, x in _attributes(value).items() if _holds_tensor(x)}
        make = partial(_like_dict_with_attributes, value, list(value), list(extras))
        return Opened(make, [*value, *extras], [*value.values(), *extras.values()])
    if isinstance(value, dict | MappingProxyType):
        return Opened(partial(_like_dict, value, list(value)), list(value), list(value.values()))
    state = _attributes(value)
    if isinstance(value, Mapping):
        for name, inner in state.items():
            if isinstance(inner, dict) and inner.keys() == set(value):
                make = partial(_like_wrapper, value, name, list(inner))
                return Opened(make, list(inner), list(inner.values()))
    elif not (
        dataclasses.is_dataclass(value)
        or moves_itself(value)
        or (pry and any(map(_holds_tensor, state.values())))
    ):
        return None
    names = list(state)
    return Opened(partial(_like_object, value, names), names, list(state.values()), True)


def independent(make: Make, count: int) -> Make:
    """Return a `make` that copies the container as it is now, and holds none of its children."""
    if isinstance(make, partial):
        with contextlib.suppress(Exception):  # its class may refuse to hold None
            return partial(make.func, make([None] * count), *make.args[1:])
    return make


def _field_names(value: Any, children: Sequence[Any]) -> list[str] | None:
    names = {id(child): name for name, child in _attributes(value).items()}
    found = [names.get(id(child), "") for child in children]
    return found if all(found) else None


def _attributes(value: Any) -> dict[str, Any]:
    state = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    state[name] = getattr(value, name)
    if dataclasses.is_dataclass(value):  # slots are listed by name, and fields by position
        return {f.name: state[f.name] for f in dataclasses.fields(value) if f.name in state} | state
    return state


def _holds_tensor(value: Any) -> bool:
    """Look only so far: an object's links may lead to a whole dataset, which must not be copied."""
    level = [value]
    for _ in range(_REACH):
        if any(isinstance(each, torch.Tensor) for each in level):
            return True
        level = list({id(item): item for each in level for item in _items(each)}.values())
    return False


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, _NEVER_OPENED):
        return ()
    if isinstance(value, list | tuple):
        return value
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


def _like_tuple(model: tuple[Any, ...], children: list[Any]) -> Any:
    if hasattr(type(model), "n_fields"):  # a C named tuple, such as torch.max returns
        return type(model)(children)
    made = tuple.__new__(type(model), children)  # a subclass's constructor may take anything
    if hasattr(model, "__dict__"):
        vars(made).update(vars(model))
    return made


def _like_list(model: Any, children: list[Any]) -> Any:
    made = copy.copy(model)
    made.clear()
    made.extend(children)
    return made


def _like_dict(model: Any, keys: list[Any], children: list[Any]) -> Any:
    items = dict(zip(keys, children, strict=True))
    try:
        made = copy.copy(model)
        if made is not model:
            for key in made.keys() - items.keys():
                del made[key]
            for key, child in items.items():
                made[key] = child
            if getattr(model, "__dict__", None) is model:  # the attribute-dict idiom
                made.__dict__ = made
            return made
    except (TypeError, KeyError):  # read-only, or a __getattr__ that trips up `copy`
        pass
    return type(model)(items)


def _like_dict_with_attributes(
    model: Any, keys: list[Any], names: list[str], children: list[Any]
) -> Any:
    made = _like_dict(model, keys, children[: len(keys)])
    _assign(made, dict(zip(names, children[len(keys) :], strict=True)))
    return made


def _like_wrapper(model: Any, name: str, keys: list[Any], children: list[Any]) -> Any:
    # A shallow copy shares the inner dict, so assigning items would change the source's batch.
    return _like_object(model, [name], [_like_dict(_attributes(model)[name], keys, children)])


def _like_object(model: Any, names: list[str], children: list[Any]) -> Any:
    copies_itself = hasattr(type(model), "__copy__")
    made = copy.copy(model) if copies_itself else model
    if made is model:
        try:
            made = object.__new__(type(model))  # `copy` recurses for ever in many a __getattr__
        except TypeError:  # it extends a built-in type
            made = copy.copy(model)
        _assign(made, _attributes(model))
    _assign(made, dict(zip(names, children, strict=True)))
    # Its own __copy__ mends links between its parts, as from PyG's stores back to their graph.
    return copy.copy(made) if copies_itself else made


def _assign(target: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        slot = getattr(type(target), name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(target, value)
        else:
            vars(target)[name] = value
