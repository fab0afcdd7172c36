"""What differs between vector environments: a general adapter, and a small subclass for each that is in common use."""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.envs.results import TENSOR_SAMPLER, checked_reset
from rlbuffers.envs.source import Env, ResetOptions
from rlbuffers.envs.vector.infos import widening
from rlbuffers.envs.vector.layers import intercepted, layers_of

PROMISE = "resets_partially"  # an attribute by which an environment says whether `reset_mask` is safe to use

# The wrappers that keep nothing from step to step, or clear it by the mask.
_SAFE_WRAPPERS = {
    f"gymnasium.wrappers.vector.{name}"
    for name in ("vectorize_action", "vectorize_observation", "vectorize_reward", "dict_info_to_list", "common")
}


class Autoreset(enum.Enum):
    """How a column comes to its next episode."""

    SAME_STEP = enum.auto()  # within the step that ended it
    ON_REQUEST = enum.auto()  # through a reset of those columns alone
    NEXT_STEP = enum.auto()  # by spending a step, so that it falls behind the others


class OptionsSupport(enum.Enum):
    """Which `options` a reset can pass on."""

    NONE = enum.auto()
    SHARED = enum.auto()  # one dict for all columns
    EACH = enum.auto()  # through resets of some columns at a time


class VectorTraits(NamedTuple):
    """What a sampler must know of a vector environment before it can lay its columns out."""

    width: int
    lags: bool
    resets_partially: bool
    fixed_seeds: tuple[int, ...]  # if they were given to its constructor, and a reset cannot change them
    seeds_each: bool  # whether a reset takes a seed for each column
    options: OptionsSupport
    resets_itself: bool  # and so without options

    def is_like(self, other: VectorTraits) -> bool:
        return self._replace(fixed_seeds=()) == other._replace(fixed_seeds=())


class PartialReset(NamedTuple):
    observations: Any
    infos: Any
    compact: bool  # whether they have only the rows that were reset


class VectorAdapter:
    """Any vector environment, by Gymnasium's interface alone. One that is not `owned` is never closed."""

    loses_final_info = seeds_each = False

    def __init__(self, env: Env, owned: bool = True) -> None:
        self.env, self._owned, self.layers = env, owned, layers_of(env)
        *self._wrappers, self.base = self.layers
        self.width = as_int(getattr(env, "num_envs", None)) or 0
        if self.width <= 0:
            raise ConfigError(f"A vector environment needs num_envs, but {describe(env)} has none above 0.")
        settings = self._settings()
        if settings.get("batch_size", 0) not in (0, self.width) or settings.get("max_num_players", 1) != 1:
            raise ConfigError(
                f"This vector environment does not return one row for each of its {self.width} environments at each "
                "step. Make it without batch_size, and with one player."
            )
        self.action_space = env.single_action_space
        self.observation_space = getattr(env, "single_observation_space", None)
        self._pick = _picker(self.observation_space)
        self.has_exact_infos = any(kind.__module__ in _GYMNASIUM for kind in type(self.base).__mro__)
        self.exact_infos = {(len(self._wrappers), "_add_info"): widening} if hasattr(self.base, "_add_info") else {}
        self._exact = intercepted(self.layers, self.exact_infos)
        declared, promise = _declared_mode(env, self.base), getattr(env, PROMISE, None)
        self.resets_partially = declared == "Disabled" or bool(self._takes_mask() if promise is None else promise)
        self.autoreset = Autoreset.ON_REQUEST if self.resets_partially else Autoreset.NEXT_STEP
        if declared == "SameStep":
            self.autoreset = Autoreset.SAME_STEP

    # What a vendor may override.

    def _settings(self) -> Mapping[str, Any]:
        return {}

    def _takes_mask(self) -> bool:
        """An environment that does not know `reset_mask` resets every column without a word, so it is never tried."""
        return False

    def _fixed_seeds(self) -> Sequence[int]:
        return ()

    def _seed_argument(self, seeds: list[int]) -> Any:
        return seeds[0] % (2**31 - self.width)

    def _options_support(self) -> OptionsSupport:
        return OptionsSupport.EACH if self.resets_partially else OptionsSupport.SHARED

    def step_without_infos(self) -> Callable[[Any], Any]:
        """The `step` to call where nobody reads the infos."""
        return self.env.step

    def reset_some(self, chosen: Sequence[int], with_infos: bool) -> PartialReset:
        return self.reset_by_mask(chosen, None, None)

    def reset_by_mask(self, chosen: Sequence[int], seeds: list[int] | None, options: ResetOptions) -> PartialReset:
        """`seeds` has one for every column."""
        mask = np.zeros(self.width, bool)
        mask[list(chosen)] = True
        statistics = any(type(wrapper).__name__ == "RecordEpisodeStatistics" for wrapper in self._wrappers)
        options = (_KeptOptions if statistics else dict)(options or {}, reset_mask=mask)
        return PartialReset(*self.reset(seeds, options), compact=False)

    # The same for all.

    @property
    def traits(self) -> VectorTraits:
        return VectorTraits(
            self.width,
            self.autoreset is Autoreset.NEXT_STEP,
            self.resets_partially,
            tuple(self._fixed_seeds()),
            self.seeds_each,
            self._options_support(),
            self.autoreset is not Autoreset.ON_REQUEST,
        )

    def reset(self, seeds: list[int] | None, options: ResetOptions = None) -> tuple[Any, Any]:
        """Reset every column. `seeds` has what each would get as a lone environment, where that can be given."""
        keywords: dict[str, Any] = {} if options is None else {"options": options}
        if seeds is not None and not self._fixed_seeds():
            keywords["seed"] = self._seed_argument(seeds)
        return _pair(self._exact.reset(**keywords))

    def pick(self, batch: Any, i: int) -> Any:
        """One environment's observation, from a batch or a list."""
        return batch[i] if type(batch) in (np.ndarray, list) else self._pick(batch, i)

    def reach(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """`call`, `get_attr` or `set_attr` of the outermost layer that has it; wrappers do not pass them on."""
        for layer in self.layers:
            if hasattr(layer, method):
                return list(getattr(layer, method)(*arguments, **keywords) or [None] * self.width)
        raise ConfigError(
            f"{type(self.base).__name__} has no {method}, so its environments cannot be reached one by one. "
            "Give the sampler the vector environment itself, and use that."
        )

    def close(self) -> None:
        if self._owned:
            getattr(self.env, "close", lambda: None)()


class _OfSingles(VectorAdapter):
    """`AsyncVectorEnv`, `rb.VectorEnv` and a wrapped `SyncVectorEnv`."""

    seeds_each = True

    def _takes_mask(self) -> bool:
        return all(type(wrapper).__module__ in _SAFE_WRAPPERS for wrapper in self._wrappers)

    def _seed_argument(self, seeds: list[int]) -> Any:
        return seeds


class _Sync(_OfSingles):
    def reset_some(self, chosen: Sequence[int], with_infos: bool) -> PartialReset:
        """`SyncVectorEnv`'s own partial reset would batch every column's observation again."""
        if type(self.env).__module__ != _GYMNASIUM[0] or not hasattr(self.env, "_autoreset_envs"):
            return super().reset_some(chosen, with_infos)
        pairs = [_pair(self.env.envs[i].reset()) for i in chosen]
        for i in chosen:
            self.env._autoreset_envs[i] = False
        return PartialReset([observation for observation, _ in pairs], [info for _, info in pairs], compact=True)


class _Ale(_OfSingles):
    @property
    def loses_final_info(self) -> bool:  # type: ignore[override]
        return self.autoreset is Autoreset.SAME_STEP

    def _settings(self) -> Mapping[str, Any]:
        return vars(self.base)

    def _options_support(self) -> OptionsSupport:
        return OptionsSupport.NONE

    def _takes_mask(self) -> bool:
        return np.lib.NumpyVersion(sys.modules["ale_py"].__version__) >= "0.12.1" and super()._takes_mask()

    def _seed_argument(self, seeds: list[int]) -> Any:
        return np.array(seeds)


class _EnvPool(VectorAdapter):
    def _settings(self) -> Mapping[str, Any]:
        return dict(self.base.config)

    def _options_support(self) -> OptionsSupport:
        return OptionsSupport.NONE

    def _takes_mask(self) -> bool:
        return not self._wrappers  # its partial reset returns only those rows, which would confuse a wrapper

    def _fixed_seeds(self) -> Sequence[int]:
        config = self.base.config
        return list(config.get("env_seed") or range(config["seed"], config["seed"] + self.width))

    @cached_property
    def _places(self) -> tuple[int, ...]:
        """Where its C++ half returns the observations, rewards, ends and truncations, if that can be called directly.

        Its Python half nests all results, which takes a quarter of a step of CartPole and half of a reset.
        """
        pool, wanted = self.base, ("obs", "reward", "done", "trunc")
        keys, methods = getattr(pool, "_state_keys", ()), (pool.step, pool.send, pool.recv)
        homes = {getattr(method, "__module__", None) for method in methods}
        is_as_shipped = not self._wrappers and homes == {"envpool.python.envpool"}
        is_known = all(hasattr(pool, name) for name in ("_reset", "_recv")) and set(wanted) <= set(keys)
        return tuple(map(keys.index, wanted)) if is_as_shipped and is_known else ()

    def step_without_infos(self) -> Callable[[Any], Any]:
        if not self._places or list(getattr(self.base, "_action_keys", ())) != ["env_id", "players.env_id", "action"]:
            return self.env.step
        pool, pick = self.base, operator.itemgetter(*self._places)
        ids, dtype = pool.all_env_ids, pool.spec.action_array_spec["action"].dtype

        def step(actions: Any) -> Any:
            if type(actions) is not np.ndarray:
                return pool.step(actions)
            pool._check_action(sent := [ids, ids, actions.astype(dtype, "C")])
            pool._send(sent)
            observations, rewards, ended, truncated = pick(pool._recv())
            return observations, rewards, ended > truncated, truncated, {}

        return step

    def reset_some(self, chosen: Sequence[int], with_infos: bool) -> PartialReset:
        if self._wrappers:
            return super().reset_some(chosen, with_infos)
        pool, ids = self.base, np.array(chosen, np.int32)
        if with_infos or not self._places:
            return PartialReset(*_pair(pool.reset(ids)), compact=True)
        pool._reset(ids)
        return PartialReset(pool._recv()[self._places[0]], {}, True)


class _NativeCartPole(VectorAdapter):
    """It ignores the mask, so this does what its own next step would do. It keeps the options of its last reset."""

    def _options_support(self) -> OptionsSupport:
        return OptionsSupport.SHARED

    def _takes_mask(self) -> bool:
        return not self._wrappers and vars(self.base).keys() >= {"state", "steps", "prev_done", "low", "high"}

    def reset_some(self, chosen: Sequence[int], with_infos: bool) -> PartialReset:
        env = self.base
        fresh, states, steps = env.np_random.uniform(env.low, env.high, (len(chosen), 4)), env.state.T, env.steps
        for place, i in enumerate(chosen):  # they are few, and a loop costs less than indexing with an array
            states[i], steps[i] = fresh[place], 0
        env.prev_done.fill(False)  # every column that ended is among the chosen
        return PartialReset(fresh.astype(np.float32), {}, True)


_GYMNASIUM = ("gymnasium.vector.sync_vector_env", "gymnasium.vector.async_vector_env", "rlbuffers.interop.vector.env")
_CARTPOLE = "gymnasium.envs.classic_control.cartpole"
# By the module of the base's `reset`, so that a subclass which overrides it gets no special treatment.
_VENDORS: dict[str, type[VectorAdapter]] = {
    **dict.fromkeys(_GYMNASIUM, _OfSingles),
    _GYMNASIUM[0]: _Sync,
    "ale_py.vector_env": _Ale,
    "envpool.python.gymnasium_envpool": _EnvPool,
    _CARTPOLE: _NativeCartPole,
}


def adapter_for(env: Env, owned: bool = True) -> VectorAdapter:
    home = getattr(type(layers_of(env)[-1]).reset, "__module__", "")
    if home == _CARTPOLE and type(env).__module__ != _CARTPOLE:
        home = ""
    return _VENDORS.get(home, VectorAdapter)(env, owned)


def check_options(vectors: Sequence[VectorTraits], options: Sequence[ResetOptions], lasting: bool) -> None:
    """Refuse the `options` of some columns or episodes if they would not arrive. `lasting` ones are for every reset."""
    if not vectors or all(each is None for each in options):
        return
    if vectors[0].options is OptionsSupport.NONE:
        raise ConfigError("This vector environment's reset takes no options. Leave them out.")
    if lasting and vectors[0].resets_itself:
        raise ConfigError(
            "This vector environment resets its columns by itself, so options would not reach those resets. Make it "
            "with the autoreset mode DISABLED, or give the sampler a function that makes single environments."
        )
    if vectors[0].options is OptionsSupport.SHARED and any(each is not options[0] for each in options):
        raise ConfigError(
            "This vector environment resets all its columns with the same options. Give one dict, or give the sampler "
            "a function that makes single environments."
        )


def cannot_reset_some(option: str) -> ConfigError:
    return ConfigError(
        f"{option} needs a vector environment that can reset some of its columns alone, and this one is not known to. "
        f"Leave it out, or set env.{PROMISE} = True if reset(options={{'reset_mask': mask}}) does that."
    )


class _KeptOptions(dict[str, Any]):
    """Gymnasium's vector environments pop the mask, and `RecordEpisodeStatistics` would then clear every column."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)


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
            "Set env.metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.NEXT_STEP}, or whichever is true. "
            + TENSOR_SAMPLER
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
