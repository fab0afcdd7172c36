"""Making a worker's environments, and choosing the source for their kind."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.envs.agents.adapter import is_multi_agent, mixed_with_pettingzoo
from rlbuffers.envs.agents.parallel import ParallelEnvAdapter
from rlbuffers.envs.agents.source import ParallelEnvs, TurnBasedEnvs
from rlbuffers.envs.agents.turns import TurnBasedAdapter
from rlbuffers.envs.factories import Borrowed, Factory
from rlbuffers.envs.results import naming_env, naming_envs
from rlbuffers.envs.single import SingleEnvs, close_env
from rlbuffers.envs.source import Env, EnvSource, Observe
from rlbuffers.envs.vector.layers import is_vector
from rlbuffers.envs.vector.source import VectorSource
from rlbuffers.envs.vector.vendors import VectorAdapter, adapter_for
from rlbuffers.workers.status import Activity, WorkerStatus

_SOURCES: dict[type, Any] = {ParallelEnvAdapter: ParallelEnvs, TurnBasedAdapter: TurnBasedEnvs}


def adapted(env: Env, owned: bool = True) -> Env:
    """A single environment as it is, and any other kind inside its adapter. One that is not `owned` is never closed."""
    if is_vector(env):
        return adapter_for(env, owned)
    if not is_multi_agent(env):
        return env
    return TurnBasedAdapter(env) if hasattr(env, "agent_iter") else ParallelEnvAdapter(env)


def source_for(envs: list[Env], columns: range, observe: Observe | None, status: WorkerStatus) -> EnvSource:
    """`envs` are adapted: one vector environment, or a single one for each column."""
    if isinstance(envs[0], VectorAdapter):
        return VectorSource(envs[0], columns, observe, status)
    kinds = {_SOURCES.get(type(env), SingleEnvs) for env in envs}
    if len(kinds) > 1:
        raise mixed_with_pettingzoo()
    return kinds.pop()(envs, columns, observe, status)


def mixed_kinds() -> ConfigError:
    return ConfigError("make_env must give only single environments, or only vector environments of one size and kind.")


class EnvMaker:
    """Calls the factories of one worker, and closes what it has made if that cannot all be used.

    `in_use` has the environments that exist already, none of which a factory may return again.
    """

    def __init__(self, factories: Sequence[Factory], status: WorkerStatus, in_use: Sequence[Env] = ()) -> None:
        self._factories, self._status = factories, status
        self._in_use = [_innermost(env) for env in in_use]
        self._unclaimed: dict[int, Env] = {}  # made ahead of their source, by the place of their factory

    def look_at_first(self, column: int) -> VectorAdapter | None:
        """Make the environment of a worker's first column, to learn whether the factories give vector environments."""
        with self._constructing(range(column, column + 1)):
            self._unclaimed[column] = env = self._adapted(column)
        return env if isinstance(env, VectorAdapter) else None

    def sources(self, slices: Sequence[range], width: int, observe: Observe | None) -> list[list[EnvSource]]:
        """The sources of each slice of columns. `width` is that of each vector environment, or 0 for single ones."""
        size, sources = width or 1, []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for columns in slices:
                envs = []
                for start in columns[::size]:
                    with self._constructing(range(start, start + size)):
                        envs.append(env := self._claim(start // size))
                        on_failure.callback(close_env, env)
                        if (env.width if isinstance(env, VectorAdapter) else 0) != width:
                            raise mixed_kinds()
                parts = (
                    [([env], columns[i * width : (i + 1) * width]) for i, env in enumerate(envs)]
                    if width
                    else [(envs, columns)]
                )
                sources.append([source_for(*part, observe, self._status) for part in parts])
            on_failure.pop_all()
        self.close()
        return sources

    def _claim(self, place: int) -> Env:
        """Once the columns are laid out in vector environments, the one that was made first may have another place."""
        for made_for, env in self._unclaimed.items():
            if made_for == place or (
                isinstance(env, VectorAdapter) and self._factories[made_for] is self._factories[place]
            ):
                return self._unclaimed.pop(made_for)
        return self._adapted(place)

    def _adapted(self, place: int) -> Env:
        owned = not isinstance(self._factories[place], Borrowed)
        env = self.make(place, allow_vectors=True)
        try:
            return adapted(env, owned)
        except BaseException:
            if owned:
                close_env(env)
            raise

    def make(self, place: int, allow_vectors: bool = False) -> Env:
        env = self._factories[place]()
        if not (hasattr(env, "step") and hasattr(env, "reset")) or (is_vector(env) and not allow_vectors):
            raise ConfigError(f"make_env must return one environment with reset and step, got {describe(env)}.")
        if any(_innermost(env) is other for other in self._in_use):
            raise ConfigError("make_env returned an environment that is already in use. Make a new one at each call.")
        self._in_use.append(_innermost(env))
        return env

    @contextlib.contextmanager
    def _constructing(self, columns: range) -> Iterator[None]:
        self._status.mark(Activity.CONSTRUCTOR, columns.start)
        with naming_env(columns.start) if len(columns) == 1 else naming_envs(columns):
            yield
        self._status.mark(Activity.OTHER)

    def close(self) -> None:
        while self._unclaimed:
            close_env(self._unclaimed.popitem()[1])


def _innermost(env: Env) -> Env:
    env = env.env if isinstance(env, VectorAdapter) else env
    return getattr(env, "unwrapped", env)
