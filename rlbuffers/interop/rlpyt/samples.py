"""rlpyt's `Samples` layout, and the trial step from which it takes its shapes and dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import is_named, named_leaves
from rlbuffers.envs.source import Env
from rlbuffers.interop.arguments import flag
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_from_example, buffer_func, map_example, torchify_buffer
from rlbuffers.interop.rlpyt.records import AgentSamples, AgentSamplesBsv, EnvSamples, Samples
from rlbuffers.schema import Array, Schema
from rlbuffers.schema.field import Site

Agent: TypeAlias = Any  # the user's own object, with rlpyt's `initialize` and `step`
_SEQUENCES = (tuple, list)


def build_samples_buffer(
    agent: Agent,
    env: Env,
    batch_spec: tuple[int, int],
    bootstrap_value: bool = False,
    agent_shared: bool = True,
    env_shared: bool = True,
    subprocess: bool = True,
    examples: Mapping[str, Buffer] | None = None,
) -> tuple[Buffer, Buffer, Mapping[str, Buffer]]:
    """Empty `Samples` [T, B] as tensors, the same memory as NumPy arrays, and one example of each part.

    Args:
        agent, env: without `examples`, `env` and the initialized `agent` are stepped once.
        batch_spec: T and B.
        bootstrap_value: add `agent.bootstrap_value` [1, B].
        agent_shared, env_shared: whether `samples.agent` and `samples.env` are in shared memory.
        subprocess: has no effect. The step happens in the caller, since workers are safe to start after torch has run.
        examples: what a sampler's `initialize` returns.

    Example:
        samples_pyt, samples_np, examples = build_samples_buffer(agent, env, BatchSpec(T=32, B=4))
    """
    T, B = (whole_number("A size in batch_spec", size, 0) for size in batch_spec)
    bootstrap_value = flag("bootstrap_value", bootstrap_value or False)
    agent_shared, env_shared = flag("agent_shared", agent_shared), flag("env_shared", env_shared)
    examples = trial_step(agent, env, B) if examples is None else examples
    # With T + 1 rows, `action[t]` and `prev_action[t + 1]` are the same memory.
    actions = buffer_from_example(examples["action"], (T + 1, B), agent_shared)
    rewards = buffer_from_example(examples["reward"], (T + 1, B), env_shared)
    parts = [actions[1:], actions[:-1], buffer_from_example(examples["agent_info"], (T, B), agent_shared)]
    if bootstrap_value:
        parts.append(buffer_from_example(value_example(examples), (1, B), agent_shared))
    observation, done, env_info = (
        buffer_from_example(examples[name], (T, B), env_shared) for name in ("observation", "done", "env_info")
    )
    samples = Samples(
        AgentSamplesBsv(*parts) if bootstrap_value else AgentSamples(*parts),
        EnvSamples(observation, rewards[1:], rewards[:-1], done, env_info),
    )
    return torchify_buffer(samples), samples, examples


def trial_step(agent: Agent, env: Env, B: int) -> dict[str, Buffer]:
    """One value of each part of a step, without leading axes. The agent is called on B copies of its inputs."""
    import torch

    env.reset()
    action = env.action_space.sample()
    observation, reward, done, env_info = checked_env_step(env.step(action))
    reward = np.array(Array((), "float32").fit(reward, Site("reward")))
    env_info = _none_if_empty(env_info)
    schema_of(env_info, "env_info")
    inputs = []
    for name, value in (("observation", observation), ("action", action), ("reward", reward)):
        schema_of(value, name)
        inputs.append(torchify_buffer(map_example(lambda array: np.repeat(array[None], B, 0), value)))
    call_if_present(agent, "reset")
    with torch.no_grad():
        action, agent_info = checked_agent_step(agent.step(*inputs))
    examples = {
        "observation": observation,
        "reward": reward,
        "done": bool(done),
        "env_info": env_info,
        "action": _first_row(action, B, "action"),
        "agent_info": _first_row(_none_if_empty(agent_info), B, "agent_info"),
    }
    call_if_present(agent, "reset")
    return examples


def value_example(examples: Mapping[str, Buffer]) -> Buffer:
    """rlpyt takes the form of `bootstrap_value` from `agent_info.value`."""
    value = getattr(examples["agent_info"], "value", None)
    return np.float32(0) if value is None else value


def schema_of(example: Buffer, path: str) -> Schema:
    """The schema of one row, which has dicts where the example has namedtuples."""
    if example is None:
        return None
    if is_named(example):
        return {name: schema_of(part, f"{path}.{name}") for name, part in zip(example._fields, example, strict=True)}
    array = map_example(lambda array: array, example, path)
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"got {describe(example)}, which no tensor can hold", "Use numbers.", path)
    return Array(array.shape, array.dtype)


def checked_env_step(result: object) -> Sequence[Any]:
    if not isinstance(result, _SEQUENCES) or len(result) != 4:
        fix = "Return (observation, reward, done, env_info). For a Gymnasium environment, use rb.CpuSampler."
        raise SchemaError(f"returned {describe(result)}", fix, "env.step")
    return result


def checked_agent_step(result: object) -> Sequence[Any]:
    if not isinstance(result, _SEQUENCES) or len(result) != 2:
        raise SchemaError(f"returned {describe(result)}", "Return (action, agent_info).", "agent.step")
    return result


def call_if_present(target: object, method: str, /, *args: Any, **kwargs: Any) -> None:
    """Call a method that does nothing in rlpyt's base classes, and that a class of one's own may lack."""
    if callable(found := getattr(target, method, None)):
        found(*args, **kwargs)


def _none_if_empty(info: Buffer) -> Buffer:
    return None if type(info) in (tuple, list, dict) and not info else info


def _first_row(batch: Buffer, B: int, name: str) -> Buffer:
    for path, leaf in named_leaves(batch, name):
        if tuple(getattr(leaf, "shape", ()))[:1] != (B,):
            fix = "Return tensors, or namedarraytuples of them, with a row for each environment."
            raise SchemaError(f"agent.step returned {describe(leaf)} for {B} environments", fix, path)
    row = buffer_func(batch, lambda leaf: leaf[0].clone().cpu() if hasattr(leaf, "clone") else leaf[0].copy())
    schema_of(row, name)
    return row
