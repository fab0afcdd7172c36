"""From `make_env` to environments, in whichever process steps them."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.envs.source import Env
from rlbuffers.envs.vector.layers import layers_of
from rlbuffers.workers.pickling import dumps, startup_pickler

Factory: TypeAlias = Callable[[], Env]
MakeEnv: TypeAlias = str | Factory | list[Any] | tuple[Any, ...]


def factories_for(make_env: MakeEnv, count: int) -> list[Factory]:
    """One callable for each environment."""
    entries = list(make_env) if isinstance(make_env, list | tuple) else [make_env] * count
    if len(entries) != count:
        raise miscounted(len(entries), count)
    for entry in entries:
        if not isinstance(entry, str) and not callable(entry):
            raise ConfigError(
                f"make_env must be a Gymnasium id or a callable that makes an environment, got {describe(entry)}."
            )
    return [partial(_make_by_id, entry) if isinstance(entry, str) else entry for entry in entries]


def miscounted(entries: int, count: int) -> ConfigError:
    return ConfigError(f"make_env has {entries} entries, but B is {count}. Give one for each environment.")


class Borrowed(NamedTuple):
    """The factory of a vector environment that the caller made, and so closes."""

    env: Env

    def __call__(self) -> Env:
        return self.env

    def for_evaluation(self) -> MakeEnv:
        """A `make_env` for others like it."""
        env, bare = self.env, len(layers_of(self.env)) == 1
        if bare and len(getattr(env, "env_fns", ())) == env.num_envs:
            return list(env.env_fns)
        try:
            return partial(thaw, freeze(env), env)
        except NotCopyable as error:
            if bare and "vectorization_mode" in getattr(getattr(env, "spec", None), "kwargs", ()):
                return partial(sys.modules["gymnasium"].make_vec, env.spec)
            raise ConfigError(
                f"evaluate needs new environments, but this sampler was given a vector environment that cannot be "
                f"copied: {error}. Give evaluate a make_env, or give the sampler a function that makes it."
            ) from None


class CallersRegistry:
    """Brings the caller's Gymnasium registrations to wherever it is unpickled: workers do not run the main script,
    which may have made them."""

    def __init__(self) -> None:
        self._specs: list[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._specs is None:
            self._specs = []
            for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
                with contextlib.suppress(Exception):  # one that cannot travel matters only if it is asked for
                    self._specs.append(dumps(spec, startup_pickler))
        return _register, (self._specs,)


def _register(specs: list[bytes]) -> None:
    if not specs:
        return
    import gymnasium

    # A package registers its environments again when one of them is first made here.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for data in specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(data)
            gymnasium.registry[spec.id] = spec


def _make_by_id(name: str) -> Env:
    import gymnasium

    try:
        return gymnasium.make(name)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise ConfigError(
            f"Gymnasium has no environment {name!r}: {error} If a package provides it, write 'package:{name}'."
        ) from None
