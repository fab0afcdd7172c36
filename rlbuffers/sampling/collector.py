"""One set of environments on some workers, with the storages that they fill."""

from __future__ import annotations

import itertools
import marshal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from rlbuffers.buffers.rollout import End, Restart, Times
from rlbuffers.buffers.storage import Storage
from rlbuffers.buffers.tensors import device_of, to_torch
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.tree import is_module
from rlbuffers.envs import attributes
from rlbuffers.envs.factories import miscounted
from rlbuffers.envs.opening import mixed_kinds
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import EnvFunction, ResetOptions
from rlbuffers.envs.vector.vendors import VectorTraits, cannot_reset_some
from rlbuffers.sampling.backlog import Backlog
from rlbuffers.sampling.episodes.player import Order, Segment
from rlbuffers.sampling.loop import ENVIRONMENTS, POLICY, Signals
from rlbuffers.sampling.policy.actor import call_module
from rlbuffers.sampling.policy.module_globals import Changes
from rlbuffers.sampling.policy.replica import PolicyCopy
from rlbuffers.sampling.policy.server import Server, ServerConfig, Target
from rlbuffers.sampling.policy.tracker import LocalPolicy, Snapshot
from rlbuffers.sampling.spec import BatchSpec, EnvSlice, slices_for
from rlbuffers.sampling.state import Ahead, Filled, SavedEnv
from rlbuffers.sampling.worker import (
    CHUNKS,
    FIRST,
    ORIGIN,
    SECOND,
    Acting,
    CallerActs,
    Collected,
    EnvPlan,
    RolloutWorker,
)
from rlbuffers.sampling.worker_groups import CallersPart, InCaller, InPool
from rlbuffers.schema import Schema
from rlbuffers.schema.heap import gathered
from rlbuffers.workers.messages import Call, in_order

_CHUNK_STEPS = 64  # at most, between two deals of whole episodes
_CALLER_ACTS = CallerActs()


class PackedEnds:
    """The episodes' ends as each worker sent them. They are unpacked only when read, since the workers stand idle for
    as long as the caller takes over a rollout."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[End]:
        return (end for part in self._parts if part for end in marshal.loads(part))


class Collector:
    """`changes` is what the workers are to know of the user's globals: set it before `open` and before each rollout."""

    def __init__(self, workers: InCaller | InPool, spec: BatchSpec, serving: ServerConfig | None) -> None:
        self.workers, self._spec, self._serving = workers, spec, serving
        self.changes: Changes = {}
        self.vectors: list[VectorTraits] = []  # of each vector environment, if the columns are in any
        self.schema: dict[str, Schema] = {}
        self.count = 0  # rollouts begun
        self._backlog: Backlog | None = None
        self._server: Server | None = None
        self._storages: dict[int, Storage] = {}  # by key. With a backlog, the SECOND has only a few steps
        self._latest = ORIGIN
        self._calls: dict[int, Call] = {}  # the last for each storage: a worker can repeat a call without its pickle
        # What a replacement must be told.
        self._plan, self._seeds, self._is_open = EnvPlan(), Seeds(0), False
        self._stagger: int | None = None  # None until the first reset
        self.settings: dict[str, EnvFunction] = {}
        self.options: list[ResetOptions] | None = None  # of each column's resets, once any were set
        self._lay_out(1)

    def _lay_out(self, width: int) -> None:
        indices, groups = self.workers.indices, self._serving.groups if self._serving else 1
        self._slices = slices_for(self._spec.B, indices, groups, width)
        self.columns: dict[int, list[int]] = {}  # by worker
        for each in sorted(self._slices):
            self.columns.setdefault(each.worker, []).extend(each.columns)
        spare_core, served_apart = usable_cores() > len(self.columns), bool(self._serving and self._serving.min_batch)
        self._signals = Signals(self._slices, self.workers.shared, spare_core, served_apart)

    @property
    def B(self) -> int:
        """An evaluation's is rounded to whole vector environments."""
        return self._spec.B

    @property
    def worker_count(self) -> int:
        return len(self.columns)

    @property
    def storage(self) -> Storage:
        """One of those for rollouts."""
        return self._storages[FIRST]

    # Starting.

    def open(
        self, plan: EnvPlan, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds, listed: int = 0
    ) -> None:
        """Make the environments, and learn what the user did not declare. `listed` counts a list of factories."""
        self._plan, self._seeds = plan, seeds
        if any(found := self._open_all(reseed=plan.evaluating)):
            self._open_vectors(found, listed)
        elif listed and not plan.evaluating and listed != self._spec.B:
            raise miscounted(listed, self._spec.B)
        self._is_open = True
        self.schema = self._ask_first(RolloutWorker.complete_schema, given, maxima, seeds)
        self._add_storage(ORIGIN, 0)
        if self._serving:
            edges = {each.group: each.columns.stop for each in self._slices}.values()
            groups = [range(*pair) for pair in itertools.pairwise([0, *edges])]
            self._server = Server(groups, self._signals, self._serving, plan.evaluating)

    def _open_all(self, reseed: bool = False) -> list[list[VectorTraits]]:
        """An evaluation's workers may have served before, and `reseed` their generators to play alike each time."""
        self.workers.use(self.columns, self._seeds)
        first = self.workers.indices.start
        return self._ask_each(
            {w: self._opening(w, self._seeds.process(w - first) if reseed else None) for w in self.columns}
        )

    def _opening(self, worker: int, seed: int | None = None) -> Call:
        return Call(RolloutWorker.open, (self._slices_of(worker), self._signals, self._plan, self.changes, seed))

    def _slices_of(self, *workers: int) -> list[EnvSlice]:
        return [each for each in self._slices if each.worker in workers]

    def _open_vectors(self, found: list[list[VectorTraits]], listed: int) -> None:
        """Share the columns out again, in whole vector environments."""
        if not all(found):
            raise mixed_kinds()
        (T, B), first = self._spec, found[0][0]
        count = min(listed, B) if listed and self._plan.evaluating else -(-B // first.width)
        if not self._plan.evaluating and (count * first.width != B or listed not in (0, count)):
            raise _misfit(first.width, listed, B)
        if first.lags and isinstance(self.workers, InPool) and self.workers.max_restarts is not None:
            raise cannot_reset_some('on_failure="restart"')
        self._spec, self._plan = BatchSpec(T, count * first.width), self._plan._replace(width=first.width)
        self._lay_out(first.width)
        self.vectors = [traits for own in self._open_all() for traits in own]
        if not all(map(first.is_like, self.vectors)):
            raise mixed_kinds()
        if len(set(seeds := [seed for traits in self.vectors for seed in traits.fixed_seeds])) < len(seeds):
            raise ConfigError(
                "These vector environments were made with the same seeds, which a reset cannot change, so their "
                f"columns would repeat one another. Make one of size B, or give a list with seeds {first.width} apart."
            )

    def _catch_up(self, worker: int, life: int) -> tuple[Seeds, Call]:
        """The calls that bring a restarted worker up to date: environments, memory, attributes, then a reset."""
        seeds, calls = self._seeds.fresh(self.count, life), list[Call]()
        if self._is_open:  # otherwise it will be asked to open, whatever it failed in
            calls = [self._opening(worker), *(Call(RolloutWorker.attach, pair) for pair in self._storages.items())]
            calls += [Call(RolloutWorker.each, (setting,)) for setting in self.settings.values()]
            if self.options:
                calls.append(Call(RolloutWorker.set_options, (self.options,)))
            if self._stagger is not None:
                calls.append(Call(RolloutWorker.reset, (seeds, True, self._stagger, self.changes)))
        return seeds, Call(in_order, tuple(calls))

    def set_options(self, options: list[ResetOptions]) -> None:
        if self.options or any(each is not None for each in options):
            self._ask(RolloutWorker.set_options, options)
            self.options = options

    def reset(self, seeds: Seeds, reseed: bool, stagger: int = 0) -> None:
        self._seeds, self._stagger, self._latest = seeds, stagger, ORIGIN
        self._reset(seeds, reseed, None)

    def _reset(self, seeds: Seeds, reseed: bool, only: set[int] | None) -> None:
        self._ask(
            RolloutWorker.reset,
            seeds,
            reseed,
            self._stagger,
            self.changes,
            only,
            again=False,
            fills=self._storages[ORIGIN],
        )
        if self._backlog:
            self._backlog.clear(self._storages[ORIGIN])

    def materialize(self, policy: Any) -> bool:
        """Call a module that has lazy layers, or each copy would draw weights of its own. Whether it had any."""
        if not is_module(policy) or not any(map(sys.modules["torch"].nn.parameter.is_lazy, policy.parameters())):
            return False
        step = to_torch(gathered(self._storages[ORIGIN].following), device_of(policy))
        call_module(policy, step)
        return True

    def try_policy(self, snapshot: Snapshot) -> None:
        """Complete the schema with what one call of the policy returns."""
        if self._server and isinstance(snapshot, LocalPolicy):
            self.schema["policy_info"] = self._server.try_policy(self._storages[ORIGIN], snapshot.policy)
        else:
            self.schema["policy_info"] = self._ask_first(RolloutWorker.try_policy, snapshot)

    def reserve(self, count: int) -> None:
        """See that there are `count` storages for rollouts."""
        for key in (FIRST, SECOND)[:count]:
            if key not in self._storages:
                self._add_storage(key, self._spec.T)

    def _add_storage(self, key: int, T: int) -> None:
        is_local = isinstance(self.workers, InCaller) or self.workers.pool.is_local
        writers = len(self.workers.indices) if is_local else 0  # each costs a file, if some field has no maximum
        storage = Storage(self.schema, T, self._spec.B, self.workers.shared, workers=writers)
        self._ask(RolloutWorker.attach, key, storage)
        self._storages[key] = storage

    # Collecting.

    def prepare(self, snapshot: Snapshot, spare_latest: bool = False) -> Callable[[], Filled]:
        """Set a rollout up, into the latest one's storage unless that is to be spared. The result fills it."""
        if self.vectors and self.vectors[0].lags:
            return self._prepare_with_backlog(snapshot, spare_latest)
        key = self._spare_key if spare_latest else self._latest or FIRST
        if key not in self._storages:
            self.reserve(key)
        fill, self._latest, self.count = self._filler(key, snapshot), key, self.count + 1
        return fill

    @property
    def chunk_steps(self) -> int:
        return min(self._spec.T, _CHUNK_STEPS)

    def play(self, snapshot: Snapshot, orders: Mapping[int, Order]) -> Filled:
        """One chunk of whole episodes, with an order for each worker. Before the next rollout, call `reset`."""
        if CHUNKS not in self._storages:
            self._add_storage(CHUNKS, self.chunk_steps)
        fill, self._latest = self._filler(CHUNKS, snapshot, orders=orders), CHUNKS
        return fill()

    @property
    def _spare_key(self) -> int:
        return SECOND if self._latest == FIRST else FIRST

    def _prepare_with_backlog(self, snapshot: Snapshot, spare_latest: bool) -> Callable[[], Filled]:
        if self._backlog is None:
            self.reserve(FIRST)
            self._add_storage(SECOND, -(-self._spec.T // 8))
            self._backlog = Backlog(self.schema, *self._spec)
            self._backlog.clear(self._storages[ORIGIN])
        # The short runs belong to the same rollout, so the policy keeps in them what it has written to itself.
        going_on = snapshot._replace(undoes_writes=False) if isinstance(snapshot, PolicyCopy) else snapshot
        long, short = self._filler(FIRST, snapshot), self._filler(SECOND, going_on)
        self.count, self._latest = self.count + 1, FIRST
        return self._backlog.filler(long, short, spare_latest)

    def upcoming(self, snapshot: Snapshot, changes: Changes) -> tuple[Call, Storage]:
        """What the next `prepare` of a stream will send, and the storage that it will fill."""
        return Call(RolloutWorker.collect, (self._spare_key, snapshot, changes)), self._storages[self._spare_key]

    def _call(self, key: int, acting: Acting) -> Call:
        last = self._calls.get(key)
        if last is None or last.arguments[1] is not acting or last.arguments[2] is not self.changes:
            self._calls[key] = last = Call(RolloutWorker.collect, (key, acting, self.changes), plain=True)
        return last

    def _filler(self, key: int, snapshot: Snapshot, orders: Mapping[int, Order] | None = None) -> Callable[[], Filled]:
        workers, server, storage = self.workers, self._server, self._storages[key]
        acting: Acting = snapshot
        callers_part: CallersPart | None = None
        if server and isinstance(snapshot, LocalPolicy):
            target = Target(storage, self._storages[self._latest], key == CHUNKS)
            if isinstance(workers, InPool):
                acting = _CALLER_ACTS
                callers_part = server.serving(workers, self._slices, snapshot, self._storages[ORIGIN], target)
            else:
                acting = CallerActs(server.in_same_process(snapshot, target))
        return partial(self._fill, key, acting, orders, callers_part)

    def _fill(
        self, key: int, acting: Acting, orders: Mapping[int, Order] | None, callers_part: CallersPart | None
    ) -> Filled:
        workers, storage, began = self.workers, self._storages[key], time.perf_counter()
        if isinstance(workers, InCaller):
            parts, restarts = [workers.worker.collect(key, acting, self.changes, orders[0] if orders else None)], []
        else:
            if orders:
                calls = {w: Call(RolloutWorker.collect, (key, acting, self.changes, own)) for w, own in orders.items()}
            else:
                calls = dict.fromkeys(self.columns, self._call(key, acting))
            parts = workers.ask(calls, self._catch_up, callers_part=callers_part, fills=storage)
            restarts = workers.take_restarts()
        return self._combined(storage, parts, restarts, time.perf_counter() - began)

    def _combined(self, storage: Storage, parts: list[Collected], restarts: list[Restart], seconds: float) -> Filled:
        crops, policy = self._server.take_totals() if self._server else ({}, 0.0)
        ends, environments = [], 0.0
        lost_writes: list[str] = []
        segments: list[Segment] = []
        for own_ends, own_crops, own_seconds, own_lost_writes, own_segments in parts:
            environments += own_seconds[ENVIRONMENTS] / len(parts)
            policy += own_seconds[POLICY] / len(parts)
            lost_writes += own_lost_writes
            segments += own_segments
            if own_ends:
                ends.append(own_ends)
            for path in own_crops:
                crops[path] = crops.get(path, 0) + own_crops[path]
        times = Times(environments, policy, max(seconds - environments - policy, 0.0))
        return Filled(storage, PackedEnds(ends) if ends else (), crops, restarts, times, None, lost_writes, segments)

    # Between rollouts.

    def each(self, function: EnvFunction) -> list[Any]:
        """`function(env, column)` for every environment, where it lives."""
        replies = self._ask(RolloutWorker.each, function, harmless=True)
        results = {b: result for reply in replies for b, result in reply.items()}
        return [results[b] for b in range(self._spec.B)]

    def put(self, name: str, values: list[Any]) -> None:
        """Set an attribute of every environment, and of those that replace them."""
        self.each(setting := partial(attributes.put, name, values))
        self.settings.pop(name, None)  # so that they are repeated in their order
        self.settings[name] = setting

    def save(self, with_copies: bool) -> tuple[list[SavedEnv], list[bytes]]:
        """Each column, and each worker's process-wide generators."""
        replies = self._ask(RolloutWorker.save, with_copies, harmless=True)
        saved = {b: env for envs, _ in replies for b, env in envs.items()}
        return [saved[b] for b in range(self._spec.B)], [generators for _, generators in replies if generators]

    def load(
        self, envs: list[SavedEnv], generators: list[bytes], seeds: Seeds, count: int, ahead: Ahead | None
    ) -> tuple[dict[int, str], Filled | None]:
        """Take saved columns up after `count` rollouts, and the one that was `ahead` if all of them can be.

        The others start new episodes, and the result says why.
        """
        self._seeds, self.count, self._latest = seeds, count, ORIGIN
        fresh, same_workers = seeds.fresh(count, 0), len(generators) == len(self.columns)
        calls = {
            w: Call(
                RolloutWorker.load,
                ({b: envs[b] for b in own}, generators[i] if same_workers else None, fresh.process(w)),
            )
            for i, (w, own) in enumerate(self.columns.items())
        }
        cut = {b: problem for reply in self._ask_each(calls) for b, problem in reply.items()}
        if cut and ahead:
            reason = f"the rollout that a stream had collected ahead is dropped (env {min(cut)}: {cut[min(cut)]})"
            cut = dict.fromkeys(range(self._spec.B), reason) | cut
        if cut:
            self._reset(fresh, True, set(cut))
        self.workers.note_descendants()
        if cut or not ahead:
            return dict(sorted(cut.items())), None
        self._latest, self.count = FIRST, count + 1
        return {}, ahead.into(self._storages[FIRST])

    # Ending.

    def close_envs(self) -> None:
        """Leave the workers for another collector."""
        self._ask(RolloutWorker.close, harmless=True)

    def halt(self) -> None:
        """Have the workers abandon any rollout in progress."""
        self._signals.halt()

    def release(self) -> None:
        """Let go of the memory."""
        if self._server:
            self._server.close()
        self._storages, self._server, self._calls, self._backlog = {}, None, {}, None
        self._signals = Signals(self._slices, shared=False, spare_core=False)

    def _ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        """`method` of every `RolloutWorker`. The options are those of `InPool.ask`."""
        return self._ask_each(dict.fromkeys(self.columns, Call(method, arguments)), **options)

    def _ask_first(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._ask_each({min(self.columns): Call(method, arguments)})[0]

    def _ask_each(self, calls: Mapping[int, Any], **options: Any) -> list[Any]:
        return self.workers.ask(calls, self._catch_up, **options)


def _misfit(width: int, listed: int, B: int) -> ConfigError:
    """Of `listed` vector environments, only the first one's `width` is known yet."""
    if listed > 1:
        return ConfigError(
            f"make_env lists {listed} vector environments, the first of {width}, but B is {B}. "
            "Make them all of one size, and set B to their total."
        )
    fix = f"Set B to {width}." if listed else f"Set B to {width} or a multiple of it."
    return ConfigError(f"make_env gives a vector environment of {width}, but B is {B}. {fix}")
