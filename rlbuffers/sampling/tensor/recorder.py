"""The memory that a `TensorSampler` fills, and the two phases of a step. Neither reads a value on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.buffers.rollout import Times
from rlbuffers.buffers.step import Decision, Step
from rlbuffers.buffers.storage import BOOTSTRAPPED, samples_schema
from rlbuffers.buffers.tensor_rollout import Recording, Running, Tensor, cloned, key_offset, where
from rlbuffers.core.errors import ConfigError, RLBuffersError, SchemaError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, leaves, named_leaves, tree_map
from rlbuffers.sampling import loop
from rlbuffers.sampling.tensor.fields import Faults, Writer, copy_into, empty_rows, writer
from rlbuffers.sampling.tensor.simulator import FINAL_OBSERVATION_CHOICES, Simulator
from rlbuffers.sampling.tensor.step import LazyStep
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site

# The policy sees row t of these at step t, and the next rollout starts from row T. So step t's action is in row t + 1.
_SEEN = (*BOOTSTRAPPED, "action")


class TensorRecorder:
    """Steps a simulator into tensors [T, B] on its device, whose views and writers are made once.

    Finding the columns that ended would wait for the device. So every step keeps the whole batch's last observations
    in `finals`, and only the rows that ended are ever read.
    """

    def __init__(self, simulator: Simulator, schema: Mapping[str, Schema], T: int, clip_actions: bool) -> None:
        import torch

        self.T, self._simulator, self._schema, self._faults = T, simulator, schema, Faults()
        B, device = simulator.B, simulator.device
        row = as_field(samples_schema(schema)).layout(Site())
        loses_finals = not (simulator.final_keys or simulator.reset_some)
        slots = {
            "samples": row._like(repeat(part, T + (name in _SEEN), B) for name, part in row._items()),
            "reward": repeat(row.reward, T + 1, B),  # users often scale `samples.reward` in place, so that is a copy
            "finals": repeat({"observation": None if loses_finals else row.observation, "state": row.state}, T, B),
            "spare": repeat({"observation": row.observation, "env_info": row.env_info}, 1, B),
        }
        if device.type == "cpu":
            check_memory(slots)
        rows, reward, self._finals, self._spare = empty_rows(slots, device).values()
        self.blank = empty_rows(row, device)  # one empty row, with no leading axes
        self._env_id, self._key = torch.arange(B, device=device), torch.zeros(B, dtype=torch.int64, device=device)
        env_id, keys = self._env_id.expand(T + 1, B), self._key.expand(T + 1, B)
        self._inputs = Step(rows.observation, rows.action, reward, rows.first, rows.state, env_id, keys)
        self._samples = rows[:T]._replace(action=rows.action[1:])
        self._stored_steps = [self._inputs[t] for t in range(T + 1)]
        # Tensors cannot be read-only, but they count the writes to them. Through `data`, only the policy's are counted.
        self._shown = tree_map(lambda leaf: leaf.data, self._inputs)
        self._steps = [LazyStep.over(self._shown[t], t, self.blank.action) for t in range(T + 1)]
        self._running = Running.none(reward[0])
        self._row_numbers = torch.arange(1, T + 1, device=device)[:, None].to(torch.uint8 if T < 256 else torch.int32)
        # For `_count_on`. Mapping new memory for these at each rollout would take longer than its arithmetic.
        self._reward_bits, self._wide_rewards = reward[1:].int(), reward[1:].double()
        self._last = 0  # the row that the next rollout starts from
        self._last_action = self.blank.action  # a copy, since that row of the actions is the user's to write to
        self._no_final: list[int] = []  # the steps of this rollout whose info had no final observation,
        self._overwritten: list[int] = []  # and those where that was the very array that the step returned
        self._step_simulator = self._compile_step(clip_actions)

    def _writer(self, name: str, node: ArrayTree, path: str = "") -> Writer:
        site = Site(path or name, lenient=name.endswith("_info"))
        return writer(samples_schema(self._schema)[name], node, site, self._faults)

    def start_episodes(self, observation: ArrayTree, keys: np.ndarray | None, env_id: np.ndarray | None = None) -> None:
        """After a reset. It writes only row T, so the last rollout stays whole. Without `keys`, they go on."""
        import torch

        self._last, step = self.T, self._stored_steps[self.T]
        self._writer("observation", self._inputs.observation)(self.T, observation)
        self._faults.check()
        step.first.fill_(True)
        copy_into(step.state, self.blank.state)
        for target, numbers in ((self._key, keys), (self._env_id, env_id)):
            if numbers is not None:
                target.copy_(torch.from_numpy(numbers))
        for counts in self._running:
            counts.zero_()

    def try_policy(self, policy: Callable[[Step], Any]) -> Any:
        """Its answer to the next step, which is not stored."""
        return policy(self._steps[self._last]._rewound())

    def compile_act(self, policy: Callable[[Step], Any]) -> loop.Phase:
        """The policy's phase."""
        steps = self._steps
        write_action = self._writer("action", self._samples.action)
        write_info = self._writer("policy_info", self._samples.policy_info)
        write_state = self._writer("state", self._finals["state"])
        has_info, has_state = bool(leaves(self._samples.policy_info)), bool(leaves(self._samples.state))

        def act(t: int) -> None:
            answer = policy(steps[t]._rewound())
            action, info, state = answer if isinstance(answer, Decision) else (answer, None, None)
            write_action(t, action)
            if has_info:
                write_info(t, info)
            if state is not None:
                write_state(t, state)
            elif has_state:
                fix = "Return rb.Decision(action, state=...), or take it out of the schema."
                raise SchemaError("is declared, but the policy returned none", fix, "state")

        return act

    def _compile_step(self, clip_actions: bool) -> loop.Phase:
        """The simulator's phase. All that it returns is copied before it is called again, as it may write in place."""
        import torch

        simulator, samples, steps = self._simulator, self._samples, self._stored_steps
        form = simulator.action_form(as_field(self._schema["action"]), simulator.action_space, clip_actions)
        actions = [step.prev_action for step in steps[1:]]
        write_reward = self._writer("reward", self._inputs.prev_reward[1:])
        write_terminated, write_truncated = (self._writer(name, samples[name]) for name in ("terminated", "truncated"))
        flags = list(zip(samples.terminated, samples.truncated, self._inputs.first[1:], strict=True))
        write_info = self._compile_infos() if leaves(samples.env_info) else None
        write_observations = self._compile_resets() if simulator.reset_some else self._compile_same_step()
        states, no_state = self._finals["state"], self.blank.state
        has_state = bool(leaves(states))

        def step(t: int) -> None:
            result = simulator.env.step(form(actions[t]))
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                fix = "Return (observation, reward, terminated, truncated, info)."
                raise SchemaError(f"returned {describe(result)}", fix, "step")
            observation, reward, terminated, truncated, info = result
            write_reward(t, reward)
            write_terminated(t, terminated)
            write_truncated(t, truncated)
            terminated, truncated, ended = flags[t]
            torch.logical_or(terminated, truncated, out=ended)
            if write_info:
                write_info(t, info)
            write_observations(t, observation, info)
            if has_state:
                copy_into(steps[t + 1].state, where(steps[t + 1].first, no_state, states[t]))

        return step

    def _compile_infos(self) -> Writer:
        """Where a simulator has `final_info`, the info itself describes the new episodes of the columns that ended."""
        infos, spare, steps = self._samples.env_info, self._spare["env_info"], self._stored_steps
        write, write_spare = self._writer("env_info", infos), self._writer("env_info", spare)

        def write_info(t: int, info: Any) -> None:
            if (last := _with_final_info(info)) is info:
                write(t, info)
                return
            write(t, {**last, **info})
            write_spare(0, last)
            copy_into(infos[t], where(steps[t + 1].first, spare[0], infos[t]))

        return write_info

    def _compile_same_step(self) -> Callable[[int, Any, Any], None]:
        """For a simulator that resets itself."""
        keys, observe = self._simulator.final_keys, self._simulator.observe
        no_final, overwritten = self._no_final, self._overwritten
        write = self._writer("observation", self._inputs.observation)
        write_final = self._writer("observation", self._finals["observation"], "final_observation") if keys else write

        def write_observations(t: int, observation: Any, info: Any) -> None:
            write(t + 1, observation if observe is None else observe(observation, info))
            for key in keys if hasattr(info, "get") else ():
                if (final := info.get(key)) is not None:
                    write_final(t, final if observe is None else observe(final, _with_final_info(info)))
                    if final is observation:
                        overwritten.append(t)
                    return
            if keys:
                no_final.append(t)

        return write_observations

    def _compile_resets(self) -> Callable[[int, Any, Any], None]:
        """For a simulator that the sampler resets. Of what `reset(mask)` returns, only the rows of `mask` count."""
        simulator, steps, spare = self._simulator, self._stored_steps, self._spare["observation"]
        write_final, write_spare = (self._writer("observation", node) for node in (self._finals["observation"], spare))
        finals, fresh = [self._finals["observation"][t] for t in range(self.T)], spare[0]
        reset_some: Any = simulator.reset_some

        def write_observations(t: int, observation: Any, info: Any) -> None:
            write_final(t, simulator.observed(observation, info))
            following = steps[t + 1]
            observation = reset_some(simulator.own_copy(following.first))
            try:
                write_spare(0, simulator.observed(observation, {}))
            except Exception as error:
                error.add_note("reset(mask) must return the whole batch's observation, which comes with no info.")
                raise
            copy_into(following.observation, where(following.first, fresh, finals[t]))

        return write_observations

    def record(self, act: loop.Phase, count: int, signals: loop.Signals) -> tuple[Recording, Times]:
        """Take `count` steps, and then wait for the device once, to check them."""
        inputs, steps = self._inputs, self._stored_steps
        observation, _, reward, first, state, *_ = steps[self._last]
        copy_into(tuple(steps[0])[:5], (observation, self._last_action, reward, first, state))
        running = cloned(self._running)
        self._no_final.clear()
        self._overwritten.clear()
        seconds = loop.run(range(count), [(loop.POLICY, act), (loop.ENVIRONMENTS, self._step_simulator)], signals)
        self._last, self._last_action = count, cloned(steps[count].prev_action)

        samples, finals = self._samples, self._finals
        if count < self.T:
            samples, inputs, finals = samples[:count], inputs[: count + 1], tree_map(lambda rows: rows[:count], finals)
        reward, loses_finals = inputs.prev_reward[1:], finals["observation"] is None
        samples.reward.copy_(reward)
        recording = Recording(
            samples,
            inputs.prev_action,
            inputs.prev_reward,
            inputs.first[1:].clone(),
            {**finals, "observation": samples.observation} if loses_finals else finals,
            cloned({"observation": steps[count].observation, "state": steps[count].state}),
            self._key.clone(),
            running,
            self.blank.action,
            samples.truncated & ~samples.terminated if loses_finals else None,
        )
        self._key += key_offset(count)
        self._count_on(recording.ended, reward)
        if not recording.ended.is_meta:
            self._check(recording.ended)
        return recording, Times(seconds[loop.ENVIRONMENTS], seconds[loop.POLICY], 0.0)

    def _count_on(self, ended: Tensor, reward: Tensor) -> None:
        """Bring the running episodes up to the end of these rows, in a few kernels and not two at each step."""
        import torch

        (length, total), count = self._running, len(ended)
        rows, bits, wide = self._row_numbers[:count], self._reward_bits[:count], self._wide_rewards[:count]
        finished = (ended.view(torch.uint8) * rows).amax(0)  # each column's rows up to its last end
        length.masked_fill_(finished > 0, 0).add_(count).sub_(finished)
        if total.ndim > 1:
            rows, finished = rows[..., None], finished[:, None].expand_as(total)
        # The later rows' rewards, picked as integers: a float times 0 would keep a NaN, and `where` is slow on a CPU.
        torch.sub(rows.int(), finished.int(), out=bits).clamp_(0, 1).mul_(reward.view(torch.int32))
        total.masked_fill_(finished > 0, 0).add_(wide.copy_(bits.view(torch.float32)).sum(0))

    def _check(self, ended: Tensor) -> None:
        if changed := [path for path, leaf in named_leaves(self._shown) if leaf._version]:
            raise RLBuffersError(
                f"The policy changed step.{changed[0]} in place, but that is the rollout's own memory. Clone it first."
            )
        self._faults.check()
        if self._no_final and (missed := ended[self._no_final]).any():
            place, b = missed.nonzero()[0].tolist()
            keys = " or ".join(map(repr, self._simulator.final_keys))
            raise ConfigError(
                f"An episode of env {b} ended at step {self._no_final[place]}, but the info has no {keys}, so its "
                f"final observation is missing. {FINAL_OBSERVATION_CHOICES}"
            )
        if self._overwritten and ended[self._overwritten].any():
            warn(
                "An episode ended, and the info's final observation is the very array that the step returned, which "
                "holds the new episode's first. Have the simulator clone its observation before it resets."
            )


def _with_final_info(info: Any) -> Any:
    """The info as it was before the simulator reset some columns."""
    final = info.get("final_info") if isinstance(info, Mapping) else None
    return {**info, **final} if isinstance(final, Mapping) else info
