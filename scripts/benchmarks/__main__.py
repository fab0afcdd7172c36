from __future__ import annotations

import argparse
import importlib
import platform

import rlbuffers as rb
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS
from rlbuffers.core.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description="Measure speed beside the peers.")
    parser.add_argument("suite", choices=["sampling", "gpu"])
    parser.add_argument(
        "--only", nargs="+", choices=[*WORKLOADS, "overlap", "memory", "uploads"], help="some rows only"
    )
    parser.add_argument("--rounds", type=int, default=21, help="turns that each side takes (default: 21)")
    parser.add_argument("--seconds", type=float, default=0.25, help="the length of a turn (default: 0.25)")
    options = parser.parse_args()
    kernels = "C kernels on" if rb.native.ENABLED else f"NumPy twins, since {rb.native.REASON}"
    print(f"{usable_cores()} cores, Python {platform.python_version()}, {kernels}.")
    print(f"Each figure is the median of {options.rounds} interleaved turns; ratios are paired, with quartiles.")
    suite = importlib.import_module(f"benchmarks.{options.suite}")
    suite.run(Timing(options.rounds, options.seconds), options.only)


if __name__ == "__main__":
    main()
