"""Writing small datasets, and reading a `Replay` back as plain values."""

import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from minari import MinariDataset
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import rlbuffers as rb

DATA = Path(__file__).parents[3] / "shared" / "data"
real = pytest.mark.skipif(not DATA.is_dir(), reason="the real datasets are not here")
STORAGES = ["hdf5", "arrow", "parquet"]


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return path


def write_npz(path, arrays, save=np.savez):
    with path.open("wb") as file:
        save(file, **arrays)
    return path


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def five_rows(**changes):
    """Rows 0, 1 and 2 end in a timeout, and 10 and 11 terminate. None removes an array."""
    arrays = {
        "observations": np.array([[0], [1], [2], [10], [11]], "float32"),
        "next_observations": np.array([[1], [2], [3], [11], [12]], "float32"),
        "actions": np.arange(5, dtype="int32"),
        "rewards": np.array([0.1, 0.2, 0.3, 0.4, 0.5]),
        "terminals": np.array([0, 0, 0, 0, 1], bool),
        "timeouts": np.array([0, 0, 1, 0, 0], bool),
    }
    return {name: values for name, values in (arrays | changes).items() if values is not None}


def everything(replay):
    return replay.get(replay.keys())


def transitions(replay):
    """(observation, action, reward, next observation, terminated, truncated) of each step, for scalar fields."""
    data = everything(replay)
    names = ("observation", "action", "reward", "next_observation", "terminated", "truncated")
    return list(zip(*(data[name].reshape(-1).tolist() for name in names), strict=True))


def counts(replay):
    stats = replay.stats()
    return stats["rows"], stats["episodes"], stats["unreachable"]


def stacked(space, count):
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stacked(part, count) for part in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else concatenate(space, values, create_empty_array(space, count))


def random_episodes(observation_space, action_space, lengths):
    observation_space.seed(0), action_space.seed(1)
    generator = np.random.default_rng(2)
    return [
        {
            "observations": stacked(observation_space, length + 1),
            "actions": stacked(action_space, length),
            "rewards": generator.normal(size=length),
            "terminations": np.arange(length) == (length - 1 if number % 2 else -1),
            "truncations": np.arange(length) == (-1 if number % 2 else length - 1),
        }
        for number, length in enumerate(lengths)
    ]


def write_minari(folder, observation_space, action_space, episodes, storage="hdf5", **options):
    """With the minari package itself."""
    folder.mkdir()
    data = MinariStorage.new(folder / "data", observation_space, action_space, data_format=storage, **options)
    data.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    data.update_metadata({"dataset_id": "test-v0", "minari_version": "0.5.4"})
    return folder


def edit_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not None}))


def rows_of(tree, count):
    """Minari's stacked values, one by one."""
    if isinstance(tree, dict):
        return [
            dict(zip(tree, row, strict=True)) for row in zip(*(rows_of(v, count) for v in tree.values()), strict=True)
        ]
    return list(zip(*(rows_of(v, count) for v in tree), strict=True)) if isinstance(tree, tuple) else list(tree)


def assert_equals_minari(replay, folder):
    """Every step is what the minari package reads."""
    with warnings.catch_warnings(action="ignore"):
        dataset = MinariDataset(folder / "data")
    data, start = everything(replay), 0
    for episode in dataset.iterate_episodes():
        steps = data[start : start + len(episode)]
        observations = rows_of(episode.observations, len(episode) + 1)
        for name, expected in (
            ("observation", observations[:-1]),
            ("next_observation", observations[1:]),
            ("action", rows_of(episode.actions, len(episode))),
        ):
            np.testing.assert_equal([rb.unpad(steps[t])[name] for t in range(len(episode))], expected)
        np.testing.assert_equal(steps.reward, episode.rewards)
        np.testing.assert_equal((steps.terminated, steps.truncated), (episode.terminations, episode.truncations))
        assert steps.first.tolist() == [True] + [False] * (len(episode) - 1)
        start += len(episode)
    assert counts(replay) == (start, dataset.total_episodes, 0) and start == dataset.total_steps


def steps_of(*source, load=rb.load_dataset, **options):
    """Every step of a dataset, also those whose successor is unknown."""
    return everything(load(*source, view=rb.Windows(1, next_observation=False), **options))[0]
