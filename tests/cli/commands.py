"""Running the command as a user does."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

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


def demonstrations(path, seed=0, **columns):
    """A D4RL file of one-step episodes. By default they show a rule that balances CartPole."""
    h5py = pytest.importorskip("h5py")
    seen = np.random.default_rng(seed).normal(0, [0.5, 0.5, 0.05, 0.5], (2000, 4))
    columns = {"observations": seen, "actions": (seen @ [0.1, 0.5, 10, 1] > 0).astype(int), **columns}
    count = len(columns["actions"])
    with h5py.File(path, "w") as file:
        file.update(
            columns, next_observations=columns["observations"], rewards=np.ones(count), terminals=np.ones(count)
        )
    return path
