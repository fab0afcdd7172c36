"""Windows of 16 steps from a LeRobot dataset, in batches of 64, beside LeRobotDataset with delta_timestamps.

lerobot needs Python 3.12 and gigabytes of its own, so scripts/bench does not install it. LEROBOT_PYTHON names the
Python of an environment that has `pip install 'lerobot[dataset]'`, which also writes the dataset.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.guests import Guest, Unavailable
from benchmarks.lerobot_side import BATCH, CAMERA, LENGTH
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.timing import Timing, progress, repeated

ROWS = {"camera": (True, LENGTH), "chunks": (True, 2), "states": (False, LENGTH)}  # has a camera; rows of observations


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results()
    try:
        if not (python := os.environ.get("LEROBOT_PYTHON")):
            raise Unavailable("set LEROBOT_PYTHON to the Python of an environment with lerobot[dataset]")
        with tempfile.TemporaryDirectory() as temporary:
            for row in only or ROWS:
                progress(row)
                camera, _ = ROWS[row]
                if not (folder := Path(temporary, "video" if camera else "plain")).exists():
                    with Guest(python=python) as writer:
                        writer.open("lerobot_side:written", str(folder), camera)
                _measure(results, timing, row, python, folder)
    except Unavailable as problem:
        results.absent["lerobot"] = str(problem)
    return results


def _measure(results: Results, timing: Timing, row: str, python: str, folder: Path) -> None:
    camera, observed = ROWS[row]
    view = rb.Windows(LENGTH, tails="all", pad_mode="edge", next_observation=False, observation_length=observed)
    rb.load_dataset(folder, progress=False).close()  # so that the imports are not timed
    start = time.perf_counter()
    replays = {"rlbuffers": rb.load_dataset(folder, view=view, progress=False)}
    results.show("seconds to load", row, {"rlbuffers": time.perf_counter() - start})
    if camera:
        replays["rlbuffers, lz4"] = rb.load_dataset(folder, view=view, compress="lz4", progress=False)
    sides = {name: repeated(lambda r=replay: rb.to_torch(r.sample(BATCH).data)) for name, replay in replays.items()}
    with contextlib.ExitStack() as stack:
        for workers in (0, CORES):
            guest = sides[f"lerobot: {workers} workers"] = stack.enter_context(Guest(python=python))
            guest.open("lerobot_side:windows", str(folder), observed, workers)
        for step in (0, 120, 1000):
            theirs = guest.apply("lerobot_side:window", step)
            for replay in replays.values():
                ours = replay.get(replay.keys()[step : step + 1])[:, 0]
                same = np.array_equal(ours.action, theirs["action"])
                same &= not camera or np.array_equal(ours.observation.image, np.moveaxis(theirs[CAMERA], 1, -1))
                check(same, "rlbuffers", f"its window at step {step} is the one that lerobot reads")
        rates = results.keep_fastest(row, timing.race(sides))
    results.show("batches a second", row, rates)
    for name in replays:
        results.compare(f"{row}: {name} / lerobot", rates[name], rates["lerobot"], 20 if name == "rlbuffers" else None)
