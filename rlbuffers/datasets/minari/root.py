"""Minari's folder of local datasets, in which a dataset's place is its id: `namespace/name-v0`.

The folder is `$MINARI_DATASETS_PATH`, or else `~/.minari/datasets`. Namespaces are created, and may be nested. A place
that Minari cannot list gets a warning. Elsewhere, the id is the folder's name, with `-v0` added if it has no version.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_NAMESPACE_FILE = "namespace_metadata.json"
_NAMESPACE = re.compile(r"[-\w][-\w/]*[-\w]")  # Minari's own rule, so one character is too few
_VERSIONED = re.compile(r".+-v\d+")


class MinariPlace(NamedTuple):
    """What follows from the folder that a dataset is written to."""

    dataset_id: str
    namespaces: list[Path]  # the folders between Minari's root and the dataset
    problem: str | None  # why Minari will not list the dataset, although it is under the root

    def mark_namespaces(self) -> None:
        """Minari takes a folder for a namespace only if it has this file."""
        for folder in self.namespaces:
            # One that exists is kept. Where none can be written, the dataset is still listed and loads.
            with contextlib.suppress(OSError), open(folder / _NAMESPACE_FILE, "x", encoding="utf-8") as file:
                file.write("{}")


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))


def minari_place(folder: str) -> MinariPlace:
    """Outside Minari's root, a dataset's id is the name of its folder."""
    folder, root = os.path.expanduser(folder), minari_root()
    # Minari follows links, so the folder may be under the root as it is written, or only once links are resolved.
    for absolute in (os.path.abspath, os.path.realpath):
        path, top = Path(absolute(folder)), Path(absolute(root))
        if path != top and path.is_relative_to(top):
            return _place_under(top, path.relative_to(top))
    return MinariPlace(_valid_name(path.name), [], None)


def _place_under(root: Path, relative: Path) -> MinariPlace:
    name, namespace = _valid_name(relative.name), "/".join(relative.parts[:-1])
    namespaces = [root / parent for parent in relative.parents[:-1]]
    if namespace and not _NAMESPACE.fullmatch(namespace):
        return MinariPlace(name, [], f"a namespace has two or more letters, digits, - or _, unlike {namespace!r}")
    if "data" in relative.parts[:-1] or any((folder / "data").exists() for folder in (root, *namespaces)):
        return MinariPlace(name, [], "it takes a folder that holds one named data for a dataset, and looks no deeper")
    problem = None if name == relative.name else f"its folder needs a name such as {name}"
    return MinariPlace(f"{namespace}/{name}" if namespace else name, namespaces, problem)


def _valid_name(name: str) -> str:
    name = re.sub(r"[^\w-]", "_", name)
    return name if _VERSIONED.fullmatch(name) else f"{name or 'dataset'}-v0"
