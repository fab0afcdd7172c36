"""Whether memory and descriptors stay flat over many rollouts, with evaluations, saved states and restarts."""

from __future__ import annotations

import gc
import multiprocessing
from typing import Any, NamedTuple

import psutil

import rlbuffers as rb
from faults import ledger
from faults.rounds import shared_memory
from rlbuffers.core.text import format_table

LEAST = 100
_READINGS = 10  # the first two fall in the warm-up
_SLACK = 1 << 20  # bytes that allocators may wander by; over 8,000 rollouts, 131 for each


class Reading(NamedTuple):
    caller_bytes: int
    worker_bytes: int
    caller_descriptors: int
    worker_descriptors: int
    arenas: int


def run(rollouts: int, seed: int) -> bool:
    flat = True
    for kind, options, streaming in ((rb.CpuSampler, {}, False), (rb.GpuSampler, {"device": "cpu", "groups": 2}, True)):
        readings = _soak(kind, options, streaming, rollouts, seed)
        growth = Reading(*(max(later) - first for first, *later in zip(*readings[1:], strict=True)))
        steady = max(growth[:2]) <= _SLACK and max(growth[2:]) <= 0
        header = ("rollouts", "caller KiB", "worker KiB", "caller's descriptors", "worker's", "arenas")
        rows = [
            [f"{n:,}" for n in (rollouts * (i + 1) // _READINGS, each[0] >> 10, each[1] >> 10, *each[2:])]
            for i, each in enumerate(readings)
        ]
        print(f"{kind.__name__}.{'stream' if streaming else 'collect'}: {'flat' if steady else 'GROWING'}")
        print(format_table([header, *rows]), end="\n\n", flush=True)
        flat &= steady
    return flat


def _soak(kind: Any, options: dict[str, Any], streaming: bool, rollouts: int, seed: int) -> list[Reading]:
    policy, readings = ledger.Policy(), []
    schema = ledger.SCHEMA_WITHOUT_MAXIMA if streaming else ledger.SCHEMA
    options = {**options, "schema": schema, "seed": seed, "workers": 2, "timeout": 60, "on_failure": "restart"}
    with kind(ledger.Ledger, policy, rb.BatchSpec(8, 4), start_method="fork", **options) as sampler:
        take = sampler.stream().__next__ if streaming else sampler.collect
        for part in range(_READINGS):
            # One worker is never replaced, so that its memory has the whole run in which to grow.
            elder, victim, *_ = sorted(multiprocessing.active_children(), key=lambda worker: worker.name)
            victim.kill()
            for number in range(rollouts * part // _READINGS, rollouts * (part + 1) // _READINGS):
                policy.offset = number
                rollout = take()
                ledger.check_transitions(rollout.samples, rollout.next_observation())
                if number % min(100, rollouts // _READINGS) == 0:
                    sampler.evaluate(4)
                    sampler.load_state_dict(sampler.state_dict())
            sampler.get_attr("__class__")  # which waits for a stream
            gc.collect()
            caller, worker = psutil.Process(), psutil.Process(elder.pid)
            sizes = caller.memory_info().rss, worker.memory_info().rss
            readings.append(Reading(*sizes, caller.num_fds(), worker.num_fds(), len(shared_memory())))
    return readings
