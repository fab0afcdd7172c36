"""A LeRobot dataset's features as the parts of a step."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import TEXT, Column, Key, chosen, wanted
from rlbuffers.datasets.flat import FlatReader
from rlbuffers.datasets.lerobot.metadata import INFO, Metadata
from rlbuffers.datasets.lerobot.parquet import read_feature
from rlbuffers.datasets.lerobot.video import depth_table, read_frames
from rlbuffers.datasets.reader import ReadOptions, errors_about
from rlbuffers.datasets.streamed import Pieces, StreamedColumn

_OUTCOMES = {"next.reward": "rewards", "next.done": "next.done", "next.truncated": "next.truncated"}
_COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")


def open_lerobot(folder: Path, options: ReadOptions) -> FlatReader:
    metadata = Metadata(folder)
    readable = [name for name, feature in metadata.features.items() if feature["dtype"] != "language"]
    keys = _keys(list(dict.fromkeys([*readable, "task"])), options)
    features = _Features(metadata, [name for name in keys if metadata.features.get(name, {}).get("dtype") == "video"])
    arrays = {key: features.column(name) for name, key in keys.items()}
    return FlatReader(folder, f"LeRobot {metadata.version}", arrays, options.ends, features.stops)


def _keys(names: list[str], options: ReadOptions) -> dict[str, Key]:
    """The features to read, and the path of each within a step."""
    keys: dict[str, Key] = {name: (part,) for name, part in _OUTCOMES.items() if name in names}
    if action := next((name for name in ("action", "actions") if name in names), None):
        keys[action] = ("actions",)
    elif parts := [name for name in names if name.startswith(("action.", "actions."))]:
        keys |= {name: ("actions", *_nested(name, parts)[1:]) for name in parts}
    else:
        raise FormatError(f"{INFO} has no feature named action. It has {', '.join(names)}.")
    rest = [name for name in names if name not in keys]
    if options.fields is not None:
        observations = chosen(rest, options.fields)
    elif not (observations := [name for name in rest if name.startswith("observation.")]):
        observations = [name for name in rest if name not in _COUNTERS and not name.startswith(("next.", "action"))]
    if not observations:
        raise FormatError(f"{INFO} has no observations among its features, {', '.join(names)}.")
    short = {name: name.removeprefix("observation.") for name in rest}
    short |= {name: name for name in rest if short[name] in short}  # as with both task and observation.task
    keys |= {name: ("observations", *_nested(short[name], short.values())) for name in observations}
    infos = [name for name in rest if name not in keys and not name.startswith("observation.")]
    return keys | {name: ("infos", name) for name in infos if wanted(options.infos, name)}


def _nested(name: str, names: Collection[str]) -> Key:
    """A name's parts. Beside `state`, which cannot be a dict as well, `state.joints` stays in one piece."""
    parts = name.split(".")
    depth = next(depth for depth in range(len(parts)) if ".".join(parts[: depth + 1]) in names)
    return (*parts[:depth], ".".join(parts[depth:]))


def _counter(folder: Path, file: str, name: str) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *(piece.reshape(-1) for piece in read_feature(folder, [file], name))])


class _Features:
    """The columns of a dataset whose files are all there, and hold the episodes that its metadata lists."""

    def __init__(self, metadata: Metadata, cameras: list[str]) -> None:
        self._metadata, self._episodes = metadata, metadata.episodes(cameras)
        if not self._episodes:
            raise FormatError("it holds no steps.")
        self.stops = np.cumsum([episode.length for episode in self._episodes])
        by_file = [(file, list(group)) for file, group in itertools.groupby(self._episodes, lambda one: one.data)]
        self._files = [file for file, _ in by_file]
        for file in dict.fromkeys([*self._files, *(file for one in self._episodes for file, _ in one.videos.values())]):
            metadata.file(file)
        for file, episodes in by_file:
            found = _counter(metadata.folder, file, "episode_index")
            numbers, lengths = [one.number for one in episodes], [one.length for one in episodes]
            if len(found) != sum(lengths) or (found != np.repeat(numbers, lengths)).any():
                raise FormatError(
                    f"{file} does not hold what meta/ lists: {sum(lengths):,} steps of episodes {numbers[0]} to"
                    f" {numbers[-1]}, in order. It has {len(found):,} steps of {len(np.unique(found)):,} episodes."
                )
            for name in sorted({"frame_index", "index"} & metadata.features.keys()):
                counter = _counter(metadata.folder, file, name)
                if len(rows := np.flatnonzero((counter[1:] < counter[:-1]) & (found[1:] == found[:-1]))):
                    raise FormatError(
                        f"{file} has the rows of episode {found[rows[0]]} out of order: {name} goes from"
                        f" {counter[rows[0]]} to {counter[rows[0] + 1]}. Sort them by {name}."
                    )

    def column(self, name: str) -> Column:
        match self._metadata.features.get(name, {}).get("dtype"):
            case None:
                pieces = self._tasks
            case "video":
                pieces = partial(self._frames, name)
            case kind:
                pieces = partial(read_feature, self._metadata.folder, self._files, name, kind == "image")
        return StreamedColumn.like_first_piece(name, int(self.stops[-1]), pieces)

    def _tasks(self) -> Pieces:
        tasks = self._metadata.tasks()
        for numbers in read_feature(self._metadata.folder, self._files, "task_index"):
            if unknown := set(numbers.flat) - tasks.keys():
                raise FormatError(f"meta/ has no task for the task_index {unknown.pop()}.")
            yield np.array([tasks[number] for number in numbers.flat], TEXT)

    def _frames(self, camera: str) -> Pieces:
        folder, depths = self._metadata.folder, depth_table(self._metadata.features[camera])
        pieces = partial(read_feature, folder, self._files, "timestamp")
        timestamps, row = StreamedColumn.like_first_piece("timestamp", int(self.stops[-1]), pieces), 0
        for file, group in itertools.groupby(self._episodes, lambda one: one.videos[camera][0]):
            starts = np.concatenate([np.full(one.length, one.videos[camera][1], np.float64) for one in group])
            seconds = starts + timestamps[row : (row := row + len(starts))].reshape(-1)
            with errors_about(file):
                yield from read_frames(folder / file, seconds, depths, whole=self._metadata.version.startswith("2"))
