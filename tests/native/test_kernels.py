"""Each C kernel against its NumPy twin, and the bounds that it checks."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.native import FLAG_WIDTH, twins
from rlbuffers.schema.field import Site
from tests.random_schemas import DTYPES

kernels = pytest.importorskip("rlbuffers.native._kernels")
both = pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])


def arrangements(array):
    """The same values, laid out in memory in several ways."""
    yield array
    yield np.asfortranarray(array)
    yield np.flip(np.flip(array).copy())
    yield np.stack([array, array], axis=-1)[..., 0]
    yield np.stack([array, array], axis=1)[:, 0]
    yield array.astype(array.dtype.newbyteorder())
    yield np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("seed", range(100))
def test_padded_copies(seed):
    rng = np.random.default_rng(seed)
    limit = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    axes = tuple(sorted(rng.choice(len(limit), rng.integers(1, len(limit) + 1), replace=False).tolist()))
    field = rb.Ragged(limit, rng.choice(DTYPES), axes, pad=seed % 2)
    pad = np.array(field.pad, field.dtype).tobytes()
    for source in (field.dtype, "float64", "float32", "int64"):
        shape = [rng.integers(n + 1) if axis in axes else n for axis, n in enumerate(limit)]
        value = rng.integers(2 if field.dtype == bool else 100, size=shape).astype(source)
        expected = np.ones((3, *limit), field.dtype)
        expected[1] = field.pad
        expected[(1, *map(slice, shape))] = value
        for arranged in arrangements(value):
            for module in (kernels, twins):
                values, length = np.ones_like(expected), np.zeros((3, len(axes)) if axes[1:] else 3, np.int32)
                module.array_writer(values, lambda v: field.fit(v, Site()), length, axes, pad)(1, arranged)
                assert values.tobytes() == expected.tobytes()
                assert length.ravel().tolist() == [0] * len(axes) + [shape[a] for a in axes] + [0] * len(axes)


@both
def test_records_hand_each_member_to_its_child(module):
    seen = []
    children = (lambda *call: seen.append(call), None, lambda *call: seen.append(call))
    write = module.record_writer(("a", "b"), children, lambda value: (value["a"], None), set(), False)
    write(3, {"b": None, "a": 5})
    write(4, {"a": 6})
    assert seen == [(3, 5), (3, None), (4, 6), (4, None)]


@both
def test_link_checks(module):
    links = np.array([[[0, 1], [9, 9]], [[0, 2], [0, 0]], [[-1, 0], [0, 0]], [[0, 0], [0, 0]]], np.int32)
    length, nodes, edges = np.array([[1, 1, 1, 1], [2, 2, 2, 2], [1, 1, 1, 2]], np.int32)
    complaints = []
    check = module.link_checker(links, length, nodes, edges, complaints.append)
    for row in range(4):
        check(row, None)
    assert complaints == [1, 2, 3]


@both
@pytest.mark.parametrize("counts", [(0, 3), (3, 0), (1, 1), (3, 7), (2**31 - 1, 2)])
def test_one_bad_end_is_found_among_many_links(module, counts):
    ends = [-(2**31), -1, 0, 1, 2, 3, 6, 7, 2**31 - 2, 2**31 - 1]
    pairs = [(source, target) for source in ends for target in ends]
    links, places = np.zeros((len(pairs), 11, 2), np.int32), np.arange(len(pairs))
    links[places, places % 11] = pairs
    length, sources, targets = (np.full(len(pairs), count, np.int32) for count in (11, *counts))
    complaints = []
    check = module.link_checker(links, length, sources, length, complaints.append, targets)
    for row in range(len(pairs)):
        check(row, None)
    assert complaints == np.flatnonzero(((links < 0) | (links >= counts)).any((1, 2))).tolist()


@both
def test_gathers_and_row_copies(module):
    rng = np.random.default_rng(0)
    sources = [rng.integers(100, size=(7, width)).astype(dtype) for dtype in DTYPES for width in (0, 1, 2, 3)]
    targets, index = [np.zeros_like(source) for source in sources], rng.integers(7, size=5)
    module.gather(targets, sources, index)
    module.row_copier(targets, sources)(5, 1, 2)
    module.row_copier(targets, targets)(1, 0, 3)
    for target, source in zip(targets, sources, strict=True):
        np.testing.assert_array_equal(target, source[[index[0], *index[:3], index[4], 1, 2]])


@pytest.mark.parametrize("call", [0, 1, 2**31])
def test_uniforms(call):
    keys, (ours, theirs) = np.array([0, 1, -1, 2**63 - 1, -(2**63)]), np.empty((2, 5, 400))
    kernels.uniform(ours, keys, call)
    twins.uniform(theirs, keys, call)
    assert ours.tobytes() == theirs.tobytes()
    assert 0 < ours.min() < ours.max() < 1 and abs(ours.mean() - 0.5) < 0.03


@both
def test_waiting_needs_every_flag(module):
    flags = np.zeros((2, FLAG_WIDTH), np.int32)
    module.post(flags[:1], 1)
    assert not module.wait(flags, 1, 0.0, 0.0, 0.01)
    poster = threading.Timer(0.01, module.post, (flags[1:], 2))
    poster.start()
    assert module.wait(flags, 1, 0.0, 0.0, 60.0)
    poster.join()


def rows(count=2, width=2, dtype="int32"):
    return np.zeros((count, width), dtype)


def counts(count=2):
    return np.zeros(count, np.int32)


OUT_OF_BOUNDS = {
    "row past the end": lambda: kernels.array_writer(rows(), None)(2, counts()),
    "negative row": lambda: kernels.array_writer(rows(), None)(-1, counts()),
    "callback's value too long": lambda: kernels.array_writer(rows(), lambda v: v)(0, counts(3)),
    "strided target": lambda: kernels.array_writer(rows(4)[::2], None),
    "read-only target": lambda: kernels.array_writer(np.frombuffer(bytes(8), np.int32), None),
    "objects": lambda: kernels.array_writer(rows(dtype=object), None),
    "short lengths": lambda: kernels.array_writer(rows(), None, counts(1), (0,), bytes(4)),
    "no such axis": lambda: kernels.array_writer(rows(), None, counts(), (1,), bytes(4)),
    "short pad": lambda: kernels.array_writer(rows(), None, counts(), (0,), bytes(1)),
    "too few members": lambda: kernels.record_writer(("a",), (print,), lambda v: (), set(), False)(0, None),
    "links of three ends": lambda: kernels.link_checker(np.zeros((2, 1, 3), "int32"), *[counts()] * 3, None),
    "index past the end": lambda: kernels.gather([rows()], [rows()], np.array([2])),
    "negative index": lambda: kernels.gather([rows()], [rows()], np.array([-1])),
    "int32 index": lambda: kernels.gather([rows()], [rows()], counts()),
    "short target": lambda: kernels.gather([rows(1)], [rows()], np.array([0, 0])),
    "unequal rows": lambda: kernels.gather([rows()], [rows(width=3)], np.array([0])),
    "run past the source": lambda: kernels.row_copier([rows(4)], [rows()])(0, 1, 2),
    "run past the target": lambda: kernels.row_copier([rows()], [rows(4)])(1, 0, 2),
    "too few keys": lambda: kernels.uniform(rows(dtype="float64"), np.array([1]), 0),
    "narrow flags": lambda: kernels.post(rows(), 1),
}


@pytest.mark.parametrize("case", OUT_OF_BOUNDS)
def test_arguments_out_of_bounds_are_refused(case):
    with pytest.raises((IndexError, ValueError, BufferError)):
        OUT_OF_BOUNDS[case]()


@pytest.mark.parametrize(("setting", "enabled"), [("0", "False"), ("1", "True")])
def test_the_environment_chooses(setting, enabled):
    command = [sys.executable, "-c", "import rlbuffers as rb; print(rb.native.ENABLED)"]
    output = subprocess.check_output(command, env={**os.environ, "RLBUFFERS_NATIVE": setting}, text=True)
    assert output.strip() == enabled


@both
def test_a_tally_sums_stores_and_advances(module):
    rewards, totals, stored = np.array([0.1, -2.0]), np.array([1.0, 0.0]), np.zeros(5, np.float32)
    keys = np.array([2**63 - 1, 4])
    tally = module.step_tally(rewards, totals, stored, keys, 3)
    tally(0)
    tally(3)
    assert totals.tolist() == [1.0 + 0.1 + 0.1, -4.0]
    assert stored.tolist() == [np.float32(0.1), -2, 0, np.float32(0.1), -2]
    assert keys.tolist() == [-(2**63) + 5, 10]
    rewards[:] = [np.inf, 1]
    assert tally(0) == -1
    rewards[:] = [np.inf, -1e39]
    assert tally(0) == 1


@both
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_that_is_not_finite_is_found_anywhere(module, dtype):
    assert module.all_finite(np.full((3, 7), np.finfo(dtype).max, dtype)) and module.all_finite(np.zeros(0, dtype))
    for place in range(21):
        values = np.zeros((3, 7), dtype)
        values.flat[place] = (np.nan, np.inf, -np.inf)[place % 3]
        assert not module.all_finite(values)


def test_a_tally_stays_within_its_arrays():
    rewards, stored, keys = np.zeros(2), np.zeros(5, np.float32), np.zeros(2, np.int64)
    for row in (-1, 4):
        with pytest.raises(IndexError):
            kernels.step_tally(rewards, np.zeros(2), stored, keys, 1)(row)
    with pytest.raises(ValueError, match="equally long"):
        kernels.step_tally(rewards, np.zeros(1), stored, keys, 1)


@pytest.mark.parametrize("size", [4095, 4096, 4097, 9001])
def test_long_rows_of_a_buffer_too_large_for_the_cache(size):
    values, length = np.full((2000, 9001), 9, np.uint8), np.zeros(2000, np.int32)
    write = kernels.array_writer(values, None, length, (0,), b"\x07")
    value = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    for row in range(1, 66):  # every alignment
        write(row, value)
    write(65, values[65, 1:size])  # a source that overlaps its target
    assert (values[1:65, :size] == value).all() and (values[1:65, size:] == 7).all()
    assert (values[65, : size - 1] == value[1:]).all()
    assert (values[0] == 9).all() and (values[66:] == 9).all()


def test_a_writer_tells_dtypes_of_one_size_apart():
    values, asked = np.zeros((1, 2), np.float32), []
    write = kernels.array_writer(values, lambda value: asked.append(value.dtype.str) or value.astype(np.float32))
    for number, dtype in enumerate(["f4", "f4", "i4", "f8", "f8", ">f4", "i8", "f4"]):
        write(0, np.array([number, 1], dtype))
        assert values.tolist() == [[number, 1]]
    assert asked == ["<i4", ">f4", "<i8"]


def test_member_addresses_change_with_any_member_and_agree_with_their_twin():
    class Holder:
        __slots__ = ("value",)

    holder, items, table, inner = Holder(), [1.5, "a"], {"key": 2.5}, {3.5}
    objects = [holder, items, table, inner, (items, None), 7, int, Holder, lambda: items, [[]] * 3000]
    seen, first = {kernels.member_addresses(objects)}, items[0]
    for change in (
        lambda: setattr(holder, "value", first),
        lambda: items.reverse(),
        lambda: table.update(other=table.pop("key")),
        lambda: inner.add(items.pop()),
    ):
        change()
        assert kernels.member_addresses(objects) == twins.member_addresses(objects)
        seen.add(kernels.member_addresses(objects))
    assert len(seen) == 5


@pytest.mark.parametrize("module", [kernels, twins])
def test_rows_go_to_a_growing_heap_and_come_back(module):
    rng, own, cursor = np.random.default_rng(0), [np.zeros(0, np.uint8)], np.array([0, 1 << 48])
    length, start = np.zeros(40, np.int32), np.zeros((40, 2), np.int64)

    def make_room(size):
        own[0] = np.concatenate([own[0], np.zeros(size, np.uint8)])

    def unequal(length, count):
        raise LookupError(length, count)

    def writer(template, column):
        callbacks = lambda value: np.asarray(value, template.dtype), make_room, unequal
        return module.heap_writer(template, length, start, column, own, cursor, callbacks)

    writers, rows = (writer(np.empty((0, 3), "f4"), 0), writer(np.empty(0, "u1"), 1)), []
    for row, count in enumerate(rng.integers(6, size=40)):
        rows.append((rng.integers(9, size=(3, count)).astype(rng.choice(["f4", "f8", "i2"])).T, list(range(count))))
        for write, value in zip(writers, rows[-1], strict=True):
            write(row, value)
    for column, packed in enumerate((np.empty((length.sum(), 3), "f4"), np.empty(length.sum(), "u1"))):
        module.move_spans(packed, [own[0][:0], own[0]], length[::-1].copy(), start[::-1].copy(), column, False)
        assert packed.tolist() == [entry for row in rows[::-1] for entry in np.array(row[column]).tolist()]
    with pytest.raises(LookupError):
        writers[1](0, range(9))
    with pytest.raises(ValueError, match="outside its heap"):
        module.move_spans(packed, [own[0], own[0][:8]], length, start, 1, False)
    with pytest.raises(ValueError, match="do not add up"):
        module.move_spans(packed[1:], [own[0], own[0]], length, start, 1, False)


@pytest.mark.parametrize("module", [kernels, twins])
def test_a_lone_segment_is_a_ring(module):
    ring, rows, back = np.zeros(10, np.uint8), np.arange(4, dtype=np.int16), np.empty(4, np.int16)
    length, start = np.array([3, 1], np.int32), np.array([[(1 << 50) * 10 + 7], [3]])
    module.move_spans(rows, [ring], length, start, 0, True)
    module.move_spans(back, [ring], length, start, 0, False)
    assert back.tolist() == [0, 1, 2, 3] and ring[[7, 9, 1, 3]].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("module", [kernels, twins])
def test_each_end_of_a_link_in_a_heap_has_its_own_count(module):
    segment, refused = np.array([0, 0, 1, 4, 4, 1], np.int32).view(np.uint8), []
    ones, start = np.ones(2, np.int32), np.array([[(3 << 48) + 8], [(3 << 48) + 16]])
    check = module.link_checker(start, ones, ones * 2, ones, refused.append, ones * 5, [segment])
    check(0, None), check(1, None)
    assert refused == [1]
