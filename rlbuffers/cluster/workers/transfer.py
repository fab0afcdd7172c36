"""Moving a rollout's columns from an actor's storage into the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.storage import Storage, samples_schema
from rlbuffers.cluster.wire import Arrays, Wire
from rlbuffers.core.tree import leaves
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site


class PackedColumns(NamedTuple):
    """Some consecutive columns of a storage, without their padding."""

    columns: slice
    rows: Arrays
    carried: Arrays  # the storage's `carry` and `opening`
    final_rows: np.ndarray  # where the columns' final observations lie in the storage's `finals`
    finals: Arrays


class Transfer:
    """Packs and unpacks the columns of one storage."""

    def __init__(self, storage: Storage) -> None:
        row = as_field(samples_schema(storage.schema)).layout(Site())
        carry = [row.action, row.reward, Array((), "int64").layout(Site())]
        self._rows, self._rows_wire = leaves(storage.rows), Wire(row)
        self._carried, self._carried_wire = leaves([storage.carry, storage.opening]), Wire(carry * 2)
        self._finals, self._finals_wire = leaves(storage.finals), Wire([row.observation, row.state])

    def pack(self, own: range, final_rows: Sequence[int]) -> PackedColumns:
        columns, chosen = slice(own.start, own.stop), np.array(final_rows, np.int64)
        rows = self._rows_wire.pack([leaf[:, columns] for leaf in self._rows])
        carried = self._carried_wire.pack([leaf[columns] for leaf in self._carried])
        finals = self._finals_wire.pack([leaf[chosen] for leaf in self._finals]) if final_rows else []
        return PackedColumns(columns, rows, carried, chosen, finals)

    def unpack(self, packed: PackedColumns) -> None:
        self._rows_wire.unpack_into([leaf[:, packed.columns] for leaf in self._rows], packed.rows)
        self._carried_wire.unpack_into([leaf[packed.columns] for leaf in self._carried], packed.carried)
        if count := len(packed.final_rows):
            for leaf, finals in zip(self._finals, self._finals_wire.unpack(packed.finals, count), strict=True):
                leaf[packed.final_rows] = finals
