"""What HDF5, `.npz` and zarr have in common: named arrays, in groups."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key, chosen, name_of, wanted
from rlbuffers.datasets.reader import Fields, Infos

MAX_GROUP_DEPTH = 32  # groups within groups, or links to links; either can be a loop


class StoredColumn(Column, Protocol):
    blobs: bool  # whether each row is an array of bytes of its own length

    def is_written(self) -> bool:
        """Whether the file holds every row that it declares."""


FileColumn = TypeVar("FileColumn", bound=StoredColumn)


class ArrayFile(Generic[FileColumn]):
    """An open file. A node is a group or an array, in a form that only the subclass looks into."""

    kind: str  # the last word of a format's name, as in "D4RL HDF5"
    root: Any
    top: list[str]  # the names of the root's members

    def close(self) -> None:
        raise NotImplementedError

    def names(self, group: Any) -> list[str]:
        raise NotImplementedError

    def has(self, group: Any, name: str) -> bool:
        raise NotImplementedError

    def open(self, group: Any, name: str) -> Any:
        """The node of a group's member."""
        raise NotImplementedError

    def is_group(self, node: Any) -> bool:
        raise NotImplementedError

    def as_column(self, array: Any, key: Key) -> FileColumn:
        raise NotImplementedError

    def column(self, group: Any, name: str) -> FileColumn:
        node = self.open(group, name)
        if self.is_group(node):
            raise FormatError(f"{name} is a group, but must be an array.")
        return self.as_column(node, (name,))

    def columns(self, group: Any, name: str, key: Key) -> Iterator[tuple[Key, FileColumn]]:
        """The arrays at and below a member, with their paths from `key`. Minari calls a tuple's `_index_0` etc."""
        node = self.open(group, name)
        if not self.is_group(node):
            yield key, self.as_column(node, key)
            return
        if len(key) > MAX_GROUP_DEPTH:
            raise FormatError(f"{key[0]} holds groups within groups without end.")
        names = self.names(node)
        positional = all(re.fullmatch(r"_index_\d+", member) for member in names)
        for place, member in enumerate(names):
            yield from self.columns(
                node, f"_index_{place}" if positional else member, (*key, place if positional else member)
            )

    def part(self, group: Any, name: str, key: str, fields: Fields = None) -> dict[Key, FileColumn]:
        """The arrays of one part of a step, with their paths from `key`. Members not in `fields` are not opened."""
        if fields is None:
            found = dict(self.columns(group, name, (key,)))
        else:
            node, found = self.open(group, name), {}
            for member in chosen(self.names(node) if self.is_group(node) else [], fields):
                found.update(self.columns(node, member, (key, member)))
        if not found:
            raise FormatError(f"{name} is an empty group.")
        for path, column in found.items():
            if column.blobs:
                raise FormatError(f"{name_of((name, *path[1:]))} holds rows of varying length.")
        return found

    def infos(self, group: Any, infos: Infos) -> Iterator[tuple[Key, FileColumn]]:
        if infos and self.has(group, "infos"):
            node = self.open(group, "infos")
            if not self.is_group(node):
                yield ("infos",), self.as_column(node, ("infos",))
                return
            for name in self.names(node):
                if wanted(infos, name):
                    yield from self.columns(node, name, ("infos", name))

    def names_below(self, path: tuple[str, ...]) -> list[str]:
        """The members of the group at `path`. An array has none."""
        node = self.root
        for name in path:
            node = self.open(node, name)
        return self.names(node) if self.is_group(node) else []
