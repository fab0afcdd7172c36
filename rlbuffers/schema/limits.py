"""How large a schema may be. The limits lie far above real use, and keep a mistake from taking the machine down."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import MemoryLimitError, SchemaError

MAX_DEPTH = 32
MAX_FIELDS = 10_000
MAX_RANK = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32  # NumPy's, leading axes included
MAX_JSON_BYTES = 16 << 20
_MAX_BYTES = 2**63 - 1


class Extent(NamedTuple):
    """How deep a schema nests, and how many fields it has. Each dict, tuple or field is a level and a field."""

    depth: int = 1
    fields: int = 1

    def with_part(self, part: Extent, path: str = "") -> Extent:
        """This extent with one more direct member, or a `SchemaError`."""
        whole = Extent(max(self.depth, part.depth + 1), self.fields + part.fields)
        if whole.depth > MAX_DEPTH:
            raise too_deep(path)
        if whole.fields > MAX_FIELDS:
            raise too_many(path)
        return whole


def too_deep(path: str) -> SchemaError:
    return SchemaError(f"nests more than {MAX_DEPTH} levels deep, or holds itself", "Flatten it.", _short(path))


def too_many(path: str) -> SchemaError:
    fix = "Put values of one kind into one array, or into a Sequence."
    return SchemaError(f"has more than {MAX_FIELDS:,} fields", fix, _short(path))


def _short(path: str) -> str:
    return path[:60] + "..." * (len(path) > 60) or "the schema"


def check_nesting(value: Any, depth: int, parts: float = math.inf, path: str = "") -> None:
    """Refuse a nest of dicts, lists, tuples or spaces that is over `depth` deep, or has more than `parts` parts."""
    pending = [(value, 1)]
    while pending:  # depth first, which meets a cycle at once
        value, level = pending.pop()
        if level > depth:
            raise too_deep(path)
        if (parts := parts - 1) < 0:
            raise too_many(path)
        if hasattr(type(value), "np_random"):  # a space, told without importing gymnasium
            inner = (getattr(value, name, None) for name in ("feature_space", "node_space", "edge_space"))
            value = getattr(value, "spaces", [space for space in inner if space is not None])
        if isinstance(value, Mapping | list | tuple):
            pending += [(part, level + 1) for part in (value.values() if isinstance(value, Mapping) else value)]


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse what NumPy cannot even describe. It multiplies the sizes out although one of them is 0."""
    if len(shape) > MAX_RANK:
        problem = f"an array would have {len(shape)} axes with its leading ones, but NumPy allows {MAX_RANK}"
        raise SchemaError(problem, "Merge some of them.")
    if math.prod(size or 1 for size in shape) * dtype.itemsize > _MAX_BYTES:
        sizes = ", ".join(str(size) if size <= _MAX_BYTES else f"over 2**{size.bit_length() - 1}" for size in shape)
        raise MemoryLimitError(
            f"An array of ({sizes}) {dtype} needs more than 2**63 bytes. Lower the leading sizes or the maxima."
        )
