from __future__ import annotations

import argparse
import importlib
import platform

import rlbuffers as rb
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS
from rlbuffers.core.machine import usable_cores

_SAMPLING_ROWS = [*WORKLOADS, "overlap", "memory", "uploads"]
_REPLAY_ROWS = ["uniform", "priority", "shared", "add", "windows", "distinct", "scale", "minibatches", "memory"]
# Each suite's rows, and the length of its turns.
SUITES = {"sampling": (_SAMPLING_ROWS, 0.25), "replay": (_REPLAY_ROWS, 0.1), "gpu": (_SAMPLING_ROWS, 0.25)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description="Measure speed beside the peers.")
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, (rows, seconds) in SUITES.items():
        command = suites.add_parser(name)
        command.add_argument("--only", nargs="+", choices=rows, help="some rows only")
        command.add_argument("--rounds", type=int, default=21, help="turns that each side takes (default: 21)")
        command.add_argument("--seconds", type=float, default=seconds, help=f"a turn's length (default: {seconds})")
    options = parser.parse_args()
    kernels = "C kernels on" if rb.native.ENABLED else f"NumPy twins, since {rb.native.REASON}"
    print(f"{usable_cores()} cores, Python {platform.python_version()}, {kernels}.")
    print(f"Each figure is the median of {options.rounds} interleaved turns; ratios are paired, with quartiles.")
    suite = importlib.import_module(f"benchmarks.{options.suite}")
    suite.run(Timing(options.rounds, options.seconds), options.only)


if __name__ == "__main__":
    main()
