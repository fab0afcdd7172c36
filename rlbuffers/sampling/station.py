"""One member of a pool: it makes the environments, finds out their kind, and passes commands on to their hosts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlbuffers.sampling import loop
from rlbuffers.sampling.agents.roster import Roster, is_multi_agent
from rlbuffers.sampling.envs.factories import Factory, import_registry, make_new
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.host import EnvPlan, Host
from rlbuffers.sampling.seeds import ProcessSeeder
from rlbuffers.sampling.spec import Lane
from rlbuffers.sampling.vector.source import Borrowed, Traits, VectorSource, is_vector, mixed_kinds
from rlbuffers.sampling.workers.pulse import Pulse


class _FoundVector(BaseException):
    """A factory gave a vector environment, so the columns must be laid out anew. It is no failure."""


class Station:
    """It has a host for the training environments, and one more during an evaluation."""

    def __init__(
        self, factories: Sequence[Factory], observe: Observe | None, pulse: Pulse, seeder: ProcessSeeder | None
    ) -> None:
        """Only a worker has a `seeder`: the caller's generators are left alone."""
        self._factories, self._observe, self._pulse, self._seeder = factories, observe, pulse, seeder
        self._hosts: dict[str, Host] = {}
        self._spare: tuple[Factory, VectorSource] | None = None  # the one that was found, until the next "open"

    def execute(self, name: str, command: str, arguments: tuple[Any, ...]) -> Any:
        if command == "several":
            return [self.execute(name, *part) for part in arguments]
        if command == "open":
            lanes, signals, plan, registry = arguments
            import_registry(registry)
            return self._open(name, lanes, signals, plan)
        if command == "install":  # a host of the caller's own kind, which needs only a `close`
            make_host, registry = arguments
            import_registry(registry)
            self._hosts[name] = make_host(self._factories, self._pulse, self._seeder)
            return None
        if command == "close":
            self._drop_spare()
            return self._hosts.pop(name).close() if name in self._hosts else None
        return getattr(self._hosts[name], command)(*arguments)

    def _open(self, name: str, lanes: Sequence[Lane], signals: loop.Signals, plan: EnvPlan) -> list[Traits]:
        """The result has the traits of each vector environment. Unless the plan has their width, one is found and
        nothing is opened."""
        envs = [env.env if isinstance(env, VectorSource) else env for host in self._hosts.values() for env in host.envs]
        taken = [getattr(env, "unwrapped", env) for env in envs]

        def make(place: int, factory: Factory) -> Any:
            if self._spare and (self._spare[0] is factory or place == lanes[0].columns.start == 0):
                (_, source), self._spare = self._spare, None
                taken.append(getattr(source.env, "unwrapped", source.env))
                return source
            env = make_new(factory, taken, vectors=True)
            with contextlib.ExitStack() as stack:
                if not isinstance(factory, Borrowed):
                    stack.callback(getattr(env, "close", lambda: None))
                if is_vector(env):
                    env = VectorSource(env, owned=not isinstance(factory, Borrowed))
                elif is_multi_agent(env):
                    env = Roster(env)
                found = isinstance(env, VectorSource) and not plan.width and place == lanes[0].columns.start
                if not found and (env.width if isinstance(env, VectorSource) else 0) != plan.width:
                    raise mixed_kinds()
                stack.pop_all()
            if found:
                self._spare = factory, env
                raise _FoundVector
            return env

        self._hosts[name] = host = Host(lanes, signals, plan, self._observe, self._pulse, self._seeder)
        try:
            host.open([partial(make, *pair) for pair in enumerate(plan.factories or self._factories)])
        except _FoundVector:
            assert self._spare
            del self._hosts[name]
            return [self._spare[1].traits]
        self._drop_spare()
        return [source.traits for source in host.envs[:: plan.width]] if plan.width else []

    def _drop_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            spare[1].close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._drop_spare)
            while self._hosts:
                stack.callback(self._hosts.popitem()[1].close)
