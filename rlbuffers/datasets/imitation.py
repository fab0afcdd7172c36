"""The imitation library's `.npz`: `obs`, `acts` and `rews` end to end, split by `indices`."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlbuffers.core.errors import FormatError, MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.datasets import columns
from rlbuffers.datasets.reader import Block, Counts, Infos, Reader, Watcher, blaming, block_rows

_REQUIRED = ("obs", "acts", "indices", "terminal")


class ImitationReader(Reader):
    def __init__(self, path: Path, archive: zipfile.ZipFile, infos: Infos) -> None:
        super().__init__(path, "imitation .npz", archive.close)
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if missing := [name for name in _REQUIRED if name not in names]:
            raise FormatError(f"it is an archive of {names[:12]}, but imitation's also has {', '.join(missing)}.")
        if infos and "infos" in names:
            raise FormatError("imitation pickles its infos, and nothing is ever unpickled. Load it with infos=False.")
        self._arrays = {name: _Member(archive, name) for name in names if name in (*_REQUIRED, "rews")}
        self.schema = {
            field: columns.field_of((name,), self._arrays[name].shape[1:], self._arrays[name].dtype)
            for field, name in (("observation", "obs"), ("action", "acts"))
        }
        for name in self._arrays.keys() - {"obs", "acts"}:
            columns.check_scalars((name,), self._arrays[name])
        if "rews" in names:
            self.schema["reward"] = columns.reward_field(self._arrays["rews"].dtype)
        else:
            self.notes.append("It has no rewards, so every reward is 0.")

    def survey(self, watcher: Watcher) -> Counts:
        arrays, steps = self._arrays, self._arrays["acts"].shape[0]
        watcher.admit(steps, self.schema)
        episodes = arrays["indices"].shape[0] + 1
        if episodes > max(steps, 1):
            raise FormatError(f"indices splits it into {episodes:,} episodes, but acts has {steps:,} rows.")
        for name, needed in (("terminal", episodes), ("rews", steps), ("obs", steps + episodes)):
            if steps and name in arrays and arrays[name].shape[0] != needed:
                raise FormatError(
                    f"{name} has {arrays[name].shape[0]:,} rows, but {steps:,} acts in {episodes:,} episodes need"
                    f" {needed:,}. The format does not say which episode is at fault."
                )
        splits = arrays["indices"][:].reshape(-1)
        if (splits != np.floor(splits)).any():
            raise FormatError("indices holds numbers that are not whole.")
        self._stops = np.append(splits.astype(np.int64), steps)
        if steps and (empty := np.diff(self._stops, prepend=0) < 1).any():
            episode = int(np.argmax(empty))
            raise FormatError(
                f"episode {episode}: indices has it run from row {self._stops[episode - 1] if episode else 0:,} to"
                f" row {self._stops[episode]:,} of {steps:,} acts."
            )
        self._terminal = columns.flags("terminal", arrays["terminal"][:])
        return Counts(steps, episodes)

    def blocks(self) -> Iterator[Block]:
        arrays, steps = self._arrays, int(self._stops[-1])
        size = block_rows(columns.row_bytes(arrays["obs"]) + columns.row_bytes(arrays["acts"]))
        for start in range(0, steps, size):
            step = np.arange(start, stop := min(start + size, steps))
            episode = np.searchsorted(self._stops, step, side="right")
            place = step + episode  # each earlier episode has one observation more than it has steps
            observations = arrays["obs"][int(place[0]) : int(place[-1]) + 2]
            ends, terminal = self._stops[episode] == step + 1, self._terminal[episode]
            rows = {
                "observation": observations[place - place[0]],
                "action": arrays["acts"][start:stop],
                "reward": arrays["rews"][start:stop].reshape(-1) if "rews" in arrays else np.zeros(len(step), "f4"),
                "next_observation": observations[place - place[0] + 1],
                "terminated": ends & terminal,
                "truncated": ends & ~terminal,
            }
            yield Block(rows, np.zeros(len(step), bool))


class _Member:
    """A `Column` over one array of an archive. It is read forwards, and a range may repeat the last one's last row."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._name = name
        with blaming(name):
            self._stream = archive.open(entry := archive.getinfo(f"{name}.npy"))
            npy = np.lib.format
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(self._stream)[0] == 1 else npy.read_array_header_2_0
            )
            self.shape, self._by_column, self.dtype = read_header(self._stream)
        if self.dtype.hasobject:
            raise FormatError(f"{name} is pickled, and nothing is ever unpickled. Save it as a plain array.")
        columns.field_of((name,), (), self.dtype)
        columns.rows_of((name,), self)
        self._size, stored = math.prod(self.shape) * self.dtype.itemsize, entry.file_size - self._stream.tell()
        if self._size != stored or min(self.shape) < 0:
            raise FormatError(
                f"{name} declares {self.shape} of {self.dtype}, which is {self._size:,} bytes, but holds {stored:,}."
            )
        self._next, self._held = 0, np.empty((0, *self.shape[1:]), self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        with blaming(self._name):  # zipfile compares the checksum when it reaches the end
            if self._by_column:
                return self._whole()[start:stop]
            fresh = np.frombuffer(self._stream.read((stop - self._next) * columns.row_bytes(self)), self.dtype)
            repeated = self._held[len(self._held) - (self._next - start) :]
            self._held = np.concatenate([repeated, fresh.reshape(stop - self._next, *self.shape[1:])])
        self._next = stop
        return self._held

    def _whole(self) -> np.ndarray:
        if len(self._held) < self.shape[0]:
            if 2 * self._size > available_memory():
                raise MemoryLimitError(
                    f"{self._name} is stored in Fortran order, so it cannot be streamed, and it exceeds memory."
                    " Save it again after np.ascontiguousarray."
                )
            self._held = np.frombuffer(self._stream.read(), self.dtype).reshape(self.shape, order="F")
        return self._held
