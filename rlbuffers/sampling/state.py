"""The form of `sampler.state_dict()`: plain values and arrays, with everything pickled under one key."""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.rollout import NO_TIME, End, Restart, Times
from rlbuffers.buffers.storage import BOOTSTRAPPED, Storage, reward_shape, samples_schema
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError, FormatError, RLBuffersError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, tree_map
from rlbuffers.sampling.episodes.player import Segment
from rlbuffers.sampling.saved_arrays import flattened, in_words, jagged_paths, restored
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site, row_of
from rlbuffers.schema.heap import gathered, store
from rlbuffers.schema.slots import Layout

VERSION = 1
JAGGED_VERSION = 2  # for a schema with fields that have no maximum: it adds the key "jagged"
PICKLED = "pickled"
_SHAPE = re.compile(r"\[[^\[\]]*\]")
NOT_SAVED = "the state holds no copy of it"


class Resumed(NamedTuple):
    """What `load_state_dict` did. `cut` has the reason for each environment whose episode could not go on."""

    cut: dict[int, str]

    @property
    def exact(self) -> bool:
        return not self.cut


class SavedEnv(NamedTuple):
    """One column between two rollouts."""

    data: bytes | None  # the pickled environment
    problem: str  # why there is none
    inputs: list[ArrayTree]  # the members of the policy's next step, each [1]
    length: int  # of the running episode
    total_reward: float | list[float]
    stagger: int


class Filled(NamedTuple):
    """A storage that has been filled, and the rest of its rollout."""

    storage: Storage
    ends: Iterable[End]
    crops: dict[str, int]
    restarts: list[Restart]
    times: Times = NO_TIME
    stale: np.ndarray | None = None
    lost_writes: Sequence[str] = ()  # what the workers' copies of the policy have changed in themselves
    segments: Sequence[Segment] = ()  # in a chunk of whole episodes


class Ahead(NamedTuple):
    """The rollout that a stream has collected and not yet yielded."""

    parts: list[ArrayTree]  # in the order of `_rollout_parts`
    ends: list[End]
    crops: dict[str, int]
    restarts: list[Restart]
    policy_version: int

    def into(self, storage: Storage) -> Filled:
        if storage.heap:
            storage.heap.rewind()
        store([part.node for part in _rollout_parts(storage, slice(len(self.ends)))], self.parts)
        return Filled(storage, self.ends, self.crops, self.restarts)


class State(NamedTuple):
    source: str
    seed: int
    next_index: int  # of the next rollout that the user gets
    policy_version: int
    policy_used: bool
    envs: list[SavedEnv]
    generators: list[bytes]  # each worker's process-wide ones
    ahead: Ahead | None
    settings: bytes | None  # what `set_attr` gave, for environments that replace these
    options: bytes | None  # what `reset` was given, if it was given any
    open_fields: bytes | None  # of a turn-based game's open moves, for `streams`
    episode_calls: int  # of `collect_episodes`, since the seed was set


class _Part(NamedTuple):
    """Some rows of one part of the schema, in a storage."""

    name: str
    schema: Schema
    leading: tuple[int, ...]
    node: ArrayTree


def ahead_of(filled: Filled, policy_version: int) -> Ahead:
    ends = sorted(filled.ends)
    parts = _rollout_parts(filled.storage, np.array([end[2] for end in ends], np.int64))
    copies = gathered(tree_map(np.array, [part.node for part in parts]))
    ends = [(t, b, row, length, total, counts) for row, (t, b, _, length, total, counts) in enumerate(ends)]
    return Ahead(copies, ends, filled.crops, filled.restarts, policy_version)


def to_dict(state: State, schema: Mapping[str, Schema], T: int) -> dict[str, Any]:
    envs, ahead = state.envs, state.ahead
    jagged = {name: paths for name, part in schema.items() if (paths := list(jagged_paths(_layout(part))))}
    return {
        **({"version": JAGGED_VERSION, "jagged": jagged} if jagged else {"version": VERSION}),
        "source": state.source,
        "seed": state.seed,
        "index": state.next_index,
        "policy_version": state.policy_version,
        "policy_used": state.policy_used,
        "T": T,
        "B": len(envs),
        "layout": _layouts(schema),
        "inputs": [np.concatenate(arrays) for arrays in zip(*(flattened(env.inputs) for env in envs), strict=True)],
        "lengths": np.array([env.length for env in envs], np.int64),
        "total_rewards": np.array([env.total_reward for env in envs], np.float64),
        "staggers": np.array([env.stagger for env in envs], np.int64),
        "not_copied": [env.problem for env in envs],
        "ahead": ahead
        and {
            "arrays": flattened(ahead.parts),
            "ends": np.array([(*end[:4], end[5]) for end in ahead.ends], np.int64).reshape(-1, 5),
            "total_rewards": np.array([end[4] for end in ahead.ends], np.float64).reshape(-1, *reward_shape(schema)),
            "crops": dict(ahead.crops),
            "restarts": [[worker, list(columns), cause] for worker, columns, cause in ahead.restarts],
            "policy_version": ahead.policy_version,
        },
        "episode_calls": state.episode_calls,
        PICKLED: {
            "envs": [env.data for env in envs],
            "generators": state.generators,
            "settings": state.settings,
            "options": state.options,
            "open_fields": state.open_fields,
        },
    }


def from_dict(data: Any, storage: Storage) -> State:
    """The state, checked against a storage of the sampler that is to load it. Nothing is unpickled here."""
    if not isinstance(data, Mapping) or "version" not in data:
        raise FormatError(f"This is not a sampler's state: got {describe(data)}. Give what state_dict() returned.")
    if as_int(data["version"]) != (JAGGED_VERSION if "jagged" in data else VERSION):
        raise FormatError(
            f"This sampler state has the version {data['version']!r}, in a form that this rlbuffers does not read. "
            "Load it with the release that wrote it."
        )
    with _damage():
        _check_fit(data, storage)
        B, pickled = storage.B, data.get(PICKLED) or {"envs": [None] * storage.B, "generators": []}
        inputs = _restored(data, data["inputs"], _step_parts(storage))
        lengths, staggers = _like([data["lengths"], data["staggers"]], [np.zeros(B, np.int64)] * 2)
        (totals,) = _like([data["total_rewards"]], [np.zeros((B, *reward_shape(storage.schema)))])
        envs = [
            SavedEnv(
                _of_type(copy, bytes | None),
                "" if copy else _of_type(problem, str) or NOT_SAVED,
                [row_of(part, slice(b, b + 1)) for part in inputs],
                _count(lengths[b]),
                totals[b].tolist(),
                _count(staggers[b]),
            )
            for b, copy, problem in zip(range(B), pickled["envs"], data["not_copied"], strict=True)
        ]
        ahead = None
        if data["ahead"] is not None:
            # The environments are past that rollout, so without it every episode would have a hole.
            problem = next((f"env {b}: {env.problem}" for b, env in enumerate(envs) if env.problem), "")
            layouts = _layouts(storage.schema)
            if data["T"] != storage.T or not all(
                _has_same_arrays(data["layout"][name], layouts[name]) for name in layouts
            ):
                problem = "T or the schema has changed"
            if not problem:
                try:
                    ahead = _ahead(data, storage)
                except ConfigError:
                    problem = "it does not fit the schema"
            if problem:
                reason = f"the rollout that a stream had collected ahead is dropped ({problem})"
                envs = [env._replace(data=None, problem=env.problem or reason) for env in envs]
        seed, index, version = (_count(data[name]) for name in ("seed", "index", "policy_version"))
        generators = [_of_type(each, bytes) for each in pickled["generators"]]
        source, used = _of_type(data["source"], str), _of_type(data["policy_used"], bool)
        extras = (_of_type(pickled.get(name), bytes | None) for name in ("settings", "options", "open_fields"))
        settings, options, open_fields = extras
        calls = _count(data.get("episode_calls", 0))
        return State(source, seed, index, version, used, envs, generators, ahead, settings, options, open_fields, calls)


def unpickled(data: bytes | None, kind: type) -> Any:
    """One of the values under the key `PICKLED`, or None if there is none."""
    try:
        return _of_type(pickle.loads(data), kind) if data else None
    except Exception as error:
        raise FormatError(
            f"A pickle in this sampler state cannot be loaded: {error}. Delete state[{PICKLED!r}] to go on without it."
        ) from error


def _check_fit(data: Mapping[str, Any], storage: Storage) -> None:
    if _count(data["B"]) != storage.B:
        raise ConfigError(
            f"The state is of {data['B']} environments, but this sampler has {storage.B}. Give it the same B."
        )
    layouts = _layouts(storage.schema)
    for name in ("observation", "action", "state"):
        if not _has_same_arrays(data["layout"][name], layouts[name]):
            raise _misfit(name, data["layout"][name], layouts[name])
    if (saved := data["layout"].get("reward", "one number")) != (own := layouts.get("reward", "one number")):
        raise _misfit("reward", saved, own)


def _has_same_arrays(saved: str, own: str) -> bool:
    """Whether two layouts differ in their shapes at most."""
    return _SHAPE.sub("", saved) == _SHAPE.sub("", own)


def _misfit(name: str, saved: str, own: str) -> ConfigError:
    return ConfigError(
        f"The state's {name} is {saved or None}, but this sampler's is {own or None}. "
        "Make the sampler with the same environments and schema. A maximum may be larger, or gone."
    )


def _restored(state: Mapping[str, Any], arrays: Iterable[np.ndarray], parts: list[_Part]) -> list[ArrayTree]:
    remaining, rows = iter(arrays), []
    for name, schema, leading, _ in parts:
        own = _layouts({name: schema})[name]
        saved, jagged = state["layout"].get(name, own), state.get("jagged", {}).get(name, ())
        try:
            rows.append(restored(schema, remaining, jagged, leading, refit=saved != own))
        except SchemaError as error:
            raise (ValueError(str(error)) if saved == own else _misfit(name, saved, own)) from error
        except StopIteration:
            raise ValueError("some arrays are missing") from None
    if next(remaining, None) is not None:
        raise ValueError("it has too many arrays")
    return rows


def _ahead(state: Mapping[str, Any], storage: Storage) -> Ahead:
    data = state["ahead"]
    count = len(data["ends"])
    patterns = [np.zeros((count, 5), np.int64), np.zeros((count, *reward_shape(storage.schema)))]
    table, totals = _like([data["ends"], data["total_rewards"]], patterns)
    if ((table[:, :3] < 0) | (table[:, :3] >= [storage.T, storage.B, count])).any():
        raise ValueError("an episode ends outside its rollout")
    return Ahead(
        _restored(state, data["arrays"], _rollout_parts(storage, slice(count))),
        [
            (t, b, row, n, total, bool(c))
            for (t, b, row, n, c), total in zip(table.tolist(), totals.tolist(), strict=True)
        ],
        {str(path): _count(n) for path, n in data["crops"].items()},
        [Restart(_count(worker), tuple(map(_count, envs)), str(cause)) for worker, envs, cause in data["restarts"]],
        _count(data["policy_version"]),
    )


def _step_parts(storage: Storage) -> list[_Part]:
    names = "observation", "action", "reward", "first", "state", "key", "key"
    return [_part(storage, name, (storage.B,), node) for name, node in zip(names, storage.following, strict=True)]


def _rollout_parts(storage: Storage, finals: slice | np.ndarray) -> list[_Part]:
    T, B, count = storage.T, storage.B, finals.stop if isinstance(finals, slice) else len(finals)
    parts = [_part(storage, name, (T + (name in BOOTSTRAPPED), B), node) for name, node in storage.rows._items()]
    for carried in (storage.carry, storage.opening):
        parts += [
            _part(storage, name, (B,), node) for name, node in zip(("action", "reward", "key"), carried, strict=True)
        ]
    return parts + [_part(storage, name, (count,), row_of(node, finals)) for name, node in storage.finals.items()]


def _part(storage: Storage, name: str, leading: tuple[int, ...], node: ArrayTree) -> _Part:
    return _Part(name, {**samples_schema(storage.schema), "key": Array((), "int64")}[name], leading, node)


def _layout(schema: Schema) -> Layout:
    return as_field(schema).layout(Site())


def _layouts(schema: Mapping[str, Schema]) -> dict[str, str]:
    """Each part's arrays in words. Unlike a schema's JSON, every custom field has them."""
    return {name: ", ".join(in_words(_layout(part))) for name, part in schema.items()}


def _like(arrays: Any, patterns: list[np.ndarray]) -> list[np.ndarray]:
    found = [np.asarray(array) for array in arrays]
    for array, pattern in zip(found, patterns, strict=True):
        if (array.shape, array.dtype) != (pattern.shape, pattern.dtype):
            raise ValueError(f"{describe(array)} stands in place of {describe(pattern)}")
    return found


def _count(value: Any) -> int:
    if (number := as_int(value)) is None or number < 0:
        raise ValueError(f"{describe(value)} stands in place of a count")
    return number


def _of_type(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{describe(value)} is of the wrong type")
    return value


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except RLBuffersError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"This sampler state is damaged: {problem}. Give what state_dict() returned.") from None
