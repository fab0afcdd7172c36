"""Job-shop scheduling on job-shop-lib's own unpadded environment. An episode's return is minus its makespan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.recipes.settings import int_range

NODE_FEATURES = 10
_OBSERVERS = ["earliest_start_time", "duration", "is_scheduled"]  # the columns of each feature matrix
_TIME_UNIT = 100  # an operation lasts 1 to 99


def make_env(jobs: Sequence[int] = (3, 10), machines: Sequence[int] = (3, 6)) -> gymnasium.Env:
    """job-shop-lib's unpadded environment, with a new random instance in every episode. It needs the `jobshop` extra.

    Args:
        jobs: The least and the most jobs of an instance.
        machines: The least and the most machines of an instance.

    >>> observation, info = make_env(jobs=(4, 4), machines=(3, 3)).reset(seed=0)
    >>> observation["operations"].shape
    (12, 3)
    """
    generation = require("job_shop_lib.generation", "jobshop")
    learning = require("job_shop_lib.reinforcement_learning", "jobshop")
    generator = generation.GeneralInstanceGenerator(
        num_jobs=int_range("jobs", jobs, 1), num_machines=int_range("machines", machines, 1)
    )
    return _SeededInstances(learning.MultiJobShopGraphEnv(generator, _OBSERVERS, use_padding=False))


class _SeededInstances(gymnasium.Wrapper):
    """job-shop-lib's `reset(seed=)` does not reach the generator of its instances. Checkpoints name this class."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.get_wrapper_attr("instance_generator").rng = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)


def observe(observation: dict[str, np.ndarray], info: dict[str, Any]) -> dict[str, Any]:
    """Turn an observation of `make_env` into the graph and the legal actions that the graph network takes.

    Args:
        observation: From the environment's `reset` or `step`.
        info: From the same call. It lists the operations that can be dispatched.

    Returns:
        `graph`, with `nodes` [operations + machines, 10] and `links` [edges, 2], and `legal` [dispatches, 3].
        A row of `legal` is an operation's node, then the action that dispatches the operation: its job and machine.

    >>> stored = observe(*make_env(jobs=(4, 4), machines=(3, 3)).reset(seed=0))
    >>> stored["graph"]["nodes"].shape, stored["legal"].shape
    ((15, 10), (4, 3))
    """
    operations, machines, jobs = (observation[key] for key in ("operations", "machines", "jobs"))
    legal = np.array(info["available_operations_with_ids"], np.int64).reshape(-1, 3)[:, [0, 2, 1]]
    start, duration, scheduled = operations.T
    unscheduled = 1 - scheduled
    now = start[legal[:, 0]].min() if len(legal) else 0
    # Operations are numbered job by job, so this is the work from each one to the end of its job.
    remaining_work = (duration * unscheduled).reshape(len(jobs), -1)[:, ::-1].cumsum(1)[:, ::-1].ravel()

    nodes = np.zeros((len(operations) + len(machines), NODE_FEATURES), np.float32)
    operation, machine = nodes[: len(operations)], nodes[len(operations) :]
    operation[:, 0] = unscheduled
    operation[legal[:, 0], 1] = 1
    operation[:, 2] = np.log1p(np.maximum(start - now, 0) * unscheduled / 10)  # short delays matter the most
    operation[:, 3] = duration * unscheduled / _TIME_UNIT
    operation[:, 4] = remaining_work / _TIME_UNIT
    operation[:, 5] = np.maximum(start + duration - now, 0) * scheduled / _TIME_UNIT
    operation[:, 6] = np.maximum(start + remaining_work - now, 0) * unscheduled / _TIME_UNIT / 2
    machine[:, 7] = 1
    machine[:, 8] = np.maximum(machines[:, 0] - now, 0) / _TIME_UNIT
    machine[:, 9] = machines[:, 1] / _TIME_UNIT
    links = observation["edge_index"].reshape(2, -1).T  # it has the shape (0,) once no edge is left
    return {"graph": {"nodes": nodes, "links": links}, "legal": legal}
