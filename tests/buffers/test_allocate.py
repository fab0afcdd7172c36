import gc

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves

SCHEMA = {"flag": rb.Array((), bool), "targets": rb.Ragged((32, 4), pad=-1), "pair": (rb.Array(3, "int8"), None)}


@pytest.mark.parametrize("shared", [False, True])
def test_one_aligned_arena_of_empty_rows(shared):
    buffer = rb.allocate(SCHEMA, (5, 3), shared=shared)
    arrays = leaves(buffer)
    assert [array.shape for array in arrays] == [(5, 3), (5, 3, 32, 4), (5, 3), (5, 3, 3)]
    assert np.diff([array.ctypes.data for array in arrays]).tolist() == [64, 7680, 64]
    assert arrays[0].ctypes.data % 64 == 0
    assert (buffer.targets.values == -1).all() and not buffer.targets.mask.any() and buffer.pair.item1 is None


@pytest.mark.parametrize("shared", [False, True])
def test_a_view_keeps_the_memory_alive(shared):
    view = rb.to_torch(rb.allocate(SCHEMA, 1000, shared=shared)).targets.values[-1]
    gc.collect()
    assert view.sum() == -128


def test_printing_shows_fields_shapes_dtypes_and_bytes():
    lines = [line.split() for line in repr(rb.allocate(SCHEMA, 4)).splitlines()]
    assert lines[0] == ["Buffer,", "2,080", "bytes"]
    assert lines[2] == ["targets.values", "(4,", "32,", "4)", "float32", "2.0", "KiB"]


@pytest.mark.parametrize("shared", [False, True])
def test_too_much_memory_is_refused_before_any_is_taken(shared):
    with pytest.raises(rb.MemoryLimitError, match=r"needs .* TiB.*largest array is targets\.values"):
        rb.allocate(SCHEMA, (10**6, 10**6), shared=shared)


@pytest.mark.parametrize("shape", [-1, 2.5, (2, None), "22"])
def test_bad_leading_axes(shape):
    with pytest.raises(rb.ConfigError, match="leading axis"):
        rb.allocate(SCHEMA, shape)


def test_writes_that_would_be_lost_or_misplaced_are_refused():
    buffer = rb.allocate({"x": rb.Array(()), "y": rb.Array(2)}, 2)
    with pytest.raises(rb.SchemaError, match="single row is a copy"):
        buffer[0][...] = {"x": 1, "y": [1, 1]}
    with pytest.raises(IndexError):
        buffer[0, 0] = 1


def test_tensors_share_memory_in_both_directions():
    buffer = rb.allocate(SCHEMA, 2)
    tensors = rb.to_torch(buffer)
    tensors.flag[1] = True
    assert buffer.flag.tolist() == [False, True]
    assert np.shares_memory(rb.to_numpy(tensors).targets.values, buffer.targets.values)


def test_arrays_that_torch_cannot_view_are_copied():
    packed = np.array([(0, 1), (0, 2)], "i1,f4")["f1"]
    for array in (np.array([2, 1])[::-1], np.array([1, 2], ">f4"), np.broadcast_to(np.array([1, 2]), 2), packed):
        assert rb.to_torch({"x": array})["x"].tolist() == [1, 2]
    assert rb.to_numpy([torch.ones(1, requires_grad=True)])[0].tolist() == [1]
    with pytest.raises(rb.SchemaError, match="got the str"):
        rb.to_torch({"x": "text"})
