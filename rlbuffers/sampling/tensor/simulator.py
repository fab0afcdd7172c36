"""A batched simulator's conventions: its spaces, its kind of array, and how it starts new episodes."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.buffers.tensor_rollout import Tensor
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, is_tensor, leaves, namespace, tree_map
from rlbuffers.core.varying import Padded
from rlbuffers.envs import attributes
from rlbuffers.envs.results import checked_reset
from rlbuffers.envs.source import Env, Observe, ResetOptions
from rlbuffers.sampling.tensor.fields import as_tensor, check_field, schema_of
from rlbuffers.schema import Array, Field, Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record
from rlbuffers.schema.spaces import convert_space

FinalObservation: TypeAlias = str | Callable[[Any], Any] | None

FINAL_OBSERVATION_CHOICES = (
    "Give final_observation= the key of the info that has the whole batch's last observations; or a function "
    "reset(mask) -> observation, if the simulator does not reset itself; or None, if it resets and loses them."
)


class Simulator:
    """The user's `env`, checked. `device` and the kind of its arrays are known after the first `reset`.

    Exactly one of `final_keys` and `reset_some` is set, or neither if final observations are lost.
    """

    def __init__(self, env: Env, B: int, final_observation: FinalObservation, observe: Observe | None) -> None:
        self.env, self.B, self.observe = env, B, observe
        if isinstance(env, type) or not (hasattr(env, "step") and hasattr(env, "reset")):
            raise ConfigError(f"env must be the simulator itself, with reset and step, got {describe(env)}.")
        if (width := self.attribute("num_envs")) is None:
            raise ConfigError(
                f"{type(env).__name__} has no num_envs, so it is no batched simulator. Give it that attribute, or for "
                "single environments use a CpuSampler."
            )
        if width != B:
            raise ConfigError(f"The simulator has {width} environments, but B is {B}. Give rb.BatchSpec(T, {width}).")
        self.final_keys: tuple[str, ...] = ()
        self.reset_some = final_observation if callable(final_observation) else None
        if isinstance(final_observation, str):
            self.final_keys = (
                ("final_obs", "final_observation") if final_observation == "auto" else (final_observation,)
            )
        elif final_observation is not None and self.reset_some is None:
            raise ConfigError(f"final_observation got {describe(final_observation)}. {FINAL_OBSERVATION_CHOICES}")
        self.action_space = self.attribute("single_action_space")
        self.device: Any = None
        self.to_own_kind: Callable[[Tensor], Any] | None = None  # None for a simulator of torch tensors

    def attribute(self, name: str) -> Any:
        """Through any wrappers; None if there is none."""
        try:
            return attributes.get(name, self.env, None)
        except AttributeError:
            return None

    def reset(self, seed: int | list[int] | None, options: list[ResetOptions]) -> ArrayTree:
        """Start an episode in every column, and return the observation to store. Columns may share one dict."""
        shared = all(each is options[0] for each in options)
        given = {"seed": seed, "options": copy.deepcopy(options[0] if shared else options)}
        arguments = {name: value for name, value in given.items() if value is not None}
        try:
            result = self.env.reset(**arguments)
        except Exception as error:
            for name in (name for name, value in arguments.items() if isinstance(value, list)):
                error.add_note(f"reset got {name}= as a list, with one for each environment. Does it take that?")
            raise
        observation, info = checked_reset(result)
        if self.device is None:
            self._learn_kind(observation)
            self._check_autoreset_mode()
        return self.observed(observation, info)

    def observed(self, observation: Any, info: Any) -> ArrayTree:
        return observation if self.observe is None else self.observe(observation, info)

    def _learn_kind(self, observation: Any) -> None:
        arrays = [leaf for leaf in leaves(observation) if hasattr(leaf, "__dlpack__") and type(leaf) is not np.ndarray]
        if not arrays:
            raise ConfigError(
                f"reset returned {describe(observation)}, with no torch tensor or JAX array in it. For a vector "
                "environment of NumPy arrays, use a SerialSampler, a CpuSampler or a GpuSampler."
            )
        self.device = as_tensor(arrays[0], Site("observation")).device
        self.to_own_kind = None if is_tensor(arrays[0]) else arrays[0].__array_namespace__().from_dlpack

    def _check_autoreset_mode(self) -> None:
        """Most simulators declare none. One that does must agree with `final_observation`."""
        metadata = getattr(self.env, "metadata", None)
        # ale-py writes its mode into the one dict that every vector environment inherits, so that dict says nothing.
        inherited = getattr(getattr(sys.modules.get("gymnasium.vector"), "VectorEnv", None), "metadata", None)
        mode = metadata.get("autoreset_mode") if isinstance(metadata, Mapping) and metadata is not inherited else None
        mode = getattr(mode, "value", mode)
        if mode == "SameStep" and self.reset_some:
            raise ConfigError("This simulator resets itself in the same step, so final_observation takes no function.")
        if mode in ("NextStep", "Disabled") and not self.reset_some:
            raise ConfigError(
                f"This simulator's autoreset mode is {mode}, so it does not reset in the step that ends an episode. "
                "Make it in same-step mode, or give final_observation= a function reset(mask) -> observation."
            )

    def complete_schema(self, given: Mapping[str, Schema], observation: ArrayTree) -> dict[str, Schema]:
        """`observation` is the first that `reset` gave."""
        from gymnasium import Space

        schema = {"observation": None, "action": None, "env_info": {}, "policy_info": {}, "state": None, **given}
        for name in ("observation", "action"):
            if name in given:
                continue
            if name == "observation" and self.observe:
                schema[name] = schema_of(observation, name)
            elif isinstance(space := self.attribute(f"single_{name}_space"), Space):
                schema[name] = convert_space(space, name, {})
            else:
                came = "None" if space is None else f"a {type(space).__module__}.{type(space).__name__}"
                fix = f"Make it a Gymnasium space, or give schema={{'{name}': ...}}."
                raise SchemaError(f"the simulator's single_{name}_space is {came}", fix, name)
        if "reward" not in given:
            space = self.attribute("single_reward_space") or self.attribute("reward_space")
            objectives = (getattr(space, "shape", None) or (1,))[-1]
            schema["reward"] = Array((objectives,) if objectives > 1 else ())
        if not schema["reward"].shape:
            del schema["reward"]
        for name, part in schema.items():
            check_field(as_field(part), Site(name))
        return schema

    def own_copy(self, tensor: Tensor) -> Any:
        """For the simulator to keep or to write to."""
        return tensor.clone() if self.to_own_kind is None else self.to_own_kind(tensor.clone())

    def action_form(self, field: Field, space: Any, clip: bool) -> Callable[[ArrayTree], Any]:
        """Compile a function from stored actions [B, ...] to the simulator's own copy, in the form of `space`."""
        if isinstance(field, Record):
            spaces = subspaces(field, space)
            forms = [self.action_form(*member, clip) for member in zip(field.fields, spaces, strict=True)]
            return lambda action: field.join([form(part) for form, part in zip(forms, action, strict=True)])
        if not (clip and hasattr(space, "low")):
            return self.own_copy if type(field) is Array else lambda action: tree_map(self.own_copy, action)
        low, high = np.array(space.low), np.array(space.high)
        if type(field) is Array and field.dtype == low.dtype and np.unique(low).size == np.unique(high).size == 1:
            low, high = low.flat[0].item(), high.flat[0].item()  # many times as quick as tensors
        else:
            low, high = to_torch((low, high), self.device)
        convert = self.to_own_kind or (lambda tensor: tensor)

        def clipped(action: ArrayTree) -> Any:
            if isinstance(action, Padded):
                return Padded(clipped(action.values), self.own_copy(action.length), action.axes)
            return convert(namespace(action).clamp(action, low, high))

        return clipped


def subspaces(field: Record, space: Any) -> list[Any]:
    """The space of each member of `field`, or None where it has none."""
    parts = getattr(space, "spaces", {})
    named = parts if isinstance(parts, Mapping) else dict(zip(field.keys, parts, strict=False))
    return [named.get(key) for key in field.keys]
