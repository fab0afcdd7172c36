"""The kernel that ends and starts a vector environment's episodes, and its twin, against a plain count."""

import numpy as np
import pytest

from rlbuffers.native import twins

kernels = pytest.importorskip("rlbuffers.native._kernels")
both = pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])


class Rig:
    """Columns 1 and 2 of 4, over 3 steps. Column 0 always ends, and belongs to someone else."""

    def __init__(self, module, lagging):
        (self.terminated, self.truncated), self.first = np.zeros((2, 3, 4), bool), np.zeros((4, 4), bool)
        self.terminated[:, 0] = True
        self.totals, self.lengths, self.keys = np.array([0.5, 7.0]), np.array([4, 0]), np.array([-(2**63), 9])
        self.ends, self.copies = [], []
        copiers = [lambda *rows, name=name: self.copies.append((name, *rows)) for name in ("keep", "step", "state")]
        self.turn_over = module.episode_finisher(
            (self.terminated, self.truncated, self.first),
            1,
            (self.totals, self.lengths, self.ends),
            tuple(copiers),
            (np.zeros(2, bool) if lagging else None, self.keys, 3),
        )


@both
def test_an_episode_starts_in_the_step_that_ends_the_last(module):
    rig = Rig(module, lagging=False)
    rig.terminated[0, 1] = rig.truncated[2, 1] = rig.truncated[2, 2] = rig.first[2, 1] = True
    assert [rig.turn_over(t) for t in range(3)] == [[0], [], [0, 1]]
    assert rig.ends == [(0, 1, 3, 5, 0.5, True), (2, 1, 4, 2, 0.0, True), (2, 2, 5, 3, 7.0, True)]
    assert np.argwhere(rig.first).tolist() == [[1, 1], [3, 1], [3, 2]]
    assert (rig.totals.tolist(), rig.lengths.tolist(), rig.keys.tolist()) == ([0, 0], [0, 0], [-(2**63), 9])
    assert rig.copies[:3] == [("keep", 3, 5, 1), ("step", 1, 0, 1), ("state", 5, 0, 1)] and len(rig.copies) == 9


@both
def test_a_lagging_episode_starts_a_step_later(module):
    rig = Rig(module, lagging=True)
    rig.terminated[0, 1] = rig.truncated[1:, 2] = True
    assert [rig.turn_over(t) for t in range(3)] == [[0], [1], None]
    assert rig.ends == [(0, 1, 3, 5, 0.5, True), (1, 2, 4, 2, 7.0, True)]
    assert np.argwhere(rig.first).tolist() == [[2, 1]]
    assert (rig.totals.tolist(), rig.lengths.tolist(), rig.keys.tolist()) == ([0, 7], [0, 2], [2**63 - 3, 9])
    assert sorted(rig.copies) == [("keep", 3, 5, 1), ("keep", 4, 10, 1), ("state", 9, 0, 1), ("step", 1, 0, 1)]


def test_it_stays_within_its_arrays():
    for t in (-1, 3):
        with pytest.raises(IndexError):
            Rig(kernels, lagging=False).turn_over(t)
    rig = Rig(kernels, lagging=False)
    for column, first in ((-1, rig.first), (3, rig.first), (1, rig.first[:3])):
        flags, episodes = (rig.terminated, rig.truncated, first), (rig.totals, rig.lengths, [])
        with pytest.raises(ValueError, match="do not match"):
            kernels.episode_finisher(flags, column, episodes, (None,) * 3, (None, rig.keys, 1))
