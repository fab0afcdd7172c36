"""A list of per-step dicts as one array for each key, with no schema to say what the dtypes and shapes are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, named_as_dict
from rlbuffers.schema.binding import plain
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import Site

Form = tuple[int | None, ...]  # the shape of one step's value, with None for an axis that varies


@dataclass
class Values:
    """One key's values over the L steps of a sequence."""

    elements: np.ndarray  # flat: every step's elements, end to end
    shapes: np.ndarray  # int64 [L, rank]
    needs_float64: bool  # some value came as a NumPy or torch float64, or is too large for float32

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """[L + 1]: where each step's elements start."""
        return np.concatenate([[0], self.shapes.prod(axis=1).cumsum()])

    def form(self) -> Form:
        same = (self.shapes == self.shapes[0]).all(axis=0)
        return tuple(size if fixed else None for size, fixed in zip(self.shapes[0].tolist(), same, strict=True))

    def with_rank_of(self, form: Form) -> Values:
        """An empty list has only one axis. If every step is one, give the steps the other axes of `form`."""
        if len(form) < 2 or self.form() != (0,):
            return self
        return Values(self.elements, np.tile(empty_shape(form), (len(self.shapes), 1)), self.needs_float64)


def empty_shape(form: Form) -> tuple[int, ...]:
    """The shape that an empty list stands for among values of this form."""
    return (0, *(size or 0 for size in form[1:]))


def unwrapped(value: Any, site: Site) -> Any:
    """A row of a buffer as its plain value, and a named tuple as a dict."""
    return named_as_dict(plain(value, site))


def _nesting(value: Any) -> Any:
    """What must agree between steps, at one level of their nesting."""
    if isinstance(value, Mapping):
        return value.keys()
    return len(value) if isinstance(value, tuple) else None if value is None else "numbers"


def check_same_nesting(value: Any, where: str, other: Any, elsewhere: str, site: Site) -> None:
    if _nesting(value) == _nesting(other):
        return
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        key = next(key for key in (*value, *other) if (key in value) != (key in other))
        has, lacks = (where, elsewhere) if key in value else (elsewhere, where)
        fix = "Give every step the same keys, with a placeholder where there is no value."
        raise site.child(key).error(f"is in {has}, but not in {lacks}", fix)

    def name(node: Any) -> str:
        if isinstance(node, tuple):
            return f"a tuple of {len(node)}"
        return "a dict" if isinstance(node, Mapping) else str(_nesting(node))

    fix = "Give every step the same nesting. What varies in size goes in a list or an array, which may be empty."
    raise site.error(f"holds {name(value)} in {where}, but {name(other)} in {elsewhere}", fix)


def by_key(values: list[Any], site: Site) -> ArrayTree:
    """A list of steps as one nest, in the form of a step, with `Values` for leaves."""
    kinds = set(map(type, values))
    if any(issubclass(kind, tuple) for kind in kinds):
        values = [unwrapped(value, site) for value in values]
        kinds = set(map(type, values))
    if not any(issubclass(kind, Mapping | tuple | None) for kind in kinds):
        return _as_values(values, kinds, site)
    first = values[0]
    outline = _nesting(first)
    for t, value in enumerate(values):
        if _nesting(value) != outline:
            check_same_nesting(value, f"step {t}", first, "step 0", site)
    if isinstance(first, Mapping):
        return {key: by_key([value[key] for value in values], site.child(key)) for key in first}
    if isinstance(first, tuple):
        return tuple(by_key([value[i] for value in values], site.child(f"item{i}")) for i in range(len(first)))
    return None


def _as_values(values: list[Any], kinds: set[type], site: Site) -> Values:
    if len(kinds) == 1 and isinstance(values[0], int | float | np.number | np.bool_):
        with contextlib.suppress(SchemaError):  # the loop below then finds the step at fault
            (elements,) = in_one_dtype([_as_array(values, site)], site)
            needs_float64 = np.float64 in kinds or _outgrows_float32(elements)
            return Values(elements, np.zeros((len(values), 0), np.int64), needs_float64)
    arrays = []
    for t, value in enumerate(values):
        try:
            arrays.append(value if type(value) is np.ndarray and value.dtype.kind in "biuf" else _as_array(value, site))
        except SchemaError as error:
            raise site.error(f"in step {t}, {error.problem}", error.fix) from None
    shapes = [array.shape for array in arrays]
    typical = next((shape for shape in shapes if shape != (0,)), (0,))
    if len(typical) > 1:  # an empty list has lost its other axes
        shapes = [(0, *typical[1:]) if shape == (0,) else shape for shape in shapes]
    for t, shape in enumerate(shapes):
        if len(shape) != len(typical):
            raise unequal_ranks(
                f"got the shape {shape} in step {t}, but {typical} in step {shapes.index(typical)}", site
            )
    elements = np.concatenate(in_one_dtype(arrays, site), axis=None)
    stated = (a.dtype == np.float64 and a.size and not _is_python(v) for v, a in zip(values, arrays, strict=True))
    # Steps of one shape, as most are, share one row of memory for it.
    stored_shapes = np.array(shapes if len(set(shapes)) > 1 else shapes[:1], np.int64)
    return Values(
        elements,
        np.broadcast_to(stored_shapes, (len(shapes), len(typical))),
        any(stated) or _outgrows_float32(elements),
    )


def _as_array(value: Any, site: Site) -> np.ndarray:
    try:
        array = to_numbers(value, site)
    except SchemaError:
        fix = "Give numbers of up to 64 bits, alone or in a dense, rectangular array. For other kinds, use rb.Replay."
        raise site.error(f"got {describe(value)}", fix) from None
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)  # only an empty one is of another kind


def _is_python(value: Any) -> bool:
    """Whether `value` has only Python's own numbers, which state no width."""
    return all(map(_is_python, value)) if isinstance(value, list | tuple) else type(value) in (float, int, bool)


def _outgrows_float32(elements: np.ndarray) -> bool:
    """Whether float32 would round a value by as much as 1."""
    if elements.dtype not in (np.int32, np.uint32, np.int64, np.uint64, np.float64):
        return False
    large = elements[(elements > 2**24) | (elements < np.int64(-(2**24)))]
    with np.errstate(over="ignore"):
        return bool((large.astype(np.float32) != large).any())


def dtypes_for(*given: np.dtype) -> list[np.dtype]:
    """The dtypes that may hold all these dtypes' values, best first. As in torch, an integer alone widens no float."""
    if inexact := [dtype for dtype in given if dtype.kind in "fc"]:
        options = [np.result_type(*inexact, least) for least in (np.float16, np.float32, np.float64)]
        return [dtype for dtype in options if dtype.itemsize <= (16 if dtype.kind == "c" else 8)]
    common = np.result_type(*given)
    return [np.dtype(np.int64), np.dtype(np.uint64)] if common.kind == "f" else [common]


def in_one_dtype(arrays: list[np.ndarray], site: Site) -> list[np.ndarray]:
    """`arrays` in a dtype that changes none of their values. The dtypes of empty arrays are ignored."""
    given = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    for dtype in dtypes_for(*given):
        with contextlib.suppress(SchemaError):
            return [cast(array, dtype, site) for array in arrays]
    found = " and ".join(sorted(map(str, given)))
    raise site.error(f"got {found} values, which no dtype of a tensor holds exactly", "Convert them yourself.")


def unequal_ranks(problem: str, site: Site) -> SchemaError:
    return site.error(problem, "Sizes may vary between steps, but the number of axes may not. Reshape the value.")
