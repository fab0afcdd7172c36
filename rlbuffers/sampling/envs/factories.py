"""From `make_env` to environments, in whichever process steps them."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.sampling.pickling import dumps

Factory: TypeAlias = Callable[[], Any]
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


def make_new(factory: Factory, taken: list[Any], vectors: bool = False) -> Any:
    """An environment that is not among those `taken`, which it then joins. It may be a vector one if `vectors`."""
    env = factory()
    if not (hasattr(env, "step") and hasattr(env, "reset")) or (hasattr(env, "single_action_space") and not vectors):
        raise ConfigError(f"make_env must return one environment with reset and step, got {describe(env)}.")
    base = getattr(env, "unwrapped", env)
    if any(base is other for other in taken):
        raise ConfigError("make_env returned an environment that is already in use. Make a new one at each call.")
    taken.append(base)
    return env


def export_registry() -> list[bytes]:
    """This process's Gymnasium registrations. Workers do not run the main script, which may have made them."""
    specs = []
    for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        with contextlib.suppress(Exception):  # one that cannot travel matters only if it is asked for
            specs.append(dumps(spec))
    return specs


def import_registry(specs: list[bytes]) -> None:
    if not specs:
        return
    import gymnasium

    # A package registers its environments again when one of them is first made here.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for data in specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(data)
            gymnasium.registry[spec.id] = spec


def _make_by_id(name: str) -> Any:
    import gymnasium

    try:
        return gymnasium.make(name)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise ConfigError(
            f"Gymnasium has no environment {name!r}: {error} If a package provides it, write 'package:{name}'."
        ) from None
