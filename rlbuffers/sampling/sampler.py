"""What the three samplers have in common, which is their whole interface."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from rlbuffers.buffers.rollout import End, Episode, Rollout
from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.errors import ConfigError, RLBuffersError, whole_number
from rlbuffers.core.text import describe
from rlbuffers.core.tree import is_module
from rlbuffers.sampling import attributes
from rlbuffers.sampling.collector import Collector, Filled, Serving
from rlbuffers.sampling.describe import checked_schema
from rlbuffers.sampling.envs import Observe
from rlbuffers.sampling.factories import MakeEnv, factories_for
from rlbuffers.sampling.host import EnvPlan
from rlbuffers.sampling.pool import Crew, LocalPool, WorkerPool
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.snapshots import LocalPolicy, RemotePolicy, Snapshot
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.schema import Schema

_EVALUATION_STEPS = 32  # between looks at whether every quota is met


class Options(TypedDict, total=False):
    """The keyword arguments that every sampler takes; `Sampler` describes them."""

    seed: int | None
    schema: Mapping[str, Schema] | None
    maxima: Mapping[str, Any] | None
    observe: Observe | None
    clip_actions: bool
    sync: bool
    stagger: int


class _Started(NamedTuple):
    result: Callable[[], Filled]
    number: int
    tracker: LocalPolicy | RemotePolicy
    version: int


class Sampler:
    """Fills [T, B] rollouts. Construct a `SerialSampler`, a `CpuSampler` or a `GpuSampler`.

    Args:
        make_env: a Gymnasium id, a callable that makes an environment, or a list of B of those.
        policy: `policy(step)` returns actions or a `Decision`. A `torch.nn.Module` gets tensors, any other
            callable gets NumPy arrays, and None acts at random.
        spec: the rollout's size.
        seed: all seeds derive from it. By default it is fresh, and found in `sampler.seed`.
        schema: any of `observation`, `action`, `env_info`, `policy_info` and `state`. The first two default to
            the spaces, and `policy_info` to what one call of the policy returns.
        maxima: the sizes that spaces do not declare, as for `schema_from_space`: `{"max_nodes": 64, ...}`.
        observe: `observe(observation, info)` makes the stored observation.
        clip_actions: hold the environment's copy of an action to its `Box` bounds.
        sync: with False, the policy is copied once, and later changes to it are not followed.
        stagger: truncate each environment once, 1 to `stagger` steps after a `reset()` or the start, so that
            episodes of equal length do not all end together.

    A failure during a rollout closes the sampler, since its environments are then in mid-step.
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
    ) -> None:
        self.spec, self.seed = checked_spec(spec), _checked_seed(seed)
        self.source = uuid.uuid4().hex
        given, maxima = checked_schema(schema, maxima)
        factories = factories_for(make_env, self.spec.B)
        if observe is not None and not callable(observe):
            raise ConfigError(f"observe must be a function of (observation, info), got {describe(observe)}.")
        self._clip_actions, self._sync = clip_actions, sync
        self._stagger = whole_number("stagger", stagger, 0)
        self._tracker = self._track(_checked_policy(policy), sync, 0)
        self._count = 0
        self._rollout: Rollout | None = None
        self._ahead: _Started | None = None
        self._closed_by = ""

        self.workers = len(self._crew.cpus) if self._crew else 0
        self._pool: LocalPool | WorkerPool = (
            WorkerPool(factories, observe, Seeds(self.seed), self._crew)
            if self._crew
            else LocalPool(factories, observe)
        )
        self._collector = Collector(self._pool, "training", self.spec, self._serving)
        # This runs when the sampler is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = Finalize(self, _shut_down, (self._collector, self._pool), exitpriority=10)
        with self._guard(fatal=True):
            self._collector.open(EnvPlan(clip_actions), given, maxima, Seeds(self.seed))
            self._collector.reset(Seeds(self.seed), True, self._stagger)
            if self._collector.materialize(policy):
                self._tracker = self._track(policy, sync, 0)
            if policy is not None and "policy_info" not in given:
                self._collector.probe(self._tracker.snapshot(trial=True))
            self._collector.reserve(1)

    def _track(self, policy: Any, sync: bool, version: int) -> LocalPolicy | RemotePolicy:
        if self._crew and not self._serving:
            return RemotePolicy(policy, sync, version)
        return LocalPolicy(policy, sync, version, self._serving.device if self._serving else "cpu")

    @property
    def schema(self) -> dict[str, Schema]:
        """The complete schema: `observation`, `action`, `env_info`, `policy_info` and `state`."""
        return dict(self._collector.schema)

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
        self._count += 1
        result = self._collector.in_background(fill).result if background else fill
        return _Started(result, self._count - 1, tracker, tracker.version)

    def _finish(self, started: _Started) -> Rollout:
        self._expire()
        with self._guard(fatal=True):
            filled = started.result()
        policy = started.tracker.policy
        device = (device_of(policy) or "cpu") if is_module(policy) else None
        self._rollout = Rollout(*filled, self.source, started.number, started.version, device)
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
        self.seed = self.seed if seed is None else _checked_seed(seed)
        with self._guard(fatal=True):
            self._settle()
            self._ahead = None
            self._collector.reset(Seeds(self.seed), seed is not None, self._stagger)

    def set_policy(self, policy: Any) -> None:
        """Replace the policy, from the next rollout to start."""
        with self._guard():
            self._collector.materialize(policy)
            self._tracker = self._track(_checked_policy(policy), self._sync, self._tracker.version + 1)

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
        available = len(make_env) if isinstance(make_env, list | tuple) and make_env else self.spec.B
        quotas = [len(share) for share in split(range(whole_number("episodes", episodes)), available)]
        factories = None if make_env is None else factories_for(make_env, available)
        limit = None if max_steps is None else whole_number("max_steps", max_steps)
        given = {**self.schema, **checked_schema(schema, None)[0], "env_info": {}, "policy_info": {}}
        seeds = Seeds(self.seed if seed is None else _checked_seed(seed), evaluation=True)
        with self._guard():
            self._settle()
            tracker = self._tracker
            if policy is not None or self._sync:
                tracker = self._track(_checked_policy(tracker.policy if policy is None else policy), True, 0)
            spec = BatchSpec(min(self.spec.T, _EVALUATION_STEPS), len(quotas))
            collector = Collector(self._pool, "evaluation", spec, self._serving)
            ends: list[End] = []
            try:
                collector.open(EnvPlan(self._clip_actions, factories, quotas, limit), given, {}, seeds)
                collector.reset(seeds, True)
                snapshot = _snapshot(tracker, frozen=False)
                while len(ends) < episodes:
                    ends += collector.prepare(snapshot)().ends
            except Exception:
                collector.wind_down()  # training is unharmed, and can go on if the workers come to rest
                raise
            finally:
                collector.stop()
                if not self._pool.busy:
                    collector.dismiss()
        return [Episode(b, length, total) for _, b, _, length, total, _ in sorted(ends, key=lambda end: end[1])]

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
        self._each(partial(attributes.put, name, values))

    def _each(self, function: Callable[[Any, int], Any]) -> list[Any]:
        with self._guard():
            self._settle()
            return self._collector.each(function)

    @contextlib.contextmanager
    def _guard(self, fatal: bool = False) -> Iterator[None]:
        """Refuse to work once closed, and close on a failure that leaves the environments in mid-command."""
        if self._closed_by:
            raise RLBuffersError(f"This sampler was closed by {self._closed_by}. Make a new one.")
        try:
            yield
        except BaseException as error:
            if fatal or (not self._collector.streaming and self._pool.busy):
                self._closed_by = self._closed_by or f"an earlier {type(error).__name__}"
                self.close()
            raise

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


def checked_spec(spec: Any) -> BatchSpec:
    if not isinstance(spec, BatchSpec | tuple) or len(tuple(spec)) != 2:
        raise ConfigError(f"spec must be an rb.BatchSpec(T, B), got {describe(spec)}.")
    return BatchSpec(*spec)


def _checked_seed(seed: Any) -> int:
    return int(np.random.default_rng().integers(2**63)) if seed is None else whole_number("seed", seed, 0)


def _checked_policy(policy: Any) -> Any:
    if policy is not None and (not callable(policy) or isinstance(policy, type)):
        raise ConfigError(f"policy must be a function of a step, a module, or None, got {describe(policy)}.")
    return policy


def _snapshot(tracker: LocalPolicy | RemotePolicy, frozen: bool) -> Snapshot | None:
    return None if tracker.policy is None else tracker.snapshot(frozen=frozen)


def _shut_down(collector: Collector, pool: LocalPool | WorkerPool) -> None:
    try:
        collector.stop()
    finally:
        pool.close()
