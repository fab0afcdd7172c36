"""What `policy=None` does: random actions that fit both the action space and its field."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.step import Step
from rlbuffers.core.errors import ConfigError
from rlbuffers.schema import AnyShape, Array, Field, Graph, Maybe, OneOf, Ragged, Text
from rlbuffers.schema import Sequence as SequenceField
from rlbuffers.schema.record import Nothing, Record


def random_policy(field: Field, spaces: Sequence[Any]) -> Callable[[Step], Any]:
    """A policy for environments with these action spaces, each of which may be None."""
    if type(field) is Array and _is_numeric(spaces[0]) and all(space == spaces[0] for space in spaces):
        size = int(np.prod(field.shape))
        return lambda step: _numbers(step.random(size).reshape(len(spaces), *field.shape), field.dtype, spaces[0])

    def policy(step: Step) -> list[Any]:
        generators = map(np.random.default_rng, step.random_key.view(np.uint64).tolist())
        return [_value(field, space, rng) for space, rng in zip(spaces, generators, strict=True)]

    return policy


def _is_numeric(space: Any) -> bool:
    return space is None or any(hasattr(space, name) for name in ("low", "n", "nvec"))


def _numbers(uniforms: np.ndarray, dtype: np.dtype, space: Any) -> np.ndarray:
    """Uniforms spread over a space's range. With no space: floats in (-1, 1), and otherwise 0 or 1."""
    if hasattr(space, "low"):
        low, high = space.low, space.high
    elif hasattr(space, "start"):
        low, high = space.start, space.start + (getattr(space, "nvec", getattr(space, "n", 2)) - 1)
    else:
        low, high = (-1 if dtype.kind in "fc" and space is None else 0), 1
    low, high = (_matched(np.asarray(bound, np.float64), uniforms.shape) for bound in (low, high))
    if getattr(space, "dtype", dtype).kind not in "fc":
        low, high = np.maximum(low, -(2.0**52)), np.minimum(high, 2.0**52)  # where floats are exact
        return (low + np.floor(uniforms * (high - low + 1))).astype(dtype)
    if np.isfinite(low).all() and np.isfinite(high).all():
        return (low * (1 - uniforms) + high * uniforms).clip(low, high).astype(dtype)
    with np.errstate(invalid="ignore"):
        tail = -np.log(uniforms)
        one_sided = np.where(np.isfinite(low), low + tail, high - tail)
        open_ended = np.where(np.isfinite(one_sided), one_sided, tail + np.log1p(-uniforms))
        return np.where(np.isfinite(high - low), low + uniforms * (high - low), open_ended).astype(dtype)


def _matched(bound: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The bounds for a value that may be smaller than the space's shape."""
    return bound[tuple(map(slice, shape[len(shape) - bound.ndim :]))] if bound.ndim <= len(shape) else bound.flat[0]


def _value(field: Field, space: Any, rng: np.random.Generator) -> Any:
    def count(most: int, least: int = 0) -> int:
        return int(rng.integers(min(least, most), most + 1))

    def array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return _numbers(rng.random(tuple(shape)), dtype, getattr(space, "feature_space", space))

    def items(of: SequenceField | None, item_space: Any, length: int) -> Any:
        return None if of is None else [_value(of.field, item_space, rng) for _ in range(length)]

    match field:
        case Array() if _is_numeric(space):
            return array(field.shape, field.dtype)
        case Ragged():
            return array([count(n) if a in field.axes else n for a, n in enumerate(field.max_shape)], field.dtype)
        case Record():
            parts = getattr(space, "spaces", {})
            parts = dict(zip(field.keys, parts, strict=False)) if isinstance(parts, tuple) else parts
            return field.join([_value(f, parts.get(k), rng) for k, f in zip(field.keys, field.fields, strict=True)])
        case SequenceField():
            return items(field, getattr(space, "feature_space", None), count(field.max_length))
        case Graph():
            nodes = count(field.max_nodes, 1)
            edges = count(field.max_edges) if nodes and getattr(space, "edge_space", True) is not None else 0
            return {
                "nodes": items(field.node_list, getattr(space, "node_space", None), nodes),
                "edges": items(field.edge_list, getattr(space, "edge_space", None), edges),
                "links": rng.integers(max(nodes, 1), size=(edges, 2)),
            }
        case OneOf():
            which = count(len(field.items) - 1)
            return which, _value(field.options.fields[which], space and space.spaces[which], rng)
        case Maybe():
            return _value(field.field, space, rng) if space is not None or count(1) else None
        case Nothing():
            return None
        case _ if space is not None:
            space.seed(count(2**31 - 1))
            return space.sample()
        case Text():
            return "".join(map(chr, rng.integers(ord("a"), ord("z") + 1, count(field.max_bytes))))
        case AnyShape():
            return array([count(field.max_size)] if field.max_rank else [], field.dtype)
    raise ConfigError(f"policy=None cannot draw a {type(field).__name__} without an action_space. Give a policy.")
