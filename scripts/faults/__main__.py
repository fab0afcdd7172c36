"""The command line of `scripts/chaos`."""

from __future__ import annotations

import argparse
import logging
import sys
import time
from collections.abc import Sequence

from faults import episodes, savers, soak, tables, updates, workers
from faults.rounds import Scenario, Tally, play
from rlbuffers.core.text import format_table

SCENARIOS: dict[str, Scenario] = {
    "workers": workers.play,
    "episodes": episodes.play,
    "tables": tables.play,
    "updates": updates.play,
    "savers": savers.play,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description="Exits with 1 on any hang, wrong row or leak.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many in all (default: 1000)")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--round", type=int, help="play only this round of each scenario, as a finding names it")
    parser.add_argument(
        "--soak", type=int, nargs="?", const=10_000, metavar="ROLLOUTS",
        help="instead, watch memory and descriptors over this many rollouts (default: 10000)",
    )  # fmt: skip
    options = parser.parse_args(arguments)
    if options.faults < 1 or options.seed < 0 or (options.soak is not None and options.soak < soak.LEAST):
        parser.error(f"--faults must be at least 1, --seed at least 0, and --soak at least {soak.LEAST}")
    logging.getLogger("rlbuffers").setLevel(logging.ERROR)  # every restart is expected
    if options.soak:
        return 0 if soak.run(options.soak, options.seed) else 1

    names, tallies, began = list(dict.fromkeys(options.scenarios)), {}, time.monotonic()
    for name in names:
        tallies[name] = play(name, SCENARIOS[name], options.seed, -(-options.faults // len(names)), options.round)
    kinds = sorted({kind for tally in tallies.values() for kind in tally.faults})
    rows = [(name, *_row(tally, kinds)) for name, tally in tallies.items()]
    print(format_table([("scenario", *kinds, "rows checked", "hangs", "wrong", "leaks"), *rows]))
    faults, findings = (sum(getattr(t, part).total() for t in tallies.values()) for part in ("faults", "findings"))
    print(f"{faults} faults from seed {options.seed} in {time.monotonic() - began:.0f} s: {findings} findings.")
    return 1 if findings else 0


def _row(tally: Tally, kinds: list[str]) -> list[str]:
    findings = (tally.findings[kind] for kind in ("Hang", "Wrong", "Leak"))
    return [f"{count:,}" for count in (*(tally.faults[kind] for kind in kinds), tally.rows, *findings)]


if __name__ == "__main__":
    sys.exit(main())
