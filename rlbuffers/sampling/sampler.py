"""What the three samplers have in common, which is their whole interface."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, Literal, NamedTuple, Self

import cloudpickle
import numpy as np

from rlbuffers.buffers.rollout import Episode, Rollout
from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.checks import switched_on, true_or_false, whole_number
from rlbuffers.core.errors import ConfigError, RLBuffersError, SchemaError, warn
from rlbuffers.core.tree import is_module
from rlbuffers.sampling import limits, state
from rlbuffers.sampling.agents.schema import one_agent
from rlbuffers.sampling.arguments import (
    checked_factories,
    checked_observe,
    checked_policy,
    checked_seed,
    checked_spec,
    checked_supervision,
)
from rlbuffers.sampling.collector import Collector, Serving
from rlbuffers.sampling.envs import attributes
from rlbuffers.sampling.envs.factories import Factory, MakeEnv
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.evaluation import Evaluation
from rlbuffers.sampling.host import EnvPlan
from rlbuffers.sampling.policy.snapshots import LocalPolicy, RemotePolicy, Snapshot
from rlbuffers.sampling.schemas import checked_schema
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.sampling.state import Filled, Resumed
from rlbuffers.sampling.vector.source import Borrowed, cannot_reset_some, is_vector
from rlbuffers.sampling.workers.pool import Crew, LocalPool, WorkerPool
from rlbuffers.sampling.workers.restarts import Restarter, is_broken
from rlbuffers.schema import Schema


class _Started(NamedTuple):
    """A rollout that has been set up. `result` fills it, or waits for the thread that does."""

    result: Callable[[], Filled]
    number: int
    tracker: LocalPolicy | RemotePolicy
    version: int


class Sampler:
    """Fills [T, B] rollouts. Construct a `SerialSampler`, a `CpuSampler` or a `GpuSampler`.

    Args:
        make_env: a Gymnasium id, a callable that makes an environment, or a list of B of those. It may make a
            PettingZoo parallel environment, and it may make or be a Gymnasium vector environment.
        policy: `policy(step)` returns actions or a `Decision`. A `torch.nn.Module` gets tensors, any other
            callable gets NumPy arrays, and None acts at random.
        spec: the rollout's size.
        seed: all seeds derive from it. By default it is fresh, and found in `sampler.seed`.
        schema: any of `observation`, `action`, `env_info`, `policy_info` and `state`. The first two default to
            the spaces, and `policy_info` to what one call of the policy returns.
        maxima: the sizes that spaces do not declare, as for `schema_from_space`: `{"max_nodes": 64, ...}`.
        observe: `observe(observation, info)` makes the stored observation.
        clip_actions: hold the environment's copy of an action to its `Box` bounds.
        sync: False freezes the policy as it is now, so that training does not reach the rollouts.
        stagger: truncate each environment once, 1 to `stagger` steps after a `reset()` or the start, so that
            episodes of equal length do not all end together.
        timeout: seconds for one constructor, reset or step, or one call of the policy in a worker. A worker that
            takes longer is killed, and the error shows where it was stuck. By default there is no limit.
        on_failure: with "restart", a worker that dies, times out or raises is replaced, and its environments
            start new episodes. `rollout.restarts` lists these.
        max_restarts: how often one worker may be replaced within one rollout or other call.

    A failure that is raised during a rollout closes the sampler, since its environments are then in mid-step.
    """

    _crew: Crew | None = None  # the workers, if the environments step in any
    _serving: Serving | None = None  # how the caller runs the policy for them, if it does

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Any,
        spec: BatchSpec,
        *,
        seed: int | None = None,
        schema: Mapping[str, Schema] | None = None,
        maxima: Mapping[str, Any] | None = None,
        observe: Observe | None = None,
        clip_actions: bool = False,
        sync: bool = True,
        stagger: int = 0,
        timeout: float | None = None,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 3,
    ) -> None:
        self.spec, self.seed = checked_spec(spec), checked_seed(seed)
        self.source = uuid.uuid4().hex
        given, maxima = checked_schema(schema, maxima)
        self._borrowed = Borrowed(make_env) if is_vector(make_env) else None
        if self._borrowed:
            self._stay_in_the_caller(timeout, on_failure)
        self.workers = len(self._crew.cpus) if self._crew else 0
        limits.check_start(self.spec, given, self.workers)
        factories, listed = checked_factories([self._borrowed] if self._borrowed else make_env, self.spec.B)
        observe = checked_observe(observe)
        self._clip_actions, self._sync = true_or_false("clip_actions", clip_actions), true_or_false("sync", sync)
        self._stagger = whole_number("stagger", stagger, 0)
        self._tracker = self._track(checked_policy(policy), sync, 0)
        timeout = checked_supervision(timeout, on_failure, bool(self._crew))
        max_restarts = whole_number("max_restarts", max_restarts, 0)
        self._rollout: Rollout | None = None
        self._ahead: _Started | None = None
        self._closed_by, self._checks_rewards = "", True
        # The parts of the schema that are taken from one example, each with what gave that.
        self._inferred = {} if "policy_info" in given else {"policy_info": "one trial call of the policy"}
        if observe is not None and "observation" not in given:
            self._inferred["observation"] = "the space or from observe's first result"

        self._restarter: Restarter | None = None
        self._pool: LocalPool | WorkerPool
        if self._crew:
            self._pool = self._start_workers(factories, observe, self._crew, timeout)
            self._restarter = Restarter(self._pool, max_restarts) if on_failure == "restart" else None
        else:
            self._pool = LocalPool(factories, observe)
        parts = contextlib.ExitStack()
        parts.callback(self._pool.close)
        # This runs when the sampler is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = Finalize(self, parts.close, exitpriority=10)
        with self._guard(fatal=True):
            self._collector = Collector(self._pool, "training", self.spec, self._serving, self._restarter)
            parts.callback(self._collector.stop)
            self._collector.open(EnvPlan(clip_actions), given, maxima, Seeds(self.seed), listed)
            self.workers = self._pool.size if self._crew else 0
            self._begin(policy, probe="policy_info" not in given)

    def _begin(self, policy: Any, probe: bool) -> None:
        """Start the first episodes in the open environments, complete the schema, and lay the first rollout out."""
        if self._stagger and not all(traits.resets_partially for traits in self._collector.vectors):
            raise cannot_reset_some("stagger")
        limits.check_rollout(self.spec, self.schema)
        self._collector.reset(Seeds(self.seed), True, self._stagger)
        if self._collector.materialize(policy):
            self._tracker = self._track(policy, self._sync, 0)
        if policy is not None and probe:
            self._collector.probe(self._tracker.snapshot(trial=True))
        self._collector.reserve(1)
        self._pool.note_strays()

    def _stay_in_the_caller(self, timeout: Any, on_failure: Any) -> None:
        """A vector environment that exists already has threads or processes of its own, and cannot move."""
        if type(self)._start_workers is not Sampler._start_workers:  # its whole point is to step somewhere else
            raise ConfigError(f"A {type(self).__name__} needs a function that makes the vector environment.")
        if timeout is not None or on_failure == "restart":
            raise ConfigError(
                "timeout and restarts need a worker that can be killed, but a vector environment that exists already "
                "steps in the caller. Give a function that makes it."
            )
        self._crew, self._serving = None, self._serving and dataclasses.replace(self._serving, groups=1)

    def _start_workers(
        self, factories: Sequence[Factory], observe: Observe | None, crew: Crew, timeout: float | None
    ) -> WorkerPool:
        return WorkerPool(factories, observe, Seeds(self.seed), crew, timeout)

    def _track(self, policy: Any, sync: bool, version: int) -> LocalPolicy | RemotePolicy:
        if self._crew and not self._serving:
            return RemotePolicy(policy, sync, version)
        return LocalPolicy(policy, sync, version, self._serving.device if self._serving else "cpu")

    @property
    def schema(self) -> dict[str, Schema]:
        """The complete schema: `observation`, `action`, `env_info`, `policy_info` and `state`."""
        return dict(self._collector.schema)

    @property
    def agent_schema(self) -> dict[str, Schema]:
        """The `observation` and `action` of one agent, where the environment has several."""
        return one_agent(self._collector.schema)

    def collect(self) -> Rollout:
        """The next rollout, made with the policy as it is now. It reuses the last one's memory.

        After a stream, it is the rollout that was collected ahead. If the policy has changed since that began, it
        is dropped instead, and new episodes start, as after `reset()`.
        """
        with self._guard():
            self._settle()
            self._tracker.refresh()
            ahead = self._ahead
            if ahead and (ahead.tracker, ahead.version) != (self._tracker, self._tracker.version):
                self.reset()  # the episodes would otherwise have a hole
            started, self._ahead = self._ahead or self._start(background=False), None
            return self._finish(started)

    def stream(self) -> Iterator[Rollout]:
        """Rollouts without end, each collected while the caller works on the one before.

        So each uses the policy as it was one rollout earlier. A rollout lasts until the next is asked for.
        The environments are a rollout ahead, which `call`, `get_attr` and `set_attr` wait for.
        """
        while True:
            with self._guard():
                if self._ahead is None:
                    self._tracker.refresh()
                    self._ahead = self._start(background=True)
                self._settle()
                self._tracker.refresh()
                started, self._ahead = self._ahead, self._start(background=True)
                rollout = self._finish(started)
            yield rollout

    def _start(self, background: bool) -> _Started:
        tracker = self._tracker
        fill = self._collector.prepare(_snapshot(tracker, frozen=background), spare_latest=background)
        self._expire()
        number = self._collector.count
        result = self._collector.in_background(fill).result if background else fill
        return _Started(result, number, tracker, tracker.version)

    def _finish(self, started: _Started) -> Rollout:
        self._expire()
        with self._guard(fatal=True):
            storage, ends, crops, restarts, times, stale = started.result()
        policy = started.tracker.policy
        device = (device_of(policy) or "cpu") if is_module(policy) else None
        self._rollout = Rollout(
            storage, ends, crops, self.source, started.number, started.version, device, restarts, times, stale
        )
        if self._checks_rewards and self._rollout._has_bad_reward():
            self._checks_rewards = False
            t, b = np.argwhere(~np.isfinite(storage.samples.reward))[0]
            warn(
                f"The reward of env {b} at step {t} of rollout {started.number} is {storage.samples.reward[t, b]}. It "
                "was stored, and spoils every return that includes it. Correct it in the environment, or replace it "
                "in a wrapper such as gymnasium.wrappers.TransformReward."
            )
        return self._rollout

    def _expire(self) -> None:
        if self._rollout is not None:
            self._rollout._expire()
            self._rollout = None

    def _settle(self) -> None:
        """Wait for a stream's rollout in progress, so that the environments are free."""
        if self._ahead is not None:
            with self._guard(fatal=True):
                self._ahead.result()

    def reset(self, seed: int | None = None) -> None:
        """Start new episodes. With a `seed`, collection goes on as a new sampler with that seed would begin.

        A rollout that a stream has collected ahead is dropped, which leaves a gap in `index`.
        """
        if seed is not None and any(traits.fixed_seeds for traits in self._collector.vectors):
            raise ConfigError("This vector environment's seeds are fixed when it is made. Call reset() without one.")
        self.seed = self.seed if seed is None else checked_seed(seed)
        with self._guard(fatal=True):
            self._settle()
            if self._ahead and self._restarter:
                self._restarter.unreported[:0] = self._ahead.result().restarts
            self._ahead = None
            self._collector.reset(Seeds(self.seed), seed is not None, self._stagger)

    def set_policy(self, policy: Any) -> None:
        """Replace the policy, from the next rollout to start."""
        with self._guard():
            self._collector.materialize(policy)
            self._tracker = self._track(checked_policy(policy), self._sync, self._tracker.version + 1)

    def evaluate(
        self,
        episodes: int,
        *,
        policy: Any = None,
        make_env: MakeEnv | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        schema: Mapping[str, Schema] | None = None,
    ) -> list[Episode]:
        """Play `episodes` whole episodes in new environments, each with a fixed share of them.

        Their seeds differ from the training ones, and are the same at each call with the same `seed`, so that
        policies meet the same instances. `max_steps` truncates each episode. `policy`, `make_env` and parts of
        the `schema` default to the sampler's. The training environments are left alone.
        """
        if is_vector(make_env):
            raise ConfigError("evaluate makes environments of its own. Give a function that makes this one.")
        if make_env is None and self._borrowed:
            with self._guard():
                self._settle()
                make_env = self._borrowed.for_evaluation()
        given = {**self.schema, **checked_schema(schema, None)[0]}
        seeds = Seeds(self.seed if seed is None else checked_seed(seed), evaluation=True)
        evaluation = Evaluation(episodes, make_env, max_steps, self.spec, given, seeds, self._clip_actions)
        with self._guard():
            self._settle()
            tracker = self._tracker
            if policy is not None or self._sync:
                tracker = self._track(checked_policy(tracker.policy if policy is None else policy), True, 0)
            snapshot = partial(_snapshot, tracker, frozen=False)
            return evaluation.run(self._pool, self._serving, self._restarter, self._collector, snapshot)

    def state_dict(self, *, environments: bool = True) -> dict[str, Any]:
        """Where collection stands, in plain values, arrays and bytes. The policy is not in it.

        Everything pickled, which is the environments and the workers' generators, is under the key `"pickled"`.
        Without that key, or with `environments=False`, loading unpickles nothing and cuts the episodes.
        In a stream, it waits for the rollout that is under way, and holds that too.
        """
        with self._guard():
            self._settle()
            self._tracker.refresh()
            envs, generators = self._collector.save(switched_on("environments", environments))
            tracker, started, ahead = self._tracker, self._ahead, None
            if started and not any(env.data is None for env in envs):
                ahead = state.ahead_of(started.result(), started.version)
            elif started:  # the environments are past a rollout that cannot be kept, so no episode may go on
                reason = "in a stream, every environment must be copied for any to go on"
                envs = [env._replace(data=None, problem=reason) if env.data else env for env in envs]
            index = started.number if started else self._collector.count
            settings = None
            if self._collector.settings and any(env.data for env in envs):
                with contextlib.suppress(Exception):  # a SerialSampler takes values that no worker could
                    settings = cloudpickle.dumps(self._collector.settings)
            progress = self.source, self.seed, index, tracker.version, tracker.used
            saved = state.State(*progress, envs, generators, ahead, settings)
            return state.to_dict(saved, self.schema, self.spec.T)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Resumed:
        """Go on where `state_dict()` was called, with that `source` and the next `index`. Load the policy first.

        The sampler may be of any kind and have any number of workers. An environment that could not be copied
        starts a new episode from a fresh seed, with a warning; the result says which did, and why. This unpickles
        `state_dict["pickled"]`: drop that key from a state that you do not trust.
        """
        with self._guard():
            saved = state.from_dict(state_dict, self._collector.storage)
            self._settle()
            self._tracker.refresh()
        with self._guard(fatal=True):
            if saved.ahead:
                self._expire()
            self.source, self.seed, self._ahead = saved.source, saved.seed, None
            self._tracker.version, self._tracker.used = saved.policy_version, saved.policy_used
            index, seeds = saved.next_index, Seeds(self.seed)
            cut, filled = self._collector.load(saved.envs, saved.generators, seeds, index, saved.ahead)
            if len(cut) < self.spec.B:
                self._collector.settings = cloudpickle.loads(saved.settings) if saved.settings else {}
            if filled and saved.ahead:
                self._ahead = _Started(lambda: filled, index, self._tracker, saved.ahead.policy_version)
        if cut:
            warnings.warn(
                f"The episodes of {len(cut)} of {self.spec.B} environments were cut, and new ones start from fresh "
                f"seeds. For env {min(cut)}, {cut[min(cut)]}.",
                RuntimeWarning,
                stacklevel=2,
            )
        return Resumed(cut)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, and return the B results. Wrappers are looked through."""
        return self._each(partial(attributes.call, name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """An attribute of every environment."""
        return self._each(partial(attributes.get, name))

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment: to one value, or each to its own from a list or tuple of B."""
        if not isinstance(values, list | tuple):
            values = [values] * self.spec.B
        if len(values) != self.spec.B:
            raise ConfigError(
                f"set_attr got {len(values)} values for {self.spec.B} environments. "
                "To give all the same list or tuple, repeat it B times."
            )
        with self._guard():
            self._settle()
            self._collector.put(name, list(values))

    def _each(self, function: Callable[[Any, int], Any], recompile: bool = True) -> list[Any]:
        with self._guard():
            self._settle()
            return self._collector.each(function, recompile)

    @contextlib.contextmanager
    def _guard(self, fatal: bool = False) -> Iterator[None]:
        """Refuse to work once closed, and close on a failure that leaves the environments in mid-command."""
        if self._closed_by:
            raise RLBuffersError(f"This sampler was closed by {self._closed_by}. Make a new one.")
        try:
            yield
        except BaseException as error:
            if self._closed_by == "close()" and isinstance(error, Exception):  # by a signal handler or another thread
                raise RLBuffersError("This sampler was closed by close() while it was at work.") from None
            if isinstance(error, SchemaError):
                self._explain_inferred(error)
            if fatal or (not self._collector.streaming and is_broken(self._pool, self._restarter)):
                self._closed_by = self._closed_by or f"an earlier {type(error).__name__}"
                self.close()
            raise

    def _explain_inferred(self, error: SchemaError) -> None:
        """A value that misses a field which the user never declared."""
        part, *members = error.path.split(".")
        if (origin := self._inferred.get(part)) and "schema={" not in error.fix:
            field = "rb.Ragged((longest, ...), dtype)"
            example = f"{{{members[0]!r}: {field}, ...}}" if members else field
            error.fix = (
                f"{error.fix} The shapes and dtypes of {part} were taken from {origin}. If they vary, declare them, "
                f"as in schema={{{part!r}: {example}}}."
            ).lstrip()

    def close(self) -> None:
        """Close the environments and end the workers. The last rollout stays readable."""
        self._closed_by = self._closed_by or "close()"
        self._ahead = self._rollout = None
        self._shut_down()
        self._tracker = LocalPolicy(None, False)  # a large policy's copy may hold shared memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a sampler owns live environments, and cannot be pickled")


def _snapshot(tracker: LocalPolicy | RemotePolicy, frozen: bool) -> Snapshot | None:
    return None if tracker.policy is None else tracker.snapshot(frozen=frozen)
