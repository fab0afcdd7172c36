import collections
import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance

import rlbuffers as rb
from rlbuffers.core.tree import leaves, named_leaves
from rlbuffers.replay.sequences import SequenceReplayBuffer


def counting(start, length):
    return [{"x": start + t} for t in range(length)]


def holding(*sequences, **options):
    buffer = SequenceReplayBuffer(**{"seed": 0, **options})
    for seq in sequences:
        buffer.add(seq)
    return buffer


def column(*sequences):
    """What `all()` gives for one key with these values."""
    return holding(*([{"x": value} for value in seq] for seq in sequences)).all()["x"]


def contents(batch):
    return {path: (leaf.dtype, leaf.shape, leaf.tolist()) for path, leaf in named_leaves(batch)}


def test_unequal_lengths_are_padded_and_the_oldest_is_overwritten():
    buffer = holding(counting(1, 5), counting(10, 2), counting(20, 3), size=2, mask_key="real")
    batch = buffer.all()
    assert len(buffer) == 2 and list(batch) == ["x", "real"]
    assert batch["x"].tolist() == [[10, 11, 0], [20, 21, 22]]
    assert batch["real"].dtype == torch.bool and batch["real"].tolist() == [[True, True, False], [True] * 3]


def test_the_mask_is_there_when_nothing_is_padded():
    assert holding(counting(1, 2)).sample(3)["mask"].tolist() == [[True, True]] * 3


def test_a_window_longer_than_every_sequence_is_padded_to_its_length():
    batch = holding(counting(1, 2)).sample(1, seq_len=9)
    assert batch["x"].tolist() == [[1, 2] + [0] * 7] and batch["mask"].tolist() == [[True] * 2 + [False] * 7]


def test_sequences_are_distinct_when_there_are_enough():
    buffer = holding(*(counting(i, 1) for i in range(6)))
    for _ in range(20):
        assert sorted(buffer.sample(6)["x"][:, 0].tolist()) == list(range(6))
    assert set(buffer.sample(200)["x"][:, 0].tolist()) == set(range(6))


@pytest.mark.parametrize("num_seq", [1, 2, 50])
def test_every_sequence_and_every_window_of_it_is_equally_likely(num_seq):
    buffer = holding(counting(0, 6), counting(10, 3), counting(20, 2))
    starts = [x for _ in range(3000 // num_seq) for x in buffer.sample(num_seq, 3)["x"][:, 0].tolist()]
    shares = {start: count / len(starts) for start, count in collections.Counter(starts).items()}
    assert shares == pytest.approx({**dict.fromkeys(range(4), 1 / 12), 10: 1 / 3, 20: 1 / 3}, abs=0.03)


def test_a_seed_repeats_the_draws_and_copies_carry_on():
    first, second, other = (holding(*(counting(100 * i, 30) for i in range(9)), seed=seed) for seed in (1, 1, 2))
    expected = contents(first.sample(4, 3))
    assert contents(second.sample(4, 3)) == expected != contents(other.sample(4, 3))
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    expected = contents(first.sample(4, 3))
    assert [contents(buffer.sample(4, 3)) for buffer in copies] == [expected] * 2


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (0, 0.5, torch.float32),
        (True, 3, torch.int64),
        (True, False, torch.bool),
        (0, np.float32(0.5), torch.float32),
        (0.3, np.float64(0.1), torch.float64),
        (0.25, np.float32(0.1), torch.float32),
        (1.7e9 + 0.5, 0.1, torch.float64),
        (-np.inf, -1e9, torch.float32),
        (np.uint8(200), np.int8(-1), torch.int16),
        (np.uint8(200), 300, torch.int64),
        (np.float16(0.5), 4097, torch.float32),
        (2**24 + 1, 0.5, torch.float64),
        (1e300, 0.5, torch.float64),
        (np.uint64(2**63 - 1), -1, torch.int64),
        (2**63 + 1, 1, torch.uint64),
        (1, 2j, torch.complex128),
        (torch.tensor(1), torch.tensor(0.5, dtype=torch.bfloat16), torch.float32),
    ],
)
def test_a_dtype_widens_and_no_value_changes(a, b, dtype, apart):
    for pair in [(a, b), (b, a)]:
        got = column(*([[value] for value in pair] if apart else [pair]))
        assert got.dtype == dtype
        assert got.flatten().tolist() == [value.item() if hasattr(value, "item") else value for value in pair]


def test_lists_of_python_numbers_become_arrays():
    assert contents(column([[0, 1], [0.5, 2]])) == {"": (torch.float32, (1, 2, 2), [[[0, 1], [0.5, 2]]])}
    assert column([[2**24 + 1, 0.5]]).tolist() == [[[2**24 + 1, 0.5]]]


def test_nests_keep_their_form_whatever_the_order_of_keys():
    one = {"obs": {"a": 1, "b": (np.ones(2), 2), "none": None}, 7: 3, "info": {}}
    other = {"info": {}, 7: 6, "obs": {"none": None, "b": (np.zeros(2), 5), "a": 4}}
    batch = holding([one, other], [other]).all()
    assert batch["obs"]["a"].tolist() == [[1, 4], [4, 0]] and batch[7].tolist() == [[3, 6], [6, 0]]
    assert batch["obs"]["b"][0].shape == (2, 2, 2) and batch["obs"]["b"][1].tolist() == [[2, 5], [5, 0]]
    assert batch["obs"]["none"] is None and batch["info"] == {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_what_comes_in_and_goes_out_is_copied(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    array, weight = np.arange(3, dtype=">i4")[::-1], torch.ones(2, device=device, requires_grad=True)
    seq = [{"array": array, "tensor": weight, "product": weight * 2}]
    buffer = holding(seq)
    array[:], weight.data[:] = 9, 9
    seq[0].clear()
    for batch in (buffer.all(), buffer.sample(1), buffer.sample(1, 1), buffer.all()):
        assert [batch[key][0, 0].tolist() for key in batch] == [[2, 1, 0], [1, 1], [2, 2], True]
        assert not any(leaf.requires_grad or leaf.is_cuda for leaf in leaves(batch))
        for leaf in leaves(batch):
            leaf.zero_()


def test_a_shape_that_varies_gives_a_padded():
    got = column([np.ones((2, 3), "int8"), []], [np.full((1, 3), 2, "int8")])
    assert isinstance(got, rb.Padded) and got.axes == (0,) and got.values.dtype == torch.int8
    assert got.length.tolist() == [[2, 0], [1, 0]] and got.values.shape == (2, 2, 2, 3)
    assert got.values[..., 0].tolist() == [[[1, 1], [0, 0]], [[2, 0], [0, 0]]]


def test_a_first_sequence_of_empty_lists_settles_neither_rank_nor_dtype():
    got = column([[], []], [[[1, 2]]], [[]])
    assert got.values.dtype == torch.int64 and got.values[1, 0].tolist() == [[1, 2]]
    assert got.length.tolist() == [[0, 0], [1, 0], [0, 0]]


def test_graphs_and_rows_of_a_buffer():
    graphs = [GraphInstance(np.ones((n, 2)), np.ones(n - 1), np.zeros((n - 1, 2), "int32")) for n in (3, 1)]
    assert column(graphs)["edge_links"].length.tolist() == [[2, 0]]
    rows = rb.allocate({"x": rb.Ragged((4,), "int64", pad=-1)}, 2)
    rows[:] = [{"x": [5]}, {"x": [6, 7]}]
    assert holding([rows[0], rows[1]]).all()["x"].values.tolist() == [[[5, 0], [6, 7]]]


def random_step(rng, varied):
    def size():
        return int(rng.integers(4)) if varied else 2

    number = int(rng.integers(1, 99))
    return {
        "number": number + 0.5 if varied and rng.random() < 0.05 else number,
        "image": rng.integers(1, 256, (2, 3), np.uint8),
        "nest": {"columns": rng.integers(1, 9, (2, size())), "both": rng.random((size(), 2, size())) + 1},
    }


def assert_row(batch, row, steps):
    """That a row holds `steps`, and nothing after them."""
    assert batch["mask"][row].tolist() == [t < len(steps) for t in range(batch["mask"].shape[1])]
    for path, node in named_leaves(batch, stop=rb.Padded):
        if path != "mask":
            expected = [dict(named_leaves(step))[path] for step in steps]
            for got, value in zip(rb.unpad(node[row]), expected, strict=False):
                np.testing.assert_array_equal(got, np.asarray(value, got.dtype), strict=True)
            assert leaves(node)[0][row].count_nonzero() == sum(map(np.size, expected))
            assert not any(leaf[row, len(steps) :].any() for leaf in leaves(node))


@pytest.mark.parametrize("size", [None, 1, 2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_against_a_list_of_lists(size, seed):
    rng, buffer, model = np.random.default_rng(seed), SequenceReplayBuffer(size, seed), collections.deque(maxlen=size)
    for turn in range(30):
        length = int(rng.choice([1, 2, 3, 4, 5, 17]))
        model.append([{"id": 100 * turn + t + 1, **random_step(rng, turn > 4 * seed)} for t in range(length)])
        buffer.add(model[-1])
        assert len(buffer) == len(model)
        if size or turn % 10 == 9:
            everything = buffer.all()
            assert everything["mask"].shape == (len(model), max(map(len, model)))
            for row, steps in enumerate(model):
                assert_row(everything, row, steps)
        seq_len = int(rng.integers(6))
        batch = buffer.sample(2, seq_len)
        for row, first in enumerate(batch["id"][:, 0].tolist()):
            which, start = divmod(first - 1, 100)
            steps = model[which - turn - 1]
            assert start <= (max(len(steps) - seq_len, 0) if seq_len else 0)
            assert_row(batch, row, steps[start : start + (seq_len or len(steps))])


GOOD = {"a": 1, "b": {"c": np.ones(2)}, "z": 2**60 + 1}
WIDER = {**GOOD, "a": 0.5, "b": {"c": np.ones(3)}}  # would widen two keys before the last one is refused


@pytest.mark.parametrize(
    ("seq", "message"),
    [
        ([], "seq: has no steps"),
        (None, "Give a list with one dict"),
        (GOOD, "Give a list with one dict"),
        (iter([GOOD]), "Give a list with one dict"),
        ([GOOD, 3], "step 1 is the int 3"),
        ([{}], "step 0 is"),
        ([GOOD, {**GOOD, "mask": True}], "mask: is a key of step 1.*another mask_key"),
        ([GOOD, {**GOOD, "b": {}}], "b.c: is in step 0, but not in step 1"),
        ([GOOD, {**GOOD, "more": 1}], "more: is in step 1, but not in step 0"),
        ([{**GOOD, "more": 1}], "more: is in this sequence, but not in the earlier ones"),
        ([{"a": 1, "b": GOOD["b"]}], "z: is in the earlier ones, but not in this sequence"),
        ([GOOD, {**GOOD, "a": None}], "a: holds None in step 1, but numbers in step 0"),
        ([{**WIDER, "z": (1, 2)}], "z: holds a tuple of 2 in this sequence, but numbers"),
        ([{**GOOD, "b": 1}], "b: holds numbers in this sequence, but a dict"),
        ([GOOD, {**GOOD, "a": "left"}], "a: in step 1, got the str 'left'"),
        ([{**GOOD, "a": [[1], [2, 3]]}], "a: in step 0, got the list"),
        ([{**GOOD, "a": 2**70}], "a: in step 0, got the int"),
        ([{**GOOD, "a": np.ma.masked_equal([1, 2], 1)}], "a: in step 0"),
        ([GOOD, {**GOOD, "a": [1]}], r"a: got the shape \(1,\) in step 1, but \(\) in step 0"),
        ([{**WIDER, "z": [1]}], r"z: got the shape \(1,\), but earlier steps had \(\)"),
        ([{**WIDER, "z": 0.5}], "z: got float64 and int64 values, which no dtype"),
    ],
)
def test_a_refused_sequence_changes_nothing(seq, message):
    buffer = holding([GOOD], [GOOD, GOOD], size=2)
    before = contents(buffer.all())
    with pytest.raises(rb.SchemaError, match=message):
        buffer.add(seq)
    assert contents(buffer.all()) == before
    buffer.add([GOOD])
    assert buffer.all()["a"].tolist() == [[1, 1], [1, 0]]


def test_a_refused_first_sequence_settles_no_keys():
    buffer = SequenceReplayBuffer()
    with pytest.raises(rb.SchemaError):
        buffer.add([{"a": 1, "b": "text"}])
    assert len(buffer) == 0 and contents(buffer.all()) == {"mask": (torch.bool, (0, 0), [])}
    with pytest.raises(rb.NotEnoughData, match="holds no sequence"):
        buffer.sample(1)
    buffer.add(counting(1, 1))
    assert list(buffer.all()) == ["x", "mask"]


def test_a_sequence_that_memory_cannot_hold_changes_nothing(monkeypatch):
    buffer = holding([{"a": 1, "b": np.ones(2**20, "uint8")}], size=1)
    monkeypatch.setattr("rlbuffers.buffers.allocate.available_memory", lambda: 2**20)
    with pytest.raises(rb.MemoryLimitError):
        buffer.add([{"a": 2, "b": np.zeros(2**20, "uint8")}] * 20)
    assert buffer.all()["a"].tolist() == [[1]] and buffer.all()["b"].all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: SequenceReplayBuffer(0),
        lambda: SequenceReplayBuffer(2.5),
        lambda: SequenceReplayBuffer(seed=-1),
        lambda: SequenceReplayBuffer(mask_key=None),
        lambda: holding(counting(0, 1)).sample(0),
        lambda: holding(counting(0, 1)).sample(1, -1),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(rb.ConfigError, match="must be"):
        call()


def test_a_thread_may_add_while_another_samples():
    def episode(serial):
        return [{"a": serial, "b": np.full(500, serial)}] * (1 + serial % 7)

    buffer = holding(episode(1), size=3)
    writer = threading.Thread(target=lambda: [buffer.add(episode(serial)) for serial in range(2, 1500)])
    writer.start()
    while writer.is_alive():
        batch = buffer.sample(3)
        assert (batch["b"] == batch["a"][..., None]).all()
        assert (batch["mask"].sum(1) == 1 + batch["a"][:, 0] % 7).all()


def test_adding_needs_no_torch():
    script = (
        "import sys; from rlbuffers.replay.sequences import SequenceReplayBuffer as B;"
        "B().add([{'x': 1}]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
