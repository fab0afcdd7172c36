"""`rlbuffers inspect`."""

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.datasets import reader
from rlbuffers.datasets.inspection.files import summarise
from rlbuffers.datasets.load import load_dataset
from tests.cli.commands import row, run
from tests.datasets.files import DATA, Tripwire, five_rows, real, write_hdf5, write_npz


def facts(output, *names):
    return [" ".join(row(output, name)) for name in names]


@pytest.mark.parametrize("block", [1, 2, 1000])
@pytest.mark.parametrize(("write", "format"), [(write_hdf5, "D4RL HDF5"), (write_npz, "D4RL .npz")])
def test_a_file_is_described_with_its_unknown_successors(command, tmp_path, monkeypatch, block, write, format):
    monkeypatch.setattr(reader, "BLOCK_ROWS", block)
    path = write(tmp_path / "five", five_rows(next_observations=None) | {"infos/qpos": np.zeros((5, 3))})
    status, out, errors = command("inspect", path)
    assert (status, errors) == (0, "") and out.startswith(f"{path}: {format}\n")
    assert facts(out, "steps", "episodes", "ends", "length", "return", "reward", "env_info.qpos") == [
        "5",
        "2",
        "1 terminated, 1 truncated",
        "min 2, mean 2.5, max 3",
        "min 0.60, mean 0.75, max 0.90, total 1.50",
        "float64 []",
        "float64 [3]",
    ]
    assert row(out, "no")[:2] == ["successor", "1"] and "lost" not in out.partition("\n")[2]


def test_the_help_names_the_robot_formats(command):
    _, out, _ = command("inspect", "-h")
    assert all(name in " ".join(out.split()) for name in ("LeRobot", "robomimic", "Isaac Lab", "Diffusion Policy"))


@pytest.mark.parametrize("block", [1, 4, 1000])
@pytest.mark.parametrize("kept_in", ["folder", "file"])
def test_a_replay_that_wrapped_is_described_by_what_it_holds(command, tmp_path, monkeypatch, block, kept_in):
    monkeypatch.setattr(reader, "BLOCK_ROWS", block)
    schema, path = {"observation": rb.Array(), "action": rb.Array()}, tmp_path / "kept"
    with rb.Replay(schema, 14, view=rb.Transitions(n_step=3), path=path if kept_in == "file" else None) as replay:
        replay.add_episode(np.zeros(7), np.zeros(6), np.full(6, 100.0))
        for t in range(4):  # two streams at once; the first ends, and the second stays open
            replay.add([t, t], [0, 0], [1, 10], [t + 1, t + 1], [t == 3, False], [False, False])
        replay.note_lost(1)
        stats = replay.stats()
        if kept_in == "folder":
            replay.save(path)
    status, out, _ = command("inspect", path)
    assert (status, stats["rows"], stats["episodes"]) == (0, 11, 3)
    assert facts(out, "steps", "episodes", "ends", "length", "return", "capacity") == [
        "11",
        "3",
        "1 terminated, 1 truncated, 1 open",
        "min 2, mean 3.3, max 4",
        "min 4.00, mean 81.33, max 200.00, total 244.00",
        "14",
    ]


def test_a_likely_time_limit_and_pickled_infos_are_noted(command, tmp_path):
    arrays = {name: np.arange(6) for name in ("observations", "actions", "rewards")}
    arrays |= {"terminals": [0, 0, 1, 0, 0, 1], "infos": np.array([Tripwire()] * 6)}
    status, out, errors = command("inspect", write_npz(tmp_path / "a", arrays))
    assert (status, errors) == (0, "") and "at one length, 3 steps" in out and "cannot load its infos" in out


def test_a_folder_with_a_save_and_a_path_file_says_so(command, tmp_path):
    with rb.Table({"x": rb.Array()}, 8, path=tmp_path) as table:
        table.save(tmp_path)
    assert f"inspect {tmp_path / 'table.rlbuffers'}" in command("inspect", tmp_path)[1]


def test_a_table_is_described_but_is_no_dataset(command, tmp_path):
    table = rb.Table({"x": rb.Ragged((3,))}, 8)
    table.extend([{"x": [1.0]}, {"x": []}])
    table.save(tmp_path / "table")
    assert facts(command("inspect", tmp_path / "table")[1], "rows", "capacity") == ["2", "8"]
    with pytest.raises(rb.FormatError, match=r"rb\.load"):
        load_dataset(tmp_path / "table")


def test_text_from_a_file_stays_text(tmp_path):
    name = "[bold]\x1b]0;title\x07\x9b2J\n\u202eé"
    arrays = five_rows(observations=None, next_observations=None) | {f"observations/{name}": np.zeros(5)}
    shown = run("inspect", write_hdf5(tmp_path / "[red]\x1b[2J", arrays), PYTHONIOENCODING="utf-8")
    assert (
        r"observation.[bold]\x1b]0;title\x07\x9b2J\n\u202eé  float64" in shown.stdout and r"[red]\x1b" in shown.stdout
    )
    refused = run("inspect", write_hdf5(tmp_path / "bad", arrays | {"actions": np.zeros(4)}), PYTHONIOENCODING="ascii")
    assert refused.returncode == 1 and r"[bold]\x1b]0;title" in refused.stderr
    assert (shown.stdout + refused.stderr).replace("\n", "").isprintable() and refused.stderr.count("\n") == 1


@real
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("minari/D4RL/door/human-v2", ["6,729", "25", "0 terminated, 25 truncated", "20,070.33"]),
        ("agilerl/cartpole_v1.1.0.h5", ["99,866", "1,582", "1,448 terminated, 134 truncated", "99,866.00"]),
        ("imitation/cartpole_expert.npz", ["26,964", "57", "57 terminated, 0 truncated", "26,964.00"]),
    ],
)
def test_the_real_datasets(command, name, expected):
    out = command("inspect", DATA / name)[1]
    assert [*facts(out, "steps", "episodes", "ends"), row(out, "return")[-1]] == expected


@pytest.mark.parametrize("capacity", range(8, 16))
def test_steps_whose_frames_were_evicted_do_not_count(tmp_path, capacity):
    replay = rb.Replay({"observation": rb.Array(3), "action": rb.Array()}, capacity, frame_stack=3)
    for frames in ([1, 2, 3, 4, 5, 6, 7], [0, 0, 1, 2, 3], [5, 5, 5, 6, 7, 8]):
        stacks = np.lib.stride_tricks.sliding_window_view(np.array(frames, "float32"), 3)
        replay.add_episode(stacks, np.zeros(len(stacks) - 1), stacks[1:, -1])
    replay.save(tmp_path)
    summary, stats = summarise(tmp_path), replay.stats()
    assert (summary.lengths.total, summary.lengths.count) == (stats["rows"], stats["episodes"])
    assert summary.returns.total == replay.get(replay.keys()).reward.sum()
