"""The terms in which a field describes its memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.schema.limits import check_array

Layout: TypeAlias = Any  # a tree in the form of a buffer, with a `Slot` in place of each array


@dataclass(frozen=True)
class Slot:
    """One array of a layout: the shape of a row, and what an empty row holds."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Any = 0

    def repeated(self, *counts: int) -> Slot:
        check_array(shape := (*counts, *self.shape), self.dtype)
        return replace(self, shape=shape)

    @property
    def fills_with_zero(self) -> bool:
        return not any(np.array(self.fill, self.dtype).tobytes())


COUNT = Slot((), np.dtype("int32"))
