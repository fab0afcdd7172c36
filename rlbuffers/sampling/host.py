"""What runs beside the environments, in a worker or in the caller: the commands that a pool carries out."""

from __future__ import annotations

import contextlib
import marshal
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlbuffers.buffers.storage import Storage
from rlbuffers.sampling import loop
from rlbuffers.sampling.agents.roster import roster_of
from rlbuffers.sampling.envs.factories import Factory
from rlbuffers.sampling.envs.group import EnvGroup, Observe, SavedEnv, cut_sharers
from rlbuffers.sampling.envs.quota import Quota
from rlbuffers.sampling.envs.results import explaining_interface
from rlbuffers.sampling.policy.actor import Actor, info_schema
from rlbuffers.sampling.policy.random_actions import explaining_sizes, random_policy
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.schemas import complete_schema
from rlbuffers.sampling.seeds import ProcessSeeder, Seeds
from rlbuffers.sampling.spec import Lane
from rlbuffers.sampling.vector.group import VectorGroup
from rlbuffers.sampling.workers.pulse import Activity, Pulse
from rlbuffers.schema import Schema, as_field

SERVED = "served"  # in place of a snapshot: the caller runs the policy
ORIGIN = 0  # the key of the storage of no steps, where resets go

Command = tuple[str, str, tuple[Any, ...]]  # a host's name, one of its methods, and the arguments


@dataclass(frozen=True)
class EnvPlan:
    """Which environments to make. Without `factories`, the pool's own are used."""

    clip_actions: bool = False
    factories: Sequence[Factory] | None = None
    quotas: Sequence[int] | None = None
    max_steps: int | None = None
    width: int = 0  # the size of each vector environment, once they are known to be such


class Host:
    """Some lanes of one set of environments."""

    def __init__(
        self,
        lanes: Sequence[Lane],
        signals: loop.Signals,
        plan: EnvPlan,
        observe: Observe | None,
        pulse: Pulse,
        seeder: ProcessSeeder | None,
    ) -> None:
        self._lanes, self._signals, self._plan, self._pulse, self._seeder = lanes, signals, plan, pulse, seeder
        self._after_imports = seeder.catch_up if seeder else lambda: None
        self._crops: Counter[str] = Counter()
        self._observe = observe
        if plan.quotas and not plan.width:
            observe = None  # a Quota applies it itself
        kind: Any = partial(VectorGroup, width=plan.width, max_steps=plan.max_steps) if plan.width else EnvGroup
        self._groups: list[EnvGroup] = [
            kind(lane.columns, observe, plan.clip_actions, self._crops, pulse) for lane in lanes
        ]
        self._storages: dict[int, Storage] = {}
        self._latest = ORIGIN  # the storage that holds where the next rollout starts
        self._acted = False
        self._compiled: dict[Any, Any] = {}
        self._snapshot: Snapshot | None = None
        self._policy: Any = None

    @property
    def envs(self) -> list[Any]:
        return [env for group in self._groups for env in group.envs]

    def open(self, factories: Sequence[Factory]) -> None:
        if self._plan.quotas and not self._plan.width:
            pairs = zip(factories, self._plan.quotas, strict=False)
            factories = [partial(Quota, make, quota, self._plan.max_steps, self._observe) for make, quota in pairs]
        self._after_imports()
        for group in self._groups:
            group.open(factories)
            if any(map(roster_of, group.envs)):
                group.observe = None  # a Roster applies it to each agent
        self._after_imports()

    def describe(self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds) -> dict[str, Schema]:
        group = self._groups[0]
        if roster := roster_of(group.envs[0]):
            with group.inside(Activity.RESET, 0):
                schema = roster.describe(given, maxima, self._observe, seeds.environment(0))
            return {**schema, "env_info": {}} if self._plan.quotas else schema
        with explaining_interface(group.envs[0]):
            return complete_schema(given, maxima, group.envs[0], partial(group.peek, seeds) if group.observe else None)

    def attach(self, key: int, storage: Storage) -> None:
        self._storages[key] = storage
        if key == ORIGIN:
            self._configure_rosters()

    def _configure_rosters(self) -> None:
        for roster in filter(None, map(roster_of, self.envs)):
            roster.configure(self._storages[ORIGIN].schema, self._observe, self._plan.clip_actions)

    def reset(self, seeds: Seeds, reseed: bool, stagger: int, only: Collection[int] | None = None) -> None:
        origin, latest, self._latest = self._storages[ORIGIN], self._storages[self._latest], ORIGIN
        for group in self._groups:
            origin.carry.key[group.columns] = latest.carry.key[group.columns]
            group.reset(origin, seeds, reseed, stagger, only)

    def save(self, copies: bool) -> tuple[dict[int, SavedEnv], bytes | None]:
        """Each column, and the process-wide generators."""
        saved: dict[int, SavedEnv] = {}
        generators: dict[range, list[Any]] = {}
        for group in self._groups:
            saved |= group.save(self._storages[self._latest], copies, generators)
        cut_sharers(saved, generators)
        return saved, self._seeder.save() if self._seeder and copies else None

    def load(self, saved: Mapping[int, SavedEnv], generators: bytes | None, seed: int) -> dict[int, str]:
        """Take the saved columns up. The result says why some could not be; those need a `reset`."""
        self._compiled.clear()
        self._latest = ORIGIN
        problems = {b: why for group in self._groups for b, why in group.load(self._storages[ORIGIN], saved).items()}
        self._configure_rosters()
        if self._seeder:
            self._seeder.load(generators) if generators else self._seeder.seed(seed)
        return problems

    def probe(self, snapshot: Snapshot) -> Schema:
        """Call the policy once, to learn what its info holds."""
        actor = Actor(self._storages[ORIGIN], self._groups[0].columns, Counter())
        return info_schema(actor.caller(self._open(snapshot))(0))

    def collect(
        self, target: int, acting: Snapshot | loop.Phase | str | None
    ) -> tuple[bytes, dict[str, int], float, float]:
        """Fill this host's columns of a storage. The policy is a snapshot, a phase, `SERVED`, or None for random.

        The result has the episodes' ends, in the form that `PackedEnds` reads, the counts of crops, and the
        seconds spent in the environments and in the policy.
        """
        storage, signals, phases = self._storages[target], self._signals, []
        source, self._latest = self._latest, target
        policy = self._open(acting) if isinstance(acting, Snapshot) else None
        for lane, group in zip(self._lanes, self._groups, strict=True):
            self._once(("begin", lane, source, target), group.carry_over, self._storages[source], storage)()
            step = self._once(("step", lane, target), group.stepper, storage)
            if acting == SERVED:
                ready = signals.ready(lane.group, lane.worker)
                signals.poster(ready)(0)
                wait = self._pulse.marking(signals.waiter(signals.served(lane.group)), Activity.WAITING)
                phases += [wait, step, signals.poster(ready, ahead=1)]
                continue
            if callable(acting):
                phases += [acting, step]
                continue
            evaluating = bool(self._plan.quotas)  # where another policy, one without state, may be playing
            actor = self._once(("act", lane, target), Actor, storage, lane.columns, self._crops, evaluating)
            chosen = policy if acting else random_policy(as_field(storage.schema["action"]), group.envs)
            phases += [self._timed(actor.phase(actor.caller(chosen), only_acts=acting is None)), step]
        if acting is None:
            with explaining_sizes(as_field(storage.schema["action"])):
                spent = loop.run(storage.T, phases, signals)
        else:
            spent = loop.run(storage.T, phases, signals)
        seconds = (sum(spent[1::3]), 0.0) if acting == SERVED else (sum(spent[1::2]), sum(spent[::2]))
        crops = dict(self._crops)
        self._crops.clear()
        return marshal.dumps([group.finish(storage.T) for group in self._groups], 2), crops, *seconds

    def each(self, function: Callable[[Any, int], Any], recompile: bool = True) -> dict[int, Any]:
        """`function(env, column)` for every environment, by column."""
        if recompile:  # unless it is known not to, it may replace an action space
            self._compiled.clear()
        return {column: result for group in self._groups for column, result in group.each(function).items()}

    def _timed(self, act: loop.Phase) -> loop.Phase:
        """`timeout` holds for the policy too, but for its first call, which may compile it."""
        if not self._pulse.watched:
            return act

        def timed(t: int) -> None:
            self._pulse.mark(Activity.POLICY if self._acted else Activity.CHORE)
            self._acted = True
            act(t)

        return timed

    def _open(self, snapshot: Snapshot) -> Any:
        if snapshot.token is None or self._snapshot is None or snapshot.token != self._snapshot.token:
            self._policy = snapshot.open()
            self._after_imports()
        self._snapshot = snapshot  # which also keeps a large policy's shared memory mapped
        return self._policy

    def _once(self, key: Any, build: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._compiled:
            self._compiled[key] = build(*arguments)
        return self._compiled[key]

    def close(self) -> None:
        self._compiled.clear()
        self._storages.clear()
        with contextlib.ExitStack() as stack:
            for group in self._groups:
                stack.callback(group.close)
