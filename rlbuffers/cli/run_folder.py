"""A run's folder: the lock that keeps it to one process, and which checkpoints it holds."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.files import sync_folder
from rlbuffers.runs.lock import LOCK, RunLock
from rlbuffers.runs.log import has_rows
from rlbuffers.runs.names import LOG

_UNFINISHED = ".unfinished"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{12,})")  # other trainers have a checkpoint-500


class RunFolder:
    """Held by this process until `close`. Make one with `create`, `fresh` or `open`."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # an environment may change the working directory
        self.name = str(path)
        self._lock = RunLock(path)

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """For a new run. A folder is reused only if it is empty, or its run never took a step."""
        path = Path(path)
        with _as_config_error(path):
            path.mkdir(parents=True, exist_ok=True)
            names = os.listdir(path)
            if names and LOCK not in names and not _checkpoints(path):
                raise ConfigError(f"{path} is not empty. Give --out a new folder.")
            folder = cls(path)
            if has_rows(path / LOG) or any(steps for steps, _ in _checkpoints(path)):
                folder.close()
                raise ConfigError(f"{path} already holds a run. Continue it with --resume, or give --out a new folder.")
            for checkpoint in folder.checkpoints():
                folder._discard(checkpoint)
        return folder

    @classmethod
    def fresh(cls, label: str) -> Self:
        """For a new run, under runs/ and with a name that no other has."""
        stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', label)[-80:]}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            path = Path("runs", stem if number == 1 else f"{stem}-{number}")
            with _as_config_error(path):
                path.parent.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls.create(path)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """For a run that has a checkpoint."""
        path = Path(path)
        with _as_config_error(path):
            if not path.is_dir():
                raise ConfigError(f"{path} is not a folder. Give --resume the folder that train named when it began.")
            if (path / LOCK).exists() or _checkpoints(path):
                folder = cls(path)  # first, since a run that is only starting has no checkpoint yet
                if folder.checkpoints():
                    return folder
                folder.close()
        raise ConfigError(f"{path} holds no checkpoint. Give --resume a run's own folder, or start a new run.")

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        return [path for _, path in _checkpoints(self.path)]

    @contextlib.contextmanager
    def new_checkpoint(self, steps: int) -> Iterator[Path]:
        """An empty folder to fill. It takes its name once all of it is on the disk, and the one before it stays."""
        draft = self.path / _UNFINISHED
        for old in self.checkpoints()[:-1]:  # first, so that the disk never holds more than two
            self._discard(old)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            yield draft
            sync_folder(draft)
            draft.rename(self.path / f"checkpoint-{steps:012d}")
            sync_folder(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _discard(self, checkpoint: Path) -> None:
        """Rename it first, so that no kill leaves half a checkpoint under a whole one's name."""
        shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(self.path / _UNFINISHED))

    def close(self) -> None:
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checkpoints(folder: Path) -> list[tuple[int, Path]]:
    return sorted((int(found[1]), path) for path in folder.iterdir() if (found := _CHECKPOINT.fullmatch(path.name)))


@contextlib.contextmanager
def _as_config_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot keep a run in {path}: {error.strerror}. Choose another folder.") from None
