"""The files of one checkpoint, and the checks that they pass before they are used.

`learner.pt` has the weights, the optimizer and the generator, `replay/` the whole replay of DQN or SAC,
`sampler.pickle` the sampler's state, and `checkpoint.json` the settings and the checksums. The format is at version 1,
and `tests/cli/format1/` keeps samples that later versions must resume.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import pickle
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch

from rlbuffers.cli import signing
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError
from rlbuffers.core.files import write_file
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.recipes.learner import Learner
from rlbuffers.replay.loading import load
from rlbuffers.replay.replay import Replay

VERSION = 1
_INDEX, _LEARNER, _SAMPLER, _REPLAY = "checkpoint.json", "learner.pt", "sampler.pickle", "replay"
_REPLAY_INDEX = f"{_REPLAY}/manifest.json"  # it has the checksums of the replay's other files
_MAX_INDEX_BYTES = 16 << 20
_DATE_KEY = "\0toml"  # marks one of TOML's dates and times, which JSON lacks


class SamplerStateUnavailable(Exception):
    """A sampler's state cannot be saved or restored, so its episodes are cut. The message says why."""


def save(
    folder: Path,
    config: dict[str, Any],
    log_state: dict[str, Any],
    learner: Learner,
    sampler_state: dict[str, Any] | SamplerStateUnavailable,
) -> str:
    """Write a checkpoint into an empty folder. Returns why the sampler's state was left out, or an empty string."""
    torch.save(learner.state_dict(), weights := io.BytesIO())  # to a file, it would hide a full disk's error
    files, signature, lost = {_LEARNER: weights.getvalue()}, "", ""
    if isinstance(sampler_state, SamplerStateUnavailable):
        lost = str(sampler_state)
    else:
        try:
            signature = signing.sign(data := pickle.dumps(sampler_state))
            files[_SAMPLER] = data
        except signing.KeyUnavailable as reason:
            lost = str(reason)
    for name, data in files.items():
        write_file(folder / name, data)
    if learner.replay is not None:
        learner.replay.save(folder / _REPLAY)
        files[_REPLAY_INDEX] = (folder / _REPLAY_INDEX).read_bytes()

    checksums = {name: {"size": len(data), "sha256": _sha256(data)} for name, data in files.items()}
    index = {"version": VERSION, "log": log_state, "files": checksums, "signature": signature, "lost": lost}
    index["config"] = json.loads(json.dumps(config, default=lambda date: {_DATE_KEY: date.isoformat()}))
    write_file(folder / _INDEX, json.dumps({**index, "sha256": _checksum(index)}, indent=1).encode())
    return lost


class Checkpoint:
    """A saved checkpoint. Any damage raises `FormatError`, which names the file and adds `advice`."""

    def __init__(self, folder: Path, advice: str = "") -> None:
        self.folder, self._advice = folder, advice
        with self._reading(_INDEX), open(folder / _INDEX, "rb") as file:
            index = json.loads(file.read(_MAX_INDEX_BYTES))
            if index["version"] != VERSION:
                raise ValueError(f"it has the format {index['version']!r:.20}, and this version reads {VERSION}")
            if index.pop("sha256") != _checksum(index):
                raise ValueError("its checksum does not match")
            self.config = dict(json.loads(json.dumps(index["config"]), object_hook=_restore_date))
            self.log_state = dict(index["log"])
            self._checksums, self._signature, self._no_sampler_reason = (
                dict(index["files"]),
                str(index["signature"]),
                str(index["lost"]),
            )
        self._files = {
            name: self._read(name) for name in (_LEARNER, _SAMPLER, _REPLAY_INDEX) if name in self._checksums
        }

    def replay(self, **options: Any) -> Replay:
        with self._reading(_REPLAY):
            if _REPLAY_INDEX not in self._files:
                raise ValueError("the checkpoint has none")
            return cast(Replay, load(self.folder / _REPLAY, **options))

    def restore(self, learner: Learner) -> None:
        with self._reading(_LEARNER):
            learner.load_state_dict(torch.load(io.BytesIO(self._files.pop(_LEARNER)), "cpu", weights_only=True))

    def sampler_state(self) -> dict[str, Any]:
        """Unpickle the sampler's state, but only if this user's key signed it: loading a pickle runs code."""
        if _SAMPLER not in self._files:
            raise SamplerStateUnavailable(self._no_sampler_reason)
        data = self._files.pop(_SAMPLER)
        try:
            if not signing.is_signed(data, self._signature):
                raise SamplerStateUnavailable(f"{_SAMPLER} was not signed by your key, {signing.key_path()}")
        except signing.KeyUnavailable as reason:
            raise SamplerStateUnavailable(str(reason)) from None
        with self._reading(_SAMPLER):
            return pickle.loads(data)

    def _read(self, name: str) -> bytes:
        with self._reading(name):
            path, expected = self.folder / name, self._checksums[name]
            if (size := path.stat().st_size) != expected["size"]:
                raise ValueError(f"it has {size:,} bytes, not {expected['size']:,}")
            if size > (free := available_memory()):
                raise MemoryLimitError(f"{path} takes {format_bytes(size)}, but {format_bytes(free)} is available.")
            if _sha256(data := path.read_bytes()) != expected["sha256"]:
                raise ValueError("its checksum does not match")
            return data

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ConfigError, MemoryLimitError):
            raise
        except FormatError as error:
            raise FormatError(f"{error} {self._advice}".rstrip()) from None
        except Exception as error:  # parsers raise errors of every kind on damaged bytes
            cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
            problem = f"{self.folder / name} cannot be used: {str(cause).rstrip('.'):.300}."
            raise FormatError(f"{problem} {self._advice}".rstrip()) from None


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(index: dict[str, Any]) -> str:
    return _sha256(json.dumps(index).encode())


def _restore_date(table: dict[str, Any]) -> Any:
    return tomllib.loads(f"value = {table[_DATE_KEY]}")["value"] if _DATE_KEY in table else table
