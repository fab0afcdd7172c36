"""What `policy=None` does: random actions that fit both the action space and its field."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlbuffers.buffers.step import Step
from rlbuffers.core.errors import ConfigError, RLBuffersError
from rlbuffers.envs.agents.turns import TurnBasedAdapter
from rlbuffers.schema import AnyShape, Array, Field, Graph, HeteroGraph, Maybe, OneOf, Ragged, Text
from rlbuffers.schema import Sequence as SequenceField
from rlbuffers.schema.field import limit_of
from rlbuffers.schema.per_agent import PerAgent
from rlbuffers.schema.record import Nothing, Record

_MOST_WITHOUT_MAXIMUM = 16  # entries in a random action


def random_policy(field: Field, envs: Sequence[Any]) -> Callable[[Step], Any]:
    """A policy for these environments. Each may have an action space of its own, and a new one for each episode."""

    def space_of(i: int) -> Any:
        return getattr(envs[i], "action_space", None)

    def any_values(step: Step) -> list[Any]:
        keys = step.random_key.view(np.uint64).tolist()
        return [_value(field, space_of(i), np.random.default_rng(key)) for i, key in enumerate(keys)]

    def legal_moves(step: Step) -> list[Any]:
        return list(map(partial(_legal_move, field), envs, step.random()[:, 0].tolist()))

    if isinstance(envs[0], TurnBasedAdapter):
        return legal_moves
    if type(field) is not Array or not _is_numeric(space_of(0)):
        return any_values
    shape, dtype, size = field.shape, field.dtype, math.prod(field.shape)
    low, high = np.empty((2, len(envs), *shape))
    for i in range(len(envs)):
        low[i], high[i], whole = _bounds(space_of(i), dtype, shape)

    def numbers(step: Step) -> np.ndarray:
        for i in step.first.nonzero()[0].tolist():
            low[i], high[i], _ = _bounds(space_of(i), dtype, shape)
        return _spread(step.random(size).reshape(low.shape), low, high, whole).astype(dtype)

    return numbers


def _legal_move(field: Field, game: TurnBasedAdapter, uniform: float) -> Any:
    """An action of the player whose turn it is, within the `action_mask` if there is one."""
    stored_space, space, mask = game.choices()
    seed = int(uniform * 2**52)
    if mask is None:
        return _value(field, stored_space, np.random.default_rng(seed))
    if isinstance(getattr(space, "n", None), int | np.integer) and not space.shape:
        legal = np.flatnonzero(mask)
        action = getattr(space, "start", 0) + (legal[int(uniform * len(legal))] if len(legal) else 0)
    else:
        space.seed(seed)
        action = space.sample(mask)
    if stored_space is space:
        return action
    return _value(field, None, np.random.default_rng(seed)) | dict.fromkeys(stored_space.spaces, action)


@contextlib.contextmanager
def explaining_sizes(field: Field) -> Iterator[None]:
    """Around random steps: an environment that raises may have refused the size that was drawn for its action."""
    try:
        yield
    except Exception as error:
        if _varies_in_size(field) and not isinstance(error, RLBuffersError):
            error.add_note(
                "policy=None draws an action's size at random too. If the environment needs a certain size, give a "
                "policy that returns rb.Padded(values, length), or an action space whose own sample() has that size."
            )
        raise


def _varies_in_size(field: Field) -> bool:
    if isinstance(field, Record):
        return any(map(_varies_in_size, field.fields))
    return (
        _varies_in_size(field.field)
        if isinstance(field, PerAgent)
        else isinstance(field, Ragged | SequenceField | Graph | HeteroGraph)
    )


def _has_own_sample(space: Any) -> bool:
    home = getattr(getattr(type(space), "sample", None), "__module__", "gymnasium")
    return hasattr(space, "seed") and home.partition(".")[0] != "gymnasium"


def _is_numeric(space: Any) -> bool:
    return space is None or any(hasattr(space, name) for name in ("low", "n", "nvec"))


def _bounds(space: Any, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, bool]:
    """A space's least and greatest values, and whether they are whole. With no space: floats in (-1, 1), and
    otherwise 0 or 1."""
    if hasattr(space, "low"):
        low, high = space.low, space.high
    elif hasattr(space, "start"):
        low, high = space.start, space.start + (getattr(space, "nvec", getattr(space, "n", 2)) - 1)
    else:
        low, high = (-1 if dtype.kind in "fc" and space is None else 0), 1
    low, high = (_matched(np.asarray(bound, np.float64), shape) for bound in (low, high))
    if np.dtype(getattr(space, "dtype", dtype)).kind in "fc":
        return low, high, False
    return np.maximum(low, -(2.0**52)), np.minimum(high, 2.0**52), True  # where floats are exact


def _spread(uniforms: np.ndarray, low: np.ndarray, high: np.ndarray, whole: bool) -> np.ndarray:
    """Uniforms spread between bounds, which may be infinite. Each result depends on its own place alone."""
    if whole:
        return low + np.floor(uniforms * (high - low + 1))
    bounded = np.isfinite(low) & np.isfinite(high)
    with np.errstate(invalid="ignore"):
        between = np.clip(low * (1 - uniforms) + high * uniforms, low, high)
        if bounded.all():
            return between
        tail = -np.log(uniforms)
        one_sided = np.where(np.isfinite(low), low + tail, high - tail)
        return np.where(bounded, between, np.where(np.isfinite(one_sided), one_sided, tail + np.log1p(-uniforms)))


def _matched(bound: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The bounds for a value that may be smaller than the space's shape, or for one agent's among larger ones."""
    if bound.ndim > len(shape):
        return bound.flat[0]
    if not bound.ndim or bound.shape == shape:
        return bound
    sizes = shape[len(shape) - bound.ndim :]
    bound = bound[tuple(map(slice, sizes))]
    short = [(0, 0 if have == 1 else size - have) for size, have in zip(sizes, bound.shape, strict=True)]
    return np.pad(bound, short) if any(after for _, after in short) else bound


def _value(field: Field, space: Any, rng: np.random.Generator) -> Any:
    def count(maximum: int | None, least: int = 0) -> int:
        most = _MOST_WITHOUT_MAXIMUM if maximum is None else maximum
        return int(rng.integers(min(least, most), most + 1))

    def array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        bounds = _bounds(getattr(space, "feature_space", space), dtype, tuple(shape))
        return _spread(rng.random(tuple(shape)), *bounds).astype(dtype)

    def items(of: SequenceField | None, item_space: Any, length: int) -> Any:
        return None if of is None else [_value(of.field, item_space, rng) for _ in range(length)]

    def sample() -> Any:
        space.seed(count(2**31 - 1))
        return space.sample()

    match field:
        case Array() if _is_numeric(space):
            return array(field.shape, field.dtype)
        case Ragged() | SequenceField() | Graph() | HeteroGraph() if _has_own_sample(
            space
        ):  # it may know which sizes are legal
            return sample()
        case Ragged():
            return array(
                [count(n) if a in field.axes else limit_of(n) for a, n in enumerate(field.max_shape)], field.dtype
            )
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
        case HeteroGraph():
            sizes = {key: count(own.max_length, 1) for key, own in field.node_lists.items()}
            links = {}
            for key, own in field.link_lists.items():
                ends = sizes[key[0]], sizes[key[2]]
                links[key] = rng.integers(np.maximum(ends, 1), size=(count(own.max_length) if all(ends) else 0, 2))
            return {
                "nodes": {key: items(own, None, sizes[key]) for key, own in field.node_lists.items()},
                "edges": {key: items(own, None, len(links[key])) for key, own in field.edge_lists.items()},
                "links": links,
            }
        case OneOf():
            which = count(len(field.items) - 1)
            return which, _value(field.options.fields[which], space and space.spaces[which], rng)
        case Maybe():
            return _value(field.field, space, rng) if space is not None or count(1) else None
        case PerAgent():
            spaces = space if isinstance(space, list) else [space] * field.count
            return [None if own is None else _value(field.field, own, rng) for own in spaces]
        case Nothing():
            return None
        case _ if space is not None:
            return sample()
        case Text():
            return "".join(map(chr, rng.integers(ord("a"), ord("z") + 1, count(field.max_bytes))))
        case AnyShape():
            return array([count(field.max_size)] if field.max_rank else [], field.dtype)
    raise ConfigError(f"policy=None cannot draw a {type(field).__name__} without an action_space. Give a policy.")
