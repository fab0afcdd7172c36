"""Fields that are stored as another schema: `Text`, `AnyShape`, and those that users add."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe, dtype_name
from rlbuffers.core.tree import ArrayTree, leaves, named_as_dict
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.arrays import Ragged, dtype_argument
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import (
    Field,
    Schema,
    Site,
    columns_of,
    limit_of,
    maximum_argument,
    overflow_argument,
    plain_rows,
    size_argument,
)
from rlbuffers.schema.limits import MAX_RANK
from rlbuffers.schema.record import as_field
from rlbuffers.schema.sequence import row_by_row
from rlbuffers.schema.slots import Layout


class CustomField(Field):
    """A kind of value of your own. Give it `storage`, `encode` and `decode`.

    Single values and lists of them are encoded. Any other batch, such as a policy returns or a buffer holds, is
    taken to be in stored form already, with a warning if its dtype is not the storage's. Keep each argument of the
    constructor in an attribute of the same name.

    Give the class a name that no other field has, and import it before reading JSON that names it. For an argument that
    JSON cannot hold, override `config` and `from_config`. The library uses the names `layout`, `writer`, `read`,
    `reader`, `assign`, `assign_columns`, `is_rows` and `optional`, so call your attributes something else.

    >>> import rlbuffers as rb
    >>> class IntegerSet(rb.CustomField):
    ...     def __init__(self, max_size):
    ...         self.max_size = max_size
    ...         self.storage = rb.Ragged((max_size,), "int64")
    ...     def encode(self, value):
    ...         return sorted(value)
    ...     def decode(self, stored):
    ...         return set(stored.tolist())
    >>> buffer = rb.allocate({"visited": IntegerSet(8)}, 2)
    >>> buffer[0] = {"visited": {7, 3}}
    >>> rb.unpad(buffer[0])
    {'visited': {3, 7}}
    """

    storage: Schema
    """The schema that holds the value in a buffer."""

    def encode(self, value: Any) -> Any:
        """`value` as a value of `storage`. An exception that a wrong value causes becomes a `SchemaError`."""
        raise NotImplementedError

    def decode(self, stored: Any) -> Any:
        """The inverse of `encode`."""
        raise NotImplementedError

    @property
    def _stored(self) -> Field:
        if not hasattr(self, "storage"):
            raise SchemaError("has no storage", "Subclass CustomField, and set self.storage.", type(self).__name__)
        return as_field(self.storage, f"{type(self).__name__}.storage")

    def _encode_at(self, value: Any, site: Site) -> Any:
        try:
            return self.encode(value)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            problem = f"got {describe(value)}, which {type(self).__name__} refused: {str(error).rstrip('.')}"
            raise site.error(problem) from error

    def layout(self, site: Site) -> Layout:
        return bind(self._stored.layout(site), self, site)

    def writer(self, node: ArrayTree, site: Site) -> native.Writer:
        write = self._stored.writer(node, site)
        return lambda row, value: write(row, self._encode_at(plain(value, site), site))

    def read(self, node: ArrayTree) -> Any:
        return self.decode(self._stored.read(node))

    def is_rows(self, batch: Any) -> bool:
        return self._stored.is_rows(batch)

    def assign_columns(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        self._stored.assign_columns(node, count, batch, site)
        if mismatch := next(_mismatched_dtypes(batch, node), None):
            kind, (given, stored) = type(self).__name__, mismatch
            site.warn_once(
                kind,
                f"{site.path or kind}: a batch of {given} was stored as it came, without {kind}.encode, though "
                f"the field's storage is {stored}. To have values encoded, give a list of them, as list(batch) "
                f"does. If they are encoded already, give them as {stored}.",
            )


def _mismatched_dtypes(batch: Any, node: ArrayTree) -> Iterator[tuple[str, str]]:
    """The given and the stored dtype of each plain array of a batch, where the two differ."""
    if isinstance(batch, Mapping | tuple) and not isinstance(batch, Padded) and isinstance(node, NamedArrayTuple):
        members = named_as_dict(batch)
        for name, part in members.items() if isinstance(members, Mapping) else zip(node._fields, members, strict=False):
            if name in node:
                yield from _mismatched_dtypes(part, node[name])
    elif hasattr(batch, "dtype") and (arrays := leaves(node)) and dtype_name(batch.dtype) != str(arrays[0].dtype):
        yield dtype_name(batch.dtype), str(arrays[0].dtype)


class Text(CustomField):
    """A string. In a buffer it is a `Padded` of its UTF-8 bytes, uint8 [..., max_bytes].

    Args:
        max_bytes: the longest string, in bytes. With None there is no maximum, and in a buffer the field is a `Jagged`.
        overflow: what happens to a longer string: "error", or "crop", which never splits a character.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Text(8), 2)
    >>> buffer[:] = ["go", "north"]
    >>> buffer.length.tolist(), rb.unpad(buffer)
    ([2, 5], ['go', 'north'])
    """

    def __init__(self, max_bytes: int | None = None, *, overflow: str = "error") -> None:
        self.max_bytes, self.overflow = maximum_argument("max_bytes", max_bytes), overflow_argument(overflow)
        self.storage = Ragged((self.max_bytes,), "uint8")

    def _encode_at(self, value: Any, site: Site) -> np.ndarray:
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
            value = self._decode_at(value, site)
        if not isinstance(value, str):
            raise site.error(f"got {describe(value)}, but the field holds text", "Give a str.")
        try:
            data = value.encode()
        except UnicodeEncodeError:
            raise site.error(f"got {describe(value)}, which is not valid Unicode", "Remove its surrogates.") from None
        if len(data) > limit_of(self.max_bytes):
            site.limited_by("max_bytes").overflow(f"{len(data)} bytes", self.max_bytes, self.overflow == "crop")
            data = data[: self.max_bytes].decode(errors="ignore").encode()  # never half a character
        return np.frombuffer(data, np.uint8)

    def decode(self, stored: np.ndarray) -> str:
        return self._decode_at(stored, Site())

    def _decode_at(self, stored: np.ndarray, site: Site) -> str:
        try:
            return stored.tobytes().decode()
        except UnicodeDecodeError:
            raise site.error("got bytes that are not UTF-8", "Give a str, or declare a Ragged.") from None

    def assign_columns(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        if not isinstance(batch, Jagged) and columns_of(batch, "values", "length") is None:
            fix = "Give a list of strings, or a Padded or a Jagged of bytes."
            raise site.error(f"got {describe(batch)} as a batch", fix)
        self.assign(node, count, plain_rows(Ragged(None, "uint8"), count, batch, site), site)


class AnyShape(CustomField):
    """An array whose number of axes varies. A buffer has two `Padded`s: the flat `values`, and the `shape`.

    Args:
        max_size: the most elements. With None there is no maximum, and `values` is a `Jagged`.
        max_rank: the most axes.
        dtype: as for `Array`.
        overflow: what happens to an array with more elements: "error", or "crop", which shortens the first axis.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.AnyShape(6, 2), 2)
    >>> buffer[:] = [np.ones((2, 3)), np.ones(4)]
    >>> [array.shape for array in rb.unpad(buffer)]
    [(2, 3), (4,)]
    """

    def __init__(
        self, max_size: int | None, max_rank: int, dtype: DTypeLike = "float32", *, overflow: str = "error"
    ) -> None:
        self.max_size = maximum_argument("max_size", max_size, least=1)
        self.max_rank = size_argument("max_rank", max_rank)
        self.dtype, self.overflow = dtype_argument(dtype), overflow_argument(overflow)
        self.storage = {"values": Ragged(self.max_size, self.dtype), "shape": Ragged(self.max_rank, "int32")}

    @cached_property
    def _stored(self) -> Field:
        return as_field(self.storage)

    def _encode_at(self, value: Any, site: Site) -> dict[str, Any]:
        array = to_numbers(value, site)
        if array.ndim > self.max_rank:
            raise site.error(f"got the shape {array.shape}, but max_rank is {self.max_rank}", "Raise max_rank.")
        if array.size > limit_of(self.max_size):
            came = f"the shape {array.shape} with {array.size} elements"
            site.limited_by("max_size").overflow(came, self.max_size, self.overflow == "crop")
            array = array[: limit_of(self.max_size) // array[0].size]
        return {"values": array.reshape(-1), "shape": np.array(array.shape, np.int64)}

    def decode(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        return _reshaped(stored["values"], stored["shape"], Site())

    def assign_columns(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        parts = [row_by_row(column, count, site) for column in columns_of(batch, "values", "shape") or [batch]]
        rows = parts[0]
        if len(parts) == 2:
            shapes = plain_rows(Ragged(MAX_RANK, "int32"), count, parts[1], site.child("shape"))
            rows = [
                _reshaped(to_numbers(v, site), s, site, row)
                for row, (v, s) in enumerate(zip(rows, shapes, strict=True))
            ]
        self.assign(node, count, rows, site)


def _reshaped(values: np.ndarray, sizes: np.ndarray, site: Site, row: int | None = None) -> np.ndarray:
    shape = tuple(sizes.tolist())
    if not shape and not values.size:  # a row that was never written
        return values
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise site.error(f"got {values.size} elements for the shape {shape}", "Make the two agree.", row)
    return values.reshape(shape)
