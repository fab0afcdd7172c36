"""The classes that a `SequenceReplayBuffer` pickled by version 0.1 refers to. They serve only to read such a pickle."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from rlbuffers.replay.sequence_values import Form, Values


class Ring:
    """`count` rows of `array`, from the row `head` on, wrapping around."""

    array: np.ndarray
    head: int
    count: int

    def rows(self) -> np.ndarray:
        return self.array.take(np.arange(self.count) + self.head, axis=0, mode="wrap")


class Column:
    """One key. Where its shape varies, `values` are flat, and `places` has each step's offset and then its shape."""

    form: Form
    dtype: np.dtype
    doubles: bool
    values: Ring
    places: Ring

    def split(self, lengths: Iterable[int]) -> Iterator[Values]:
        """The values of each sequence."""
        if None in self.form:
            shapes = self.places.rows()[:, 1:]
        else:
            shapes = np.broadcast_to(np.array(self.form, np.int64), (self.values.count, len(self.form)))
        steps = Values(self.values.rows().ravel(), shapes, self.doubles)
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            elements = steps.elements[steps.offsets[start] : steps.offsets[stop]]
            yield Values(elements.copy(), shapes[start:stop], self.doubles)


def sequence_lengths(spans: Ring) -> list[int]:
    return [length for length, _ in spans.rows().tolist()]
