"""Unpadded values in the form that a Gymnasium space's own samples have, as an environment expects its actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def space_form(space: Any, clip: bool = False) -> Callable[[Any], Any]:
    """Compile a function from an unpadded value to the form of `space`'s own samples.

    With `clip`, every `Box` part is held to its bounds. What the space does not describe passes unchanged.
    """
    if not hasattr(space, "np_random"):  # no space, so gymnasium need not be imported
        return _unchanged
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        named = {key: space_form(part, clip) for key, part in space.spaces.items()}
        return _only_for(dict, lambda value: {key: named.get(key, _unchanged)(v) for key, v in value.items()})
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        forms = [space_form(part, clip) for part in space.spaces]
        if isinstance(space, spaces.OneOf):
            return _only_for(tuple, lambda value: (np.int64(value[0]), forms[value[0]](value[1])))
        return _only_for(tuple, lambda value: tuple(form(v) for form, v in zip(forms, value, strict=True)))
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _stack_form(space.feature_space, clip)
        item = space_form(space.feature_space, clip)
        return _only_for(list | np.ndarray, lambda value: tuple(map(item, value)))
    if isinstance(space, spaces.Graph):
        nodes, edges = _stack_form(space.node_space, clip), _stack_form(space.edge_space, clip)

        def graph(value: dict[str, Any]) -> Any:
            if not len(value["links"]):
                return spaces.GraphInstance(nodes(value["nodes"]), None, None)
            return spaces.GraphInstance(nodes(value["nodes"]), edges(value["edges"]), value["links"])

        return _only_for(dict, graph)
    return array_form(space, clip)


def array_form(space: Any, clip: bool) -> Callable[[Any], Any]:
    """`space_form` for a space of numbers. It takes a stack of values too."""
    dtype = getattr(space, "dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        return _unchanged
    bounded = clip and hasattr(space, "low")

    def form(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if bounded:
            # A ragged value in a Box of its largest shape meets the bounds of the places that it fills.
            filled = tuple(map(slice, value.shape[value.ndim - space.low.ndim :]))
            value = np.clip(value, space.low[filled], space.high[filled])
        if value.dtype == dtype:
            return value
        converted = value.astype(dtype)
        return converted if dtype.kind == "f" or np.array_equal(converted, value) else value

    if hasattr(space, "low") and space.shape == ():
        return lambda value: np.asarray(form(value))
    return form


def _stack_form(item: Any, clip: bool) -> Callable[[Any], Any]:
    """`space_form` for values of `item` that Gymnasium stacks: dicts and tuples of arrays, else a tuple."""
    from gymnasium import spaces
    from gymnasium.vector.utils import concatenate, create_empty_array

    one = space_form(item, clip)
    parts: Any = getattr(item, "spaces", ())
    if isinstance(item, spaces.Dict):
        parts = {key: _stack_form(part, clip) for key, part in parts.items()}
    elif isinstance(item, spaces.Tuple):
        parts = [_stack_form(part, clip) for part in parts]

    def form(value: Any) -> Any:
        if isinstance(value, list):
            empty: Any = create_empty_array(item, len(value))
            return concatenate(item, [one(v) for v in value], empty) if value else empty
        if isinstance(item, spaces.Dict):
            return {key: parts.get(key, _unchanged)(v) for key, v in value.items()}
        if isinstance(item, spaces.Tuple):
            return tuple(part(v) for part, v in zip(parts, value, strict=True))
        return one(value)

    return _unchanged if item is None else form


def _only_for(kind: Any, form: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`form` for values of `kind`; a schema that departs from the space gives others."""
    return lambda value: form(value) if isinstance(value, kind) else value


def _unchanged(value: Any) -> Any:
    return value
