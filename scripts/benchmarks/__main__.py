from __future__ import annotations

import argparse
import json
import platform
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import rlbuffers as rb
from benchmarks import chart
from benchmarks.machine import CORES
from benchmarks.suites import SUITES, measure
from benchmarks.timing import Timing

QUICK_ROUNDS, QUICK_SECONDS = 3, 0.1


def main() -> None:
    options, machine, start = _options(), _machine(), time.perf_counter()
    kernels = "C kernels on" if rb.native.ENABLED else f"NumPy twins, since {rb.native.REASON}"
    heading = (
        f"{machine['cores']} cores of {machine['processor']}, Python {machine['python']}, {kernels}.\n"
        "Each figure is the median of interleaved turns, with its quartiles. Ratios are paired."
    )
    print(heading, flush=True)
    found: dict[str, Any] = {"machine": machine, "quick": options.quick, "suites": {}}
    for name, rows in options.rows.items():
        suite = SUITES[name]
        rounds, seconds = (QUICK_ROUNDS, min(suite.seconds, QUICK_SECONDS)) if options.quick else suite[2:]
        print(f"\n== {name}", flush=True)
        timing = Timing(options.rounds or rounds, options.seconds or seconds, options.quick)
        found["suites"][name] = measure(name, timing, rows)
        # After each suite, so that an interrupted run keeps what it has.
        tables = [f"== {name}\n{suite['text']}" for name, suite in found["suites"].items()]
        (options.out / "results.txt").write_text("\n\n".join([heading, *tables]) + "\n")
        (options.out / "results.json").write_text(json.dumps(found, indent=1) + "\n")
    written = ["results.txt", "results.json", *chart.draw(found, options.out)]
    verdicts = [verdict for suite in found["suites"].values() for verdict in suite["verdicts"]]
    print("", *(f"MISSED {v['label']}: {v['ratio']['median']:.2f}" for v in verdicts if v["met"] is False), sep="\n")
    took = ", ".join(f"{name} {suite['seconds']:.0f}" for name, suite in found["suites"].items())
    print(f"Took {time.perf_counter() - start:.0f} s ({took}). Wrote {', '.join(written)} in {options.out}")
    if failed := [name for name, suite in found["suites"].items() if suite["failed"]]:
        sys.exit(f"These suites failed, as shown above: {', '.join(failed)}.")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure speed beside the peers.",
        epilog="\n".join(["suites and their rows:", *(f"  {n}: {' '.join(s.rows)}" for n, s in SUITES.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--quick", action="store_true", help="fewer rows and short turns, in under two minutes")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="some rows only")
    parser.add_argument("--rounds", type=int, help="turns that each side takes")
    parser.add_argument("--seconds", type=float, help="a turn's length")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="the folder to write (default: runs/bench)"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}. Choose from {', '.join(SUITES)}")
    chosen = {name: SUITES[name] for name in options.suites or SUITES}
    known = dict.fromkeys(row for suite in chosen.values() for row in suite.rows)
    if unknown := [row for row in options.only or () if row not in known]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(known)}")
    if not all(0 < number < float("inf") for number in (options.rounds, options.seconds) if number is not None):
        parser.error("--rounds and --seconds must be positive")
    options.rows = {}
    for name, suite in chosen.items():
        wanted = options.only or (
            (suite.quick or (suite.rows if options.suites else ())) if options.quick else suite.rows
        )
        if rows := [row for row in suite.rows if row in wanted]:
            options.rows[name] = rows
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.out}: {error.strerror}")
    return options


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    peers = [
        line.split()[1] for line in Path(__file__).with_name("peers.txt").read_text().splitlines() if line[:1] == "p"
    ]
    return {
        "processor": models[0].partition(":")[2].strip() if models else platform.processor() or platform.machine(),
        "cores": CORES,
        "python": platform.python_version(),
        "kernels": rb.native.ENABLED,
        "versions": {name: metadata.version(name) for name in ("rlbuffers", "numpy", "torch", "gymnasium")},
        "peers": dict(peer.split("==") for peer in peers),
    }


if __name__ == "__main__":
    main()
