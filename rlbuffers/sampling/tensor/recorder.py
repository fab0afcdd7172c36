"""The memory that a `TensorSampler` fills, and the two phases of a step. Neither reads a value on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.buffers.rollout import Times
from rlbuffers.buffers.step import KEY_STRIDE, Decision, Step
from rlbuffers.buffers.storage import samples_schema
from rlbuffers.buffers.tensor_rollout import Recording, Running, Tensor, cloned, where
from rlbuffers.core.errors import ConfigError, SchemaError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, leaves
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.actor import call_module
from rlbuffers.sampling.tensor.fields import Faults, Writer, copy_into, empty_rows, writer
from rlbuffers.sampling.tensor.simulator import FINAL_OBSERVATION_CHOICES, Simulator
from rlbuffers.sampling.tensor.step import LazyStep
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site, row_of


class TensorRecorder:
    """Steps a simulator into tensors [T, B] on its device, whose views and writers are made once.

    Finding the columns that ended would wait for the device. So every step keeps the whole batch's last observations
    in `finals`, and only the rows that ended are ever read.
    """

    def __init__(self, simulator: Simulator, schema: Mapping[str, Schema], T: int, clip_actions: bool) -> None:
        import torch

        self.T, self._simulator, self._schema, self._faults = T, simulator, schema, Faults()
        B, device = simulator.B, simulator.device
        row = as_field({**samples_schema(schema), "reward": schema.get("reward", Array())}).layout(Site())
        loses_finals = not (simulator.final_keys or simulator.reset_some)
        slots = {
            "rows": repeat(row, T + 1, B),
            "finals": repeat({"observation": None if loses_finals else row.observation, "state": row.state}, T, B),
            "keys": repeat(Array((), "int64").layout(Site()), T + 1, B),
            "spare": repeat({"observation": row.observation, "env_info": row.env_info}, 1, B),
        }
        if device.type == "cpu":
            check_memory(slots)
        rows, self._finals, self._keys, self._spare = empty_rows(slots, device).values()
        self.blank = empty_rows(row, device)  # one empty row, with no leading axes
        # Row T of what the policy sees is where the next rollout starts. So that holds for the previous action and
        # reward too, which puts step t's own in row t + 1.
        env_id = torch.arange(B, device=device).expand(T + 1, B)  # every row is the same memory
        self._inputs = Step(rows.observation, rows.action, rows.reward, rows.first, rows.state, env_id, self._keys)
        self._samples = rows[:T]._replace(action=rows.action[1:], reward=rows.reward[1:])
        self._stored_steps = [self._inputs[t] for t in range(T + 1)]
        self._steps = [LazyStep.over(step, self.blank.action)._rewound() for step in self._stored_steps]
        self._strides = torch.arange(T + 1, device=device)[:, None] * int(KEY_STRIDE)
        self._running = Running.none(rows.reward[0])
        self._last = 0  # the row that the next rollout starts from
        self._previous = self.blank.action, self.blank.reward  # its action and reward, out of the user's reach
        self._no_final: list[int] = []  # the steps of this rollout whose info had no final observation,
        self._overwritten: list[int] = []  # and those where that was the very array that the step returned
        self._step_simulator = self._compile_step(clip_actions)

    def _writer(self, name: str, node: ArrayTree, path: str = "") -> Writer:
        schema = self._schema.get(name, Array() if name == "reward" else Array((), "bool"))
        return writer(schema, node, Site(path or name, lenient=name.endswith("_info")), self._faults)

    def start_episodes(self, observation: ArrayTree, keys: np.ndarray | None, env_id: np.ndarray | None = None) -> None:
        """After a reset. It writes only row T, so the last rollout stays whole. Without `keys`, they go on."""
        import torch

        self._last, step = self.T, self._stored_steps[self.T]
        self._writer("observation", self._inputs.observation)(self.T, observation)
        self._faults.check()
        step.first.fill_(True)
        copy_into(step.state, self.blank.state)
        for target, numbers in ((step.random_key, keys), (step.env_id, env_id)):
            if numbers is not None:
                target.copy_(torch.from_numpy(numbers))
        self._running = Running.none(step.prev_reward)

    def try_policy(self, policy: Callable[[Step], Any]) -> Any:
        """Its answer to the next step, which is not stored."""
        return call_module(policy, self._steps[self._last], leaves(self._inputs))

    def compile_act(self, policy: Callable[[Step], Any]) -> loop.Phase:
        """The policy's phase."""
        steps, watched = self._steps, leaves(self._inputs)
        write_action = self._writer("action", self._samples.action)
        write_info = self._writer("policy_info", self._samples.policy_info)
        write_state = self._writer("state", self._finals["state"])
        has_info, has_state = bool(leaves(self._samples.policy_info)), bool(leaves(self._samples.state))

        def act(t: int) -> None:
            answer = call_module(policy, steps[t], watched)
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
        write_reward, write_terminated, write_truncated = (
            self._writer(name, samples[name]) for name in ("reward", "terminated", "truncated")
        )
        # As bytes, on which the CPU's kernel is several times as quick.
        flags = [flag.view(torch.uint8) for flag in (samples.terminated, samples.truncated, self._inputs.first[1:])]
        flags = list(zip(*flags, strict=True))
        write_info = self._compile_infos() if leaves(samples.env_info) else None
        write_observations = self._compile_resets() if simulator.reset_some else self._compile_same_step()
        states, no_state = self._finals["state"], self.blank.state
        has_state = bool(leaves(states))

        def step(t: int) -> None:
            result = simulator.env.step(form(actions[t]))
            if not isinstance(result, tuple | list) or len(result) != 5:
                fix = "Return (observation, reward, terminated, truncated, info)."
                raise SchemaError(f"returned {describe(result)}", fix, "step")
            observation, reward, terminated, truncated, info = result
            write_reward(t, reward)
            write_terminated(t, terminated)
            write_truncated(t, truncated)
            terminated, truncated, ended = flags[t]
            torch.bitwise_or(terminated, truncated, out=ended)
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
        keys, observed = self._simulator.final_keys, self._simulator.observed
        no_final, overwritten = self._no_final, self._overwritten
        write = self._writer("observation", self._inputs.observation)
        if not keys:
            return lambda t, observation, info: write(t + 1, observed(observation, info))
        write_final = self._writer("observation", self._finals["observation"], "final_observation")

        def write_observations(t: int, observation: Any, info: Any) -> None:
            write(t + 1, observed(observation, info))
            for key in keys if isinstance(info, Mapping) else ():
                if (final := info.get(key)) is not None:
                    write_final(t, observed(final, _with_final_info(info)))
                    if final is observation:
                        overwritten.append(t)
                    return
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
            try:
                write_spare(0, simulator.observed(reset_some(simulator.own_copy(following.first)), {}))
            except Exception as error:
                error.add_note("Raised by reset(mask), which must return the whole batch's observation, and no info.")
                raise
            copy_into(following.observation, where(following.first, fresh, finals[t]))

        return write_observations

    def record(self, act: loop.Phase, count: int, signals: loop.Signals) -> tuple[Recording, Times]:
        """Take `count` steps, and then wait for the device once, to check them."""
        import torch

        opening, (action, reward) = self._stored_steps[self._last], self._previous
        copy_into(self._stored_steps[0], Step(opening.observation, action, reward, *tuple(opening)[3:]))
        torch.add(self._keys[0], self._strides[1:], out=self._keys[1:])
        self._no_final.clear()
        self._overwritten.clear()
        seconds = loop.run(range(count), [(loop.POLICY, act), (loop.ENVIRONMENTS, self._step_simulator)], signals)
        self._last = count

        samples = self._samples if count == self.T else self._samples[:count]
        final_observation, final_state = (row_of(rows, slice(count)) for rows in self._finals.values())
        recording = Recording(
            samples,
            # Copies, so that writing to `samples` changes neither `episodes` nor `inputs()`.
            *cloned((self._inputs.prev_action[: count + 1], self._inputs.prev_reward[: count + 1])),
            self._inputs.first[1 : count + 1].clone(),
            samples.observation if final_observation is None else final_observation,
            final_state,
            *cloned((self._steps[count], self._keys[0])),
            self._running,
            self.blank.action,
            samples.truncated & ~samples.terminated if final_observation is None else None,
        )
        self._previous = recording.action[-1], recording.reward[-1]
        self._running = self._running.after(recording.reward[1:], recording.ended)
        if not recording.ended.is_meta:
            self._check(recording.ended)
        return recording, Times(seconds[loop.ENVIRONMENTS], seconds[loop.POLICY], 0.0)

    def _check(self, ended: Tensor) -> None:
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
