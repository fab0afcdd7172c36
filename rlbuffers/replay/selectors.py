"""Selectors: which rows a draw returns."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from rlbuffers import native
from rlbuffers.core.checks import real_number, true_or_false
from rlbuffers.core.errors import ConfigError, NotEnoughData, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.replay.configurable import Configurable
from rlbuffers.replay.storage.pool import ONE, ZERO, Pool

Selection = np.ndarray | tuple[np.ndarray, np.ndarray, np.ndarray]

_MAX_MASS = 1e290  # so that no sum of masses overflows


class Selector(Configurable):
    """Chooses rows. Give a subclass `select`, and keep each argument in an attribute of the same name.

    Of the built-in selectors' and views' arguments, only `beta`, `replace` and `gamma` can be changed later. The change
    reaches every table that was given that object. A key from `select` that cannot be drawn raises `MissingKey`. A
    subclass of `Prioritized` can read `pool.masses(keys)`.

    >>> import rlbuffers as rb
    >>> class Recent(rb.Selector):
    ...     def __init__(self, window):
    ...         self.window = window
    ...     def select(self, pool, n):
    ...         ages = (pool.random(n) * min(self.window, len(pool))).astype(int)
    ...         return pool.keys(len(pool) - 1 - ages)
    >>> table = rb.Table(rb.Array((), "int64"), 100, selector=Recent(1))
    >>> keys = table.extend([5, 6, 7])
    >>> table.sample(2).data.tolist()
    [7, 7]
    """

    has_masses: ClassVar[bool] = False
    """Whether the pool keeps a mass for each row."""
    consumes: ClassVar[bool] = False
    """Whether a draw is the oldest rows, and removes them."""
    may_fall_short: ClassVar[bool] = False
    """Whether a draw can have fewer rows than were asked for."""

    def select(self, pool: Pool, n: int) -> Selection:
        """Keys [n] from the pool, or a tuple of the keys, their float32 weights and their float64 probabilities."""
        raise NotImplementedError

    def needs(self, n: int) -> int:
        """The fewest drawable rows from which this selector can draw `n`."""
        return 1

    def masses(self, priorities: np.ndarray) -> np.ndarray | None:
        """The masses of rows with these priorities, or None if priorities do not count. Invalid priorities raise."""
        _to_masses(priorities, 1, 0, math.inf)
        return None

    def first_mass(self) -> float:
        """A new row's mass, until some priority has been seen."""
        return 1.0

    def may_draw_ahead(self, pool: Pool) -> bool:
        """Whether the next draw could be undone by `put_back`, or would be no loss."""
        return True

    def put_back(self, pool: Pool, keys: np.ndarray) -> None:
        """Undo a draw that nobody saw."""


class Uniform(Selector):
    """Every row is equally likely.

    Args:
        replace: with False, the rows of one draw are distinct.

    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10, selector=rb.Uniform(replace=False))
    >>> keys = table.extend([5, 6, 7])
    >>> sorted(table.sample(3).data.tolist())
    [5, 6, 7]
    """

    adjustable = ("replace",)

    def __init__(self, replace: bool = True) -> None:
        self.replace = true_or_false("replace", replace)

    def needs(self, n: int) -> int:
        return 1 if self.replace else n

    def select(self, pool: Pool, n: int) -> Selection:
        return pool.uniform_keys(n, not self.replace)


class Stratified(Selector):
    """One row from each of `n` equal slices of the table, oldest first.

    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10, selector=rb.Stratified())
    >>> keys = table.extend([0, 0, 1, 1])
    >>> table.sample(2).data.tolist()
    [0, 1]
    """

    def select(self, pool: Pool, n: int) -> Selection:
        ranks = (np.arange(n) + pool.random(n)) * len(pool) / n
        return pool.keys(np.minimum(ranks.astype(np.int64), len(pool) - 1))


class Epochs(Selector):
    """Every row once before any repeats. A new row joins the epoch under way, whose last batch may be short.

    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10, selector=rb.Epochs())
    >>> keys = table.extend([5, 6, 7])
    >>> [len(table.sample(2).keys) for _ in range(3)]
    [2, 1, 2]
    """

    # A row's mass is 1 until the row is drawn. The pool's `selector_state` says whether an epoch has just ended.
    has_masses = may_fall_short = True

    def select(self, pool: Pool, n: int) -> Selection:
        if pool.selector_state or not pool.total_mass():
            pool.set_masses(pool.keys(np.arange(len(pool))), ONE)
        left = int(pool.total_mass())
        keys = pool.distinct_keys_with_mass(min(n, left))
        pool.set_masses(keys, ZERO)
        pool.selector_state = n >= left
        return keys

    def may_draw_ahead(self, pool: Pool) -> bool:
        return not pool.selector_state

    def put_back(self, pool: Pool, keys: np.ndarray) -> None:
        pool.set_masses(keys, ONE)
        pool.selector_state = False


class Prioritized(Selector):
    """Prioritised replay: rows in proportion to their mass, `(priority + eps) ** alpha`.

    New rows get the highest priority seen, or 1.

    Args:
        alpha: how much priorities count; 0 is uniform.
        beta: a row's weight is `probability ** -beta`, over the largest such weight in the table. It may be changed.
        eps: keeps rows with a priority of 0 drawable.

    Change `table.beta` in the process that draws. `save` keeps the new value, but a `path=` file does not.

    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10, selector=rb.Prioritized(alpha=1, eps=0))
    >>> keys = table.extend([5, 6], priorities=[0, 2])
    >>> table.sample(2).data.tolist()
    [6, 6]
    """

    has_masses, adjustable = True, ("beta",)

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6) -> None:
        self._alpha, self._eps, self.beta = real_number("alpha", alpha), real_number("eps", eps), beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = real_number("beta", value)

    def masses(self, priorities: np.ndarray) -> np.ndarray:
        return _to_masses(priorities, self._alpha, self._eps, _MAX_MASS)

    def first_mass(self) -> float:
        return float(self.masses(ONE)[0])

    def select(self, pool: Pool, n: int) -> Selection:
        if not pool.total_mass() > 0:
            raise NotEnoughData("Every row has a mass of 0, so none can be drawn. Give Prioritized an eps above 0.")
        return pool.weighted_keys(n, self._beta)


class Fifo(Selector):
    """A queue: a draw takes the oldest rows out of the `Table`, and a writer waits until its rows fit.

    >>> import rlbuffers as rb
    >>> queue = rb.Table(rb.Array((), "int64"), 10, selector=rb.Fifo())
    >>> keys = queue.extend([5, 6, 7])
    >>> queue.sample(2).data.tolist(), len(queue)
    ([5, 6], 1)
    """

    consumes = True

    def needs(self, n: int) -> int:
        return n

    def select(self, pool: Pool, n: int) -> Selection:
        return pool.keys(np.arange(n)), np.ones(n, np.float32), np.ones(n)

    def may_draw_ahead(self, pool: Pool) -> bool:
        return False


def is_built_in(selector: Selector) -> bool:
    """Whether the selector's `select` is defined in this module, so that its keys need no checking."""
    return type(selector).select.__module__ == __name__


def checked_selection(selector: Selector, chosen: Any, n: int) -> Selection:
    """What a user's `select` returned, as contiguous arrays of the right dtypes."""
    given = chosen if isinstance(chosen, tuple) else (chosen,)
    arrays = [np.asarray(part) for part in given]
    sizes = range(1, n + 1) if selector.may_fall_short else (n,)
    alike = len(arrays) in (1, 3) and all(array.shape == (arrays[0].size,) for array in arrays)
    if not alike or arrays[0].size not in sizes or arrays[0].dtype.kind not in "iu":
        raise ConfigError(
            f"{type(selector).__name__}.select returned {', '.join(map(describe, given))}. For a draw of {n}, return "
            f"integer keys [{n}], or a tuple of those, their weights and their probabilities."
        )
    keys, *rest = map(np.array, arrays, (np.int64, np.float32, np.float64))
    return (keys, rest[0], rest[1]) if rest else keys


def _to_masses(priorities: np.ndarray, alpha: float, eps: float, limit: float) -> np.ndarray:
    masses = np.empty(priorities.size)
    if (bad := native.to_masses(masses, priorities, alpha, eps, limit)) < 0:
        return masses
    value, row = priorities.flat[bad].item(), bad if priorities.size > 1 else None
    if 0 <= value < math.inf:
        raise SchemaError(f"got {value!r}, whose mass passes {limit:g}", "Scale them down.", "priorities", row)
    fix = "A priority is finite and at least 0: give abs(errors), and check the loss for NaN."
    raise SchemaError(f"got {value!r}", fix, "priorities", row)
