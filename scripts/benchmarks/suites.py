"""The suites. Each is a module whose `run(timing, only)` returns its `Results`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.guests import Unavailable, borrow
from benchmarks.results import Results
from benchmarks.timing import Timing


class Suite(NamedTuple):
    rows: Sequence[str]
    quick: Sequence[str]  # the rows of a quick run
    rounds: int
    seconds: float  # of a turn


SUITES = {
    "sampling": Suite(
        ["cartpole", "halfcheetah", "pong", "pixels", "graphs", "overlap", "memory"], ["cartpole", "graphs"], 9, 0.2
    ),
    "replay": Suite(
        ["uniform", "priority", "shared", "add", "windows", "distinct", "scale", "minibatches", "memory"],
        ["uniform", "priority", "minibatches"],
        11,
        0.08,
    ),
    "policy": Suite(["sac", "opponents", "second", "worker"], [], 9, 0.2),
    "sizes": Suite(["resident", "collecting", "small", "pyg", "draw", "trim"], [], 9, 0.2),
    "collecting": Suite(["uneven", "episodes", "turns"], [], 9, 0.3),
    "compression": Suite(["bytes", "draw"], [], 11, 0.1),
    "hindsight": Suite(["horizon50", "horizon1000"], [], 9, 0.1),
    "robots": Suite(["camera", "chunks", "states"], [], 7, 3.0),
    "usage": Suite(["start", "mlp", "graphnet", "ppo", "routing", "heavy"], ["mlp", "graphnet"], 7, 0.2),
    "factory": Suite(["factory"], [], 9, 0.2),
    "cluster": Suite(["halfcheetah", "traffic", "costs", "table"], [], 11, 0.4),
    "sources": Suite(["sync", "async", "native", "ale", "envpool"], [], 7, 0.15),
    "tensors": Suite(["vmas", "free"], [], 11, 0.3),
    "scale": Suite(["samplers", "epochs", "tables", "files"], [], 5, 0.03),
    "rlpyt": Suite(["ppo", "dqn", "sac", "pixels", "nested", "evaluation"], [], 9, 0.15),
    "gpu": Suite(["uploads", "pixels", "pong"], ["uploads"], 11, 0.25),
}


def measure(name: str, timing: Timing, only: Sequence[str] | None) -> dict[str, Any]:
    """Run a suite in a new process, so that no other's threads, memory or failure touches it."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:  # MuJoCo leaves a log where it runs
        found = Path(folder, "results.json")
        order = json.dumps([name, dataclasses.asdict(timing), only, str(found)])
        command = [sys.executable, "-u", "-c", "import sys, benchmarks.suites as s; s.serve(sys.argv[1])", order]
        failed = subprocess.run(command, cwd=folder, check=False).returncode != 0
        results = {**dataclasses.asdict(Results()), "text": "It failed."} if failed else json.loads(found.read_text())
    print(results["text"], flush=True)
    took = {"rounds": timing.rounds, "turn_seconds": timing.seconds, "seconds": round(time.perf_counter() - start, 1)}
    return {**took, "failed": failed, **results}


def serve(order: str) -> None:
    name, timing, only, path = json.loads(order)
    if name == "sources":
        with contextlib.suppress(Unavailable):  # the suite says what it could not import
            borrow("envpool")
    results = importlib.import_module(f"benchmarks.{name}").run(Timing(**timing), only)
    Path(path).write_text(json.dumps({**dataclasses.asdict(results), "text": str(results)}))
