"""Writing episodes as a Minari dataset in HDF5. Images are stored as they are, never as JPEG.

Each episode has the attributes `id`, `total_steps` and `rewards_sum`, `_mean`, `_std`, `_min` and `_max`, but no
`seed`. `env_info` becomes `infos`, whose first row, the reset's, is empty.
"""

from __future__ import annotations

import json
import string
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import join
from rlbuffers.datasets.minari.metadata import MAIN_FILE, METADATA
from rlbuffers.schema import Array, Schema, Text, schema_from_space

_VERSION = "0.5.4"  # of the minari package, whose format this is


class MinariWriter:
    """Constructing one checks that Minari can hold the schema.

    `spaces` may give the Gymnasium space of `observation` and of `action`. One that does not describe its part of the
    schema is replaced by the widest that does.
    """

    def __init__(self, schema: Mapping[str, Schema], spaces: Mapping[str, Any], env_spec: str | None = None) -> None:
        self._h5py = require("h5py", "datasets")
        self._schema = {name: schema[name] for name in ("observation", "action")}
        self._infos = schema.get("env_info") or {}
        self._metadata = {
            f"{name}_space": json.dumps(_space(part, spaces.get(name), name)) for name, part in self._schema.items()
        }
        if self._infos:
            if not isinstance(self._infos, Mapping):
                raise _unsupported("env_info", "is not a dict")
            _space(self._infos, None, "env_info")
        if env_spec is not None and all(_describes(spaces.get(name), part) for name, part in self._schema.items()):
            self._metadata["env_spec"] = env_spec

    def write(self, folder: Path, episodes: Iterable[Any], dataset_id: str, algorithm: str) -> None:
        """Each episode is a buffer of [L] steps with `next_observation`. `folder` gets a new folder `data`."""
        (data := folder / "data").mkdir(parents=True)
        steps = count = 0
        with self._h5py.File(data / MAIN_FILE, "w", track_order=True) as file:
            for episode in episodes:
                group = file.create_group(f"episode_{count}")
                group.attrs.update(id=count, total_steps=len(episode.reward), **_statistics(episode.reward))
                observations = [episode.observation, episode.next_observation[-1:]]
                self._put(group, "observations", self._schema["observation"], observations)
                self._put(group, "actions", self._schema["action"], [episode.action])
                group["rewards"], group["terminations"] = episode.reward, episode.terminated
                group["truncations"] = episode.truncated
                if self._infos:  # Minari's first row is the reset's info, which samplers do not keep
                    self._put(group, "infos", self._infos, [None, episode.env_info])
                else:
                    group.create_group("infos")
                steps, count = steps + len(episode.reward), count + 1
        metadata = {
            "dataset_id": dataset_id,
            "minari_version": _VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": count,
            "total_steps": steps,
            "dataset_size": round((data / MAIN_FILE).stat().st_size / 1e6, 1),
            "algorithm_name": algorithm,
        }
        (data / METADATA).write_text(json.dumps(metadata | self._metadata), encoding="utf-8")

    def _put(self, group: Any, name: str, schema: Schema, parts: list[Any]) -> None:
        """Write the parts end to end. A part that is None is one empty row."""
        if isinstance(schema, Array):
            empty = np.zeros((1, *schema.shape), schema.dtype)
            group[name] = np.concatenate([empty if part is None else part for part in parts])
        elif isinstance(schema, Text):
            texts = [text for part in parts for text in ([""] if part is None else _texts(schema, part))]
            if any("\0" in text for text in texts):
                raise SchemaError("holds a NUL character, which HDF5 cannot store", "Use another format.", name)
            group.create_dataset(name, data=texts, dtype=self._h5py.string_dtype())
        else:
            members = schema.items() if isinstance(schema, Mapping) else enumerate(schema)
            inner = group.create_group(name)
            for key, member in members:
                stored, held = (str(key), key) if isinstance(schema, Mapping) else (f"_index_{key}", f"item{key}")
                self._put(inner, stored, member, [None if part is None else part[held] for part in parts])


def _statistics(rewards: np.ndarray) -> dict[str, float]:
    """The attributes that Minari's own collector gives each episode."""
    rewards = rewards.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return {f"rewards_{name}": float(getattr(rewards, name)()) for name in ("sum", "mean", "std", "max", "min")}


def _texts(field: Text, node: Any) -> list[str]:
    return [field.decode(row[:length]) for row, length in zip(node.values, node.length, strict=True)]


def _describes(space: Any, schema: Schema) -> bool:
    try:
        return space is not None and schema_from_space(space) == schema
    except SchemaError:
        return False


def _space(schema: Schema, space: Any, path: str) -> dict[str, Any]:
    """A space as Minari's JSON."""
    from gymnasium import spaces

    if isinstance(schema, Mapping) and schema:
        if wrong := [key for key in schema if not isinstance(key, str) or "/" in key or key in ("", ".")]:
            raise _unsupported(path, f"has the key {wrong[0]!r}")
        known = space.spaces if isinstance(space, spaces.Dict) else {}
        members = {key: _space(part, known.get(key), join(path, key)) for key, part in schema.items()}
        return {"type": "Dict", "subspaces": members}
    if type(schema) is tuple and schema:
        placed = dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}
        items = [_space(part, placed.get(i), join(path, f"item{i}")) for i, part in enumerate(schema)]
        return {"type": "Tuple", "subspaces": items}
    space = space if _describes(space, schema) else None
    if type(schema) is Text:
        if schema.max_bytes is None:
            raise ConfigError(
                f"{path} is text with no maximum, but Minari's Text space needs one. Give it max_bytes, or leave out"
                " --format minari."
            )
        text = space if isinstance(space, spaces.Text) else None
        text = text or spaces.Text(schema.max_bytes, min_length=0, charset=string.printable)
        return {
            "type": "Text",
            "max_length": text.max_length,
            "min_length": text.min_length,
            "charset": text.characters,
        }
    if type(schema) is not Array or schema.dtype.kind == "c":
        raise _unsupported(path, f"is {'empty' if not schema else f'a {schema!r}'}")
    dtype = schema.dtype.name
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": dtype, "start": int(space.start), "n": int(space.n)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": dtype, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    bounds: Any = (space.low, space.high) if isinstance(space, spaces.Box) else _widest(schema.dtype)
    low, high = (np.broadcast_to(np.asarray(bound, dtype), schema.shape).tolist() for bound in bounds)
    return {"type": "Box", "dtype": dtype, "shape": list(schema.shape), "low": low, "high": high}


def _widest(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def _unsupported(path: str, problem: str) -> ConfigError:
    return ConfigError(
        f"{path} {problem}, which Minari cannot store: it has only arrays of fixed shape, text, dicts and tuples."
        " Leave out --format minari."
    )
