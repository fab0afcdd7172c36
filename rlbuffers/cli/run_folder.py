"""A run's folder: the lock that keeps it to one process, and which checkpoints it holds.

`rlbuffers.lock` holds the training process's number, and does no harm once that has ended. `.unfinished/` holds a
checkpoint that is being written or removed, and the next save removes what a kill left there.

The default folder is `runs/ENV-ALGORITHM-DATE-TIME`. Each resume adds a file of TensorBoard's events.
"""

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

_DRAFT = ".unfinished"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{12,})")  # other trainers have a checkpoint-500


class RunFolder:
    """A run's folder, locked by this process until `close`. Use `create`, `create_default` or `open` to get it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # an environment may change the working directory
        self.name = str(path)
        self._lock = RunLock(path)

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """The folder of a new run. An existing folder must be empty, or hold a run that never took a step."""
        path = Path(path)
        with _as_config_error(path):
            path.mkdir(parents=True, exist_ok=True)
            names = os.listdir(path)
            if names and LOCK not in names and not _checkpoints(path):
                raise ConfigError(f"{path} is not empty. Give --out a new folder.")
            folder = cls(path)
            if has_rows(path / LOG) or any(steps > 0 for steps in _checkpoints(path)):
                folder.close()
                raise ConfigError(f"{path} already holds a run. Continue it with --resume, or give --out a new folder.")
            for checkpoint in folder.checkpoints():
                folder._discard(checkpoint)
        return folder

    @classmethod
    def create_default(cls, label: str) -> Self:
        """The folder of a new run under runs/, with a unique name made of `label` and the time."""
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
        """The folder of a run to resume, which must have a checkpoint."""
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
        """The complete checkpoints, oldest first."""
        return list(_checkpoints(self.path).values())

    @contextlib.contextmanager
    def new_checkpoint(self, steps: int) -> Iterator[Path]:
        """Yields an empty folder to fill, which is renamed once it is on the disk. The previous checkpoint stays."""
        draft = self.path / _DRAFT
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
        """Rename before deleting, so that a kill never leaves half a checkpoint under a checkpoint's name."""
        shutil.rmtree(self.path / _DRAFT, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(self.path / _DRAFT))

    def close(self) -> None:
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints by their steps, in rising order."""
    found = {int(match[1]): path for path in folder.iterdir() if (match := _CHECKPOINT.fullmatch(path.name))}
    return dict(sorted(found.items()))


@contextlib.contextmanager
def _as_config_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot keep a run in {path}: {error.strerror}. Choose another folder.") from None
