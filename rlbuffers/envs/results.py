"""Checks on what one environment returns, and naming the environment in what it raises."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlbuffers.core.errors import RLBuffersError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.schema import Array
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site

# Episodes are summed in the first, and rollouts hold the second.
REWARD, STORED_REWARD = Array((), "float64"), Array((), "float32")

TENSOR_SAMPLER = "A batched simulator that takes torch tensors or JAX arrays needs rb.TensorSampler."

_FLOATS = (float, np.float32)
_ONE_NUMBER = (
    'Return one number; further signals go in the info. For k objectives, give schema={"reward": rb.Array((k,))}.'
)


def fitted_reward(shape: tuple[int, ...], reward: Any) -> np.ndarray:
    """One environment's reward, of the schema's `shape`, in float64."""
    if not shape:
        return np.array(checked_reward(reward))
    site = Site("reward")
    if isinstance(reward, int | float) and reward == 0:  # as in a step that is only a reset
        return np.zeros(shape)
    if reward is None or (array := to_numbers(reward, site)).shape != shape:
        raise site.error(f"got {describe(reward)}", f"Return {shape[0]} numbers at every step, or correct the schema.")
    return np.ascontiguousarray(Array(shape, "float64").fit(array, site))


def checked_reward(reward: Any, whose: str = "", fix: str = _ONE_NUMBER) -> float:
    """`reward` as a float, if it is one real number in any form. `whose` follows the value in the error."""
    if isinstance(reward, _FLOATS) or (type(reward) is int and abs(reward) < 2**53):
        return float(reward)
    site = Site("reward")
    if reward is None or (array := to_numbers(reward, site)).size != 1 or array.dtype.kind == "c":
        raise site.error(f"got {describe(reward)}{whose}", fix)
    return float(REWARD.fit(array.reshape(()), site))


def checked_flag(name: str, flag: Any) -> np.ndarray:
    """`terminated` or `truncated` as an array. A list or a dict is refused, since it is true whatever it holds."""
    if not isinstance(flag, int | float) and math.prod(getattr(flag, "shape", (0,))) != 1:
        raise Site(name).error(f"got {describe(flag)}", "Return one bool.")
    return np.array(bool(flag))


def checked_reset(result: Any, fix: str = "Return (observation, info).") -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (isinstance(result, tuple) or isinstance(result[1], Mapping))):
        raise SchemaError(f"returned {describe(result)}", fix, "reset")
    return result[0], result[1]


def explain_step_result(error: BaseException, module: str) -> None:
    """Reword Python's own complaint about what `step` returned, if it was made in the `module` that steps."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_the_loop = bool(frames) and frames[-1].f_globals.get("__name__") == module
    if in_the_loop and any(words in str(error) for words in ("to unpack", "cannot unpack", "truth value")):
        fix = "Return (observation, reward, terminated, truncated, info), with one bool for each flag."
        raise SchemaError(f"its result cannot be read: {str(error).split('.')[0]}", fix, "step") from error


@contextlib.contextmanager
def explaining_interface(env: Any) -> Iterator[None]:
    """Note on an error which other interface than Gymnasium's the environment seems to have, if any."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, AssertionError, RLBuffersError) as error:
        if (note := _other_interface(env, str(error))) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def _other_interface(env: Any, problem: str) -> str:
    if all(callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec")):
        return (
            "This environment has the dm_env interface, and rlbuffers needs Gymnasium's. Convert it with the shimmy "
            "package: shimmy.DmControlCompatibilityV0(env)."
        )
    if hasattr(getattr(env, "unwrapped", env), "num_envs"):
        return f"This environment has num_envs, but was stepped as a single one. {TENSOR_SAMPLER}"
    signs = ("unexpected keyword argument 'seed'", "(expected 5, got 4)", "Return (observation, info).")
    if any(sign in problem for sign in signs):
        return (
            "This environment seems to have the old gym interface, whose reset takes no seed and returns only the "
            "observation, and whose step returns four values. rlbuffers needs Gymnasium's. Convert it with the shimmy "
            "package: shimmy.GymV21CompatibilityV0(env=env)."
        )
    return ""


@contextlib.contextmanager
def naming_env(column: int) -> Iterator[None]:
    """Name the environment in whatever is raised."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SchemaError):
            error.add_note(f"Raised in env {column}.")
        error.__dict__["env"] = column
        raise


@contextlib.contextmanager
def naming_envs(columns: range) -> Iterator[None]:
    """The same for a vector environment, all of whose columns are named if it is not known which is at fault."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, SchemaError) and error.row is not None and error.row < len(columns):
            error.env = columns[error.row]
        else:
            error.add_note(f"Raised in the vector environment of envs {columns[0]} to {columns[-1]}.")
        raise
