"""What holds for every format: options, limits, and files that are not what they seem."""

import pickle
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.datasets.inspection.files import summarise
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import counts, everything, five_rows, transitions, write_hdf5, write_npz


@pytest.fixture
def five(tmp_path):
    return write_hdf5(tmp_path / "five.h5", five_rows())


def test_it_takes_a_replays_options_and_leaves_room_on_request(five):
    replay = load_dataset(five, capacity=20, view=rb.Episodes(), selector=rb.Prioritized(), seed=0, shared=True)
    assert replay.capacity == 20 and everything(replay).mask.sum(0).tolist() == [3, 2]
    replay.add_episode(np.zeros((2, 1)), [0], [1.0])
    assert counts(replay) == (6, 3, 0)


def test_no_option_drops_rows_in_silence(five):
    with pytest.raises(rb.ConfigError, match=r"capacity is 6, but .* needs 7"):
        load_dataset(five, capacity=6)
    with pytest.raises(rb.ConfigError, match="samples_per_insert"):
        load_dataset(five, samples_per_insert=1)
    count = 400
    arrays = {name: np.zeros(count) for name in ("actions", "rewards", "terminals")}
    path = write_hdf5(five, arrays | {"observations": ["x" * 50] * count})
    with pytest.raises(rb.RLBuffersError, match="packed_bytes"):
        load_dataset(path, packed_bytes=2000)


def test_a_schema_overrides_the_files_but_changes_no_value(five):
    replay = load_dataset(five, schema={"reward": rb.Array((), "float32"), "observation": rb.Array(1, "uint8")})
    data = everything(replay)
    assert (data.reward.dtype, data.next_observation.dtype, data.action.dtype) == ("f4", "u1", "i4")
    with pytest.raises(rb.SchemaError, match=r"action: got 2, which bool cannot hold.*five\.h5"):
        load_dataset(five, schema={"action": rb.Array((), "bool")})
    with pytest.raises(rb.ConfigError, match="'observations'"):
        load_dataset(five, schema={"observations": rb.Array(1)})


@pytest.mark.parametrize("axis", [0, -1])
def test_stacked_frames_load_without_their_successors(tmp_path, any_block_size, axis):
    frames = np.array([[0, 0, 1], [0, 1, 2], [1, 2, 3], [7, 8, 9], [8, 9, 10]], "uint8")
    stacks = frames[:, :, None] if axis == 0 else frames[:, None, :]
    path = write_hdf5(tmp_path / "a", five_rows(observations=stacks, next_observations=None))
    data = everything(load_dataset(path, frame_stack=3, stack_axis=axis))
    np.testing.assert_equal(data.observation, stacks[[0, 1, 3, 4]])
    assert data.next_observation[-1].reshape(-1).tolist() == [9, 10, 10]


def test_a_table_file_holds_it_all_or_does_not_exist(five, tmp_path):
    (folder := tmp_path / "tables").mkdir()
    with pytest.raises(rb.SchemaError):
        load_dataset(five, path=folder / "table", schema={"action": rb.Array((), "bool")})
    assert list(folder.iterdir()) == []
    load_dataset(five, path=folder / "table").close()
    with pytest.raises(rb.RLBuffersError, match="exists"):
        load_dataset(five, path=folder / "table")
    with pytest.raises(rb.RLBuffersError, match="exists: it is the dataset itself"):
        load_dataset(five, path=five)
    assert [path.name for path in folder.iterdir()] == ["table"]
    assert transitions(rb.load(folder / "table")) == transitions(load_dataset(five))


def test_a_file_that_declares_too_much_is_refused_at_once(tmp_path):
    with h5py.File(tmp_path / "huge", "w") as file:
        for name in five_rows():
            file.create_dataset(name, (10**14,), "float32", chunks=(1000,))
    with pytest.raises(rb.MemoryLimitError, match=r"huge declares 100,000,000,000,000 steps.*path="):
        load_dataset(tmp_path / "huge")
    with pytest.raises(rb.MemoryLimitError, match="free"):
        load_dataset(tmp_path / "huge", path=tmp_path / "table")
    with pytest.raises(rb.FormatError, match="never written"):
        summarise(tmp_path / "huge")


def test_memory_stays_bounded(tmp_path):
    count = 8000
    observations = np.broadcast_to(np.arange(count, dtype="float32")[:, None], (count, 4096))  # 125 MiB
    flat = {name: np.zeros(count) for name in ("actions", "rewards", "terminals", "timeouts")}
    one = {f"episode_0/{name}": np.zeros(count - 1) for name in ("actions", "rewards", "terminations", "truncations")}
    for name, arrays in (
        ("a", flat | {"observations": observations}),
        ("b", one | {"episode_0/observations": observations}),
        ("npz", flat | {"observations": observations}),
    ):
        if name == "npz":
            path = write_npz(tmp_path / name, arrays, np.savez_compressed)
        else:
            path = write_hdf5(tmp_path / name, arrays, compression="lzf")
        tracemalloc.start()
        with load_dataset(path, path=tmp_path / f"{name}.table") as replay:
            assert summarise(path).lengths.count == 1
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert replay.get(replay.keys()[-1:]).next_observation[0, -1] == count - 1
        assert peak < 48 << 20


@pytest.mark.parametrize("kind", ["link", "soft link", "virtual", "virtual link", "storage"])
def test_nothing_is_read_from_another_file(tmp_path, kind):
    other, raw = write_hdf5(tmp_path / "other", five_rows()), tmp_path / "raw"
    raw.write_bytes(bytes(40))
    with h5py.File(write_hdf5(tmp_path / "a", five_rows(rewards=None)), "a") as file:
        file["outside"] = h5py.ExternalLink(other, "/")
        if kind.startswith("virtual"):
            layout, source = h5py.VirtualLayout((5,), "f8"), (other, "rewards")
            layout[:] = h5py.VirtualSource(*(source if kind == "virtual" else (".", "outside/rewards")), shape=(5,))
            file.create_virtual_dataset("rewards", layout)
        elif kind == "storage":
            file.create_dataset("rewards", (5,), "f8", external=[(str(raw), 0, 40)])
        else:
            file["rewards"] = (
                h5py.ExternalLink(other, "rewards") if kind == "link" else h5py.SoftLink("/outside/rewards")
            )
    with pytest.raises(rb.FormatError, match="another file"):
        load_dataset(tmp_path / "a")


def test_links_within_the_file_are_followed_unless_they_loop(tmp_path, five):
    with h5py.File(write_hdf5(tmp_path / "a", five_rows(rewards=None, r=five_rows()["rewards"])), "a") as file:
        file["rewards"] = h5py.SoftLink("/r")
        file["infos/loop"] = h5py.SoftLink("/infos")
    assert transitions(load_dataset(tmp_path / "a")) == transitions(load_dataset(five))
    with pytest.raises(rb.FormatError, match="without end"):
        load_dataset(tmp_path / "a", infos=True)


def test_a_file_cut_anywhere_or_with_a_damaged_chunk_is_refused(tmp_path):
    whole = write_hdf5(path := tmp_path / "cut.h5", five_rows(), compression="gzip").read_bytes()
    with h5py.File(path) as file:
        place = file["actions"].id.get_chunk_info(0).byte_offset + 4
    for size in range(0, len(whole), len(whole) // 25):
        path.write_bytes(whole[:size])
        with pytest.raises(rb.FormatError, match=r"cut\.h5"):
            load_dataset(path)
    path.write_bytes(whole[:place] + b"\xff\xff" + whole[place + 2 :])
    with pytest.raises(rb.FormatError, match=r"cut\.h5: actions is damaged"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (pickle.dumps([1]), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"a,b\n1,2\n", "no known format"),
        (b"PK\x03\x04 cut", "damaged or cut short"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data.hdf5").write_bytes(content)
    with pytest.raises(rb.FormatError, match=rf"data\.hdf5.*{message}"):
        load_dataset(tmp_path / "data.hdf5")


def test_a_missing_extra_is_named_and_neither_torch_nor_gymnasium_is_loaded(five):
    script = (
        "import sys; from rlbuffers.datasets.load import load_dataset; load_dataset(sys.argv[1]);"
        "assert not {'torch', 'gymnasium', 'rich'} & set(sys.modules);"
        "sys.modules['h5py'] = None; load_dataset(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, five], capture_output=True, text=True)
    assert result.stderr.strip().endswith("pip install 'rlbuffers[datasets]'") and "\x1b" not in result.stderr


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_the_bar_needs_a_terminal_and_can_be_switched_off(five, capsys, monkeypatch, terminal, wanted):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    load_dataset(five, progress=wanted)
    out, shown = capsys.readouterr()
    assert out == "" and ("Loading" in shown if terminal and wanted else shown == "")


@pytest.mark.filterwarnings("error")
def test_a_reward_that_is_not_finite_is_told_once_with_its_step(tmp_path, any_block_size):
    rewards = np.array([0, 0, np.nan, -np.inf, np.nan])  # without its successor, step 2 is lost and never drawn
    with pytest.warns(UserWarning, match="bad: The reward of step 3 is -inf") as told:
        load_dataset(write_hdf5(tmp_path / "bad", five_rows(rewards=rewards, next_observations=None)))
    assert [warning.filename for warning in told] == [__file__]
    sound = load_dataset(write_hdf5(tmp_path / "sound", five_rows()))
    with pytest.warns(RuntimeWarning, match="nan"):
        sound.add_episode(np.zeros((2, 1)), [0], [np.nan])


def test_asking_for_infos_that_a_file_lacks_is_told(five):
    with pytest.warns(UserWarning, match="no infos, so infos=True gives no env_info"):
        load_dataset(five, infos=True)
