"""A Gymnasium vector environment, with the quirks of those in common use made plain."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.sampling.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.sampling.envs.results import checked_reset
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.vector.infos import final_info, merging_exactly
from rlbuffers.sampling.vector.same_step import WrapperWatch, warn_if_reused

PROMISE = "resets_partially"  # an attribute by which an environment says whether `reset_mask` is safe to use

# Kinds are known by the module of a class's `reset`, so a subclass that overrides it gets no special treatment.
_SEEDED_BY_LIST = (
    "gymnasium.vector.sync_vector_env",
    "gymnasium.vector.async_vector_env",
    "rlbuffers.interop.vector.env",
)
_ALE, _ENVPOOL = "ale_py.vector_env", "envpool.python.gymnasium_envpool"
_CARTPOLE, _CARTPOLE_PARTS = "gymnasium.envs.classic_control.cartpole", {"state", "steps", "prev_done", "low", "high"}
# Those that keep nothing from step to step, or clear it by the mask.
_SAFE_WRAPPERS = {
    f"gymnasium.wrappers.vector.{name}"
    for name in ("vectorize_action", "vectorize_observation", "vectorize_reward", "dict_info_to_list", "common")
}


class Mode(enum.Enum):
    """How a column comes to its next episode."""

    SAME_STEP = enum.auto()  # within the step that ended it
    ON_REQUEST = enum.auto()  # through a reset of those columns alone
    NEXT_STEP = enum.auto()  # by spending a step, so that it falls behind the others


class Traits(NamedTuple):
    """What a sampler must know of a vector environment before it can lay its columns out."""

    width: int
    lags: bool
    resets_partially: bool
    fixed_seeds: tuple[int, ...]  # if they were given to its constructor, and a reset cannot change them


class Borrowed(NamedTuple):
    """The factory of a vector environment that the caller made, and so closes."""

    env: Any

    def __call__(self) -> Any:
        return self.env

    def for_evaluation(self) -> Any:
        """A `make_env` for others like it."""
        env, bare = self.env, len(_layers(self.env)) == 1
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


def cannot_reset_some(option: str) -> ConfigError:
    return ConfigError(
        f"{option} needs a vector environment that can reset some of its columns alone, and this one is not known to. "
        f"Leave it out, or set env.{PROMISE} = True if reset(options={{'reset_mask': mask}}) does that."
    )


def misfit(width: int, listed: int, B: int) -> ConfigError:
    """Of `listed` vector environments, only the first one's `width` is known yet."""
    if listed > 1:
        return ConfigError(
            f"make_env lists {listed} vector environments, the first of {width}, but B is {B}. "
            "Make them all of one size, and set B to their total."
        )
    fix = f"Set B to {width}." if listed else f"Set B to {width} or a multiple of it."
    return ConfigError(f"make_env gives a vector environment of {width}, but B is {B}. {fix}")


def mixed_kinds() -> ConfigError:
    return ConfigError("make_env must give only single environments, or only vector environments of one size and kind.")


def is_vector(env: Any) -> bool:
    return not isinstance(env, type) and hasattr(env, "single_action_space") and hasattr(env, "step")


class VectorSource:
    """A vector environment, and what is known of its resets and infos. One that is not `owned` is never closed."""

    def __init__(self, env: Any, owned: bool = True) -> None:
        self.env, self._owned = env, owned
        *wrappers, self._base = _layers(env)
        self._home = getattr(type(self._base).reset, "__module__", "")
        self.width = self._checked_width()
        self.action_space = env.single_action_space
        self.observation_space = getattr(env, "single_observation_space", None)
        self._pick = _picker(self.observation_space)
        self._reset = partial(merging_exactly, self._base, env.reset)
        self.has_exact_infos = any(kind.__module__ in _SEEDED_BY_LIST for kind in type(self._base).__mro__)
        self._keeps_mask = any(type(wrapper).__name__ == "RecordEpisodeStatistics" for wrapper in wrappers)
        self._is_cartpole = self._home == _CARTPOLE and type(env).__module__ == _CARTPOLE
        self._is_bare_sync = type(env).__module__ == _SEEDED_BY_LIST[0] and hasattr(env, "_autoreset_envs")
        declared, promise = _declared_mode(env, self._base), getattr(env, PROMISE, None)
        self.resets_partially = declared == "Disabled" or bool(
            self._takes_mask(wrappers) if promise is None else promise
        )
        self.mode = Mode.ON_REQUEST if self.resets_partially else Mode.NEXT_STEP
        self.mode = Mode.SAME_STEP if declared == "SameStep" else self.mode
        self._watch = WrapperWatch(_layers(env), self.pick) if wrappers and self.mode is Mode.SAME_STEP else None
        self.final_info = final_info if self._watch is None else self._watch.last_info

    def _checked_width(self) -> int:
        width = as_int(getattr(self.env, "num_envs", None))
        if not width or width < 0:
            raise ConfigError(f"A vector environment needs num_envs, but {describe(self.env)} has none above 0.")
        settings = self._base.config if self._home == _ENVPOOL else vars(self._base) if self._home == _ALE else {}
        if settings.get("batch_size", 0) not in (0, width) or settings.get("max_num_players", 1) != 1:
            raise ConfigError(
                f"This vector environment does not return one row for each of its {width} environments at each step. "
                "Make it without batch_size, and with one player."
            )
        return width

    def _takes_mask(self, wrappers: list[Any]) -> bool:
        """One that does not know `reset_mask` resets every column without a word, so it is never just tried."""
        if self._is_cartpole:
            return vars(self._base).keys() >= _CARTPOLE_PARTS
        if self._home == _ENVPOOL:  # which returns only those rows, and would confuse a wrapper
            return not wrappers
        recent_ale = self._home == _ALE and np.lib.NumpyVersion(sys.modules["ale_py"].__version__) >= "0.12.1"
        known = recent_ale or self._home in _SEEDED_BY_LIST
        return known and all(type(wrapper).__module__ in _SAFE_WRAPPERS for wrapper in wrappers)

    @property
    def traits(self) -> Traits:
        fixed: Any = ()
        if self._home == _ENVPOOL:
            config = self._base.config
            fixed = config.get("env_seed") or range(config["seed"], config["seed"] + self.width)
        return Traits(self.width, self.mode is Mode.NEXT_STEP, self.resets_partially, tuple(fixed))

    @property
    def loses_final_info(self) -> bool:
        return self._home == _ALE and self.mode is Mode.SAME_STEP

    def reset(self, seeds: Seeds | None, columns: range) -> tuple[Any, Any]:
        """Reset every column. Where each can have a seed of its own, it is the one that a lone environment gets."""
        if seeds is None or self._home == _ENVPOOL:
            return _pair(self._reset())
        if self._home in (*_SEEDED_BY_LIST, _ALE):
            each = [seeds.environment(column) for column in columns]
            return _pair(self._reset(seed=np.array(each) if self._home == _ALE else each))
        return _pair(self._reset(seed=seeds.environment(columns[0]) % (2**31 - self.width)))

    def stepper(self, reads_infos: bool, stored: Sequence[Any]) -> Callable[[Any], Any]:
        """The way to step every column. Infos are made exact only if read; `stored` has the keys of `env_info`."""
        step = partial(merging_exactly, self._base, self.env.step) if reads_infos else self.env.step
        return step if self._watch is None else self._watch.watching(step, reads_infos, stored)

    def partial_reset(self, with_infos: bool) -> Callable[[Sequence[int]], tuple[Any, Any, bool]]:
        """The way to reset some columns. It gives observations, infos, and whether those have only the chosen rows."""
        if self._is_cartpole:
            return self._reset_cartpoles
        if self._home == _ENVPOOL and self.env is self._base:
            return _envpool_reset(self.env, with_infos)
        return self._reset_singles if self._is_bare_sync else self._reset_by_mask

    def _reset_cartpoles(self, chosen: Sequence[int]) -> tuple[Any, Any, bool]:
        """What native CartPole's own next step would do, since it ignores the mask."""
        env = self._base
        fresh, states, steps = env.np_random.uniform(env.low, env.high, (len(chosen), 4)), env.state.T, env.steps
        for place, i in enumerate(chosen):  # they are few, and a loop costs less than indexing with an array
            states[i], steps[i] = fresh[place], 0
        env.prev_done.fill(False)  # every column that ended is among the chosen
        return fresh.astype(np.float32), {}, True

    def _reset_singles(self, chosen: Sequence[int]) -> tuple[Any, Any, bool]:
        """`SyncVectorEnv`'s own partial reset would batch every column's observation again."""
        pairs = [_pair(self.env.envs[i].reset()) for i in chosen]
        for i in chosen:
            self.env._autoreset_envs[i] = False
        return [observation for observation, _ in pairs], [info for _, info in pairs], True

    def _reset_by_mask(self, chosen: Sequence[int]) -> tuple[Any, Any, bool]:
        mask = np.zeros(self.width, bool)
        mask[list(chosen)] = True
        return *_pair(self._reset(options=(_Lasting if self._keeps_mask else dict)(reset_mask=mask))), False

    def pick(self, batch: Any, i: int) -> Any:
        """One environment's observation, from a batch or a list."""
        return batch[i] if type(batch) in (np.ndarray, list) else self._pick(batch, i)

    def final_observation(self, infos: Any, i: int) -> Any:
        """Same-step mode has them in an array of objects, or in a dense batch with no mask as ale-py does."""
        listed = isinstance(infos, list | tuple)
        finals = (infos[i] if listed else infos).get("final_obs")
        if finals is not None and not listed:
            marked = "_final_obs" not in infos or infos["_final_obs"][i]
            finals = self.pick(finals, i) if marked else None
        if finals is None:
            fix = "In same-step mode, put it in info['final_obs']; or correct metadata['autoreset_mode']."
            raise SchemaError("an episode ended, but its final observation did not come", fix, "step", i)
        warn_if_reused(self._base, finals, i)
        return finals

    def reach(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """`call`, `get_attr` or `set_attr` of the outermost layer that has it; wrappers do not pass them on."""
        for layer in _layers(self.env):
            if hasattr(layer, method):
                return list(getattr(layer, method)(*arguments, **keywords) or [None] * self.width)
        raise ConfigError(
            f"{type(self._base).__name__} has no {method}, so its environments cannot be reached one by one. "
            "Give the sampler the vector environment itself, and use that."
        )

    def close(self) -> None:
        if self._owned:
            getattr(self.env, "close", lambda: None)()


class _Lasting(dict[str, Any]):
    """Gymnasium's vector environments pop the mask, and `RecordEpisodeStatistics` would then clear every column."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)


def _envpool_reset(pool: Any, with_infos: bool) -> Callable[[Sequence[int]], tuple[Any, Any, bool]]:
    """Half the time of EnvPool's `reset` goes into nesting its results, which one plain array does not need."""
    keys = list(getattr(pool, "_state_keys", ()))
    if with_infos or "obs" not in keys or not (hasattr(pool, "_reset") and hasattr(pool, "_recv")):
        return lambda chosen: (*_pair(pool.reset(np.array(chosen, np.int32))), True)
    place = keys.index("obs")

    def reset(chosen: Sequence[int]) -> tuple[Any, Any, bool]:
        pool._reset(np.array(chosen, np.int32))
        return pool._recv()[place], {}, True

    return reset


def _layers(env: Any) -> list[Any]:
    layers = [env]
    while is_vector(inner := getattr(layers[-1], "__dict__", {}).get("env")):
        layers.append(inner)
    return layers


def _declared_mode(env: Any, base: Any) -> str:
    metadata, own = getattr(env, "metadata", None) or {}, getattr(base, "metadata", None)
    # ale-py writes its mode into the one dict that every vector environment inherits, so that dict says nothing.
    inherited = getattr(getattr(sys.modules.get("gymnasium.vector"), "VectorEnv", None), "metadata", None)
    in_metadata = None if metadata is inherited else metadata.get("autoreset_mode")
    in_attribute = getattr(base, "autoreset_mode", None)
    mode = (in_attribute or in_metadata) if metadata is own else (in_metadata or in_attribute)
    if (name := getattr(mode, "value", mode)) not in ("NextStep", "SameStep", "Disabled"):
        raise ConfigError(
            f"{type(base).__name__} does not say when it resets its environments: its autoreset mode is {mode!r}. "
            "Set env.metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.NEXT_STEP}, or whichever is true."
        )
    return name


def _picker(space: Any) -> Callable[[Any, int], Any]:
    """Compile the taking of one environment's value from a batch of `space`."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        named = {key: _picker(part) for key, part in parts.items()}
        return lambda batch, i: {key: named.get(key, _row)(column, i) for key, column in batch.items()}
    if parts is not None and isinstance(space, sys.modules["gymnasium"].spaces.Tuple):
        pickers = [_picker(part) for part in parts]
        return lambda batch, i: tuple(pick(column, i) for pick, column in zip(pickers, batch, strict=True))
    return _row


def _row(batch: Any, i: int) -> Any:
    return {key: _row(column, i) for key, column in batch.items()} if isinstance(batch, Mapping) else batch[i]


def _pair(result: Any) -> tuple[Any, Any]:
    return checked_reset(result, "Return (observations, infos).")
