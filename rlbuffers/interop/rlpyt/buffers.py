"""rlpyt's helpers for buffers. They keep the caller's tuple types, rlpyt's own included."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.buffers.allocate import carve, check_memory, nbytes, new_memory
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core import arraytuple
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import RLBuffersError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import as_numpy, is_named, is_tensor, join, leaves, named_leaves
from rlbuffers.core.varying import Jagged
from rlbuffers.interop.arguments import flag
from rlbuffers.schema.slots import Slot

Buffer: TypeAlias = Any  # an array, a tensor or None, or a namedtuple of buffers


class WrongType(RLBuffersError, TypeError):
    """Programs written for rlpyt catch a TypeError where a helper cannot use its argument."""


def namedarraytuple(
    typename: str, field_names: str | Iterable[str], return_namedtuple_cls: bool = False, classname_suffix: bool = False
) -> Any:
    """`rb.namedarraytuple` with rlpyt's arguments. It can also return a plain namedtuple with the same fields.

    Args:
        return_namedtuple_cls: return both types.
        classname_suffix: end the types' names in "_nat" and "_nt".

    >>> Pair = namedarraytuple("Pair", ["x", "y"])
    >>> Pair(np.arange(3), np.ones((3, 2)))[1:].x
    array([1, 2])
    """
    suffix = flag("classname_suffix", classname_suffix or False)
    kind = arraytuple.namedarraytuple(typename + "_nat" * suffix, field_names)
    if flag("return_namedtuple_cls", return_namedtuple_cls or False):
        module = sys._getframe(1).f_globals.get("__name__")  # where pickle will look for the plain type
        return kind, collections.namedtuple(typename + "_nt" * suffix, kind._fields, module=module)
    return kind


def is_namedarraytuple(value: Any = None, *, obj: Any = None) -> bool:
    """Whether `value` is a namedarraytuple, rlpyt's or this library's. `obj` is rlpyt's name for the argument."""
    value = value if obj is None else obj
    return is_named(value) and hasattr(value, "__setitem__")


def is_namedtuple(value: Any = None, *, obj: Any = None) -> bool:
    """Whether `value` is a namedtuple and no namedarraytuple. `obj` is rlpyt's name for the one argument."""
    value = value if obj is None else obj
    return is_named(value) and not is_namedarraytuple(value)


def namedarraytuple_like(namedtuple_or_class: Any, classname_suffix: bool = False) -> Any:
    """The namedarraytuple type with the name and fields of a namedtuple, of its type, or of an rlpyt tuple schema.

    >>> namedarraytuple_like(collections.namedtuple("Pair", "x y"))._fields
    ('x', 'y')
    """
    given = namedtuple_or_class
    kind = given if isinstance(given, type) else type(given)
    if not (hasattr(given, "_fields") and (issubclass(kind, tuple) or hasattr(given, "_typename"))):
        raise WrongType(f"namedarraytuple_like needs a namedtuple or its type, got {describe(given)}.")
    if hasattr(kind, "__setitem__") and hasattr(kind, "_fields"):
        return kind
    # Instances of rlpyt's schema classes share one type, and carry their own name.
    name = getattr(given, "_typename", kind.__name__)
    return namedarraytuple(name, given._fields, classname_suffix=classname_suffix)


def _rebuilt(node: Buffer, parts: Iterable[Any]) -> Buffer:
    """A tuple of `node`'s type around other parts."""
    if isinstance(node, arraytuple.NamedArrayTuple):
        return node._like(parts)
    return node._make(parts) if hasattr(node, "_make") else type(node)(parts)


def map_example(function: Callable[[np.ndarray], Any], example: Buffer, path: str = "") -> Buffer:
    """`function` of each of an example's values, in namedarraytuples. Anything but a namedtuple is one array."""
    if example is None:
        return None
    if isinstance(example, Jagged):
        raise WrongType(
            f"{path or 'example'}: got a Jagged, but rlpyt's buffers have fixed shapes. Give its padded(width), or "
            "use rb.CpuSampler, whose fields need no maximum."
        )
    if is_named(example):
        members = zip(example._fields, example, strict=True)
        parts = [map_example(function, member, join(path, name)) for name, member in members]
        return example._make(parts) if is_namedarraytuple(example) else namedarraytuple_like(example)._make(parts)
    try:
        array = as_numpy(example)
    except ValueError:  # its rows differ in length
        array = np.empty((), object)
    if array.dtype.hasobject:
        fix = "Use a namedtuple." if isinstance(example, Mapping) else "Use numbers, arrays or namedtuples of those."
        raise WrongType(f"{path or 'example'}: got {describe(example)}, which no array can hold. {fix}")
    return function(array)


def buffer_from_example(
    example: Buffer, leading_dims: int | Iterable[int], share_memory: bool = False, use_NatSchema: bool | None = None
) -> Buffer:
    """Zeroed NumPy arrays [*leading_dims, ...] in one arena, nested as `example` is. None stays None.

    Args:
        example: one row: a number, an array, a tensor, or a namedtuple of examples.
        leading_dims: such as (T, B).
        share_memory: put the arrays into memory that other processes can use.
        use_NatSchema: with True, the tuples pickle wherever the example's types were defined, and have a `_typename`.
            With False, each tuple is of a class of its own, even where the example came from one of rlpyt's tuple
            schemas. With None, the example's namedarraytuples keep their types.

    The tuples are never of rlpyt's class `NamedArrayTuple`.

    >>> Info = collections.namedtuple("Info", "score position")
    >>> buffer_from_example(Info(0, [0.5, 0.5]), (4, 3))[0].position.shape
    (3, 2)
    """
    sizes: Any = leading_dims if np.iterable(leading_dims) else [leading_dims]
    lead = [whole_number("A leading dimension", size, 0) for size in sizes]
    shared = flag("share_memory", share_memory or False)
    layout = map_example(lambda array: Slot((*lead, *array.shape), array.dtype), example)
    if use_NatSchema is not None:
        layout = _retyped(layout, flag("use_NatSchema", use_NatSchema))
    slots = dict(named_leaves(layout))
    check_memory(slots, "Lower the leading dimensions, or use a narrower dtype.")
    return with_arrays(layout, carve(leaves(layout), new_memory(nbytes(layout), shared)))


def _retyped(node: Buffer, as_schema: bool) -> Buffer:
    """A nest of namedarraytuples in the types that `use_NatSchema` asks for."""
    if not is_namedarraytuple(node):
        return node
    parts = [_retyped(part, as_schema) for part in node]
    if not as_schema:
        return namedarraytuple_like(node)._make(parts)
    # Like rlpyt's schema tuples, this library's types are rebuilt from their name and fields when unpickled.
    name = getattr(node, "_typename", type(node).__name__)
    result = arraytuple.namedarraytuple(name, node._fields)._make(parts)
    vars(result)["_typename"] = name
    return result


def with_arrays(buffer_: Buffer, arrays: Iterable[Any]) -> Buffer:
    """`buffer_` around other arrays, given in the order of its own."""
    remaining: Iterator[Any] = iter(arrays)
    return buffer_func(buffer_, lambda _: next(remaining))


def copied_rows(buffer_: Buffer, as_tensors: bool = False) -> Iterable[Buffer]:
    """Copies of `buffer_[0]`, `buffer_[1]` and so on, far quicker than by indexing. Without arrays, it has no end."""
    if type(buffer_) is np.ndarray:
        if as_tensors:
            return sys.modules["torch"].from_numpy(buffer_.copy()).unbind()
        # Frames are copied as they are asked for, so that each stays in the cache.
        return map(np.ndarray.copy, buffer_) if buffer_.ndim > 2 else buffer_.copy()
    if not buffer_:
        return repeat(buffer_)
    has_attributes = getattr(buffer_, "__dict__", None)  # as the tuples of rlpyt's schemas have
    make = partial(_rebuilt, buffer_) if has_attributes else partial(tuple.__new__, type(buffer_))
    return map(make, zip(*[copied_rows(part, as_tensors) for part in buffer_], strict=False))


def buffer_func(buffer_: Buffer, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Buffer:
    """`func(array, *args, **kwargs)` of every array, nested as `buffer_` is.

    >>> buffer_func({"x": np.zeros((4, 3)), "y": None}, np.shape)
    {'x': (4, 3), 'y': None}
    """
    if buffer_ is None:
        return None
    if isinstance(buffer_, tuple | list):
        return _rebuilt(buffer_, [buffer_func(part, func, *args, **kwargs) for part in buffer_])
    if isinstance(buffer_, Mapping):
        return {key: buffer_func(part, func, *args, **kwargs) for key, part in buffer_.items()}
    return func(buffer_, *args, **kwargs)


def buffer_method(buffer_: Buffer, method_name: str, *args: Any, **kwargs: Any) -> Buffer:
    """The result of a method of every array, nested as `buffer_` is.

    >>> buffer_method({"x": np.arange(2)}, "tolist")
    {'x': [0, 1]}
    """
    return buffer_func(buffer_, lambda array: getattr(array, method_name)(*args, **kwargs))


def torchify_buffer(buffer_: Buffer) -> Buffer:
    """`buffer_` with a tensor over the memory of each array."""
    return buffer_func(buffer_, to_torch)


def numpify_buffer(buffer_: Buffer) -> Buffer:
    """`buffer_` with a NumPy array for each tensor. A tensor on the CPU shares its memory with that array."""
    return buffer_func(buffer_, as_numpy)


def buffer_to(buffer_: Buffer, device: Any = None) -> Buffer:
    """`buffer_` with its tensors moved to `device`, such as "cuda:0". A NumPy array is refused."""

    def move(tensor: Any) -> Any:
        if not is_tensor(tensor):
            raise WrongType(f"buffer_to moves tensors, got {describe(tensor)}. Call torchify_buffer first.")
        return tensor.to(device)

    return buffer_func(buffer_, move)


def get_leading_dims(buffer_: Buffer, n_dim: int = 1) -> tuple[int, ...] | None:
    """The first `n_dim` sizes, which all the arrays must share. None if there is no array.

    >>> get_leading_dims((np.zeros((4, 3)), np.zeros((4, 3, 2))), 2)
    (4, 3)
    """
    n_dim = whole_number("n_dim", n_dim, 0)
    found = {path: tuple(np.shape(array)[:n_dim]) for path, array in named_leaves(buffer_)}
    if len(set(found.values())) > 1:
        raise SchemaError(f"the arrays' leading dimensions differ: {found}", "Lower n_dim.", "get_leading_dims")
    return next(iter(found.values()), None)
