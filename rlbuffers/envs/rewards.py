"""Whether an environment's reward is one number or a vector."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Mapping

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.envs.copies import NotCopyable, freeze, layers_of_env, thaw
from rlbuffers.envs.source import Env
from rlbuffers.schema import Array, Schema


def check_declared_reward(field: Schema) -> None:
    if type(field) is not Array or len(field.shape) > 1 or field.shape == (0,) or field.dtype != np.float32:
        fix = "Rewards are stored as float32: give rb.Array((k,)) for k objectives, or rb.Array(()) for one number."
        raise SchemaError(f"is declared as {field!r}", fix, "reward")


def reward_part(given: Mapping[str, Schema], env: Env) -> dict[str, Schema]:
    """The `reward` of a sampler's schema, which has one only for a vector. `env` may be a vector environment."""
    shape = given["reward"].shape if "reward" in given else returned_shape(env)
    return {"reward": Array(shape, "float32")} if shape else {}


def returned_shape(env: Env) -> tuple[int, ...]:
    """A `reward_space` says nothing of the wrappers above it, which may add its objectives up. So one step is tried.

    The step is a copy's if the environment can be copied exactly. Otherwise the next reset undoes it.
    """
    spaces = (getattr(layer, "reward_space", None) for layer in layers_of_env(env))
    if not any(math.prod(getattr(space, "shape", None) or ()) > 1 for space in spaces):
        return ()
    with contextlib.suppress(NotCopyable):
        env = thaw(freeze(env), env)
    try:
        env.reset()
        (space := copy.deepcopy(env.action_space)).seed(0)
        shape = np.shape(env.step(space.sample())[1])[hasattr(env, "single_action_space") :]
    except Exception:  # it may refuse a random action. If its rewards are vectors, the error then says to declare them
        return ()
    return shape if len(shape) == 1 and shape[0] > 1 else ()
