"""`Mixture`: one batch from several tables or replays."""

from __future__ import annotations

import contextlib
import reprlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.core.checks import SeedLike, generator, real_number, switched_on, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, TableClosed
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree
from rlbuffers.replay.base import BaseTable
from rlbuffers.replay.common_schema import common_schema
from rlbuffers.replay.concatenation import concatenated
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.prefetch import BatchSource
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.validate import as_keys, as_priorities
from rlbuffers.replay.views import Windows, observation_rows
from rlbuffers.schema.binding import binding_of
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.record import as_field


class Mixed(NamedTuple):
    """A batch from a `Mixture`: a `Drawn` with `source`. The rows are in order of `source`.

    Attributes:
        data: the rows, [n, ...] or [T, n, ...].
        keys: int64 [n], the mixture's own, for its `update_priorities` and `update`. So is any `data.step_key`.
        weights: float32 [n], each buffer's. They correct for a buffer's priorities, but not for its share.
        probabilities: float64 [n], each buffer's times its share.
        source: int64 [n], the index of each row's buffer.
    """

    data: ArrayTree
    keys: np.ndarray
    weights: ArrayOrTensor
    probabilities: ArrayOrTensor
    source: np.ndarray


class _Share(NamedTuple):
    """What one buffer gave to a batch."""

    source: int
    drawn: Drawn


class Mixture(BatchSource[Mixed]):
    """Draws each batch from several buffers in fixed proportions, such as from expert and agent data.

    Each buffer gives its exact share of every batch, rounded up or down at random so that the mean is exact too. A
    batch has the fields that all the buffers' draws have, at the widest of their dtypes and maxima: that is `schema`.

    Args:
        members: pairs of a table and its weight. `weights` may be changed, and a table with weight 0 may be empty.
        seed: for the rounding of the shares.
        ignore: dotted paths of fields to leave out.

    A field that has no maximum in one buffer is a `Jagged`.

    >>> import rlbuffers as rb
    >>> expert, agent = (rb.Table({"x": rb.Array((), dtype)}, 9) for dtype in ("int8", "float32"))
    >>> keys = expert.add({"x": 1}), agent.add({"x": 0.5})
    >>> drawn = Mixture([(expert, 0.25), (agent, 0.75)]).sample(4)
    >>> drawn.data.x.tolist(), drawn.source.tolist()
    ([1.0, 0.5, 0.5, 0.5], [0, 1, 1, 1])
    """

    def __init__(
        self, members: Iterable[tuple[BaseTable, float]], seed: SeedLike = None, *, ignore: str | Iterable[str] = ()
    ) -> None:
        pairs = _checked_pairs(members)
        self.buffers = tuple(buffer for buffer, _ in pairs)
        self.weights = [weight for _, weight in pairs]
        self._rng = generator(seed)
        self._time_axes = _common_time_axes(self.buffers)
        drawn = [_drawn_field(buffer) for buffer in self.buffers]
        self.schema = common_schema(drawn, {ignore} if isinstance(ignore, str) else set(ignore))
        self._allocator = self._new_allocator()
        # A queue cannot take back what it gave, so it is asked once the others have answered.
        self._order = sorted(range(len(drawn)), key=lambda source: self.buffers[source].selector.consumes)

    @property
    def weights(self) -> tuple[float, ...]:
        """Each buffer's share, scaled to a sum of 1."""
        return tuple(self._shares.tolist())

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        given = list(weights) if np.iterable(weights) else []
        if len(given) != len(self.buffers):
            raise ConfigError(
                f"weights must have one for each of {len(self.buffers)} buffers, got {reprlib.repr(weights)}."
            )
        values = np.array([real_number(f"The weight of buffer {source}", w) for source, w in enumerate(given)])
        if not values.any():
            raise ConfigError("Every weight is 0. Give at least one buffer a weight above 0.")
        values = values / values.max()  # so that the sum is finite
        self._shares = values / values.sum()

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def sample(self, n: int, *, trim: bool = False, timeout: float | None = None) -> Mixed:
        """Draw `n` rows, which are the caller's own. `trim` and `timeout` are as for a table.

        A buffer that draws by `Epochs` goes on into its next epoch, so a batch is never short.
        """
        n, trim, shares = whole_number("n", n), switched_on("trim", trim), self._shares
        # One random offset for all the borders keeps the total, and makes each count's mean exact.
        borders = (np.round(shares.cumsum() * n, 9) + self._rng.random()).astype(np.int64).clip(max=n)
        borders[np.flatnonzero(shares)[-1] :] = n
        counts = np.diff(borders, prepend=0)
        parts = self._draw(counts.tolist(), trim, timeout)
        source = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        keys = np.concatenate([drawn.keys for _, drawn in parts])
        weights = np.concatenate([drawn.weights for _, drawn in parts])
        probabilities = np.concatenate([drawn.probabilities for _, drawn in parts])
        data = concatenated(self._allocator, [drawn.data for _, drawn in parts], len(self._time_axes), trim)
        if isinstance(view := getattr(self.buffers[0], "view", None), Windows) and view.keys and "step_key" in data:
            data.step_key[...] = np.where(data.step_key < 0, -1, data.step_key * len(counts) + source)
        return Mixed(data, keys * len(counts) + source, weights, probabilities * shares[source], source)

    def _draw(self, counts: list[int], trim: bool, timeout: float | None) -> list[_Share]:
        parts: list[_Share] = []
        began, time_left = time.monotonic(), timeout
        try:
            for source in self._order:
                left = counts[source]
                while left:
                    drawn = self.buffers[source].sample(left, trim=trim, timeout=time_left)
                    parts.append(_Share(source, drawn))
                    left -= len(drawn.keys)
                    time_left = None if timeout is None else max(0.0, round(timeout - (time.monotonic() - began), 3))
        except BaseException as error:
            for drawn_from, drawn in reversed(parts):
                with contextlib.suppress(TableClosed):
                    self.buffers[drawn_from]._put_back(drawn.keys)
            if isinstance(error, NotEnoughData):
                raise type(error)(f"Buffer {source} of the mixture cannot give its share. {error}") from None
            raise
        return sorted(parts, key=lambda part: part.source)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> int:
        """Pass each priority to its row's buffer, and return how many rows were still there. `keys` are this
        mixture's, in any order or selection. If one priority is refused, no buffer changes."""
        keys = as_keys(keys)
        values = np.broadcast_to(as_priorities(priorities, keys.shape).reshape(-1), keys.size)
        routes = list(self._routes(keys.reshape(-1)))
        for buffer, chosen, _ in routes:
            buffer.selector.masses(np.where(chosen, values, 0))  # in place, so that an error gives the caller's row
        return sum(buffer.update_priorities(own, values[chosen]) for buffer, chosen, own in routes)

    def update(self, keys: ArrayLike, /, **fields: ArrayTree) -> int:
        """`Table.update` on each row's buffer. `keys` are this mixture's: a draw's `keys`, or its `step_key`."""
        own, sources = np.divmod(as_keys(keys), len(self.buffers))
        routes = [(buffer, np.where(sources == source, own, -1)) for source, buffer in enumerate(self.buffers)]
        routes = [(buffer, chosen) for buffer, chosen in routes if (chosen >= 0).any()]
        for buffer, chosen in routes[1:]:  # so that what any buffer refuses changes none
            buffer.update(np.full_like(chosen, -1), **fields)
        return sum(buffer.update(chosen, **fields) for buffer, chosen in routes)

    def _routes(self, keys: np.ndarray) -> Iterator[tuple[BaseTable, np.ndarray, np.ndarray]]:
        """Each buffer that some of the keys belong to, a mask of those keys, and the buffer's own keys for them."""
        own, sources = np.divmod(keys, len(self.buffers))
        for source, buffer in enumerate(self.buffers):
            if (chosen := sources == source).any():
                yield buffer, chosen, own[chosen]

    def _may_draw_ahead(self) -> bool:
        # Not by epochs either: a share may span an epoch's end, and then cannot be put back as it was.
        sharing = [buffer for buffer, share in zip(self.buffers, self._shares, strict=True) if share]
        return all(not buffer.selector.may_fall_short and buffer._may_draw_ahead() for buffer in sharing)

    def _was_cleared(self, keys: np.ndarray) -> bool:
        return any(buffer._was_cleared(own) for buffer, _, own in self._routes(keys))

    def _put_back(self, keys: np.ndarray) -> None:
        for buffer, _, own in self._routes(keys):
            buffer._put_back(own)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_allocator"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._allocator = self._new_allocator()

    def _new_allocator(self) -> BatchAllocator:
        return BatchAllocator(as_field(self.schema).layout(Site()), self.buffers[0]._allocator.observation_rows)

    def __repr__(self) -> str:
        parts = (f"  {share:.3g} from {buffer!r}" for buffer, share in zip(self.buffers, self.weights, strict=True))
        return "\n".join(["Mixture of", *parts])


def _checked_pairs(members: Any) -> list[tuple[BaseTable, float]]:
    members = members.items() if isinstance(members, Mapping) else members
    pairs = list(members) if isinstance(members, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError(f"A Mixture takes pairs such as [(expert, 0.5), (agent, 0.5)], got {reprlib.repr(members)}.")
    for source, (buffer, _) in enumerate(pairs):
        if not isinstance(buffer, BaseTable):
            raise ConfigError(f"Buffer {source} must be a Table or a Replay, got {reprlib.repr(buffer)}.")
    if sum(buffer.selector.consumes for buffer, _ in pairs) > 1:
        raise ConfigError("A Mixture can have one Fifo table at most: if a second fell short, rows would be lost.")
    return pairs


def _common_time_axes(buffers: Sequence[BaseTable]) -> tuple[int | None, ...]:
    """The axes before the batch's, with None for an axis that varies."""
    views = [getattr(buffer, "view", None) for buffer in buffers]
    axes = [buffer._batch_shape(1, None)[:-1] for buffer in buffers]
    forms = [
        (own, view.reach.behind if view and own else 0, observation_rows(view))
        for own, view in zip(axes, views, strict=True)
    ]
    for source, form in enumerate(forms):
        if form != forms[0]:
            first, other = (views[i] or "a table's rows" for i in (0, source))
            raise ConfigError(
                f"Buffer 0 draws {first}, but buffer {source} draws {other}, and those do not line up in one batch. "
                "Give them the same kind of view, and windows the same length, burn_in and observation_length."
            )
    return axes[0]


def _drawn_field(buffer: BaseTable) -> Field:
    binding = binding_of(buffer._allocator.layout)
    return binding.field if binding else as_field(buffer.schema)
