"""What every field can do."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import as_count
from rlbuffers.core.errors import SchemaError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, join, leaves
from rlbuffers.native import Writer
from rlbuffers.schema.heap import blank
from rlbuffers.schema.limits import Extent
from rlbuffers.schema.slots import Layout, Slot  # noqa: F401 (pickles of version 0.1 look for Slot here)

Schema: TypeAlias = Any  # a Field, None, or a dict or tuple of schemas

MAX_LENGTH = 2**31 - 1  # lengths are int32


@dataclass(frozen=True)
class Site:
    """Where a field sits: its path for errors, and the counter that its crops go to."""

    path: str = ""
    crops: Counter[str] = field(default_factory=Counter)
    lenient: bool = False  # whether a dict may have keys that the schema lacks
    limit: str = "max_shape"  # what the user called the maximum that applies here
    warned: set[str] = field(default_factory=set)  # the topics that its buffer or table has warned of

    def child(self, name: object, limit: str | None = None) -> Site:
        return Site(join(self.path, name), self.crops, self.lenient, limit or self.limit, self.warned)

    def limited_by(self, limit: str) -> Site:
        return replace(self, limit=limit)

    def error(self, problem: str, fix: str = "", row: int | None = None) -> SchemaError:
        return SchemaError(problem, fix, self.path, row)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)

    def overflow(self, received: str, maximum: object, crop: bool, row: int | None = None) -> None:
        """Count a value that is too large as cropped, or refuse it."""
        if not crop:
            fix = f'Raise {self.limit}, or set overflow="crop".'
            raise self.error(f"got {received}, but {self.limit} is {maximum}", fix, row)
        self.crops[self.path] += 1


class Field:
    """One kind of value. To add a kind, subclass `CustomField`.

    A *node* is the field's part of a buffer, in the form of `layout`. A field keeps each argument of its
    constructor in an attribute of the same name: equality, printing and JSON follow from those. Those
    attributes, `config` and `from_config` are public. The other members are the library's, and may change.

    >>> import rlbuffers as rb
    >>> field = rb.Text(8)
    >>> field.config(), rb.Text.from_config(field.config()) == field
    ({'max_bytes': 8, 'overflow': 'error'}, True)
    """

    types: ClassVar[dict[str, type[Field]]] = {}

    _extent = Extent()  # a field that contains other fields overrides this

    def __init_subclass__(cls) -> None:
        known = Field.types.get(cls.__name__)
        if known is None or not known.__module__.startswith("rlbuffers."):
            Field.types[cls.__name__] = cls

    def layout(self, site: Site) -> Layout:
        """One row's memory: a `Slot`, or a nest of them."""
        raise NotImplementedError

    def writer(self, node: ArrayTree, site: Site) -> Writer:
        """Compile `write(row, value)` for a contiguous node [N, ...]. A write sets the whole row."""
        raise NotImplementedError

    def read(self, node: ArrayTree) -> Any:
        """The plain value of a node without leading axes, in memory of its own."""
        raise NotImplementedError

    def reader(self, node: ArrayTree) -> Callable[[int], Any]:
        """Compile `read` for the rows of a node [N, ...]."""
        return lambda row: self.read(row_of(node, row))

    def assign(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        """Write a list of values, or a batch in padded form, to a contiguous node [count, ...]."""
        if not self.is_rows(batch):
            self.assign_columns(node, count, batch, site)
            return
        if len(batch) != count:
            raise site.error(f"got a list of length {len(batch)}", "Give one value for each row.")
        write = self.writer(node, site)
        for row, value in enumerate(batch):
            try:
                write(row, value)
            except SchemaError as error:
                error.row = row
                raise

    def is_rows(self, batch: Any) -> bool:
        """Whether a batch holds its values one by one."""
        return type(batch) in (list, tuple) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "OU")

    def assign_columns(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        """`assign` for a batch of arrays, as opposed to a list of values."""
        raise site.error(f"got {describe(batch)} as a batch", "Give a list with one value for each row.")

    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        if type(self).__init__ is object.__init__:
            return {}
        names = inspect.signature(type(self)).parameters
        if missing := [name for name in names if not hasattr(self, name)]:
            fix = f"Set self.{missing[0]} in the constructor, or override config and from_config."
            raise SchemaError(f"does not keep its argument {missing[0]!r}", fix, type(self).__name__)
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Field:
        """The field that these arguments from `config` describe."""
        return cls(**config)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Field) or type(self) is not type(other):
            return False
        mine, theirs = self.config(), other.config()
        return mine.keys() == theirs.keys() and all(_equal(mine[name], theirs[name]) for name in mine)

    def __hash__(self) -> int:
        return hash(type(self).__name__)

    def __repr__(self) -> str:
        defaults = {name: p.default for name, p in inspect.signature(type(self)).parameters.items()}
        shown = (
            f"{name}={str(value) if isinstance(value, np.dtype) else value!r}"
            for name, value in self.config().items()
            if isinstance(value, np.dtype) or not _equal(value, defaults.get(name))
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b or (a != a and b != b))  # NaN is a common pad


def plain_rows(field: Field, count: int, batch: Any, site: Site) -> list[Any]:
    """A batch in any form as a list of plain values."""
    node = blank(field.layout(site), count)
    field.assign(node, count, batch, site)
    return [field.read(row_of(node, row)) for row in range(count)]


def fills(node: ArrayTree, layout: Layout) -> list[tuple[np.ndarray, Any]]:
    """Each array of a node with the value that empties it."""
    return [(array, slot.fill) for array, slot in zip(leaves(node), leaves(layout), strict=True)]


def row_of(node: ArrayTree, index: Any) -> ArrayTree:
    return None if node is None else node[index]


def columns_of(batch: Any, *names: str) -> list[Any] | None:
    """The members of a batch that is in buffer form with these names, or else None."""
    if isinstance(batch, NamedArrayTuple):
        batch = batch._asdict()
    return [batch[name] for name in names] if isinstance(batch, dict) and set(batch) == set(names) else None


def size_argument(name: str, value: Any, least: int = 0) -> int:
    number = as_count(value)
    if number is None or not least <= number <= MAX_LENGTH:
        raise SchemaError(f"got {describe(value)}", f"Give a whole number from {least} to {MAX_LENGTH}.", name)
    return number


def maximum_argument(name: str, value: Any, least: int = 0) -> int | None:
    """None stands for no maximum."""
    return None if value is None else size_argument(name, value, least)


def limit_of(maximum: int | None) -> int:
    return MAX_LENGTH if maximum is None else maximum


def overflow_argument(value: Any) -> str:
    if value not in ("error", "crop"):
        raise SchemaError(f"got {describe(value)}", 'Give "error" or "crop".', "overflow")
    return str(value)
