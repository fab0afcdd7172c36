"""The routing task as a whole command: `rlbuffers train`, with no arguments, beside that of the first release.

The built-in config has changed since, so the release also runs with today's, which sets the code's share apart.
"""

from __future__ import annotations

import compileall
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.timing import Timing

RELEASE, GOAL, SAME = "30bf99d", 4.6, "release, today's config"
CHECKOUT = Path(__file__).parents[2]


def run(results: Results, timing: Timing) -> None:
    seconds, returns = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        try:
            release = _built_release(Path(folder))
        except (OSError, subprocess.CalledProcessError):
            results.absent["the release's routing"] = f"it takes git, a clone that has {RELEASE}, and setuptools"
            return
        config = Path(folder, "routing.toml")  # without the one key that the release does not have
        config.write_text((CHECKOUT / "configs/routing.toml").read_text().replace("bucket = true\n", ""))
        sides = {"now": [CHECKOUT], "release": [release], SAME: [release, config]}
        for root in (CHECKOUT, release):
            compileall.compile_dir(root / "rlbuffers", quiet=1)  # as installing does
        for turn in range(max(1, timing.rounds // 3)):
            for label in list(sides)[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                output = _train(folder, *sides[label])
                seconds[label].append(time.perf_counter() - start)
                returns[label].append(float(re.findall(r"^learned +(\S+)", output, re.MULTILINE)[0]))
                check("C kernels on" in output, label, "it has its kernels")
                check(returns[label][-1] >= GOAL or label == SAME, label, f"its return reaches {GOAL}")
    results.show("routing, the whole command", "seconds", seconds)
    results.show("routing, the whole command", "return on 500 unseen maps", returns)
    results.compare(f"routing, to a return of {GOAL}: now / release", seconds["release"], seconds["now"], 2)
    results.compare(f"routing: now / {SAME}", seconds[SAME], seconds["now"])


def _built_release(folder: Path) -> Path:
    archive, root = folder / "release.zip", folder / "release"
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=CHECKOUT, check=True, capture_output=True)
    shutil.unpack_archive(archive, root)
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=root, check=True, capture_output=True)
    return root


def _train(folder: str, root: Path, *config: Path) -> str:
    """What the command of the package in `root` prints."""
    command, variables = [sys.executable, "-m", "rlbuffers", "train", *config], os.environ | {"PYTHONPATH": str(root)}
    return subprocess.run(command, cwd=folder, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout
