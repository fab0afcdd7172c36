"""What a policy sees, and what it may answer."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.checks import whole_number
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, as_numpy, is_tensor, namespace
from rlbuffers.native.twins import GAMMA, MIX

KEY_STRIDE = np.int64(0x2545F4914F6CDD1D)  # added to an environment's key at each step; odd, so none repeats

_StepFields: Any = namedarraytuple(
    "Step", ["observation", "prev_action", "prev_reward", "first", "state", "env_id", "random_key"]
)


class Step(_StepFields):
    """The inputs of one policy call, each with a leading axis of n environments.

    `prev_action`, `prev_reward` and `state` are zero where `first`. `random_key` is what `random` draws from.
    The arrays are read-only views that hold until the call returns: copy what you keep.

    >>> import gymnasium as gym
    >>> import rlbuffers as rb
    >>> def policy(step):
    ...     return (step.random()[:, 0] < 0.5).astype("int64")
    >>> with rb.SerialSampler(lambda: gym.make("CartPole-v1"), policy, rb.BatchSpec(T=4, B=2)) as sampler:
    ...     sampler.collect().inputs().observation.shape
    (4, 2, 4)
    """

    def random(self, k: int = 1) -> ArrayOrTensor:
        """[n, k] uniforms in (0, 1), fresh at each call, that are the same under every sampler.

        They depend only on the seed, the environment, its step count and the call's number. They are float64
        in a NumPy step, and the same numbers rounded to float32 in a step of tensors.
        """
        return self._random_from(self.random_key, whole_number("k", k, 0))

    def _random_from(self, keys: ArrayOrTensor, k: int) -> ArrayOrTensor:
        """[..., k]: one call of `random`, for keys [...] that were derived from `random_key`."""
        call = next(self.__dict__.setdefault("_calls", itertools.count()))
        if is_tensor(keys) and (keys.is_cuda or keys.is_meta):
            return _below_one(_uniform_on_device(keys, k, call))
        out = np.empty((math.prod(keys.shape), k))
        native.uniform(out, np.ascontiguousarray(as_numpy(keys)).reshape(-1), call)
        out = out.reshape(*keys.shape, k)
        return _below_one(namespace(keys).from_numpy(out)).to(keys.device) if is_tensor(keys) else out

    def _rewound(self) -> Step:
        """This step, with `random` at its first call again. Slices of it share the count."""
        self.__dict__["_calls"] = itertools.count()
        return self

    def __getstate__(self) -> None:
        return None


class Decision(NamedTuple):
    """What a policy returns when it has more than an action.

    Args:
        action: [n, ...].
        info: a nest of [n, ...] to store as `policy_info`, such as log-probabilities and values.
        state: a nest of [n, ...], which the policy gets back as `step.state` at its next call.

    >>> import gymnasium as gym
    >>> import rlbuffers as rb
    >>> def policy(step):
    ...     return rb.Decision(np.zeros(len(step.first), "int64"), info={"value": step.observation[:, 0]})
    >>> with rb.SerialSampler(lambda: gym.make("CartPole-v1"), policy, rb.BatchSpec(T=4, B=2)) as sampler:
    ...     sampler.collect().samples.policy_info.value.shape
    (4, 2)
    """

    action: ArrayTree
    info: ArrayTree = None
    state: ArrayTree = None


def _below_one(uniforms: Any) -> Any:
    return uniforms.float().clamp_(max=1 - 2.0**-24)


def _uniform_on_device(keys: Any, k: int, call: int) -> Any:
    """`native.uniform` in int64 tensors, which wrap as uint64 would but shift the sign in."""

    def signed(number: int) -> int:
        return (number + 2**63) % 2**64 - 2**63

    def shifted(x: Any, bits: int) -> Any:
        return (x >> bits) & (2 ** (64 - bits) - 1)

    places = namespace(keys).arange(call << 32, (call << 32) + k, device=keys.device)
    x = keys[..., None] + places * signed(GAMMA)
    for bits, factor in MIX:
        x = (x ^ shifted(x, bits)) * signed(factor)
    return (shifted(x, 12).double() + 0.5) * 2.0**-52
