"""The replay kernels give their twins' bytes, and stay in bounds whatever they are given."""

import contextlib

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from rlbuffers.native import twins
from rlbuffers.native.twins.chain import BACK, LAST_POSITION, NEXT, STREAM_PART
from rlbuffers.native.twins.tree import tree_size

kernels = pytest.importorskip("rlbuffers.native._kernels")
VIEWS = [rb.Transitions(), rb.Transitions(4, 0.9), rb.Windows(3, 2, 2, pad=True), rb.Windows(5), rb.Episodes()]
SELECTORS = [rb.Uniform(), rb.Uniform(False), rb.Stratified(), rb.Epochs(), rb.Prioritized(1, 1)]


def history(seed):
    """Everything that a seeded run of a `Replay` draws, and then its memory."""
    rng = np.random.default_rng(seed)
    sizes = {"frames": rb.Array((3, 2), "int16"), "list": rb.Ragged((2, 5), "int16", axes=(0, 1), pad=258)}
    parts = {"view": VIEWS[seed % 5], "selector": SELECTORS[seed // 5 % 5], "packed_bytes": 700 if seed % 2 else None}
    schema = {"observation": sizes, "action": rb.Array((int(rng.integers(1, 300)),), "uint8")}
    replay = rb.Replay(schema, int(rng.integers(30, 900)), frame_stack=3 if seed % 3 else None, seed=seed, **parts)
    stacks, seen = rng.integers(2, size=(7, 3, 1)).repeat(2, axis=2), []

    def observe(stacks):
        return {"frames": stacks, "list": [np.ones((s[0, 0] % 2 + 1, s[-1, 0] % 6), int) for s in stacks]}

    for _ in range(120):
        after = np.concatenate([stacks[:, 1:], rng.integers(99, size=(7, 1, 2))], axis=1)
        action, ends = rng.integers(256, size=(7, *schema["action"].shape)), rng.random((3, 7)) < 0.05
        replay.add(observe(stacks), action, rng.random(7), observe(after), *ends[:2], priorities=rng.random(7))
        stacks = np.where(ends.any(axis=0)[:, None, None], rng.integers(2, size=(7, 3, 1)), after)
        with contextlib.suppress(rb.NotEnoughData):
            seen += leaves(drawn := replay.sample(int(rng.integers(1, 25))))
            replay.update_priorities(drawn.keys - rng.integers(3), rng.random(len(drawn.keys)))
    return [*seen, replay._memory.block]


@pytest.mark.parametrize("seed", range(25))
def test_a_replay_is_the_same_on_the_twins(seed, monkeypatch):
    results = []
    for module in (kernels, twins):
        for name in twins.__all__:
            if hasattr(kernels, name):
                monkeypatch.setattr(rb.native, name, getattr(module, name))
        results.append(history(seed))
    assert len(results[0]) > 100
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def plain_history(seed, fast):
    """The keys and the memory of a `Replay` of fixed arrays, whose episodes end, jump and outlive their slots."""
    rng = np.random.default_rng(seed)
    schema = {"observation": {"x": rb.Array((3,), "int16"), "y": rb.Array()}, "action": rb.Array((), "int64")}
    parts = {"view": VIEWS[seed % 5], "selector": SELECTORS[seed // 5 % 5]}
    replay, B = rb.Replay(schema, int(rng.integers(40, 200)), seed=seed, **parts), 1 + seed % 3
    if not fast:
        replay._appender._kernel = None
    now, seen, chance = rng.integers(99, size=(3, B, 3)), [], 0.2 if seed % 4 == 3 else 0.02
    for _ in range(400):
        source = rng.choice(3, p=[0.8, 0.19, 0.01])
        after, (*ends, first, jumps) = rng.integers(99, size=(B, 3)), rng.random((4, B)) < chance
        observations = [{"x": x, "y": x[:, 0]} for x in (now[source] + jumps[:, None], after)]
        options = {"source": int(source), "first": first, "priorities": rng.random(B) if seed % 2 else None}
        seen.append(replay.add(observations[0], after[:, 0], rng.random(B), observations[1], *ends, **options))
        now[source] = after + 100 * np.any(ends, axis=0)[:, None]
    return [*seen, replay._memory.block]


@pytest.mark.parametrize("seed", range(25))
def test_the_step_appender_writes_the_bytes_that_the_general_path_does(seed, monkeypatch):
    expected = plain_history(seed, fast=False)
    for module in (kernels, twins):
        for name in ("step_appender", "step_chain", "mass_tree"):
            monkeypatch.setattr(rb.native, name, getattr(module, name))
        for ours, theirs in zip(plain_history(seed, fast=True), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])
def test_only_an_array_that_fits_as_it_is_escapes_conversion(module):
    convert = module.column_converter(np.ndarray, np.dtype("f4"), (2,), lambda *given: given)
    rows = np.zeros((3, 2), "f4")
    for fits in (rows, rows[:1], rows[:0], np.frombuffer(bytes(16), "f4").reshape(2, 2)):
        (column,) = convert(fits, len(fits))
        assert column is fits
    dtypes = [rows.astype(dtype) for dtype in ("f8", "i4", ">f4", object, "M8[s]")]
    shapes = [np.zeros(shape, "f4") for shape in ((), 3, 6, (2, 2), (3, 1), (3, 2, 1))]
    for other in (*dtypes, *shapes, rows[::-1], np.asfortranarray(rows), np.ma.array(rows), rows.tolist(), None):
        batch, count = convert(other, 3)
        assert batch is other and count == 3


@pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])
@pytest.mark.parametrize("width", [0, 2, 3, 7, 500])
def test_records_of_every_size_return_from_every_tiling(module, width):
    rng, sizes = np.random.default_rng(width), np.arange(270)
    spans = np.stack([sizes.cumsum() - sizes, sizes], axis=1)
    records, keys = np.zeros((450, sizes.sum()), np.uint8), rng.permutation(450) + 1000
    mover = module.record_mover(records, np.full(sizes.sum(), 9, np.uint8), spans, np.array([width]))
    columns = [rng.integers(256, size=(450, size), dtype=np.uint8) for size in sizes]
    mover.scatter(keys, columns, 0)
    mover.gather(np.append(keys[::-1], -1), back := [np.zeros((451, size), np.uint8) for size in sizes])
    assert all((got[-2::-1] == put).all() and (got[-1] == 9).all() for got, put in zip(back, columns, strict=True))


@pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])
@pytest.mark.parametrize("shape", [(1, 70), (9, 1), (5, 16), (4, 37)])
@pytest.mark.parametrize("last_span", [(0, 8), (8, 8)])
def test_each_step_comes_with_the_record_before_it(module, shape, last_span):
    """The record of the key k is k and -k. With the first span repeated last, C copies it from its own output."""
    rng, records = np.random.default_rng(0), np.arange(100)[:, None] * [1, -1]
    spans = np.array([(0, 8), (8, 8), last_span])
    mover = module.record_mover(records.view(np.uint8), np.array([-1, 1]).view(np.uint8), spans, np.array([0]))
    for masked in (0, 0.03, 0.5):
        steps, origins = (
            np.where(rng.random(shape) < masked, -1, rng.integers(100, size=shape)),
            rng.integers(-1, 9, shape[1]),
        )
        mover.gather_steps(steps, origins, columns := [np.zeros(shape, np.int64) for _ in spans], 1)
        for (t, i), key in np.ndenumerate(steps):
            before = -1 if key < 0 else steps[t - 1, i] if t and steps[t - 1, i] >= 0 else origins[i]
            assert [column[t, i] for column in columns] == [before, -key, -key if last_span[0] else key]


@pytest.mark.parametrize("unsteady", [0, 0.05, 1])
@pytest.mark.parametrize("length", [2, 3, 20, 41])
def test_a_wrong_guess_at_the_next_link_is_never_followed(unsteady, length):
    """Four streams write in turn around the ring's end, but now and then one goes out of turn or ends."""
    rng, links, tips = np.random.default_rng(length), np.zeros((300, 4), np.int32), {}
    for key in range(200, 500):
        stream = rng.integers(4) if rng.random() < unsteady else key % 4
        if stream in tips and rng.random() >= unsteady / 20:
            links[tips[stream] % 300, NEXT] = links[key % 300, BACK] = key - tips[stream]
        tips[stream] = key
    keys, outs = np.arange(195, 505), np.empty((2, length, 310), np.int64)
    for module, out in zip((kernels, twins), outs, strict=True):
        module.step_chain(links, 1, 0, 1, 1, 0).follow(200, 500, out, keys, 0)
    assert (outs[0] == outs[1]).all() and (outs[0, length // 2] > 0).any()


@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 64, 65, 513, 5000])
def test_trees_agree_and_never_draw_a_row_without_mass(capacity):
    rng, results = np.random.default_rng(capacity), []
    keys, masses = rng.integers(-3, 2 * capacity + 3, (9, 700)), 10 ** rng.uniform(-150, 150, (9, 700))
    for module in (kernels, twins):
        tree = module.mass_tree(nodes := np.zeros(tree_size(capacity)), capacity)
        counts = [tree.set(keys[i], masses[i], 2, capacity + 2, i % 3 - 1) for i in range(9)]
        before = nodes.copy()
        tree.rebuild()
        assert (nodes == before).all()
        tree.draw(drawn := np.empty(600, np.int64), np.empty(600, np.float32), chances := np.empty(600), 5, 2, 0.4)
        assert (nodes[drawn % capacity] > 0).all()
        results.append((counts, nodes.tolist(), drawn.tolist(), chances.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("module", [kernels, twins], ids=["c", "twin"])
def test_an_endless_episode_keeps_its_stride(module):
    links, keys, no = np.zeros((20, 4), np.int32), np.arange(1, 11), np.zeros(10, bool)
    state = np.array([0]), np.array([LAST_POSITION - 2])
    module.step_chain(links, 1, 0, 1, 3, 0).link(0, 11, keys, (keys == 1).astype(np.int32), no, no, no.copy(), *state)
    positions = np.append(links[1:11, 2], state[1] & ~STREAM_PART)
    assert (positions - LAST_POSITION).tolist() == [-2, -1, 0] * 3 + [-2, -1]


EXTREMES = [0, 1, -1, 2, 3, 7, 8, 64, 2**31 - 1, -(2**31), 2**62 - 1, 2**62, 2**63 - 1, -(2**63)]


class Fuzzer:
    """Arguments that are nearly right, with arrays that lie between guard bytes."""

    def __init__(self, seed):
        self.rng, self.blocks = np.random.default_rng(seed), []

    def number(self, usual):
        return usual if self.rng.random() < 0.9 else EXTREMES[self.rng.integers(len(EXTREMES))]

    def array(self, dtype, *shape, most=9):
        rng = self.rng
        if rng.random() < 0.04:
            dtype = rng.choice(["u1", "i4", "i8", "f2", "f4", "f8", "?", "c8"])
        if rng.random() < 0.06:
            shape = rng.integers(5, size=rng.integers(4))
        values = rng.integers(-1, most, shape)
        values = np.where(rng.random(shape) < rng.choice([0, 0, 0.2]), rng.choice(EXTREMES, shape), values)
        with np.errstate(all="ignore"):
            values = values.astype(dtype)
        if rng.random() < 0.5:  # alone in its allocation, where AddressSanitizer sees reads too
            return values if rng.random() < 0.98 else values.astype(object)
        self.blocks.append(block := np.full(values.nbytes + 128, 0xA5, np.uint8))
        array = block[64:-64].view(dtype).reshape(shape)
        array[...] = values
        return array

    def calls(self):
        a, number, n = self.array, self.number, int(self.rng.integers(6))

        def keys(*shape):
            return a("i8", *shape or (n,), most=14)

        def span():
            return number(3), number(12)

        def mover():
            spans = np.array([[number(0), number(4)], [number(4), number(20)]])
            return kernels.record_mover(
                a("u1", 140, 24), a("u1", 24), spans if n else a("i8", 2, 2), a("i8", 1, most=4)
            )

        def tree():
            nodes = a("f8", tree_size(70))
            nodes.flat[: n % 2 * 200 : 7] = np.nan if nodes.dtype.kind == "f" else 0
            return kernels.mass_tree(nodes, number(70))

        def chain():
            links, trees = a("i4", 9, 4, most=5 if n % 2 else 128), [(None, None), (tree(), tree()), (None, keys())]
            links.flat[2::8] *= -1 if links.dtype.kind == "i" else 1
            return kernels.step_chain(
                links, *map(number, (2, 1, 3, 2, n % 3)), *trees[n % 5 % 3], *self.rng.integers(2, size=2)
            )

        def extents_then_offset():
            (indexed := chain()).extents(*span(), keys(), keys(), keys())
            indexed.extents(*span(), keys(), keys(), keys())
            indexed.offset(*span(), keys(), keys(), keys() - 5)

        def appender():
            flag_spans = np.array([[0, 1], [1, 1], [2, 1]])
            steps = kernels.record_mover(a("u1", 140, 3), a("u1", 3), flag_spans, a("i8", 1, most=4))
            entries, header = abs(a("i8", 14, 6, most=9)), a("i8", 12)
            header.flat[:2] = span() if header.dtype == np.int64 else 0
            entries.flat[2::6], entries.flat[2::18] = 11, -11 if entries.dtype.kind == "i" else 0
            blind = kernels.record_mover(a("u1", 140, 3), a("u1", 3), np.zeros((0, 2), int), a("i8", 1, most=4))
            return kernels.step_appender(chain() if n else tree(), blind, steps, entries, header, number(9), 1.0)

        def append():
            steps, masses = [a("?", n), a("?", n), np.zeros(n, bool)], a("f8", n) if n % 2 else None
            appender().append(keys(), abs(keys()), number(-1), [], columns() if n == 4 else [], steps, masses)

        def columns():
            return [a("f4", n), a("i4", n, 5)]

        flags = [a("?", 2, n) for _ in range(3)]
        return [
            lambda: kernels.integers(keys(), 1, number(2), number(9), n % 2),
            lambda: kernels.uniform(a("f8", n, 2), keys(), 3),
            lambda: mover().gather(keys() * 13, [a("f4", n), a("i4", n, 5)]),
            lambda: mover().scatter(keys(), [a("f4", n), a("i4", n, 5)], number(2)),
            lambda: mover().gather_steps(keys(3, n) * 13, keys(), [a("f4", 3, n), a("i4", 3, n, 5)], number(n % 3)),
            lambda: mover().compare(a("?", n), keys(), [a("f4", n), a("i4", n, 5)], number(2)),
            lambda: kernels.mark_unequal(a("?", n), a("f4", n, 2), a("f4", n, 2)),
            lambda: kernels.move_runs(a("u1", 11), keys(), a("u1", n, 2, 8), abs(a("i8", n, 2))),
            lambda: kernels.move_runs(a("u1", 11), keys(), a("u1", n, 2, 8), abs(a("i8", n, 2)), b"abc"[: n % 4]),
            lambda: kernels.to_masses(a("f8", n), a("f4", n), 0.5, 0, 9),
            lambda: tree().set(keys(), a("f8", n), *span(), n - 2),
            lambda: tree().find(keys(), keys(), number(3)),
            lambda: tree().draw(keys(), a("f4", n), a("f8", n), 1, number(3), 0.5),
            lambda: chain().place(*span(), keys(2, n), a("i4", 2, n), flags[0], keys()),
            lambda: chain().link(*span(), keys(2, n) + 3, a("i4", 2, n, most=2), *flags, abs(keys()), abs(keys())),
            lambda: chain().settle(*span(), keys()),
            lambda: chain().evict(*span(), number(7)),
            lambda: chain().sift(*span(), keys(), keys(), number(8)),
            lambda: chain().draw(*span(), keys(), 1),
            lambda: chain().follow(*span(), keys(4, n), keys(), number(1)),
            lambda: chain().lengths(*span(), keys(), keys()),
            extents_then_offset,
            lambda: chain().frames(*span(), keys(n, 2), keys(), n % 2),
            lambda: chain().single_steps(*span(), keys(), a("f4", n), keys(), 0.5),
            lambda: chain().returns(keys(), a("f4", n), a("f4", n, 2), keys(3, n), a("f4", 3, n, 2), 0.5),
            append,
            lambda: kernels.column_converter(np.ndarray, np.dtype("f4"), (number(2),), max)(a("f4", n, 2), number(n)),
            lambda: kernels.gather([a("f4", n, 2)], [a("f4", 14, 2)], abs(keys())),
            lambda: kernels.row_copier([a("f4", 6, 2)], [a("f4", 9, 2)])(number(1), number(2), number(3)),
            lambda: kernels.array_writer(a("f4", 3, 4), np.asarray, a("i4", 3), (number(0),), bytes(4))(
                number(1), a("f4", n)
            ),
            lambda: kernels.link_checker(a("i4", 3, 9, 2), a("i4", 3), a("i4", 3), a("i4", 3), id)(number(1), None),
            lambda: kernels.link_checker(
                a("i8", 3, 1), a("i4", 3), a("i4", 3), a("i4", 3), id, a("i4", 3), [a("u1", 40)]
            )(number(1), None),
            lambda: kernels.heap_writer(
                a("f4", 0, 2), a("i4", 3), a("i8", 3, 2), number(0), [a("u1", 64)], a("i8", 2), (np.asarray, id, max)
            )(number(1), a("f4", n, 2)),
            lambda: kernels.move_spans(
                a("i4", n, 2), [a("u1", 50)] * (n % 3), a("i4", n, most=3), a("i8", n, 2), number(1), n % 2
            ),
            lambda: kernels.all_finite(a("f4" if n % 2 else "f8", n, 2)),
            lambda: kernels.step_tally(a("f8", n), a("f8", n), a("f4", 9), keys(), number(1))(number(2)),
            lambda: kernels.episode_finisher(
                (a("?", 3, 6), a("?", 3, 6), a("?", 4, 6)),
                number(1),
                (a("f8", n), keys(), []),
                (kernels.row_copier([a("f4", 24)], [a("f4", 24)]), None, None),
                (a("?", n) if n % 2 else None, keys(), number(1)),
            )(number(2)),
            lambda: kernels.post(a("i4", n, twins.FLAG_WIDTH), number(1)),
            lambda: kernels.wait(a("i4", n, twins.FLAG_WIDTH), number(1), 0, 0, 0),
        ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_argument_takes_a_kernel_out_of_bounds(seed):
    fuzzer, accepted = Fuzzer(seed), set()
    for _ in range(150):
        for number, call in enumerate(calls := fuzzer.calls()):
            with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError, BufferError, AttributeError):
                call()
                accepted.add(number)
        assert all((block[:64] == 0xA5).all() and (block[-64:] == 0xA5).all() for block in fuzzer.blocks)
        fuzzer.blocks.clear()
    assert accepted == set(range(len(calls)))
