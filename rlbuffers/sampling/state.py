"""The form of `sampler.state_dict()`: plain values and arrays, with everything pickled under one key."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.rollout import NO_TIME, End, Restart, Times
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError, FormatError, RLBuffersError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, named_leaves
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site

VERSION = 1
PICKLED = "pickled"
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
    inputs: list[np.ndarray]  # the leaves of the policy's next step
    length: int  # of the running episode
    total_reward: float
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


class Ahead(NamedTuple):
    """The rollout that a stream has collected and not yet yielded."""

    arrays: list[np.ndarray]  # in the order of `_rollout_arrays`
    ends: list[End]
    crops: dict[str, int]
    restarts: list[Restart]
    policy_version: int

    def into(self, storage: Storage) -> Filled:
        for target, array in zip(_rollout_arrays(storage, slice(len(self.ends))), self.arrays, strict=True):
            target[...] = array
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


def ahead_of(filled: Filled, policy_version: int) -> Ahead:
    ends = sorted(filled.ends)
    arrays = [np.array(a) for a in _rollout_arrays(filled.storage, np.array([end[2] for end in ends], np.int64))]
    ends = [(t, b, row, length, total, counts) for row, (t, b, _, length, total, counts) in enumerate(ends)]
    return Ahead(arrays, ends, filled.crops, filled.restarts, policy_version)


def to_dict(state: State, schema: Mapping[str, Schema], T: int) -> dict[str, Any]:
    envs, ahead = state.envs, state.ahead
    return {
        "version": VERSION,
        "source": state.source,
        "seed": state.seed,
        "index": state.next_index,
        "policy_version": state.policy_version,
        "policy_used": state.policy_used,
        "T": T,
        "B": len(envs),
        "layout": _layouts(schema),
        "inputs": [np.stack(arrays) for arrays in zip(*(env.inputs for env in envs), strict=True)],
        "lengths": np.array([env.length for env in envs], np.int64),
        "total_rewards": np.array([env.total_reward for env in envs], np.float64),
        "staggers": np.array([env.stagger for env in envs], np.int64),
        "not_copied": [env.problem for env in envs],
        "ahead": ahead
        and {
            "arrays": ahead.arrays,
            "ends": np.array([(*end[:4], end[5]) for end in ahead.ends], np.int64).reshape(-1, 5),
            "total_rewards": np.array([end[4] for end in ahead.ends], np.float64),
            "crops": dict(ahead.crops),
            "restarts": [[worker, list(columns), cause] for worker, columns, cause in ahead.restarts],
            "policy_version": ahead.policy_version,
        },
        PICKLED: {"envs": [env.data for env in envs], "generators": state.generators, "settings": state.settings},
    }


def from_dict(data: Any, storage: Storage) -> State:
    """The state, checked against a storage of the sampler that is to load it. Nothing is unpickled here."""
    if not isinstance(data, Mapping) or "version" not in data:
        raise FormatError(f"This is not a sampler's state: got {describe(data)}. Give what state_dict() returned.")
    if as_int(data["version"]) != VERSION:
        raise FormatError(
            f"This sampler state has the version {data['version']!r}, but this rlbuffers reads {VERSION}. "
            "Load it with the release that wrote it."
        )
    with _damage():
        _check_fit(data, storage)
        B, pickled = storage.B, data.get(PICKLED) or {"envs": [None] * storage.B, "generators": []}
        inputs = _like(data["inputs"], leaves(storage.following))
        lengths, staggers = _like([data["lengths"], data["staggers"]], [np.zeros(B, np.int64)] * 2)
        (totals,) = _like([data["total_rewards"]], [np.zeros(B)])
        envs = [
            SavedEnv(
                _of_type(copy, bytes | None),
                "" if copy else _of_type(problem, str) or NOT_SAVED,
                [array[b] for array in inputs],
                _count(lengths[b]),
                float(totals[b]),
                _count(staggers[b]),
            )
            for b, copy, problem in zip(range(B), pickled["envs"], data["not_copied"], strict=True)
        ]
        ahead = None
        if data["ahead"] is not None:
            # The environments are past that rollout, so without it every episode would have a hole.
            problem = next((f"env {b}: {env.problem}" for b, env in enumerate(envs) if env.problem), "")
            if data["T"] != storage.T or data["layout"] != _layouts(storage.schema):
                problem = "T or the schema has changed"
            if problem:
                reason = f"the rollout that a stream had collected ahead is dropped ({problem})"
                envs = [env._replace(data=None, problem=env.problem or reason) for env in envs]
            else:
                ahead = _ahead(data["ahead"], storage)
        seed, index, version = (_count(data[name]) for name in ("seed", "index", "policy_version"))
        generators = [_of_type(each, bytes) for each in pickled["generators"]]
        source, used = _of_type(data["source"], str), _of_type(data["policy_used"], bool)
        settings = _of_type(pickled.get("settings"), bytes | None)
        return State(source, seed, index, version, used, envs, generators, ahead, settings)


def _check_fit(data: Mapping[str, Any], storage: Storage) -> None:
    if _count(data["B"]) != storage.B:
        raise ConfigError(
            f"The state is of {data['B']} environments, but this sampler has {storage.B}. Give it the same B."
        )
    layouts = _layouts(storage.schema)
    for name in ("observation", "action", "state"):
        if (saved := data["layout"][name]) != layouts[name]:
            raise ConfigError(
                f"The state's {name} is {saved or None}, but this sampler's is {layouts[name] or None}. "
                "Make the sampler with the same environments and schema."
            )


def _ahead(data: Mapping[str, Any], storage: Storage) -> Ahead:
    count = len(data["ends"])
    table, totals = _like([data["ends"], data["total_rewards"]], [np.zeros((count, 5), np.int64), np.zeros(count)])
    if ((table[:, :3] < 0) | (table[:, :3] >= [storage.T, storage.B, count])).any():
        raise ValueError("an episode ends outside its rollout")
    return Ahead(
        _like(data["arrays"], _rollout_arrays(storage, slice(count))),
        [
            (t, b, row, n, total, bool(c))
            for (t, b, row, n, c), total in zip(table.tolist(), totals.tolist(), strict=True)
        ],
        {str(path): _count(n) for path, n in data["crops"].items()},
        [Restart(_count(worker), tuple(map(_count, envs)), str(cause)) for worker, envs, cause in data["restarts"]],
        _count(data["policy_version"]),
    )


def _rollout_arrays(storage: Storage, finals: Any) -> list[np.ndarray]:
    return [*leaves([storage.rows, storage.carry, storage.opening]), *(leaf[finals] for leaf in leaves(storage.finals))]


def _layouts(schema: Mapping[str, Schema]) -> dict[str, str]:
    """Each part's arrays in words. Unlike a schema's JSON, every custom field has them."""
    return {
        name: ", ".join(
            f"{path} {slot.dtype}{list(slot.shape)}".strip()
            for path, slot in named_leaves(as_field(part).layout(Site()))
        )
        for name, part in schema.items()
    }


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
