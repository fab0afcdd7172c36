"""What passes between a `RaySampler` and its actors."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.storage import Storage, samples_schema
from rlbuffers.cluster.wire import Arrays, Wire
from rlbuffers.core.tree import leaves, tree_map
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.workers.worker import Failure
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site


class Pickled(NamedTuple):
    """An argument that only workers unpickle, so that an actor imports nothing of the user's."""

    data: bytes


class Forwarded:
    """A `Pickled` on its way from an actor to a worker, where it arrives as what it holds."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


# Shared memory cannot travel, so each actor makes its own for these three.


class StorageLike(NamedTuple):
    number: int
    schema: Pickled
    T: int
    B: int


class SignalsLike(NamedTuple):
    number: int


class SnapshotLike(NamedTuple):
    """The policy that the actor was last sent for these environments."""

    token: str | None


class Orders(NamedTuple):
    """One command of the sampler's, for one actor. It first retires and starts the workers that are listed."""

    number: int
    retire: list[int]
    start: dict[int, Seeds]
    name: str  # of the set of environments
    columns: dict[int, range]  # each worker's, in that set
    commands: list[tuple[list[int], str, tuple[Any, ...]]]  # some workers, a method of their host, and its arguments
    fetch: int | None  # the number of the storage whose columns go back
    after: int | None = None  # the number of the orders that must succeed first, if these are sent ahead


class Part(NamedTuple):
    """Some consecutive columns of a storage."""

    columns: range
    rows: Arrays
    carried: Arrays
    places: np.ndarray  # of their final observations
    finals: Arrays


class Report(NamedTuple):
    """The replies and failures of some of an actor's workers."""

    place: str
    replies: dict[int, bytes]
    failures: dict[int, Failure]
    dead: list[int]
    parts: list[Part]


class Transfer:
    """Moves columns between an actor's storage and the caller's. Both are as wide as the whole batch, so a column has
    one number everywhere, and the pages that an actor never writes cost it nothing."""

    def __init__(self, storage: Storage) -> None:
        row = as_field(samples_schema(storage.schema)).layout(Site())
        carry = [row.action, row.reward, Array((), "int64").layout(Site())]
        self.storage = storage
        self._rows, self._carried, self._finals = Wire(row), Wire(carry * 2), Wire([row.observation, row.state])
        self._views: dict[range, tuple[Arrays, Arrays]] = {}

    def _view(self, columns: range) -> tuple[Arrays, Arrays]:
        if columns not in self._views:
            storage, part = self.storage, slice(columns.start, columns.stop)
            carried = [leaf[part] for leaf in leaves([storage.carry, storage.opening])]
            self._views[columns] = [leaf[:, part] for leaf in leaves(storage.rows)], carried
        return self._views[columns]

    def pack(self, columns: range, places: Sequence[int]) -> Part:
        (rows, carried), chosen = self._view(columns), np.array(places, np.int64)
        finals = self._finals.pack(leaves(tree_map(lambda leaf: leaf[chosen], self.storage.finals))) if places else []
        return Part(columns, self._rows.pack(rows), self._carried.pack(carried), chosen, finals)

    def unpack(self, part: Part) -> None:
        rows, carried = self._view(part.columns)
        self._rows.unpack_into(rows, part.rows)
        self._carried.unpack_into(carried, part.carried)
        if count := len(part.places):
            for leaf, finals in zip(leaves(self.storage.finals), self._finals.unpack(part.finals, count), strict=True):
                leaf[part.places] = finals
