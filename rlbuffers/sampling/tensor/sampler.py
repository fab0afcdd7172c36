"""`TensorSampler`'s interface."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import numpy as np

from rlbuffers.buffers.rollout import Times
from rlbuffers.buffers.step import Decision
from rlbuffers.buffers.tensor_rollout import Recording, TensorRollout, places_of
from rlbuffers.core.checks import true_or_false, whole_number
from rlbuffers.core.errors import ConfigError, warn
from rlbuffers.core.tree import ArrayTree, tree_map
from rlbuffers.envs.schemas import checked_schema
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env, Observe, ResetOptions
from rlbuffers.sampling.arguments import checked_observe, checked_options, checked_policy, checked_seed, checked_spec
from rlbuffers.sampling.episodes.arguments import checked_counts, checked_seeds
from rlbuffers.sampling.guard import Guarded, guarded
from rlbuffers.sampling.limits import MAX_SIDE
from rlbuffers.sampling.loop import Phase, Signals
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.spec import BatchSpec, EnvSlice
from rlbuffers.sampling.tensor.episodes import STEPS_BETWEEN_WAITS, WholeEpisodes, waves
from rlbuffers.sampling.tensor.fields import check_field, schema_of
from rlbuffers.sampling.tensor.random_actions import random_actions
from rlbuffers.sampling.tensor.recorder import TensorRecorder
from rlbuffers.sampling.tensor.simulator import FinalObservation, Simulator
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site

Options = ResetOptions | Sequence[ResetOptions]


class TensorSampler(Guarded):
    """Fills [T, B] rollouts from one batched simulator, on its device. No step waits for the host.

    Args:
        env: the simulator. It has `num_envs`, `single_observation_space` and `single_action_space` (or there is a
            `schema`), and Gymnasium's `reset` and `step` over torch tensors or JAX arrays. You close it.
        policy: `policy(step)` gets tensors, without gradients, and returns actions or a `Decision`. It is used as it
            is at each step, so `policy_version` counts rollouts. None acts at random.
        spec: the rollout's size. B is `num_envs`.
        final_observation: where an episode's last observation is. For a simulator that resets in the same step, the
            key of the info that has them for the whole batch; "auto" is `final_obs` or `final_observation`, and None
            says that they are lost. For one that does not reset itself, a function `reset(mask) -> observation`.
        seed: the simulator's seed and `step.random` derive from it. By default it is fresh.
        schema: any of `observation`, `action`, `reward`, `env_info`, `policy_info` and `state`, for one column.
        observe: `observe(observation, info)` makes the stored observations from the simulator's own batch.
        clip_actions: hold the simulator's copy of an action to its `Box` bounds.

    A failure during a rollout closes the sampler, since the simulator is then in mid-step.

    The simulator may overwrite what it returned earlier, and gets its own copy of the actions, in its own kind of
    array. The key of the final observations may be absent or stale where nothing ended, and a `final_info` beside it
    describes the last step. After a `reset(mask)`, `observe` gets an empty info. With None, every row that ended
    repeats its own observation in `next_observation()` and `final_observations()`.

    Actions are stored once, so writing to `samples.action` also changes the `prev_action` of `inputs()` and
    `next_values`. `times` counts the host's seconds, which on a GPU are mostly those of launching kernels.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy | None,
        spec: BatchSpec,
        *,
        final_observation: FinalObservation = "auto",
        seed: int | None = None,
        schema: Mapping[str, Schema] | None = None,
        observe: Observe | None = None,
        clip_actions: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.seed, self.source = checked_spec(spec), checked_seed(seed), uuid.uuid4().hex
        if max(self.spec) > MAX_SIDE:
            raise ConfigError(f"T and B may each be {MAX_SIDE:,} at most, got {self.spec}. Collect smaller rollouts.")
        self._policy, self._clip_actions = checked_policy(policy), true_or_false("clip_actions", clip_actions)
        given = checked_schema(schema, None)[0]
        self._simulator = Simulator(env, self.spec.B, final_observation, checked_observe(observe))
        self._signals = Signals([EnvSlice(0, 0, range(self.spec.B))], shared=False, spare_core=False)
        self._rollout: TensorRollout | None = None
        self._count, self._warned_of_reward = 0, False
        self._episode_calls = 0  # of `collect_episodes`, since the seed was set
        self._options: list[ResetOptions] = [None] * self.spec.B
        self._was_cut = False  # whether `collect_episodes` has used the simulator since its last reset
        with _without_gradients():
            observation = self._simulator.reset(Seeds(self.seed).environment(0), self._options)
            self.device = self._simulator.device
            self._schema = self._simulator.complete_schema(given, observation)
            if policy is not None and "policy_info" not in given:
                self._schema["policy_info"] = self._try_policy(policy, observation)
            self._recorder = self._new_recorder(self.spec.T)
            self._recorder.start_episodes(observation, _keys(Seeds(self.seed), self.spec.B))
            self._act = self._compile_act(policy, self._recorder)

    def _new_recorder(self, T: int) -> TensorRecorder:
        import torch

        with torch.inference_mode(False):  # such tensors could not be saved for a backward pass
            return TensorRecorder(self._simulator, self._schema, T, self._clip_actions)

    def _try_policy(self, policy: Policy, observation: ArrayTree) -> Schema:
        """The schema of the `info` that one call returns."""
        recorder = self._new_recorder(0)
        recorder.start_episodes(observation, _keys(Seeds(self.seed), self.spec.B))
        answer = recorder.try_policy(policy)
        schema = schema_of(answer.info, "policy_info") if isinstance(answer, Decision) else None
        check_field(as_field(schema), Site("policy_info"))
        return {} if schema is None else schema

    def _compile_act(self, policy: Policy | None, recorder: TensorRecorder) -> Phase:
        if policy is not None:
            return recorder.compile_act(policy)
        draw = random_actions(as_field(self._schema["action"]), self._simulator.action_space, self.device)
        empty = recorder.blank.policy_info, recorder.blank.state
        info, state = tree_map(lambda leaf: leaf.expand(self.spec.B, *leaf.shape), empty)
        return recorder.compile_act(lambda step: Decision(draw(step), info, state))

    @property
    def schema(self) -> dict[str, Schema]:
        """The complete schema: `observation`, `action`, `env_info`, `policy_info`, `state`, and a vector's `reward`."""
        return dict(self._schema)

    @guarded
    def collect(self) -> TensorRollout:
        """The next rollout. It reuses the last one's memory, and waits for the device once, at its end."""
        with _without_gradients(), self._closing_on_failure():
            if self._rollout is not None:
                self._rollout._expire()
            if self._was_cut:
                self._reset(None, None)
            self._rollout = self._finish(*self._recorder.record(self._act, self.spec.T, self._signals))
            return self._rollout

    @guarded
    def collect_episodes(
        self,
        n: int,
        *,
        seeds: Sequence[int] | None = None,
        options: Options = None,
        repeats: int = 1,
        max_steps: int | None = None,
    ) -> TensorRollout:
        """A rollout [longest, n * repeats] that the caller owns, with one whole episode in each column.

        The episodes are played B at a time, and those that `collect()` left running are cut.

        Args:
            n: the number of different episodes.
            seeds: one for each. The simulator's `reset` must then take a list of B. By default it gets one number.
            options: for the simulator's `reset`: a dict, or a list of n, of which it gets a list of B. By
                default, those of `sampler.reset`.
            repeats: adjacent copies of each episode, which start alike and differ in `step.random`.
            max_steps: truncates each episode.

        It waits for the device every 16 steps. With one seed for each wave, `repeats` takes a wave for each copy; with
        a list of `seeds` or `options`, the copies share a wave.
        """
        n, repeats = checked_counts(n, repeats)
        seeds, own_options = checked_seeds(seeds, n), checked_options(options, n, "episodes", for_workers=False)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        with _without_gradients():
            recorder = self._new_recorder(STEPS_BETWEEN_WAITS)
            derived = Seeds(self.seed).for_episodes(self._episode_calls)
            act, keys = self._compile_act(self._policy, recorder), np.array(derived.random_keys(n * repeats))
            episodes, seconds = WholeEpisodes(n * repeats, max_steps, recorder.blank), np.zeros(3)

            def record(count: int) -> Recording:
                recording, times = recorder.record(act, count, self._signals)
                seconds[:] += times
                return recording

            self._was_cut, self._episode_calls = True, self._episode_calls + 1  # so a failure leaves the sampler usable
            for wave in waves(self.spec.B, repeats, seeds or derived.environments(n), bool(seeds), own_options):
                observation = self._simulator.reset(wave.seed, self._options if options is None else wave.options)
                recorder.start_episodes(observation, keys[wave.columns], wave.columns)
                episodes.play(wave, record)
            mask, recording = episodes.finish(keys, repeats)
            rollout = self._finish(recording, Times(*seconds.tolist()))
            rollout._hold_episodes(mask, repeats)
            return rollout

    def _finish(self, recording: Recording, times: Times) -> TensorRollout:
        rollout = TensorRollout(recording, self.source, self._count, self._count, times)
        self._count += 1
        if not self._warned_of_reward and rollout._has_bad_reward():
            self._warned_of_reward = True
            t, b, *_ = (int(axis[0]) for axis in places_of(~recording.samples.reward.isfinite()))
            reward = recording.samples.reward[t, b].tolist()
            warn(
                f"The reward of env {b} at step {t} of rollout {rollout.index} is {reward}. "
                "It was stored, and spoils every return that includes it. Correct it in the simulator."
            )
        return rollout

    @guarded
    def reset(self, seed: int | None = None, options: Options = None) -> None:
        """Start new episodes. With a `seed`, collection goes on as a new sampler with that seed would begin.

        `options` is a dict or a list of B, and goes to the simulator's `reset` as it is. The sampler cannot hand it
        to the resets that come after an episode's end, so the simulator must keep it.
        """
        own_options = checked_options(options, self.spec.B, "environments", for_workers=False)
        seeds = None if seed is None else Seeds(checked_seed(seed))
        with _without_gradients(), self._closing_on_failure():
            self._options = own_options
            if seeds is None:
                self._reset(None, None)
            else:
                self.seed, self._episode_calls = seeds.entropy, 0
                self._reset(seeds.environment(0), _keys(seeds, self.spec.B))

    def _reset(self, seed: int | None, keys: np.ndarray | None) -> None:
        if seed is None and self._was_cut:  # or the new episodes would follow from the seeds of `collect_episodes`
            seed = Seeds(self.seed).fresh(self._count, 0).environment(0)
        self._recorder.start_episodes(self._simulator.reset(seed, self._options), keys)
        self._was_cut = False

    @guarded
    def set_policy(self, policy: Policy | None) -> None:
        """Replace the policy, from the next rollout on."""
        self._act, self._policy = self._compile_act(checked_policy(policy), self._recorder), policy

    def stream(self) -> NoReturn:
        """Refused."""
        raise ConfigError("A TensorSampler has no stream: it shares its device with the learner. Call collect().")

    def evaluate(self, *_: object, **__: object) -> NoReturn:
        """Refused."""
        raise ConfigError(
            "A TensorSampler cannot make new environments to evaluate in. Use collect_episodes(n).episodes, which cuts "
            "the running episodes, or do that in a second sampler over a second simulator."
        )

    def state_dict(self, *_: object, **__: object) -> NoReturn:
        """Refused, as is `load_state_dict`."""
        raise ConfigError(
            "A TensorSampler cannot copy its simulator, so it has no saved state. To resume, make a new sampler with "
            "another seed: it starts new episodes."
        )

    load_state_dict = state_dict

    def close(self) -> None:
        """Stop collecting. The last rollout stays readable, and the simulator stays open."""
        super().close()
        self._signals.halt()


def _without_gradients() -> AbstractContextManager[None]:
    import torch

    return torch.no_grad()


def _keys(seeds: Seeds, count: int) -> np.ndarray:
    return np.array([seeds.random_key(column) for column in range(count)], np.int64)
