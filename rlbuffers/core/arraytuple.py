"""`namedarraytuple`: a named tuple of arrays that is indexed as one array."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self
from urllib.parse import quote, unquote

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import dtype_name, format_bytes, format_table


class Binding(Protocol):
    """Links a part of a buffer to its field, so that writes are checked and reads are unpadded."""

    field: Any

    def write(self, node: Any, index: Any, value: Any) -> None: ...

    def write_member(self, node: Any, name: str, value: Any) -> None: ...


class NamedArrayTuple(tuple[Any, ...]):
    """The base of every `namedarraytuple` type.

    Indexing and assignment reach every field; `len`, iteration and unpacking go over the fields. A field may
    be named like a public method, so the library itself calls only those that start with an underscore.

    An assignment to several rows takes one plain value for all, a list with one for each, or a batch, which is tried
    first. What looks like a batch of the wrong length is refused. 0 empties the rows, and another number fills them if
    all fields are of fixed size. A buffer whose whole schema is one `Array` is a bare array, and is not checked.
    """

    _fields: ClassVar[tuple[str, ...]] = ()
    _binding: Binding | None = None

    # torch.compile reads the members by name only if no subclass overrides `__new__`. Otherwise it reads `node[0]`,
    # which here is a row. So a subclass with other arguments overrides `_new`.
    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        return cls._new(*args, **kwargs)

    @classmethod
    def _new(cls, /, *args: Any, **kwargs: Any) -> Self:
        if len(args) == len(cls._fields) and not kwargs:
            return tuple.__new__(cls, args)
        rest = cls._fields[len(args) :]
        if len(args) > len(cls._fields) or set(kwargs) != set(rest):
            raise TypeError(
                f"{cls.__name__} takes the fields {list(cls._fields)}, "
                f"got {len(args)} by position and {list(kwargs)} by name."
            )
        return tuple.__new__(cls, (*args, *(kwargs[name] for name in rest)))

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:
        return cls(*values)

    def _like(self, values: Iterable[Any]) -> Self:
        """The same kind of node, tied to the same field, around other arrays."""
        node = tuple.__new__(type(self), values)
        node.__dict__.update(self.__dict__)
        return node

    def _replace(self, /, **changes: Any) -> Self:
        if unknown := [name for name in changes if name not in self._fields]:
            raise ValueError(f"{type(self).__name__} has no fields {unknown}; it has {list(self._fields)}.")
        node = self._like([changes.get(name, value) for name, value in self._items()])
        if self._binding is not None and _shapes_and_dtypes(node) != _shapes_and_dtypes(self):
            node.__dict__.pop("_binding", None)  # the schema no longer describes it
        return node

    def _asdict(self) -> dict[str, Any]:
        return dict(self._items())

    def _items(self) -> Iterator[tuple[str, Any]]:
        return zip(self._fields, self, strict=True)

    def items(self) -> Iterator[tuple[str, Any]]:
        """Pairs of a field's name and its value."""
        return self._items()

    def get(self, index: int) -> Any:
        """The field at a position, as `[index]` would give for a plain tuple."""
        return tuple.__getitem__(self, index)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(tuple(self))

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            if index not in self._fields:
                head, _, rest = index.partition(".")  # a dotted path, as errors and datasets write one
                if rest and head in self._fields and isinstance(member := self[head], NamedArrayTuple):
                    return member[rest]
                raise KeyError(f"{type(self).__name__} has no field {index!r}; it has {list(self._fields)}")
            return tuple.__getitem__(self, self._fields.index(index))
        return self._like([None if value is None else value[index] for value in self])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str):
            target = self[index]
            if self._binding is None:
                target[...] = value
            else:
                self._binding.write_member(self, index, value)
        elif self._binding is not None:
            self._binding.write(self, index, value)
        else:
            for target, part in list(self._targets_and_values(value)):  # a missing key stops it before any write
                target[index] = part

    def _targets_and_values(self, value: Any) -> Iterator[tuple[Any, Any]]:
        """Each array, or each part that checks its own writes, with the part of `value` that goes into it."""
        for target, part in zip(self, self._value_per_field(value), strict=True):
            if isinstance(target, Mapping):
                target = namedarraytuple("dict", target)(*target.values())
            if isinstance(target, NamedArrayTuple) and target._binding is None:
                yield from target._targets_and_values(part)
            elif target is not None:
                yield target, part

    def _value_per_field(self, value: Any) -> list[Any]:
        """What each field receives: the member of `value` with the same name, or else the whole of `value`."""
        if hasattr(value, "_fields") and set(value._fields) == set(self._fields):
            value = dict(zip(value._fields, value, strict=True))
        if not isinstance(value, Mapping):
            return [value] * len(self)
        needed = {name for name, target in self._items() if target is not None}
        if not needed <= set(value) <= set(self._fields):
            raise SchemaError(
                f"got the keys {list(value)}, but the fields are {list(self._fields)}",
                "Give each field by its name.",
                type(self).__name__,
            )
        return [value.get(name) for name in self._fields]

    def __setattr__(self, name: str, value: Any) -> None:
        # `buffer.reward *= 2` works in place and then assigns the same array back.
        if name not in self._fields or self[name] is not value:
            raise AttributeError(f"Cannot set {name!r}. Write into the array instead: x.{name}[:] = value")

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def _arrays(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in self._items():
            if hasattr(value, "_arrays"):
                yield from value._arrays(f"{prefix}{name}.")
            elif value is not None:
                yield prefix + name, value

    def __repr__(self) -> str:
        arrays = dict(self._arrays())
        sized = all(hasattr(array, "nbytes") for array in arrays.values())
        if not sized or not any(array.ndim for array in arrays.values()):
            return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._items())})"
        rows = [
            (f"  {path}", str(tuple(array.shape)), str(array.dtype), format_bytes(array.nbytes))
            for path, array in arrays.items()
        ]
        total = sum(array.nbytes for array in arrays.values())
        return f"{type(self).__name__}, {total:,} bytes\n{format_table(rows)}"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _shapes_and_dtypes(node: Any) -> Any:
    if isinstance(node, NamedArrayTuple):
        return {name: _shapes_and_dtypes(member) for name, member in node._items()}
    return tuple(getattr(node, "shape", ())), dtype_name(getattr(node, "dtype", None))


def member_getters(count: int) -> list[Any]:
    """A namedtuple's descriptors for its first members. They beat properties, and torch.compile knows them."""
    plain: Any = collections.namedtuple("plain", [f"f{i}" for i in range(count)])  # type: ignore[misc]
    return [getattr(plain, f"f{i}") for i in range(count)]


_types: dict[str, type[NamedArrayTuple]] = {}


def namedarraytuple(name: str, fields: str | Iterable[str]) -> type[NamedArrayTuple]:
    """A tuple type whose instances index all their fields at once.

    Args:
        name: the type's name.
        fields: a list of names, or one string of them, separated by spaces or commas.

    As in rlpyt, an instance has `items()`, `get(position)`, `"name" in pair`, and a namedtuple's `_fields`, `_make`,
    `_replace` and `_asdict`.

    >>> import numpy as np
    >>> Pair = namedarraytuple("Pair", ["x", "y"])
    >>> pair = Pair(np.zeros(3), np.zeros((3, 2)))
    >>> pair[1] = {"x": 5, "y": [6, 7]}
    >>> pair[1].y.tolist()
    [6.0, 7.0]

    A name that is no identifier is reached as `pair["any key"]`. Equal arguments give the same type. The type
    and its instances pickle wherever they were made.
    """
    names = tuple(fields.replace(",", " ").split() if isinstance(fields, str) else fields)
    if not all(isinstance(part, str) for part in (name, *names)) or len(set(names)) != len(names):
        raise SchemaError(f"got the fields {list(names)}", "Give each a different string.", str(name))
    # The qualified name spells out the definition, so that pickle finds the type through this module's
    # __getattr__ in any process. Pickle splits names at dots.
    qualified = ":".join(quote(part, safe="").replace(".", "%2E") for part in (name, *names)) + ":"
    if qualified not in _types:
        getters = {
            field: getter
            for field, getter in zip(names, member_getters(len(names)), strict=True)
            if not (field.startswith("_") and (field.startswith("__") or hasattr(NamedArrayTuple, field)))
        }
        namespace = {"_fields": names, "__match_args__": names, "__qualname__": qualified, **getters}
        _types.setdefault(qualified, type(name, (NamedArrayTuple,), namespace))
    return _types[qualified]


def __getattr__(qualified: str) -> type[NamedArrayTuple]:
    if not qualified.endswith(":"):
        raise AttributeError(f"module {__name__!r} has no attribute {qualified!r}")
    name, *fields = (unquote(part) for part in qualified[:-1].split(":"))
    return namedarraytuple(name, fields)
