"""What version 0.1 pickled still loads, and goes on as it did there."""

import gzip
import pickle
from pathlib import Path

import pytest

from rlbuffers.core.tree import named_leaves

# Each buffer, with the draw that version 0.1 made from it just after pickling it.
PICKLED = Path(__file__).with_name("format1") / "buffers.pickle.gz"


@pytest.mark.parametrize("name", ["table", "replay", "mixture", "sequences"])
def test_a_pickled_buffer_makes_the_same_draw(name):
    pickled, expected = pickle.loads(gzip.decompress(PICKLED.read_bytes()))[name]
    drawn = pickle.loads(pickled).sample(4)
    assert {path: (str(leaf.dtype), leaf.tolist()) for path, leaf in named_leaves(drawn)} == expected


def test_a_pickled_sequence_buffer_goes_on_dropping_its_oldest():
    buffer = pickle.loads(pickle.loads(gzip.decompress(PICKLED.read_bytes()))["sequences"][0])
    buffer.add([{"x": 9, "nest": {"row": [1.0, 2.0], "words": [1, 2, 3]}}])
    assert buffer.all()["x"][:, 0].tolist() == [3, 4, 9]
