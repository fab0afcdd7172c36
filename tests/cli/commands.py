"""Running the command as a user does."""

import os
import subprocess
import sys
from pathlib import Path

CONFIGS = Path(__file__).parents[2] / "configs"
COMMAND = [sys.executable, "-m", "rlbuffers"]


def run(*arguments, cwd=None, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env={**os.environ, **environment})


def sets(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


def row(output, name):
    """The cells after the first in the table row that starts with `name`."""
    (cells,) = [line.split()[1:] for line in output.splitlines() if line.startswith(f"{name} ")]
    return cells
