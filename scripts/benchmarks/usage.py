"""What users feel: the wait for a first rollout, a worker's memory, collection with real networks, and training."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import usage_heavy, usage_networks, usage_ppo, usage_routing, usage_start
from benchmarks.results import Results
from benchmarks.timing import Timing, progress

ROWS = {
    "start": usage_start.run,
    "mlp": usage_networks.mlp,
    "graphnet": usage_networks.graphnet,
    "ppo": usage_ppo.run,
    "routing": usage_routing.run,
    "heavy": usage_heavy.run,
}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results()
    for name, row in ROWS.items():
        if not only or name in only:
            progress(name)
            row(results, timing)
    return results
