"""The arguments that `VectorEnv` and `VecEnv` both take, and the checks on them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.envs.factories import Factory, factories_for
from rlbuffers.sampling import limits
from rlbuffers.sampling.samplers import served_cpus
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.workers.pool import WorkerConfig

EnvFns: TypeAlias = str | Factory | Iterable[str | Factory]


class VectorOptions(TypedDict, total=False):
    """`VectorEnv` describes these keyword arguments."""

    num_envs: int | None
    workers: int | None
    pin: bool | Sequence[int]
    timeout: float | None


class VectorPlan(NamedTuple):
    """Which environments to make, and in which workers."""

    factories: list[Factory]
    workers: WorkerConfig
    timeout: float | None


def check_option_names(kind: type, options: Mapping[str, Any]) -> None:
    """Refuse the keywords that the class `kind` does not take."""
    if unknown := " or ".join(repr(name) for name in options if name not in VectorOptions.__annotations__):
        *named, _ = inspect.signature(kind).parameters
        known = ", ".join([*named, *VectorOptions.__annotations__])
        raise ConfigError(f"{kind.__name__} has no argument {unknown}. It takes {known}.")


def checked_plan(
    env_fns: EnvFns, options: VectorOptions, start_method: str | None, max_concurrency: int | None = None
) -> VectorPlan:
    factories, timeout = _factories(env_fns, options.get("num_envs")), options.get("timeout")
    spec = BatchSpec(1, len(factories))
    cpus = served_cpus(options.get("workers"), spec, options.get("pin", False))
    # A worker steps one environment at a time, so the number of workers is the concurrency.
    if max_concurrency is not None and len(cpus) > (most := whole_number("max_concurrency", max_concurrency)):
        if options.get("workers") is not None:
            raise ConfigError(
                f"max_concurrency is {most}, but {len(cpus)} workers step that many environments at once. "
                "Lower workers, or leave one of the two out."
            )
        cpus = cpus[:most]
    limits.check_start(spec, {}, len(cpus))
    if timeout is not None and not real_number("timeout", timeout):
        raise ConfigError("timeout must be a number of seconds above 0, or None, got 0.")
    workers = WorkerConfig(cpus, start_method or "spawn")
    return VectorPlan(factories, workers, None if timeout is None else float(timeout))


def _factories(env_fns: Any, count: int | None) -> list[Factory]:
    if isinstance(env_fns, str) or callable(env_fns):
        if count is None:
            raise ConfigError("env_fns is a single id or callable. Give num_envs too, or a list of them.")
    else:
        env_fns = list(env_fns) if np.iterable(env_fns) else [env_fns]
        if not env_fns:
            raise ConfigError("env_fns is empty. Give a callable for each environment.")
        if wrong := [entry for entry in env_fns if not (isinstance(entry, str) or callable(entry))]:
            raise ConfigError(f"env_fns must hold Gymnasium ids, or callables that make one, got {describe(wrong[0])}.")
        if count not in (None, len(env_fns)):
            raise ConfigError(f"env_fns has {len(env_fns)} entries, but num_envs is {count}. Leave num_envs out.")
    count = whole_number("num_envs", len(env_fns) if count is None else count)
    limits.check_start(BatchSpec(1, count), {}, 0)
    return factories_for(env_fns, count)
