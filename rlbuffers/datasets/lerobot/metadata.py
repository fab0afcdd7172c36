"""A LeRobot dataset's `meta/` folder: its features, its tasks, and where each episode's rows and frames are."""

from __future__ import annotations

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.core.text import decode, describe
from rlbuffers.datasets.minari.metadata import count_in, read_json
from rlbuffers.datasets.reader import errors_about

INFO = "meta/info.json"
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0\d)d)?\}")


class Episode(NamedTuple):
    number: int
    length: int
    data: str  # its Parquet file, within the dataset's folder
    videos: dict[str, tuple[str, float]]  # for each camera, the file and the second at which the episode starts


def is_lerobot(folder: Path) -> bool:
    """Other programs write a meta/info.json too. A damaged one is known by the episodes beside it."""
    if not (folder / INFO).is_file():
        return False
    return any(folder.glob("meta/episodes*")) or "codebase_version" in decode((folder / INFO).read_bytes()).text


class Metadata:
    def __init__(self, folder: Path) -> None:
        self.folder, self._info = folder, read_json(folder / INFO)
        self.version = str(self._info.get("codebase_version")).removeprefix("v")
        if not re.fullmatch(r"[23](\.\d+)?", self.version):
            raise FormatError(f"codebase_version in {INFO} is {self.version}, but only v2 and v3 are read.")
        if self._info.get("storage_format") not in (None, "lerobot"):
            raise FormatError(f"its storage_format is {self._info['storage_format']!r}, but only Parquet is read.")
        self.features: dict[str, dict[str, Any]] = self._info.get("features", {})
        if not isinstance(self.features, dict) or not all(
            isinstance(feature, dict) and isinstance(feature.get("dtype"), str) for feature in self.features.values()
        ):
            raise FormatError(f"features in {INFO} must give each feature's dtype, by its name.")

    def file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            advice = " To do without that camera, leave it out of fields=[...]." if name.endswith(".mp4") else ""
            raise FormatError(f"{name} is missing.{advice}")
        return self.folder / name

    def episodes(self, cameras: list[str]) -> list[Episode]:
        """Those that have steps, in order, with the videos of `cameras`."""
        if self.version.startswith("2"):
            source, episode = "meta/episodes.jsonl", self._episode_2
            rows = self._json_lines(source)
        else:
            source, episode, rows = "meta/episodes", self._episode_3, []
            names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
            names += [f"videos/{c}/{name}" for c in cameras for name in ("chunk_index", "file_index", "from_timestamp")]
            for path in sorted(self.folder.glob(f"{source}/*/[!.]*.parquet")):
                rows += self._parquet(path.relative_to(self.folder).as_posix(), names)
        found = sorted((episode(row, cameras, source) for row in rows), key=lambda episode: episode.number)
        if (declared := count_in(self._info, "total_episodes", INFO)) not in (None, len(found)):
            raise FormatError(
                f"{INFO} declares {declared:,} episodes, but {source} lists {len(found):,}. To load those, correct"
                " total_episodes."
            )
        return [episode for episode in found if episode.length]

    def tasks(self) -> dict[int, str]:
        """Each task's sentence, by its `task_index`."""
        source = "meta/tasks.jsonl" if self.version.startswith("2") else "meta/tasks.parquet"
        rows = self._json_lines(source) if self.version.startswith("2") else self._parquet(source, None)
        tasks = {_count(row, "task_index", source): row.get("task", row.get("__index_level_0__")) for row in rows}
        if len(tasks) < len(rows) or not all(isinstance(task, str) for task in tasks.values()):
            raise FormatError(f"{source} must give one sentence, as task, for each task_index.")
        return tasks  # type: ignore[return-value]

    def _episode_2(self, row: dict[str, Any], cameras: list[str], source: str) -> Episode:
        number = _count(row, "episode_index", source)
        place = {"episode_index": number, "episode_chunk": number // (_count(self._info, "chunks_size", INFO) or 1)}
        videos = {camera: (self._path("video_path", video_key=camera, **place), 0.0) for camera in cameras}
        return Episode(number, _count(row, "length", source), self._path("data_path", **place), videos)

    def _episode_3(self, row: dict[str, Any], cameras: list[str], source: str) -> Episode:
        def path(pattern: str, prefix: str, **more: str) -> str:
            place = {name: _count(row, f"{prefix}/{name}", source) for name in ("chunk_index", "file_index")}
            return self._path(pattern, **place, **more)

        videos = {
            camera: (path("video_path", f"videos/{camera}", video_key=camera), row[f"videos/{camera}/from_timestamp"])
            for camera in cameras
        }
        number, length = _count(row, "episode_index", source), _count(row, "length", source)
        return Episode(number, length, path("data_path", "data"), videos)

    def _path(self, name: str, **values: Any) -> str:
        """Fill in a pattern of the dataset's. `str.format` would also follow attributes, and pad to any width."""
        pattern = self._info.get(name)
        if not isinstance(pattern, str) or not {match[1] for match in _PLACEHOLDER.finditer(pattern)} <= values.keys():
            raise FormatError(f"{name} in {INFO} is {describe(pattern)}, but must be a path with {', '.join(values)}.")
        path = PureWindowsPath(_PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), pattern))
        if path.anchor or ".." in path.parts:  # that class knows both kinds of slash
            raise FormatError(
                f"{name} in {INFO} leads to {path.as_posix()}, but only the dataset's own files are read."
            )
        return path.as_posix()

    def _json_lines(self, name: str) -> list[dict[str, Any]]:
        rows = []
        for number, line in enumerate(re.split(r"\r\n?|\n", decode(self.file(name).read_bytes()).text), 1):
            try:
                rows += [dict(**json.loads(line))] if line.strip() else []
            except (TypeError, ValueError) as error:
                cause = f": {error.msg}" if isinstance(error, json.JSONDecodeError) else ""
                raise FormatError(f"line {number} of {name} is not a JSON object{cause}.") from None
        return rows

    def _parquet(self, name: str, columns: list[str] | None) -> list[dict[str, Any]]:
        parquet, path = require("pyarrow.parquet", "robots"), self.file(name)
        with errors_about(name), parquet.ParquetFile(path) as file:
            return file.read(columns, use_threads=False).to_pylist()


def _count(content: dict[str, Any], name: str, source: str) -> int:
    if (count := count_in(content, name, source)) is None:
        raise FormatError(f"{name} is missing from {source}.")
    return count
