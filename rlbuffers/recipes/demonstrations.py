"""A dataset's observations and actions, checked against an environment and cast to its schema."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlbuffers.buffers.allocate import nbytes
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import named_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.recipes.inputs import space_parts
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.table import Table
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank, gathered, has_spans

_CHUNK_BYTES = 16 << 20
_CHUNK_STEPS = 1024  # where a field has no maximum, so that a step's bytes are not known


class Demonstrations:
    """The steps of `dataset` in the layout of `schema`. Fields are matched by name, and cast.

    A step that the environment could not have made raises `SchemaError`. `digest` is a checksum of all the steps.
    """

    def __init__(
        self,
        dataset: Replay | Table,
        schema: Mapping[str, Schema],
        observation_space: spaces.Space | None,
        action_space: spaces.Space | None,
    ) -> None:
        self._dataset, self._keys = dataset, dataset.keys()
        self._schema = {part: schema[part] for part in ("observation", "action")}
        self._field = as_field(self._schema)
        self._layout = self._field.layout(Site())
        self._spaces = dict([*space_parts(observation_space, "observation"), *space_parts(action_space, "action")])
        if not len(self):
            raise SchemaError("it holds no step", "Give one with at least one.")
        digest, outside = hashlib.sha256(), Counter[str]()
        for chunk in self.chunks():
            outside.update(dict(self._count_out_of_bounds(chunk)))
            for _, array in chunk._arrays():
                digest.update(array.tobytes())
        # Environments do overstep their own bounds now and then, and actions may be stored before their clipping.
        for path, count in outside.items():
            if count > len(self) / 2:
                raise SchemaError(f"{count:,} of {len(self):,} steps lie outside {self._spaces[path]}", path=path)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._keys)

    def sample(self, count: int, generator: np.random.Generator) -> Any:
        """A uniform sample of `count` steps, with the fields `observation` and `action`."""
        return self._read(generator.choice(self._keys, count))

    def chunks(self) -> Iterator[Any]:
        """Every step once, in chunks of nearly equal size."""
        count = math.ceil(len(self) * nbytes(self._layout) / _CHUNK_BYTES)
        if has_spans(self._layout):
            count = max(count, math.ceil(len(self) / _CHUNK_STEPS))
        return map(self._read, np.array_split(self._keys, min(count, len(self))))

    def _read(self, keys: np.ndarray) -> Any:
        data, columns = self._dataset.get(keys), {}
        for name, field in self._schema.items():
            if name not in getattr(data, "_fields", ()):
                raise SchemaError("is missing", path=name)
            column = columns[name] = data[name]
            # Files disagree on whether one number a step is stored as [N] or as [N, 1].
            if isinstance(field, Array) and math.prod(field.shape) == 1 and getattr(column, "size", 0) == len(keys):
                columns[name] = column.reshape(len(keys), *field.shape)
        steps = blank(self._layout, len(keys))
        self._field.assign(steps, len(keys), columns, Site())
        return gathered(steps)

    def _count_out_of_bounds(self, steps: Any) -> Iterator[tuple[str, int]]:
        """Refuse impossible values, and count for each `Box` the steps outside it."""
        for path, array in named_leaves(steps, stop=Padded):
            space = self._spaces.get(path)
            if isinstance(array, Padded | Jagged):
                continue
            if not np.isfinite(array).all():
                raise SchemaError("holds NaN or infinity", path=path)
            if isinstance(space, spaces.Discrete):
                if (invalid := array[(array < space.start) | (array >= space.start + space.n)]).size:
                    raise SchemaError(f"holds {invalid[0]}, which is not in {space}", path=path)
            elif isinstance(space, spaces.Box) and space.shape == array.shape[1:]:
                low, high = space.low.astype(float), space.high.astype(float)
                slack = (high - low) * (1 if path == "action" else 0.01)
                beyond = (array < low - slack) | (array > high + slack)
                yield path, int(beyond.reshape(len(array), -1).any(1).sum())
