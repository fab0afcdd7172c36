"""Moving a rollout's columns from an actor's storage into the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.storage import Storage, samples_schema
from rlbuffers.cluster.wire import Packed, Wire
from rlbuffers.core.tree import leaves
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site


class PackedColumns(NamedTuple):
    """Some consecutive columns of a storage, without their padding."""

    columns: slice
    rows: Packed
    carried: Packed  # the storage's `carry` and `opening`
    final_rows: np.ndarray  # where the columns' final observations lie in the storage's `finals`
    finals: Packed


class Transfer:
    """Packs and unpacks the columns of one storage. Unpacking appends to its heap, if it has one."""

    def __init__(self, storage: Storage) -> None:
        row = as_field(samples_schema(storage.schema)).layout(Site())
        carry = [row.action, row.reward, Array((), "int64").layout(Site())]
        self._heap = storage.heap
        self._rows, self._rows_wire = leaves(storage.rows), Wire(row)
        self._carried, self._carried_wire = leaves([storage.carry, storage.opening]), Wire(carry * 2)
        self._finals, self._finals_wire = leaves(storage.finals), Wire([row.observation, row.state])

    def pack(self, own: range, final_rows: Sequence[int]) -> PackedColumns:
        columns, chosen = slice(own.start, own.stop), np.array(final_rows, np.int64)
        rows = self._rows_wire.pack([leaf[:, columns] for leaf in self._rows], self._heap)
        carried = self._carried_wire.pack([leaf[columns] for leaf in self._carried], self._heap)
        finals = self._finals_wire.pack([leaf[chosen] for leaf in self._finals], self._heap) if final_rows else []
        return PackedColumns(columns, rows, carried, chosen, finals)

    def unpack(self, packed: PackedColumns) -> None:
        self._rows_wire.unpack_into([leaf[:, packed.columns] for leaf in self._rows], packed.rows, self._heap)
        self._carried_wire.unpack_into([leaf[packed.columns] for leaf in self._carried], packed.carried, self._heap)
        if count := len(packed.final_rows):
            unpacked = self._finals_wire.unpack(packed.finals, count, heap=self._heap)
            for leaf, finals in zip(self._finals, unpacked, strict=True):
                leaf[packed.final_rows] = finals
