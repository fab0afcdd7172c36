"""The folder that a new dataset goes to: it appears whole or not at all, and replaces only a dataset."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rlbuffers.core.errors import ConfigError, FormatError, StorageError
from rlbuffers.core.files import sync
from rlbuffers.datasets.minari.metadata import MAIN_FILE, METADATA, read_json
from rlbuffers.replay.files.manifest import FORMAT, MANIFEST

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class DatasetFolder:
    """Entering it checks the place and makes `scratch`, a folder on the same disk that leaving it removes."""

    def __init__(self, name: str) -> None:
        self._name, self.path, self.replaced = name, Path(os.path.realpath(os.path.expanduser(name))), False

    def __enter__(self) -> Self:
        try:
            self._check()
            nearest = next(folder for folder in self.path.parents if folder.exists())
            self.scratch = Path(tempfile.mkdtemp(".partial", f".{self.path.name[:100]}.", nearest))
        except OSError as error:
            raise ConfigError(f"{self._name} cannot be written: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives a path to write the dataset at, and then puts that in place."""
        draft = self.scratch / "new"
        try:
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("r+b") as written:
                    sync(written)
            self.replaced = self._check()  # again, since collecting takes a while
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                draft.rename(self.path)
            elif not _exchange(draft, self.path):
                self.path.rename(old := self.scratch / "old")
                try:
                    draft.rename(self.path)
                except BaseException:
                    old.rename(self.path)
                    raise
        except OSError as error:
            cause = str(error.strerror or error).rstrip(".")
            raise StorageError(f"{self._name} could not be saved, and is as it was: {cause}.") from None

    def _check(self) -> bool:
        """Whether a dataset is there."""
        if not self.path.exists():
            return False
        if not self.path.is_dir():
            raise ConfigError(f"{self._name} is a file, so it was left alone. Give --out a new folder.")
        if Path.cwd().is_relative_to(self.path) or self.path.is_mount():
            raise ConfigError(f"{self._name} is in use as a working directory or a mount. Give --out a folder in it.")
        if (foreign := next(_foreign_files(self.path), None)) is not None:
            raise ConfigError(
                f"{self._name} holds {foreign.relative_to(self.path)}, which is no part of a dataset, so it was left"
                " alone. Give --out a new folder."
            )
        return any(self.path.iterdir())


def _foreign_files(folder: Path) -> Iterator[Path]:
    own: dict[Path, str] = {folder: ""}
    with contextlib.suppress(OSError, FormatError):
        if (folder / MANIFEST).is_file() and read_json(folder / MANIFEST).get("format") == FORMAT:
            own = {folder: rf"{MANIFEST}|\.lock|data-[0-9a-f]{{16}}"}
        elif {"minari_version", "data_format"} <= read_json(folder / "data" / METADATA).keys():
            own = {folder: "data", folder / "data": rf"{METADATA}|{MAIN_FILE}|\d+"}
    for parent, pattern in own.items():
        yield from (child for child in sorted(parent.iterdir()) if not re.fullmatch(pattern, child.name))


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0
