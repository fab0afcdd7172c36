"""What the three samplers have in common, which is their whole interface."""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np

from rlbuffers.buffers.rollout import Episode, Rollout
from rlbuffers.buffers.turns import OpenFields
from rlbuffers.core.checks import switched_on, true_or_false, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError, warn
from rlbuffers.envs import attributes
from rlbuffers.envs.agents.schema import one_agent
from rlbuffers.envs.factories import Borrowed, MakeEnv
from rlbuffers.envs.schemas import checked_schema
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import EnvFunction, Observe, ResetOptions
from rlbuffers.envs.vector.layers import is_vector
from rlbuffers.envs.vector.vendors import cannot_reset_some, check_options
from rlbuffers.sampling import limits, state
from rlbuffers.sampling.arguments import (
    checked_factories,
    checked_observe,
    checked_options,
    checked_policy,
    checked_seed,
    checked_spec,
    checked_supervision,
    checked_sync,
)
from rlbuffers.sampling.collector import Collector
from rlbuffers.sampling.episodes.arguments import check_vector_seeds, checked_counts, checked_seeds, episode_starts
from rlbuffers.sampling.episodes.assembler import Assembler
from rlbuffers.sampling.episodes.dealer import Chunk, Dealer
from rlbuffers.sampling.evaluation import Evaluation
from rlbuffers.sampling.guard import Guarded, guarded, guarded_but_nestable, in_another_call
from rlbuffers.sampling.policy.module_globals import Changes, GlobalsWatcher
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.policy.server import ServerConfig
from rlbuffers.sampling.policy.tracker import Placement, PolicyTracker, Sync, warn_of_lost_writes
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.sampling.state import Filled, Resumed
from rlbuffers.sampling.stream import Background
from rlbuffers.sampling.worker import EnvPlan
from rlbuffers.sampling.worker_groups import InPool, WorkerGroups
from rlbuffers.schema import Schema
from rlbuffers.workers.pool import Pool, ProcessPool, WorkerConfig


class Started(NamedTuple):
    """A rollout that has been set up. `result` fills it, or waits for the thread that does."""

    result: Callable[[], Filled]
    number: int
    tracker: PolicyTracker
    version: int


class Sampler(Guarded):
    """Fills [T, B] rollouts. Construct a `SerialSampler`, a `CpuSampler` or a `GpuSampler`.

    Args:
        make_env: a Gymnasium id, a callable that makes an environment, or a list of B of those. It may make a
            PettingZoo environment of either kind, and it may make or be a Gymnasium vector environment.
        policy: `policy(step)` returns actions or a `Decision`. A `torch.nn.Module` gets tensors, any other
            callable gets NumPy arrays, and None acts at random.
        spec: the rollout's size.
        seed: all seeds derive from it. By default it is fresh, and found in `sampler.seed`.
        schema: any of `observation`, `action`, `reward`, `env_info`, `policy_info` and `state`. The first two default
            to the spaces, and `policy_info` to what one call of the policy returns. A `Jagged` there has no maximum.
        maxima: for fields that are to be padded, as for `schema_from_space`: `{"max_nodes": 64, ...}`; and
            `max_agents`. Paths start with `observation` or `action`.
        observe: `observe(observation, info)` makes the stored observation, at resets and final steps too.
        clip_actions: hold the environment's copy of an action to its `Box` bounds.
        sync: with True, each rollout uses the policy as it is when the rollout starts. False freezes it as it is
            now. "live" uses it as it is at each step, with no copy or comparison.
        stagger: truncate each environment once, 1 to `stagger` steps after a `reset()` or the start, so that
            episodes of equal length do not all end together. `rollout.episodes` leaves those episodes out.
        timeout: seconds for one constructor, reset or step, or one call of the policy in a worker. A worker that
            takes longer is killed, and the error shows where it was stuck. By default there is no limit.
        on_failure: with "restart", a worker that dies, times out or raises is replaced, and its environments
            start new episodes. `rollout.restarts` lists these.
        max_restarts: how often one worker may be replaced within one rollout or other call.

    A failure that is raised during a rollout closes the sampler, since its environments are then in mid-step.

    Calls from several threads take turns. A signal handler that interrupts a call may only `close` or `set_policy`, so
    have it set a flag, and save between rollouts.

    **Random actions.** `policy=None` follows each environment's current `action_space`, and draws a variable size too,
    up to 16 if there is no maximum. Where only some sizes are legal, subclass the space: its `sample()` is then seeded
    and used.

    **Rewards** are stored as float32. NaN and infinity are stored, with one warning. In a vector reward a plain 0
    stands for k zeros, and a `RunLog` has their sum as `Return` and each as `Return0` and so on. PettingZoo
    environments cannot have them. A wrapper may sum what a `reward_space` declares, so unless `schema` has `reward`,
    one random step is tried: in a copy of the first environment, or in that environment if it cannot be copied.

    **Copies of the policy**

    - A module is followed in its parameters, buffers, mode and attributes, from any device, and a function in its
      closure and globals. Where your own object runs, as in a `SerialSampler`'s `collect()`, its writes to itself stay.
      Only there may it be unpicklable. A copy of a `DistributedDataParallel` just calls its module.
    - Your modules are those outside the standard library and installed packages. Their numbers, strings and containers
      of up to 1,000 of them are followed, in classes too. Only what the policy names raises `policy_version`. Your
      change replaces the worker's value, or in a dict that key's, so an environment that you step yourself passes its
      module's counters on. `os.environ` is read only as a worker starts.
    - A value changed before the sampler was made reaches workers if it is your script's, if the policy names it, or if
      its module sets it once, to a literal. So `PID = os.getpid()` stays each worker's own.
    - An object with pickling of its own, such as a `Replay`, is pickled at every rollout, with a warning above 4 MiB.
      Have the policy read `size`, and set `size = len(replay)` in your loop.
    - `sync="live"` is refused by `stream()` and `RaySampler`, and for CUDA weights or TorchScript in workers. It moves
      the tensors that workers use into shared memory, which detaches any earlier `.numpy()` view.
    """

    _config: WorkerConfig | None = None  # the workers, if the environments step in any
    _serving: ServerConfig | None = None  # how the caller runs the policy for them, if it does

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Policy | None,
        spec: BatchSpec,
        *,
        seed: int | None = None,
        schema: Mapping[str, Schema] | None = None,
        maxima: Mapping[str, Any] | None = None,
        observe: Observe | None = None,
        clip_actions: bool = False,
        sync: Sync = True,
        stagger: int = 0,
        timeout: float | None = None,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 3,
    ) -> None:
        super().__init__()
        self.spec, self.seed = checked_spec(spec), checked_seed(seed)
        self.source = uuid.uuid4().hex
        given, maxima = checked_schema(schema, maxima)
        self._borrowed = Borrowed(make_env) if is_vector(make_env) else None
        if self._borrowed:
            self._stay_in_the_caller(timeout, on_failure)
        self.workers = len(self._config.cpus) if self._config else 0
        limits.check_start(self.spec, given, self.workers)
        factories, listed = checked_factories([self._borrowed] if self._borrowed else make_env, self.spec.B)
        observe = checked_observe(observe)
        self._clip_actions, self._sync = true_or_false("clip_actions", clip_actions), checked_sync(sync)
        self._stagger = whole_number("stagger", stagger, 0)
        timeout = checked_supervision(timeout, on_failure, bool(self._config))
        max_restarts = whole_number("max_restarts", max_restarts, 0)
        self._max_restarts = max_restarts if on_failure == "restart" else None

        self._warned: set[str] = set()
        self._tracker = self._track(policy, self._sync, 0)
        self._globals = GlobalsWatcher() if self._config else None
        self._rollout: Rollout | None = None
        self._ahead: Started | None = None  # the rollout that a stream is collecting, or has collected
        self._evaluation: Evaluation | None = None
        self._episode_calls = 0  # of `collect_episodes`, since the seed was set
        self._open_fields: OpenFields = {}
        self._is_idle = False  # whether that has left the environments without episodes
        # The parts of the schema that are taken from one example, each with what gave that.
        self._inferred = {} if "policy_info" in given else {"policy_info": "one trial call of the policy"}
        if observe is not None and "observation" not in given:
            self._inferred["observation"] = "the space or from observe's first result"

        self._pool = self._make_pool(self._config, timeout) if self._config else None
        offered = self._globals.offered if self._globals else {}
        self._groups = WorkerGroups(
            self._pool, factories, observe, offered, self._tracker.needs_torch, self._max_restarts
        )
        self._collector = Collector(self._groups.training, self.spec, self._serving)
        # This runs when the sampler is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = Finalize(self, _shut_down, (self._groups, self._collector, self._background), exitpriority=10)
        self._open(policy, given, maxima, listed)

    @guarded
    def _open(self, policy: Policy | None, given: Mapping[str, Schema], maxima: Mapping[str, Any], listed: int) -> None:
        with self._closing_on_failure():
            self._collector.open(EnvPlan(self._clip_actions), given, maxima, Seeds(self.seed), listed)
            self.workers = self._collector.worker_count if self._pool else 0
            self._begin(policy, try_policy="policy_info" not in given)

    def _begin(self, policy: Policy | None, try_policy: bool) -> None:
        """Start the first episodes in the open environments, complete the schema, and lay the first rollout out."""
        if self._stagger and not all(traits.resets_partially for traits in self._collector.vectors):
            raise cannot_reset_some("stagger")
        limits.check_rollout(self.spec, self.schema)
        self._collector.reset(Seeds(self.seed), True, self._stagger)
        if self._collector.materialize(policy):
            self._tracker = self._track(policy, self._sync, 0)
        if policy is not None and try_policy:
            tracker = self._track(policy, True, 0) if self._sync == "live" else self._tracker  # which has no copy
            self._collector.try_policy(tracker.snapshot(trial=True))
        if self._serving and self._serving.cuda_graph:
            limits.check_fixed_shapes(self.schema)
        self._collector.reserve(1)
        self._groups.training.note_descendants()

    def _stay_in_the_caller(self, timeout: float | None, on_failure: str) -> None:
        """A vector environment that exists already has threads or processes of its own, and cannot move."""
        if type(self)._make_pool is not Sampler._make_pool:  # its whole point is to step somewhere else
            raise ConfigError(f"A {type(self).__name__} needs a function that makes the vector environment.")
        if timeout is not None or on_failure == "restart":
            raise ConfigError(
                "timeout and restarts need a worker that can be killed, but a vector environment that exists already "
                "steps in the caller. Give a function that makes it."
            )
        self._config, self._serving = None, self._serving and self._serving._replace(groups=1, min_batch=None)

    def _make_pool(self, config: WorkerConfig, timeout: float | None) -> Pool:
        return ProcessPool(config, timeout)

    def _place(self) -> Placement:
        """Where the policy runs."""
        if self._serving:
            return Placement("caller", self._serving.device)
        return Placement("workers" if self._config else "caller")

    def _track(self, policy: Policy | None, sync: Sync, version: int) -> PolicyTracker:
        return PolicyTracker(checked_policy(policy), sync, self._place(), version, self._warned)

    def _changed_globals(self, tracker: PolicyTracker) -> Changes:
        """Workers follow the user's globals as they do the policy: at each rollout, or else only at `set_policy`."""
        return self._globals.refresh() if self._globals and tracker.sync is True else self._collector.changes

    @property
    def schema(self) -> dict[str, Schema]:
        """The complete schema: `observation`, `action`, `env_info`, `policy_info` and `state`."""
        return dict(self._collector.schema)

    @property
    def agent_schema(self) -> dict[str, Schema]:
        """The `observation` and `action` of one agent, where the environment has several."""
        return one_agent(self._collector.schema)

    @guarded
    def collect(self) -> Rollout:
        """The next rollout, made with the policy as it is now. It reuses the last one's memory.

        After a stream, it is the rollout that was collected ahead. If the policy has changed since that began, it
        is dropped instead, and new episodes start, as after `reset()`.
        """
        self._settle()
        self._tracker.refresh()
        if (ahead := self._ahead) and (ahead.tracker, ahead.version) != (self._tracker, self._tracker.version):
            self._reset(reseed=False)  # the episodes would otherwise have a hole
        started, self._ahead = self._ahead or self._start(background=False), None
        return self._finish(started)

    @guarded
    def collect_episodes(
        self,
        n: int,
        *,
        seeds: Sequence[int] | None = None,
        options: ResetOptions | Sequence[ResetOptions] = None,
        repeats: int = 1,
        max_steps: int | None = None,
    ) -> Rollout:
        """A rollout [longest, n * repeats] that you own, with one whole episode in each column.

        `rollout.mask` marks the real rows. `n` may exceed B: a free environment takes the next episode. The episodes
        that `collect()` left running are cut.

        Args:
            seeds: one for each episode, for its `reset`. By default they derive from the sampler's seed and the number
                of this call.
            options: for the resets: one dict, or one for each episode. By default, those of `sampler.reset`.
            repeats: how often each episode is played. The copies are adjacent, start alike, differ in `step.random`,
                and share `rollout.group`.
            max_steps: truncates each episode.

        - Without `max_steps`, an endless episode raises `MemoryLimitError` when it would not fit, or at 1,048,576
          steps.
        - The policy is called only for running episodes, and `step.env_id` is the result's column. With
          `cuda_graph=True` the batch stays whole, and an idle row repeats a running one.
        - Where environments are alike and determined by their seed, the bytes do not depend on T, B or the sampler.
          Episodes are dealt to the workers anew every T steps, or every 64 if T is more. A replaced worker's episodes
          are played again.
        - A vector environment plays in waves. `seeds` and `repeats` need a seed for each column, which Gymnasium's Sync
          and Async, `rb.VectorEnv` and ale-py take. A list of `options` needs partial resets.
        """
        n, repeats = checked_counts(n, repeats)
        given_seeds, own_options = checked_seeds(seeds, n), checked_options(options, n, "episodes", bool(self._pool))
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        collector = self._collector
        check_vector_seeds(collector.vectors, given_seeds is not None, repeats)
        check_options(collector.vectors, own_options, lasting=False)
        assembler = Assembler(self.schema, n * repeats)
        self._drop_ahead()
        (tracker := self._tracker).refresh()
        snapshot, collector.changes = tracker.snapshot(), self._changed_globals(tracker)
        starts = episode_starts(Seeds(self.seed).for_episodes(self._episode_calls), given_seeds, own_options, repeats)
        index, tracker.used, self._is_idle = collector.count, True, True
        collector.count, self._episode_calls = index + 1, self._episode_calls + 1
        chunks = Dealer(collector, ((None, start) for start in starts)).play(snapshot, max_steps)
        while chunk := self._next_chunk(chunks):
            assembler.add(chunk)  # if this refuses the episodes' size, the sampler is still sound
        filled, mask = assembler.finish([start.random_key for start in starts])
        rollout = self._rollout_of(filled, index, tracker, tracker.version)
        rollout._hold_episodes(mask, repeats)
        return rollout

    def _next_chunk(self, chunks: Iterator[Chunk]) -> Chunk | None:
        with self._closing_on_failure():
            return next(chunks, None)

    def stream(self) -> Iterator[Rollout]:
        """Rollouts without end, each collected while the caller works on the one before.

        So each uses the policy as it was one rollout earlier. A rollout lasts until the next is asked for.
        The environments are a rollout ahead, which `call`, `get_attr` and `set_attr` wait for.

        When you leave a stream, one rollout is under way, and the next `stream()` begins with it. A `SerialSampler`'s
        stream steps its environments in a background thread, and a `GpuSampler`'s runs its policy in one. That copy of
        the policy shares your classes, so a change to a class's attribute reaches it at once.
        """
        if self._sync == "live":
            raise ConfigError(
                'A stream collects while you train, so with sync="live" a rollout would mix half-made policies. '
                "Use collect(), or sync=True."
            )
        return (self._next_of_stream() for _ in itertools.count())

    @guarded
    def _next_of_stream(self) -> Rollout:
        return self._finish(self._start_ahead())

    def _start_ahead(self) -> Started:
        """Wait for a stream's rollout, which is the result, and start the one after it."""
        if self._ahead is None:
            self._tracker.refresh()
            self._ahead = self._start(background=True)
        self._settle()
        self._tracker.refresh()
        started, self._ahead = self._ahead, self._start(background=True)
        return started

    def _start(self, background: bool) -> Started:
        if self._is_idle:
            self._reset(reseed=False)
        tracker, collector = self._tracker, self._collector
        collector.changes, number = self._changed_globals(tracker), collector.count
        fill = collector.prepare(tracker.snapshot(frozen=background), spare_latest=background)
        tracker.used = True
        self._expire()
        return Started(self._background.start(fill) if background else fill, number, tracker, tracker.version)

    def _finish(self, started: Started) -> Rollout:
        self._expire()
        try:
            filled = started.result()
        except BaseException as error:
            self._close_after(error)
            raise
        self._rollout = self._rollout_of(filled, started.number, started.tracker, started.version)
        return self._rollout

    def _rollout_of(self, filled: Filled, index: int, tracker: PolicyTracker, version: int) -> Rollout:
        storage, ends, crops, restarts, times, stale, lost_writes, _ = filled
        rollout = Rollout(storage, ends, crops, self.source, index, version, tracker.home, restarts, times, stale)
        rollout._open_fields = self._open_fields
        if lost_writes:
            warn_of_lost_writes(lost_writes, self._warned)
        if "reward" not in self._warned and rollout._has_bad_reward():
            t, b, *_ = np.argwhere(~np.isfinite(storage.samples.reward))[0]
            self._tracker.warn_once(
                "reward",
                f"The reward of env {b} at step {t} of rollout {index} is {storage.samples.reward[t, b]}. It "
                "was stored, and spoils every return that includes it. Correct it in the environment, or replace it "
                "in a wrapper such as gymnasium.wrappers.TransformReward.",
            )
        return rollout

    def _expire(self) -> None:
        if self._rollout is not None:
            self._rollout._expire()
            self._rollout = None

    def _settle(self) -> None:
        """Wait for a stream's rollout in progress, so that the environments are free."""
        if self._ahead is not None:
            with self._closing_on_failure():
                self._ahead.result()

    @guarded
    def reset(self, seed: int | None = None, options: ResetOptions | Sequence[ResetOptions] = None) -> None:
        """Start new episodes. With a `seed`, collection goes on as a new sampler with that seed would begin.

        `options`, a dict or a list of B, reaches this reset and every automatic one, until the next `reset`.
        A rollout that a stream has collected ahead is dropped, which leaves a gap in `index`.
        """
        if seed is not None and any(traits.fixed_seeds for traits in self._collector.vectors):
            raise ConfigError("This vector environment's seeds are fixed when it is made. Call reset() without one.")
        own_options = checked_options(options, self.spec.B, "environments", bool(self._pool))
        check_options(self._collector.vectors, own_options, lasting=True)
        if seed is not None:
            self.seed, self._episode_calls = checked_seed(seed), 0
        self._drop_ahead()
        with self._closing_on_failure():
            self._collector.set_options(own_options)
        self._reset(reseed=seed is not None)

    def _drop_ahead(self) -> None:
        if self._ahead:
            with self._closing_on_failure():
                dropped, self._ahead = self._ahead.result(), None
            if isinstance(workers := self._groups.training, InPool):
                workers.restarts[:0] = dropped.restarts

    def _reset(self, reseed: bool) -> None:
        self._drop_ahead()
        seeds = Seeds(self.seed)
        if self._is_idle and not reseed:  # repeats have left some environments with the same generator
            seeds, reseed = seeds.fresh(self._collector.count, 0), True
        with self._closing_on_failure():
            self._collector.changes, self._is_idle = self._changed_globals(self._tracker), False
            self._collector.reset(seeds, reseed, self._stagger)

    @guarded_but_nestable
    def set_policy(self, policy: Policy | None) -> None:
        """Replace the policy, from the next rollout to start."""
        self._collector.materialize(policy)
        self._tracker = self._track(policy, self._sync, self._tracker.version + 1)
        if self._globals and self._sync is not True:
            self._settle()
            self._collector.changes = self._globals.refresh()

    @guarded
    def evaluate(
        self,
        episodes: int,
        *,
        policy: Policy | None = None,
        make_env: MakeEnv | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        schema: Mapping[str, Schema] | None = None,
    ) -> list[Episode]:
        """Play `episodes` whole episodes in new environments, each with a fixed share of them.

        Their seeds differ from the training ones, and are the same at each call with the same `seed`, so that
        policies meet the same instances. `max_steps` truncates each episode. `policy`, `make_env` and parts of
        the `schema` default to the sampler's. The training environments are left alone.

        The fixed shares keep short episodes from being favoured. A parallel sampler evaluates in processes of its own,
        which are kept for the next call unless you give a `make_env`. After a restart, the evaluation begins again. A
        vector environment plays in waves; an instance is made anew from its `env_fns`, a pickled copy or its
        `gym.make_vec` spec, and otherwise needs a `make_env`.

        The new environments lack what `set_attr` set, and the running statistics of wrappers such as
        `NormalizeObservation`. The sampler warns once of each.
        """
        if is_vector(make_env):
            raise ConfigError("evaluate makes environments of its own. Give a function that makes this one.")
        self._settle()
        if make_env is None and self._collector.settings and not self._borrowed:
            self._tracker.warn_once(
                "settings",
                f"evaluate makes new environments, which lack what set_attr gave the training ones: "
                f"{', '.join(self._collector.settings)}. Give evaluate a make_env that sets what it needs.",
            )
        if make_env is None and self._borrowed:
            make_env = self._borrowed.for_evaluation()
        given = {**self.schema, **checked_schema(schema, None)[0]}
        seeds = Seeds(self.seed if seed is None else checked_seed(seed), evaluation=True)
        self._evaluation = evaluation = Evaluation(
            episodes, make_env, max_steps, self.spec, given, seeds, self._clip_actions
        )
        tracker = self._tracker
        # A tracker of its own, so that calling eval() and then train() around this is no change to training's.
        if policy is not None or self._sync is not False:
            tracker = self._track(tracker.policy if policy is None else policy, True, 0)
        try:
            with self._groups.for_evaluation(evaluation.factories, tracker.needs_torch) as workers:
                return evaluation.run(
                    workers, self._serving, self._max_restarts, tracker, self._changed_globals(tracker)
                )
        finally:
            self._evaluation = None

    @guarded
    def state_dict(self, *, environments: bool = True) -> dict[str, Any]:
        """Where collection stands, in plain values, arrays and bytes. The policy is not in it.

        Everything pickled, which is the environments and the workers' generators, is under the key `"pickled"`.
        Without that key, or with `environments=False`, loading unpickles nothing and cuts the episodes.
        In a stream, it waits for the rollout that is under way, and holds that too.

        Its `"version"` is 1, or 2 if some field has no maximum, and `"not_copied"` says which episodes will be cut.

        - Plain Python and NumPy environments are copied, and arrays that are views of one another stay so. A
          `MujocoEnv` is copied with its model and data. A vector environment is copied whole, or not at all.
        - An environment is cut if it otherwise uses `EzPickle`, cannot be pickled, holds a process, pipe, socket or
          shared array, or shares a random generator with another. It is also cut if a part's `__getstate__` or
          `__reduce__` leaves out anything but a lock, a logger, a function or a file for writing.
        - The class attribute `pickles_exactly` overrides that: False cuts, and True vouches for the class's pickling.
        - Not noticed: a set's order, other objects that environments share, and state outside the object, such as in
          globals, `observe`, a frozen policy or a server.
        """
        self._settle()
        self._tracker.refresh()
        if self._is_idle:
            self._reset(reseed=False)
        envs, generators = self._collector.save(switched_on("environments", environments))
        tracker, started, ahead = self._tracker, self._ahead, None
        if started and not any(env.data is None for env in envs):
            ahead = state.ahead_of(started.result(), started.version)
        elif started:  # the environments are past a rollout that cannot be kept, so no episode may go on
            reason = "in a stream, every environment must be copied for any to go on"
            envs = [env._replace(data=None, problem=reason) if env.data else env for env in envs]
        index = started.number if started else self._collector.count
        settings = options = None
        if self._collector.options and environments:
            options = cloudpickle.dumps(self._collector.options)
        if self._collector.settings and any(env.data for env in envs):
            with contextlib.suppress(Exception):  # a SerialSampler takes values that no worker could
                settings = cloudpickle.dumps(self._collector.settings)
        open_fields = cloudpickle.dumps(self._open_fields) if self._open_fields and environments else None
        progress = self.source, self.seed, index, tracker.version, tracker.used
        saved = state.State(*progress, envs, generators, ahead, settings, options, open_fields, self._episode_calls)
        return state.to_dict(saved, self.schema, self.spec.T)

    @guarded
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Resumed:
        """Go on where `state_dict()` was called, with that `source` and the next `index`. Load the policy first.

        The sampler may be of any kind and have any number of workers. An environment that could not be copied
        starts a new episode from a fresh seed, with a warning; the result says which did, and why. This unpickles
        `state_dict["pickled"]`: drop that key from a state that you do not trust.

        T may differ. B, `observation`, `action` and `state` may not, but for maxima that are larger or gone. `seed` and
        `policy_version` are taken over too. A state that does not fit raises `ConfigError`, a damaged one
        `FormatError`, and both leave the sampler as it was. The workers' global generators go on only at the same
        worker count. A stream's saved rollout comes next, unless an environment is cut, T has changed or it does not
        fit: then it is dropped, and every episode is cut. Where all are cut, call `set_attr` again.
        """
        saved = state.from_dict(state_dict, self._collector.storage)
        options, open_fields = state.unpickled(saved.options, list), state.unpickled(saved.open_fields, dict)
        self._settle()
        self._tracker.refresh()
        with self._closing_on_failure():
            if saved.ahead:
                self._expire()
            self.source, self.seed, self._ahead = saved.source, saved.seed, None
            self._tracker.version, self._tracker.used = saved.policy_version, saved.policy_used
            self._episode_calls, self._is_idle = saved.episode_calls, False
            self._open_fields = open_fields or {}
            if options or any(env.data for env in saved.envs):
                self._collector.set_options(options or [None] * self.spec.B)
            index, seeds = saved.next_index, Seeds(self.seed)
            cut, filled = self._collector.load(saved.envs, saved.generators, seeds, index, saved.ahead)
            if len(cut) < self.spec.B:
                self._collector.settings = cloudpickle.loads(saved.settings) if saved.settings else {}
            if filled and saved.ahead:
                self._ahead = Started(lambda: filled, index, self._tracker, saved.ahead.policy_version)
        if cut:
            warn(
                f"The episodes of {len(cut)} of {self.spec.B} environments were cut, and new ones start from fresh "
                f"seeds. For env {min(cut)}, {cut[min(cut)]}."
            )
        return Resumed(cut)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, and return the B results. Wrappers are looked through."""
        return self._each(partial(attributes.call, name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """An attribute of every environment."""
        return self._each(partial(attributes.get, name))

    @guarded_but_nestable
    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment: to one value, or each to its own from a list or tuple of B."""
        if not isinstance(values, list | tuple):
            values = [values] * self.spec.B
        if len(values) != self.spec.B:
            raise ConfigError(
                f"set_attr got {len(values)} values for {self.spec.B} environments. "
                "To give all the same list or tuple, repeat it B times."
            )
        self._settle_for_envs()
        self._collector.put(name, list(values))

    @guarded_but_nestable
    def _each(self, function: EnvFunction) -> list[Any]:
        self._settle_for_envs()
        return self._collector.each(function)

    def _settle_for_envs(self) -> None:
        """Environments in the caller can be reached even in the middle of a rollout, but a busy worker's cannot."""
        if self._pool and self._calls_under_way > 1:
            raise in_another_call()
        self._settle()

    def _before_raising(self, error: BaseException) -> None:
        if isinstance(error, SchemaError):
            self._explain_inferred(error)
        if self._calls_under_way == 1 and not self._background.is_running and self._groups.training.is_broken:
            self._close_after(error)

    def _explain_inferred(self, error: SchemaError) -> None:
        """A value that misses a field which the user never declared."""
        part, *members = error.path.split(".")
        if (origin := self._inferred.get(part)) and "schema={" not in error.fix:
            field = "rb.Ragged((None, ...), dtype)"
            example = f"{{{members[0]!r}: {field}, ...}}" if members else field
            error.fix = (
                f"{error.fix} The shapes and dtypes of {part} were taken from {origin}. If they vary, declare them, "
                f"as in schema={{{part!r}: {example}}}."
            ).lstrip()

    def close(self) -> None:
        """Close the environments and end the workers. The last rollout stays readable.

        So do arrays taken from a rollout, whose memory is freed with the last of them. An environment's `close` delays
        a failure's error by 3 s at most. From a signal handler or another thread, this makes the call under way raise.
        """
        super().close()
        self._ahead = self._rollout = None
        if self._evaluation:
            self._evaluation.halt()
        self._shut_down()
        self._tracker = self._track(None, False, 0)  # the policy's copy may hold shared memory


def _shut_down(groups: WorkerGroups, collector: Collector, background: Background) -> None:
    try:
        groups.stop_replacing()
        collector.halt()
        background.abandon()
        collector.release()
    finally:
        groups.close()
