"""Shared buffers crossing between processes by reference."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.arena import Arena, Locator, arena_at
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import FormatError, RLBuffersError
from rlbuffers.core.tree import ArrayTree, as_numpy, named_leaves, with_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.binding import binding_of
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import as_field
from rlbuffers.schema.serialize import schema_from_data, to_data

# Other things in shared memory describe themselves with `_handle()`, a dict whose "opener" is a key here.
OPENERS: dict[str, Callable[[dict[str, Any]], Any]] = {}


def handle(buffer: ArrayTree) -> str:
    """Text from which `attach` opens the same memory, in any process of the same user, while this process holds it.

    Args:
        buffer: a shared buffer, a view of one, or a shared table.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Array((), "int64"), 3, shared=True)
    >>> rb.attach(rb.handle(buffer))[0] = 7
    >>> buffer.tolist()
    [7, 0, 0]
    """
    if callable(getattr(buffer, "_handle", None)):
        return json.dumps(buffer._handle())
    arrays = []
    for path, leaf in named_leaves(buffer):
        if isinstance(leaf, Jagged):
            raise RLBuffersError(
                f"{path or 'This field'} has no maximum, so its entries have no fixed place for a handle to name. "
                "Pickle it, which sends a copy; or put the rows in a shared table; or give the field a maximum."
            )
        location = _locate(as_numpy(leaf))
        if location is None:
            raise RLBuffersError(
                "Only shared memory has a handle. Allocate the buffer with shared=True, and slice it with ':' "
                "rather than with a list or a full set of integers, which copy."
            )
        arrays.append(location._replace(arena=location.arena.locator))
    return json.dumps({"form": _describe_nest(buffer), "arrays": arrays})


def attach(handle: str) -> Any:
    """The buffer or table that the text from `rb.handle` refers to, over the same memory. `handle` has an example.

    The result stays valid after the process that made the handle has ended.
    """
    try:
        data = json.loads(handle)
        if "opener" in data:
            return OPENERS[data["opener"]](data)
        arrays = [_view(Arena.open(Locator(*locator)), *rest) for locator, *rest in data["arrays"]]
        return with_leaves(_nest_from(data["form"]), arrays)
    except RLBuffersError:
        raise
    except (TypeError, ValueError, KeyError, StopIteration) as error:
        raise FormatError(f"This is not a handle from rb.handle ({error}). Pass its text unchanged.") from None


def reduce_shared(array: np.ndarray) -> tuple[Any, ...] | None:
    """How to pickle an array by reference, or None if it is not in an arena."""
    location = _locate(array) if array.base is not None else None
    return location and (_view, tuple(location))


@functools.cache
def share_through_multiprocessing() -> None:
    """From now on, `multiprocessing` sends arrays that lie in an arena by reference, and other arrays as before."""
    before = _reducer(np.ndarray) or np.ndarray.__reduce__
    reduction.ForkingPickler.register(np.ndarray, lambda array: reduce_shared(array) or before(array))
    reduction.ForkingPickler.register(Arena, _reduce_arena)


@functools.cache
def share_tensors_through_multiprocessing() -> None:
    """Send tensors that lie in an arena by reference too. torch's own way would move them out of their buffer."""
    import torch.multiprocessing

    before = _reducer(torch.Tensor)

    def reduce(tensor: Any) -> Any:
        plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
        if plain and arena_at(tensor.untyped_storage().data_ptr()) is not None:
            return _tensor_view, (tensor.numpy(),)
        return before(tensor)

    reduction.ForkingPickler.register(torch.Tensor, reduce)


def _reducer(kind: type) -> Any:
    return reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]


def _reduce_arena(arena: Arena) -> tuple[Any, ...]:
    if sys.platform == "win32" or arena.descriptor is None:
        return arena.__reduce__()
    # A duplicate keeps the memory alive in transit, even if the sender drops the buffer at once.
    return _receive_arena, (arena.name, len(arena), reduction.DupFd(arena.descriptor))


def _receive_arena(name: str, size: int, duplicate: Any) -> Arena:
    share_through_multiprocessing()
    return Arena.adopt(name, size, duplicate.detach())


class _Location(NamedTuple):
    """Where an array lies in an arena: the arguments of `_view`."""

    arena: Any  # the `Arena`, or in a handle its `Locator`
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    writeable: bool


def _locate(array: np.ndarray) -> _Location | None:
    address, _ = array.__array_interface__["data"]
    arena = arena_at(address)
    if arena is None:
        return None
    return _Location(arena, address - arena.address, array.shape, array.strides, array.dtype.str, array.flags.writeable)


def _view(
    arena: Arena, offset: int, shape: Iterable[int], strides: Iterable[int], dtype: str, writeable: bool
) -> np.ndarray:
    if np.dtype(dtype).hasobject:
        raise ValueError("an array of objects cannot be shared")
    share_through_multiprocessing()  # so that this process passes the array on by reference too
    array: np.ndarray = np.ndarray(tuple(shape), dtype, np.frombuffer(arena, np.uint8), offset, tuple(strides))
    array.flags.writeable = writeable
    return array


def _tensor_view(array: np.ndarray) -> Any:
    import torch

    share_tensors_through_multiprocessing()
    return torch.from_numpy(array)


def _describe_nest(node: Any) -> Any:
    if binding := binding_of(node):
        return {"schema": to_data(binding.field), "path": binding.site.path}
    if isinstance(node, Padded):
        return {"padded": _describe_nest(node.values), "axes": node.axes}
    if isinstance(node, NamedArrayTuple):
        return {"name": type(node).__name__, "fields": node._fields, "members": [_describe_nest(m) for m in node]}
    if isinstance(node, Mapping):
        return {"keys": list(node), "members": [_describe_nest(member) for member in node.values()]}
    if isinstance(node, tuple | list):
        return [_describe_nest(member) for member in node]
    return None if node is None else "array"


def _nest_from(data: Any) -> Any:
    """A nest in the form that `_describe_nest` saw, with placeholders for its arrays."""
    if not isinstance(data, dict):
        return tuple(map(_nest_from, data)) if isinstance(data, list) else data
    if "schema" in data:
        return as_field(schema_from_data(data["schema"])).layout(Site(data["path"]))
    if "padded" in data:
        return Padded(_nest_from(data["padded"]), "array", data["axes"])
    members = map(_nest_from, data["members"])
    if "keys" in data:
        return dict(zip(data["keys"], members, strict=True))
    return namedarraytuple(data["name"], data["fields"])(*members)
