"""The arguments that every sampler takes, and the checks on them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import cloudpickle
import numpy as np

from rlbuffers.core.checks import true_or_false, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.envs.factories import Factory, MakeEnv, factories_for
from rlbuffers.envs.source import Observe, ResetOptions
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.policy.tracker import Sync
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import Schema


class Options(TypedDict, total=False):
    """The keyword arguments that every sampler takes; `Sampler` describes them."""

    seed: int | None
    schema: Mapping[str, Schema] | None
    maxima: Mapping[str, Any] | None
    observe: Observe | None
    clip_actions: bool
    sync: Sync
    stagger: int
    timeout: float | None
    on_failure: Literal["raise", "restart"]
    max_restarts: int


def checked_spec(spec: Any) -> BatchSpec:
    if not isinstance(spec, BatchSpec | tuple) or len(tuple(spec)) != 2:
        raise ConfigError(f"spec must be an rb.BatchSpec(T, B), got {describe(spec)}.")
    return BatchSpec(*spec)


def checked_seed(seed: Any) -> int:
    return int(np.random.default_rng().integers(2**63)) if seed is None else whole_number("seed", seed, 0)


def checked_supervision(timeout: Any, on_failure: Any, has_workers: bool) -> float | None:
    """The timeout in seconds, or None if there is none."""
    if not isinstance(on_failure, str) or on_failure not in ("raise", "restart"):
        raise ConfigError(f'on_failure must be "raise" or "restart", got {on_failure!r}.')
    is_number = isinstance(timeout, int | float | np.integer | np.floating) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and timeout > 0):
        raise ConfigError(f"timeout must be a number of seconds above 0, or None, got {timeout!r}.")
    seconds = None if timeout is None or timeout > 1e18 else float(timeout)
    if not has_workers and (seconds is not None or on_failure == "restart"):
        raise ConfigError(
            f"{'timeout' if seconds else 'on_failure=' + repr(on_failure)} needs a worker that can be killed, but a "
            "SerialSampler steps its environments in the caller. Use a CpuSampler with workers=1, or leave it out."
        )
    return seconds


def checked_sync(sync: Any) -> Sync:
    if isinstance(sync, str) and sync == "live":
        return "live"
    return true_or_false("sync", sync, 'It may also be "live".')


def checked_policy(policy: Policy | None) -> Policy | None:
    if policy is not None and (not callable(policy) or isinstance(policy, type)):
        raise ConfigError(f"policy must be a function of a step, a module, or None, got {describe(policy)}.")
    return policy


def checked_observe(observe: Any) -> Observe | None:
    if observe is not None and not callable(observe):
        raise ConfigError(f"observe must be a function of (observation, info), got {describe(observe)}.")
    return observe


def checked_options(options: Any, count: int, of_what: str, for_workers: bool) -> list[ResetOptions]:
    """A copy for each of `count` environments or episodes. Those that were given one dict share one copy."""
    if options is None or isinstance(options, Mapping):
        options = [options] * count
    if not isinstance(options, list | tuple) or not all(each is None or isinstance(each, Mapping) for each in options):
        raise ConfigError(
            f"options must be a dict, or a list with a dict for each of the {of_what}, got {describe(options)}."
        )
    if len(options) != count:
        raise ConfigError(
            f"options has {len(options)} items for {count} {of_what}. Give one for each, or one dict for all."
        )
    try:
        if for_workers:
            cloudpickle.dumps(options)
        return copy.deepcopy(list(options))
    except Exception as error:
        raise ConfigError(f"Each reset gets a copy of its options, but these cannot be copied: {error}") from error


def checked_factories(make_env: MakeEnv, B: int) -> tuple[list[Factory], int]:
    """A factory for each column, and the length of `make_env` if it is a list, or else 0.

    A short list may be one of vector environments, which shows only when the first is made. So it is repeated here.
    """
    if not isinstance(make_env, list | tuple):
        return factories_for(make_env, B), 0
    repeats = B // len(make_env) if make_env and not B % len(make_env) else 1
    return factories_for(list(make_env) * repeats, B), len(make_env)
