"""Job-shop scheduling on job-shop-lib's own unpadded environment. An episode's return is minus its makespan."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.recipes.settings import span

NODE_FEATURES = 10
_OBSERVERS = ["earliest_start_time", "duration", "is_scheduled"]  # the columns of each feature matrix
_TIME_UNIT = 100  # an operation lasts 1 to 99


def make_env(jobs: Any = (3, 10), machines: Any = (3, 6)) -> gymnasium.Env:
    """A new random instance in every episode. `jobs` and `machines` are the least and the most of each."""
    generation = require("job_shop_lib.generation", "jobshop")
    learning = require("job_shop_lib.reinforcement_learning", "jobshop")
    generator = generation.GeneralInstanceGenerator(
        num_jobs=span("jobs", jobs, 1), num_machines=span("machines", machines, 1)
    )
    return _SeededInstances(learning.MultiJobShopGraphEnv(generator, _OBSERVERS, use_padding=False))


class _SeededInstances(gymnasium.Wrapper):
    """job-shop-lib's `reset(seed=)` does not reach the generator of its instances."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.get_wrapper_attr("instance_generator").rng = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)


def observe(observation: dict[str, np.ndarray], info: dict[str, Any]) -> dict[str, Any]:
    """The `graph` of operations and machines, and a row of `legal` for each dispatch: its node, job and machine."""
    operations, machines, jobs = (observation[key] for key in ("operations", "machines", "jobs"))
    legal = np.array(info["available_operations_with_ids"], np.int64).reshape(-1, 3)[:, [0, 2, 1]]
    start, duration, scheduled = operations.T
    waiting = 1 - scheduled
    now = start[legal[:, 0]].min() if len(legal) else 0
    # Operations are numbered job by job, so this is the work from each one to the end of its job.
    tail = (duration * waiting).reshape(len(jobs), -1)[:, ::-1].cumsum(1)[:, ::-1].ravel()

    nodes = np.zeros((len(operations) + len(machines), NODE_FEATURES), np.float32)
    operation, machine = nodes[: len(operations)], nodes[len(operations) :]
    operation[:, 0] = waiting
    operation[legal[:, 0], 1] = 1
    operation[:, 2] = np.log1p(np.maximum(start - now, 0) * waiting / 10)  # short delays matter the most
    operation[:, 3] = duration * waiting / _TIME_UNIT
    operation[:, 4] = tail / _TIME_UNIT
    operation[:, 5] = np.maximum(start + duration - now, 0) * scheduled / _TIME_UNIT
    operation[:, 6] = np.maximum(start + tail - now, 0) * waiting / _TIME_UNIT / 2
    machine[:, 7] = 1
    machine[:, 8] = np.maximum(machines[:, 0] - now, 0) / _TIME_UNIT
    machine[:, 9] = machines[:, 1] / _TIME_UNIT
    links = observation["edge_index"].reshape(2, -1).T  # it has the shape (0,) once no edge is left
    return {"graph": {"nodes": nodes, "links": links}, "legal": legal}
