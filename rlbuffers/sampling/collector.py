"""One set of environments on a pool, with the storages that it fills."""

from __future__ import annotations

import itertools
import marshal
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlbuffers.buffers.rollout import End, Times
from rlbuffers.buffers.storage import Storage
from rlbuffers.buffers.tensors import device_of, to_torch
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.tree import is_module, leaves
from rlbuffers.sampling.background import Job
from rlbuffers.sampling.envs import attributes
from rlbuffers.sampling.envs.factories import export_registry, miscounted
from rlbuffers.sampling.envs.group import SavedEnv
from rlbuffers.sampling.host import ORIGIN, SERVED, Command, EnvPlan
from rlbuffers.sampling.loop import Signals
from rlbuffers.sampling.policy.actor import call_module
from rlbuffers.sampling.policy.server import Server
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import BatchSpec, Lane, lanes_for
from rlbuffers.sampling.state import Ahead, Filled
from rlbuffers.sampling.vector.backlog import Backlog
from rlbuffers.sampling.vector.source import Traits, cannot_reset_some, misfit, mixed_kinds
from rlbuffers.sampling.workers.pool import LocalPool, WorkerPool
from rlbuffers.sampling.workers.restarts import Meanwhile, Restarter
from rlbuffers.schema import Schema

_STOPPING = 2.0  # seconds for a rollout to notice that it should stop
_LONG, _SHORT = 1, 2  # with a backlog, the keys of the storages of T steps and of a few

_Served = tuple[dict[str, int], float]  # the caller's counts of crops, and its seconds in the policy


@dataclass(frozen=True)
class Serving:
    """How the caller runs the policy for its workers."""

    device: str
    groups: int
    cuda_graph: bool


class PackedEnds:
    """The episodes' ends as each host sent them. They are unpacked only when read, since the workers stand idle for
    as long as the caller takes over a rollout."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[End]:
        return (end for part in self._parts for group in marshal.loads(part) for end in group)


class Collector:
    """Its hosts go by `name` in the pool, so that an evaluation's can exist beside the training ones."""

    def __init__(
        self,
        pool: LocalPool | WorkerPool,
        name: str,
        spec: BatchSpec,
        serving: Serving | None,
        restarter: Restarter | None = None,
    ) -> None:
        self._pool, self._name, self._spec, self._serving, self._restarter = pool, name, spec, serving, restarter
        self._lay_out(1)
        self.vectors: list[Traits] = []  # of each vector environment, if the columns are in any
        self._backlog: Backlog | None = None
        self._is_open = False
        self._server: Server | None = None
        self._storages: list[Storage] = []
        self._latest = ORIGIN
        self._job: Job | None = None
        self._order: Command | None = None
        self.schema: dict[str, Schema] = {}
        self.count = 0  # rollouts begun
        # What a replacement must be told.
        self._plan, self._seeds = EnvPlan(), Seeds(0)
        self._stagger: int | None = None  # None until the first reset
        self.settings: dict[str, Callable[[Any, int], Any]] = {}

    def _lay_out(self, width: int) -> None:
        pool, serving = self._pool, self._serving
        self._lanes = lanes_for(self._spec.B, pool.size, serving.groups if serving else 1, width)
        self._workers = sorted({lane.worker for lane in self._lanes})
        self._signals = Signals(self._lanes, pool.shared, spare_cores=usable_cores() > pool.size)

    @property
    def B(self) -> int:
        """An evaluation's is rounded to whole vector environments."""
        return self._spec.B

    def open(
        self, plan: EnvPlan, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds, listed: int = 0
    ) -> None:
        """Make the environments, and learn what the user did not declare. `listed` counts a list of factories."""
        self._plan, self._seeds, pool = plan, seeds, self._pool
        if isinstance(pool, WorkerPool) and not pool.columns:
            pool.columns = {w: self._columns_of(w) for w in self._workers}
        registry = export_registry() if pool.shared else []
        found = self._open_all(registry)
        if any(found):
            self._open_vectors(found, listed, registry)
        elif listed and not plan.quotas and listed != self._spec.B:
            raise miscounted(listed, self._spec.B)
        self._is_open = True
        self.schema = self._ask_first("describe", given, maxima, seeds)
        self._add_storage(0)
        if serving := self._serving:
            edges = {lane.group: lane.columns.stop for lane in self._lanes}.values()
            groups = [range(*pair) for pair in itertools.pairwise([0, *edges])]
            balance = pool.balancer() if isinstance(pool, WorkerPool) else None
            self._server = Server(groups, self._signals, serving.device, serving.cuda_graph, bool(plan.quotas), balance)

    def _open_all(self, registry: list[bytes]) -> list[list[Traits]]:
        commands = {w: (self._name, *self._opening(w, registry)) for w in self._workers}
        return self._ask_each(commands)

    def _open_vectors(self, found: list[list[Traits]], listed: int, registry: list[bytes]) -> None:
        """Share the columns out again, in whole vector environments."""
        if not all(found):
            raise mixed_kinds()
        pool, (T, B), first, searchers = self._pool, self._spec, found[0][0], self._workers
        count = min(listed, B) if listed and self._plan.quotas else -(-B // first.width)
        if not self._plan.quotas and (count * first.width != B or listed not in (0, count)):
            raise misfit(first.width, listed, B)
        if first.lags and self._restarter:
            raise cannot_reset_some('on_failure="restart"')
        self._spec, self._plan = BatchSpec(T, count * first.width), replace(self._plan, width=first.width)
        if isinstance(pool, WorkerPool) and not self._plan.quotas:
            pool.keep(count)
        self._lay_out(first.width)
        if isinstance(pool, WorkerPool) and not self._plan.quotas:
            pool.columns = {w: self._columns_of(w) for w in self._workers}
        if idle := [w for w in searchers if w not in self._workers and w < pool.size]:
            self._ask_each(dict.fromkeys(idle, (self._name, "close", ())))
        self.vectors = [traits for reply in self._open_all(registry) for traits in reply]
        if any(traits[:3] != first[:3] for traits in self.vectors):
            raise mixed_kinds()
        if len(set(seeds := [seed for traits in self.vectors for seed in traits.fixed_seeds])) < len(seeds):
            raise ConfigError(
                "These vector environments were made with the same seeds, which a reset cannot change, so their "
                f"columns would repeat one another. Make one of size B, or give a list with seeds {first.width} apart."
            )

    def _lanes_of(self, *workers: int) -> list[Lane]:
        return [lane for lane in self._lanes if lane.worker in workers]

    def _columns_of(self, worker: int) -> list[int]:
        return [b for lane in self._lanes_of(worker) for b in lane.columns]

    def _opening(self, worker: int, registry: list[bytes]) -> tuple[str, tuple[Any, ...]]:
        return "open", (self._lanes_of(worker), self._signals, self._plan, registry)

    def _induction(self, worker: int, life: int) -> tuple[Seeds, Command]:
        """What brings a replacement to where the others are, but with new episodes."""
        seeds = self._seeds.fresh(self.count, life)
        parts = [self._opening(worker, export_registry())]
        if not self._is_open:  # whatever it failed in, it will be asked to open
            return seeds, (self._name, "several", ())
        parts += [("attach", pair) for pair in enumerate(self._storages)]
        parts += [("each", (setting,)) for setting in self.settings.values()]
        if self._stagger is not None:
            parts.append(("reset", (seeds, True, self._stagger)))
        return seeds, (self._name, "several", tuple(parts))

    def mend(self) -> None:
        """Replace the workers that have died in another collector's command."""
        if self._restarter and isinstance(self._pool, WorkerPool):
            self._restarter.replace(self._pool.dead, self._induction, Counter())

    def reset(self, seeds: Seeds, reseed: bool, stagger: int = 0) -> None:
        self._seeds, self._stagger, self._latest = seeds, stagger, ORIGIN
        self._ask("reset", seeds, reseed, stagger, again=False)
        if self._backlog:
            self._backlog.clear(self._storages[ORIGIN])

    def save(self, copies: bool) -> tuple[list[SavedEnv], list[bytes]]:
        """Each column, and each worker's process-wide generators."""
        replies = self._ask("save", copies, harmless=True)
        saved = {b: env for envs, _ in replies for b, env in envs.items()}
        return [saved[b] for b in range(self._spec.B)], [generators for _, generators in replies if generators]

    def load(
        self, envs: list[SavedEnv], generators: list[bytes], seeds: Seeds, count: int, ahead: Ahead | None
    ) -> tuple[dict[int, str], Filled | None]:
        """Take saved columns up after `count` rollouts, and the one that was `ahead` if all of them can be.

        The others start new episodes, and the result says why.
        """
        self._seeds, self.count, self._latest = seeds, count, ORIGIN
        fresh, same_crew = seeds.fresh(count, 0), len(generators) == len(self._workers)
        commands = {
            w: (self._name, "load", ({b: envs[b] for b in self._columns_of(w)}, states, fresh.process(w)))
            for w, states in zip(self._workers, generators if same_crew else [None] * len(self._workers), strict=True)
        }
        cut = {b: problem for reply in self._ask_each(commands) for b, problem in reply.items()}
        if cut and ahead:
            reason = f"the rollout that a stream had collected ahead is dropped (env {min(cut)}: {cut[min(cut)]})"
            cut = dict.fromkeys(range(self._spec.B), reason) | cut
        if cut:
            self._ask("reset", fresh, True, self._stagger, set(cut), again=False)
        if self._backlog:  # whose columns are all cut
            self._backlog.clear(self._storages[ORIGIN])
        self._pool.note_strays()
        if cut or not ahead:
            return dict(sorted(cut.items())), None
        self._latest, self.count = 1, count + 1
        return {}, ahead.into(self._storages[1])

    @property
    def storage(self) -> Storage:
        """One of those for rollouts."""
        return self._storages[1]

    def materialize(self, policy: Any) -> bool:
        """Call a module that has lazy layers, or each copy would draw weights of its own. Whether it had any."""
        if not is_module(policy) or not any(map(sys.modules["torch"].nn.parameter.is_lazy, policy.parameters())):
            return False
        step = to_torch(self._storages[ORIGIN].following, device_of(policy))
        call_module(policy, step, leaves(step))
        return True

    def probe(self, snapshot: Snapshot) -> None:
        """Complete the schema with what one call of the policy returns."""
        if self._server:
            self.schema["policy_info"] = self._server.probe(self._storages[ORIGIN], snapshot)
        else:
            self.schema["policy_info"] = self._ask_first("probe", snapshot)

    def reserve(self, count: int) -> None:
        """See that there are `count` storages for rollouts."""
        while len(self._storages) <= count:
            self._add_storage(self._spec.T)

    def prepare(self, snapshot: Snapshot | None, spare_latest: bool = False) -> Callable[[], Filled]:
        """Set a rollout up, into the latest one's storage unless it is to be spared. The result fills it."""
        source = self._latest
        if self.vectors and self.vectors[0].lags and not self._plan.quotas:
            if self._backlog is None:
                self.reserve(_LONG)
                self._add_storage(-(-self._spec.T // 8))
                self._backlog = Backlog(self.schema, *self._spec)
                self._backlog.clear(self._storages[ORIGIN])
            if snapshot and not snapshot.token:  # so that the hosts open it once
                snapshot = snapshot._replace(token=uuid.uuid4().hex)
            long, short = (self._filler(source, key, snapshot) for key in (_LONG, _SHORT))
            fill = self._backlog.filler(long, short, spare_latest)
        else:
            self.reserve(key := 3 - source if spare_latest and source != ORIGIN else max(source, 1))
            fill = self._filler(source, key, snapshot)

        def counted() -> Filled:
            self.count += 1
            return fill()

        return counted

    def _filler(self, source: int, key: int, snapshot: Snapshot | None) -> Callable[[], Filled]:
        served: list[_Served] = []
        target, server, serve = self._storages[key], self._server, None
        acting: Any = snapshot
        if server and snapshot and self._pool.shared:
            acting, serve = SERVED, self._service(server, self._storages[source], target, snapshot, served)
        elif server and snapshot:
            acting = server.beside(self._storages[source], target, snapshot)
        if self._order is None or self._order[2][0] != key or self._order[2][1] is not acting:
            self._order = (self._name, "collect", (key, acting))  # the pool does not pickle one command twice
        commands = dict.fromkeys(self._workers, self._order)

        def fill() -> Filled:
            self._latest = key
            served.clear()
            began = time.perf_counter()
            ends, crops, stepping, acting = zip(*self._ask_each(commands, meanwhile=serve), strict=True)
            wall, environments, policy = time.perf_counter() - began, sum(stepping) / len(ends), sum(acting) / len(ends)
            if server and not serve:
                served.append((server.take_crops(), 0.0))
            for own_crops, seconds in served:
                crops, policy = (*crops, own_crops), policy + seconds
            counts: dict[str, int] = dict(sum(map(Counter, crops), Counter())) if any(crops) else {}
            times = Times(environments, policy, max(wall - environments - policy, 0.0))
            return Filled(target, PackedEnds(ends), counts, self._restarter.report() if self._restarter else [], times)

        return fill

    def _service(
        self, server: Server, source: Storage, target: Storage, snapshot: Snapshot, served: list[_Served]
    ) -> Meanwhile:
        """Compile the caller's part in a rollout: first for every worker, and then for any that replace some."""
        pool, origin = self._pool, self._storages[ORIGIN]
        assert isinstance(pool, WorkerPool)
        absent: set[int] = set()

        def stand_in() -> None:
            if failed := pool.casualties().keys() - absent:
                pool.retire(failed)
                absent.update(failed)
                for lane in self._lanes_of(*failed):
                    server.stand_in(lane, origin, target)

        look_around = stand_in if self._restarter else pool.check
        prepared = [server.prepare(source, target, snapshot, look_around)]

        def begin(workers: Collection[int]) -> Callable[[], None]:
            absent.clear()
            if not prepared:
                prepared.append(server.prepare(source, target, snapshot, look_around, self._lanes_of(*workers)))
            # Without restarts every call is for all workers, and a backlog makes several.
            serve = prepared.pop() if self._restarter else prepared[0]
            self._signals.rewind()
            return lambda: served.append(serve())

        return begin

    def in_background(self, fill: Callable[[], Filled]) -> Job:
        self._job = Job(fill)
        return self._job

    @property
    def streaming(self) -> bool:
        """Whether a rollout is going on in the background."""
        return self._job is not None and self._job.is_alive()

    def each(self, function: Callable[[Any, int], Any], recompile: bool = True) -> list[Any]:
        """`function(env, column)` for every environment, where it lives."""
        replies = self._ask("each", function, recompile, harmless=True)
        results = {b: result for reply in replies for b, result in reply.items()}
        return [results[b] for b in range(self._spec.B)]

    def put(self, name: str, values: Any) -> None:
        """Set an attribute of every environment, and of those that replace them."""
        self.each(setting := partial(attributes.put, name, values))
        self.settings.pop(name, None)  # so that they are repeated in their order
        self.settings[name] = setting

    def dismiss(self) -> None:
        """Close the environments, and leave the pool to others."""
        self._pool.send({w: (self._name, "close", ()) for w in self._workers if w not in self._pool.dead})
        self._pool.gather()

    def wind_down(self, seconds: float = _STOPPING) -> None:
        """After a failure, give the workers that are still in the command a while to leave it."""
        self._signals.halt()
        if isinstance(self._pool, WorkerPool):
            self._pool.drain(seconds)

    def stop(self) -> None:
        """Abandon any rollout in progress, and let go of the memory."""
        if self._restarter:
            self._restarter.stopped = True
        self._signals.halt()
        if self._job is not None:
            self._job.abandon(_STOPPING)
        if self._server:
            self._server.close()
        self._storages, self._job, self._server, self._order, self._backlog = [], None, None, None, None
        self._signals = Signals(self._lanes, shared=False, spare_cores=False)

    def _add_storage(self, T: int) -> None:
        storage = Storage(self.schema, T, self._spec.B, self._pool.shared)
        self._ask("attach", len(self._storages), storage)
        self._storages.append(storage)

    def _ask(self, command: str, *arguments: Any, harmless: bool = False, again: bool = True) -> list[Any]:
        return self._ask_each(dict.fromkeys(self._workers, (self._name, command, arguments)), harmless, again)

    def _ask_first(self, command: str, *arguments: Any) -> Any:
        return self._ask_each({self._workers[0]: (self._name, command, arguments)})[0]

    def _ask_each(
        self,
        commands: Mapping[int, Command],
        harmless: bool = False,
        again: bool = True,
        meanwhile: Meanwhile | None = None,
    ) -> list[Any]:
        """`Restarter.ask`, or without a restarter the same with every failure raised."""
        if self._restarter:
            return self._restarter.ask(commands, self._induction, harmless=harmless, again=again, meanwhile=meanwhile)
        own_part = meanwhile and meanwhile(commands.keys())
        self._pool.send(commands)
        if own_part:
            own_part()
        return self._pool.gather(patient=harmless)
