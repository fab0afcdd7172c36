"""What `Table` and `Replay` have in common: a ring of slots behind a lock, and the draw."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.buffers.allocate import carve, check_memory, nbytes
from rlbuffers.buffers.trim import trim_padding
from rlbuffers.core.checks import SeedLike, switched_on, whole_number
from rlbuffers.core.errors import (
    ConfigError,
    FormatError,
    MissingKey,
    NotEnoughData,
    RowsTimeout,
    TableClosed,
    WaitTimeout,
    warn,
)
from rlbuffers.core.files import PathLike
from rlbuffers.core.forks import watch_forks
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import ArrayTree, Columns, tree_map
from rlbuffers.replay import settings, sharing
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.files.manifest import FIRST_VERSION, MANIFEST, VERSION, FolderWriter, as_folder
from rlbuffers.replay.files.mapped import FileMemory, FileSnapshot, check_header
from rlbuffers.replay.files.saved_rows import TableContents, check_rows, write_rows
from rlbuffers.replay.prefetch import BatchSource
from rlbuffers.replay.selectors import Selection, Selector, Uniform, checked_selection, is_built_in
from rlbuffers.replay.storage import header
from rlbuffers.replay.storage.batch_arrays import BatchAllocator, BatchShape, OutArrays
from rlbuffers.replay.storage.compression import Compress, chosen_codecs
from rlbuffers.replay.storage.header import CLEARED, CLOSED, DIRTY, END, INSERTED, SAMPLED, START, Header
from rlbuffers.replay.storage.journal import Journal, journal_bytes
from rlbuffers.replay.storage.lock import Lock, back_off, holds_any_lock
from rlbuffers.replay.storage.memory import Memory, SharedMemory, anonymous_memory
from rlbuffers.replay.storage.pool import Pool
from rlbuffers.replay.storage.rate_limit import ExceedsCapacity, RateLimiter, WriteBlocked, checked_timeout
from rlbuffers.replay.storage.records import RecordStore
from rlbuffers.replay.storage.ring import moved
from rlbuffers.replay.storage.trimming import TrimmedReader
from rlbuffers.replay.storage.updates import UpdateValidator
from rlbuffers.replay.storage.validate import as_keys, as_priorities
from rlbuffers.schema.field import Field, Schema, Site
from rlbuffers.schema.heap import gathered, in_heap, spans_in
from rlbuffers.schema.slots import Layout, Slot

Result = TypeVar("Result")

_WEIGHT = np.dtype(np.float32)
# Attributes that look assignable, as `beta` is, with the right way to change each.
_FIXED_SETTINGS = {
    "gamma": "Set replay.view.gamma.",
    **dict.fromkeys(
        ("capacity", "schema", "alpha", "eps", "n_step"), "Save the table, and load it with other options."
    ),
}


class _Released:
    """Replaces each attribute of a closed table that referred to the table's memory."""

    def __getattr__(self, name: str) -> Any:
        raise TableClosed("The table is closed.")


class TableLayouts(NamedTuple):
    parts: Sequence[Layout]  # of each part of a slot
    drawn_row: Layout
    extra_slots: dict[str, Slot]  # the arrays that this kind of table keeps beside its rows


class BaseTable(BatchSource[Drawn]):
    """A ring of slots behind a lock. A key counts the slots ever filled, and its slot is `key % capacity`.

    A write sets DIRTY, evicts, stores, publishes the new END, and clears DIRTY. So a caller that takes the lock and
    finds DIRTY set can trust the rows from START to END, and rebuilds everything else from those rows.
    """

    kind: ClassVar[str]
    _bound_attributes: ClassVar[tuple[str, ...]]  # the attributes that `_bind` sets
    _read_only: ClassVar[tuple[str, ...]] = ()  # the fields that `update` refuses
    # `_attach` sets these two before the constructor runs.
    _memory: Memory
    _attaching = False
    _trimmed: TrimmedReader | None  # `_bind` sets it, unless nothing is padded or the view is a user's

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, sharing.reduce_by_reference)

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        *,
        selector: Selector | None = None,
        shared: bool = False,
        path: PathLike | None = None,
        packed_bytes: int | None = None,
        compress: Compress = None,
        min_size: int | None = 0,
        samples_per_insert: float | None = None,
        max_lead: int | None = None,
        timeout: float | None = None,
        seed: SeedLike = None,
    ) -> None:
        if selector is not None and not isinstance(selector, Selector):
            raise ConfigError(f"selector must be one such as rb.Prioritized(), got {describe(selector)}.")
        self.schema, self.capacity = schema, whole_number("capacity", capacity)
        self._selector, self._site, self._closed = selector or Uniform(), Site(), False
        self._seeded, self._repeats_draws = seed is not None and type(seed) is not settings.Seed, False
        self._unused_draws: list[np.ndarray] = []  # keys that wait to be put back
        self._first_mass, self._trusts_selector = self._selector.first_mass(), is_built_in(self._selector)
        self.timeout = None if timeout is None else checked_timeout(timeout)
        limits = RateLimiter(self.capacity, min_size, samples_per_insert, max_lead)
        self._rate_limiter = limits if limits.min_size or limits.rate else None
        self._options: dict[str, Any] = {
            "packed_bytes": None if packed_bytes is None else whole_number("packed_bytes", packed_bytes),
            "min_size": limits.min_size,
            "samples_per_insert": limits.rate,
            "max_lead": max_lead and limits.max_lead,
            "seed": settings.generator_key(seed),
        }
        layouts, drawn_row, own_slots = self._layouts()
        parts = dict(zip(self._part_fields(self._arguments()), layouts, strict=True))
        if compress is not None and (codecs := chosen_codecs(compress, parts)):
            self._options["compress"] = codecs  # absent otherwise, as in version 1 of the formats
        shared = switched_on("shared", shared)
        is_private = type(self._memory) is Memory if hasattr(self, "_memory") else not shared and path is None
        self._store = RecordStore(parts, self.capacity, self.packed_bytes, self.compress, is_private)
        self._allocator = BatchAllocator(drawn_row)
        if self._store.grows and not is_private:
            raise ConfigError(
                f"{spans_in(drawn_row)[0].entry.path or 'The schema'} has no maximum, and the memory of a table with "
                "shared=True or path= cannot grow. Give packed_bytes, the bytes to set aside for all that varies in "
                "size: about capacity times a row's mean."
            )
        trees = Pool.slots(self.capacity, "links" in own_slots, self._selector.has_masses)
        slots = {"header": header.SLOT, **own_slots, **trees, **self._store.slots}
        if not hasattr(self, "_memory"):
            self._memory = self._new_memory(slots, shared, path, seed is not None)
        if (found := self._memory.block.nbytes) < nbytes(slots):
            raise FormatError(f"The table's file is truncated: it has {found:,} of {nbytes(slots):,} bytes.")
        self._fixed_bytes = nbytes({name: slot for name, slot in slots.items() if name != "sparse_heap"})
        arrays = carve(slots, self._memory.block)
        for name in slots.keys() - {"records", "heap", "sparse_heap"}:  # those are reserved as they fill
            self._memory.reserve(arrays[name], arrays[name].nbytes)
        self._header: Header = memoryview(arrays["header"])
        self._lock = Lock(self._memory.open_lock, self._header)
        self._store.bind(arrays, self._header, self._memory)
        self._journal = Journal(self._store, self._header, self._memory, nbytes(slots))
        self._pool = Pool(arrays, self._header, self.capacity, self._options["seed"])
        self._bind(arrays)
        self._owner_pid = None if self._attaching else os.getpid()
        if isinstance(self._memory, FileMemory) and not self._memory.is_new and not self._attaching:
            self._owner_pid = None
            self._lock.hold(self.timeout, self._reopen, self._memory.path)
        watch_forks(self)

    @classmethod
    def _attach(cls, arguments: dict[str, Any], memory: Memory | None) -> Self:
        """Another handle on a table that exists, in `memory` or in the file that `arguments` name."""
        table = cls.__new__(cls)
        table._attaching = True
        if memory is not None:
            table._memory = memory
        # A user's subclass may have a constructor with other arguments, so `Table`'s or `Replay`'s is called.
        built_in: Any = next(base for base in cls.__mro__ if BaseTable in base.__bases__)
        built_in.__init__(table, **arguments)
        return table

    def _new_memory(self, slots: dict[str, Slot], shared: bool, path: PathLike | None, has_seed: bool) -> Memory:
        if path is None:
            return anonymous_memory(slots, shared, journal_bytes(self._store))
        arguments = self._arguments()
        check = partial(settings.check_compatible, self.kind, arguments, path=path)
        memory = FileMemory(path, nbytes(slots), settings.to_data(self.kind, arguments), check, self._version())
        if memory.is_new and (memory.path.parent / MANIFEST).is_file() and Path(path).expanduser().is_dir():
            warn(f"{path} holds a save, beside which this table starts empty. To go on from the save, use rb.load.")
        if not has_seed:
            self._options["seed"] = memory.description["seed"]
        return memory

    def _version(self) -> int:
        """The oldest version of the file formats that can hold this table."""
        return VERSION if self._store.has_jagged or self.compress else FIRST_VERSION

    def _reopen(self, path: Path) -> None:
        check_header(self._header, self.capacity, path)
        self._header[CLOSED] = 0

    def _after_fork(self) -> None:
        """A private table has been copied to another process, where its generator would repeat the original's draws."""
        if self._closed or self._memory.open_lock is not None:
            return
        if self._seeded:
            self._repeats_draws = True
        else:
            self._options["seed"] = self._pool.seed = settings.generator_key(None)

    # What `Table` and `Replay` each define. The methods from `_row_count` to `_counts` run with the lock held.

    def _layouts(self) -> TableLayouts:
        raise NotImplementedError

    def _bind(self, arrays: dict[str, np.ndarray]) -> None:
        """Build whatever refers to the table's memory, which has been carved into `arrays`."""
        raise NotImplementedError

    def _row_count(self) -> int:
        raise NotImplementedError

    def _contains(self, keys: np.ndarray, drawable: bool) -> np.ndarray:
        """Bool [n]: whether each key's row is held, and with `drawable`, whether it can be drawn too."""
        raise NotImplementedError

    def _batch_shape(self, n: int, keys: np.ndarray | None) -> BatchShape:
        """The leading shape of a batch. Until its keys are known, a size that depends on them is None."""
        raise NotImplementedError

    def _read(self, keys: np.ndarray, columns: Columns, data: ArrayTree) -> None:
        """Fill a batch with the rows of `keys`. `columns` are the leaves of `data`."""
        raise NotImplementedError

    def _read_trimmed(self, keys: np.ndarray, columns: Columns) -> None:
        """`_read` through `_trimmed`."""
        raise NotImplementedError

    def _evict(self, new_start: int, end: int) -> None:
        """Drop the keys below `new_start`, to make room for the keys up to `end`. Only a `Table` defines it."""
        raise NotImplementedError

    def _evict_all(self) -> None:
        """Drop every key, and whatever later rows would continue."""
        self._evict(self._header[END], self._header[END])

    def _rebuild(self) -> None:
        """Recompute the links, trees and counts from the published rows."""
        raise NotImplementedError

    def _counts(self) -> dict[str, int]:
        """`episodes` and `unreachable`."""
        raise NotImplementedError

    def _after_load(self) -> None:
        """Warn of what the loaded rows lose under the table's new options. The lock is not held."""

    @staticmethod
    def _part_fields(arguments: dict[str, Any]) -> dict[str, Field]:
        """The field of each part of a slot, by the name that its arrays are saved under."""
        raise NotImplementedError

    # Reading.

    @property
    def selector(self) -> Any:
        return self._selector

    beta = property(lambda self: self.selector.beta, lambda self, value: _set_beta(self.selector, value))
    min_size, samples_per_insert, max_lead, packed_bytes, compress = (
        property(lambda self, name=name: self._options.get(name))  # type: ignore[misc]
        for name in ("min_size", "samples_per_insert", "max_lead", "packed_bytes", "compress")
    )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_SETTINGS and "_pool" in self.__dict__ and type(self).__name__ == self.kind:
            warn(f"Setting {name} on a {self.kind} changes nothing that it stores or draws. {_FIXED_SETTINGS[name]}")
            if name in self.__dict__:
                return
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return (
            self._locked_read(self._row_count, mid_write=True)
            if self._closed or self._header[DIRTY]
            else self._row_count()
        )

    def sample(
        self, n: int, *, out: Drawn | ArrayTree = None, trim: bool = False, timeout: float | None = None
    ) -> Drawn:
        """Draw `n` rows at random, as the selector chooses.

        Args:
            out: an earlier draw of the same size, which is overwritten and returned. Every field needs a maximum.
            trim: pad only to the longest row drawn. Fields with equal maxima get one width. A `Jagged` is left
                alone, with any `Padded` in it.
            timeout: seconds to wait for rows, or for the rate limit.

        Returns:
            A `Drawn`, whose `data` is [n, ...], or [T, n, ...] under a view of sequences.

        >>> import rlbuffers as rb
        >>> table = rb.Table({"x": rb.Array((3,))}, 10)
        >>> key = table.add({"x": [1, 2, 3]})
        >>> table.sample(4).data.x.shape
        (4, 3)
        """
        if type(n) is not int or not 0 < n < 1 << 20:
            n = whole_number("n", n)
            if not self._selector.may_fall_short and self._selector.needs(n) <= self.capacity:
                check_memory([Slot((n, 20), np.dtype(np.uint8))], "Draw fewer rows at once.")  # keys and weights
        if self._repeats_draws:
            self._repeats_draws = False
            warn(
                "This seeded table is a private copy from another process, so every such copy makes the same draws, "
                "as a DataLoader's workers would in each epoch. Make it with shared=True, or without a seed."
            )
        out_arrays, trim = None, trim and switched_on("trim", trim)
        if out is not None:
            if trim:
                raise ConfigError("A trimmed batch has shapes of its own, so give either out or trim.")
            shape = self._batch_shape(n, None)
            out_arrays = self._allocator.accept(out, (*shape[:-1], None) if self._selector.may_fall_short else shape)
        drawn = self._retry_until_ready(timeout, self._draw, n, out_arrays, trim)
        if drawn.data is not None:
            return drawn
        if type(out) is not Drawn:
            return drawn._replace(data=out)
        out.keys[:], out.weights[:], out.probabilities[:] = drawn.keys, drawn.weights, drawn.probabilities
        return out

    def _draw(self, n: int, out_arrays: OutArrays | None, trim: bool) -> Drawn:
        """One draw, with the lock held. The result's `data` is None if the rows went into `out_arrays`."""
        pool, selector, header = self._pool, self._selector, self._header
        if self._rate_limiter:
            self._rate_limiter.check_reader(header, self._row_count(), n)
        if (count := len(pool)) < selector.needs(n):
            raise self._not_enough_data(count, n)
        chosen = selector.select(pool, n) if self._trusts_selector else self._select_and_check(n)
        if type(chosen) is np.ndarray:
            keys, weights, probabilities = chosen, np.empty(len(chosen), _WEIGHT), np.empty(len(chosen))
            weights.fill(1.0)
            probabilities.fill(1 / count)
        else:
            keys, weights, probabilities = chosen
        data = self._read_batch(keys, out_arrays, trim)
        header[SAMPLED] += len(keys)
        if selector.consumes:
            header[DIRTY] = 1
            self._evict(header[START] + len(keys), header[END])
            header[DIRTY] = 0
        return tuple.__new__(Drawn, (data, keys, weights, probabilities))

    def _select_and_check(self, n: int) -> Selection:
        """Call a user's selector. A key that is not drawable would be read as whatever lies in its slot."""
        chosen = checked_selection(self._selector, self._selector.select(self._pool, n), n)
        keys = chosen[0] if isinstance(chosen, tuple) else chosen
        if not (found := self._contains(keys, True)).all():
            raise MissingKey(
                f"{type(self._selector).__name__}.select returned the key {keys[~found][0]}, which is not among the "
                "table's keys(). Turn ranks into keys with pool.keys(ranks)."
            )
        return chosen

    def _read_batch(self, keys: np.ndarray, out_arrays: OutArrays | None, trim: bool) -> ArrayTree:
        """The rows of `keys` [n] in new arrays, or None if they fitted into `out_arrays`."""
        shape = self._batch_shape(len(keys), keys)
        if trim and self._trimmed:
            columns = self._trimmed.allocator.allocate(shape)
            self._read_trimmed(keys, columns)
            data = self._allocator.assemble(self._trimmed.finished(columns, shape))
        else:
            reused = out_arrays.columns if out_arrays is not None and out_arrays.batch_shape == shape else None
            columns = reused or self._allocator.allocate(shape)
            data = self._allocator.assemble(columns)
            self._read(keys, columns, data)
            if reused:
                return None
            if trim:
                data = trim_padding(data)
        return gathered(in_heap(data, self._store.heap)) if self._allocator.has_jagged else data

    def _not_enough_data(self, count: int, n: int) -> NotEnoughData:
        needed, rows = self._selector.needs(n), self._row_count()
        has = f"has {rows}" if count == rows else f"has {rows} steps, of which its view can draw {count}"
        return (ExceedsCapacity if needed > self.capacity else NotEnoughData)(
            f"{self._selector!r} needs {needed} {'row' if needed == 1 else 'rows'} to draw {n}, but the table {has}."
        )

    def _may_draw_ahead(self) -> bool:
        return self._locked(self._selector.may_draw_ahead, self._pool)

    def _was_cleared(self, keys: np.ndarray) -> bool:
        return bool(keys[0] < self._header[CLEARED])

    def _put_back(self, keys: np.ndarray) -> None:
        """Undo an unused draw. If the garbage collector calls this during another call, the next call undoes it."""
        self._unused_draws.append(keys)
        if not holds_any_lock():
            self._locked(lambda: None)

    def keys(self) -> np.ndarray:
        """Int64 [n]: the keys that can be drawn, oldest first."""
        return self._locked_read(self._keys)

    def _keys(self) -> np.ndarray:
        keys = np.arange(self._header[START], self._header[END])
        return keys[self._contains(keys, True)]

    def get(self, keys: ArrayLike, *, trim: bool = False) -> ArrayTree:
        """The rows with these keys, as `drawn.data` would have them, without drawing.

        Args:
            keys: integers of any shape, which takes the place of a draw's axis of n. A key that cannot be drawn
                raises `MissingKey`.
            trim: as for `sample`.
        """
        keys = as_keys(keys)
        data = self._locked_read(self._get, keys.reshape(-1), switched_on("trim", trim))
        if keys.ndim != 1:
            axis = len(self._batch_shape(0, None)) - 1
            data = tree_map(lambda rows: rows.reshape(rows.shape[:axis] + keys.shape + rows.shape[axis + 1 :]), data)
        return data

    def _get(self, keys: np.ndarray, trim: bool) -> ArrayTree:
        if not (found := self._contains(keys, True)).all():
            raise MissingKey(
                f"The key {keys[~found][0]} is not among the table's keys(): its row was evicted or never stored, "
                "or the view cannot draw it."
            )
        return self._read_batch(keys, None, trim)

    def stats(self) -> dict[str, Any]:
        """`rows`, `episodes`, `unreachable` (rows that no draw can return), `nbytes` (when full, or so far if the table
        grows), and `crops` (by field, of this process's writes)."""
        return self._locked_read(self._stats)

    def _stats(self) -> dict[str, Any]:
        # A save may interrupt a write, and the links cannot be counted then.
        counts = {"episodes": 0, "unreachable": 0} if self._header[DIRTY] else self._counts()
        return {"rows": self._row_count(), **counts, "nbytes": self._nbytes(), "crops": dict(self._site.crops)}

    def _nbytes(self) -> int:
        if self._store.is_sparse:
            return self._fixed_bytes + len(self._store.held_addresses())
        return self._fixed_bytes + (self._store.ring.nbytes if self._store.grows else 0)

    def __repr__(self) -> str:
        if self._closed:
            return f"{type(self).__name__}, closed"
        rows, size = self._row_count(), format_bytes(self._nbytes())
        return f"{type(self).__name__} of {rows:,} rows, capacity {self.capacity:,}, {self._selector!r}, {size}"

    # Writing.

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> int:
        """Set the priorities of the rows that are still in the table, and return how many keys were theirs.

        For a repeated key the last priority wins. A selector without priorities only checks them.

        Args:
            keys: [n], as in `drawn.keys`.
            priorities: [n] or [n, 1] on any device, or one number for all; finite and at least 0.

        >>> import rlbuffers as rb
        >>> table = rb.Table(rb.Array((), "int64"), 10, selector=rb.Prioritized(alpha=1, eps=0))
        >>> table.update_priorities(table.extend([4, 5]), [0, 1])
        2
        >>> table.sample(3).data.tolist()
        [5, 5, 5]
        """
        keys = as_keys(keys)
        masses = self._selector.masses(as_priorities(priorities, keys.shape))
        return self._locked(self._update_masses, keys if keys.ndim == 1 else keys.reshape(-1), masses)

    def _update_masses(self, keys: np.ndarray, masses: np.ndarray | None) -> int:
        if masses is None:
            return int(self._contains(keys, False).sum())
        count, highest = self._pool.set_masses(self._valid_keys(keys), masses)
        self._pool.raise_max_mass(highest)
        return count

    def update(self, keys: ArrayLike, /, **fields: ArrayTree) -> int:
        """Rewrite fields of the rows that are still in the table, and return how many keys were theirs.

        For a repeated key the last value wins. If the writer is killed, each row is wholly old or wholly new.

        Args:
            keys: integers of any shape; -1 is skipped. In a `Replay`, any steps that it holds, drawable or not.
            fields: arrays or tensors that begin with the shape of `keys`. A nest may lack members. A field must have a
                fixed size, and not be compressed, nor be a `Replay`'s observation, reward or flag.

        A refused update changes nothing. A `path=` file's rows may be torn if the machine itself loses power.

        >>> import rlbuffers as rb
        >>> table = rb.Table({"x": rb.Array(), "visits": rb.Array((), "int64")}, 10)
        >>> keys = table.extend({"x": [0.5, 1.5], "visits": [0, 0]})
        >>> table.update([keys[1], -1], visits=[7, 9])
        1
        >>> table.get(keys).visits.tolist()
        [0, 7]
        """
        keys = as_keys(keys)
        return self._locked(self._update, keys.reshape(-1), self._update_validator.columns(keys.shape, fields))

    @cached_property
    def _update_validator(self) -> UpdateValidator:
        return self._new_update_validator(self._arguments(), self._site)

    @classmethod
    def _new_update_validator(cls, arguments: dict[str, Any], site: Site) -> UpdateValidator:
        *_, last_part = cls._part_fields(arguments).values()
        return UpdateValidator(last_part, site, cls._read_only)

    def _update(self, keys: np.ndarray, columns: dict[int, np.ndarray]) -> int:
        held = self._contains(keys, False)
        self._journal.write(np.where(held, keys, -1), columns)
        return int(np.count_nonzero(held))

    def clear(self) -> None:
        """Remove every row. The table goes on as a new one would, but keys and random draws are not repeated.

        So the highest priority and the rate limit start again, and a stream's next step begins an episode.

        A killed `clear` leaves every row or none. `batches` drops the draws that it had made ahead.

        >>> import rlbuffers as rb
        >>> table = rb.Table(rb.Array((), "int64"), 10)
        >>> keys = table.extend([4, 5])
        >>> table.clear()
        >>> len(table), table.add(6)
        (0, 2)
        """
        self._locked(self._clear)

    def _clear(self) -> None:
        header = self._header
        header[DIRTY] = 1
        self._evict_all()
        header[CLEARED], header[SAMPLED], header[INSERTED] = header[END], 0, 0
        self._pool.max_mass, self._pool.selector_state = 0.0, 0
        header[DIRTY] = 0
        self._store.plan((), 0)  # which frees the heap

    def _valid_keys(self, keys: np.ndarray) -> np.ndarray:
        """`keys`, with -1 for each slot that holds no row, such as an episode's first observation."""
        return keys

    def _masses(self, priorities: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
        return None if priorities is None else self._selector.masses(as_priorities(priorities, shape))

    # Saving, closing and sharing.

    def save(self, folder: PathLike) -> None:
        """Write everything to a folder, for `rb.load`. An earlier save there stays whole until this one is.

        It takes little memory, and holds the table's lock. A signal handler may call it, whatever call of the table
        the signal has interrupted. If a `path=` file's compressed bytes are damaged, it raises `FormatError`.
        """
        # It may run in the middle of a write, since loading repairs a table as after a crash.
        FolderWriter(as_folder(folder)).run(lambda writer: self._locked_read(self._save, writer, mid_write=True))

    def _save(self, writer: FolderWriter) -> dict[str, Any]:
        """Write the arrays, and return the rest of the manifest."""
        self._journal.apply()
        if isinstance(self._memory, FileMemory | FileSnapshot):  # a disk's damage must not replace a good save
            check_rows(self._contents())
        state = write_rows(self._contents(), writer)
        saved = {**settings.to_data(self.kind, self._arguments()), "shared": isinstance(self._memory, SharedMemory)}
        return {"version": self._version(), "settings": saved, "state": state, "stats": self._stats()}

    def _contents(self) -> TableContents:
        fields = self._part_fields(self._arguments())
        return TableContents(
            self.capacity, fields, self._header, self._store, self._pool, self._selector, self.compress
        )

    def _copy_memory(self) -> sharing.CopiedMemory:
        def copy() -> sharing.CopiedMemory:
            self._journal.apply()
            block = self._memory.block[: self._fixed_bytes].copy()
            if self._store.is_sparse:  # the copy is private, so its ring grows
                return block, moved(self._store.ring, held := self._store.held_addresses(), len(held) + 1)
            return (block, self._store.ring.copy()) if self._store.grows else block

        return self._locked_read(copy, mid_write=True)

    def close(self) -> None:
        """End this handle, and every wait on the table in any process. Other handles can still read what is left."""
        self._close(True)

    def _close(self, for_all: bool) -> None:
        if not self._closed:
            self._closed = True
            if for_all:
                self._header[CLOSED] = 1
            self._memory.flush()
            self._lock.close(self._release)

    def _release(self) -> None:
        self._header = list(self._header)
        names = ("_memory", "_store", "_journal", "_pool", "_trimmed", *self._bound_attributes)
        self.__dict__.update(dict.fromkeys(names, _Released()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close(self._owner_pid == os.getpid())  # only the creator ends other processes' waits

    def __reduce__(self) -> tuple[Any, ...]:
        return sharing.reduce_by_copy(self)

    def _handle(self) -> dict[str, Any]:
        return sharing.to_handle(self)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments for an empty table like this one."""
        given = {"schema": self.schema, "capacity": self.capacity, "selector": self._selector, "timeout": self.timeout}
        return {**given, **self._options}

    # The lock, and waiting.

    def _locked(self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(*args)` with the lock held."""
        return self._lock.hold(self.timeout, self._repair_and_call, function, args)

    def _locked_read(self, function: Callable[..., Result], *args: Any, mid_write: bool = False) -> Result:
        """`_locked` for a function that changes nothing, and so may interrupt this thread's own call of the table.

        With `mid_write` it may interrupt a write too, because it needs only the published rows.
        """

        def run() -> Result:
            if self._lock.depth > 1 and not self._closed and (mid_write or not self._header[DIRTY]):
                return function(*args)
            return self._repair_and_call(function, args)

        return self._lock.hold(self.timeout, run)

    def _repair_and_call(self, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        """`function(*args)`, after repairing whatever an interrupted write has left. The lock is held."""
        if self._closed:
            raise TableClosed("The table is closed.")
        if self._lock.depth > 1:
            raise WaitTimeout(
                "This thread is in the middle of another call of the same table, so waiting would never end. During "
                "a draw, as in a selector, the table can only be read and saved, and during a write only saved. In a "
                "signal handler, set a flag, and make the call from your loop."
            )
        if self._header[DIRTY]:
            self._repair()
        while self._unused_draws:
            keys = self._unused_draws.pop(0)
            if len(keys) and not self._was_cleared(keys):
                self._header[SAMPLED] -= len(keys)
                self._selector.put_back(self._pool, keys)
        return function(*args)

    def _repair(self) -> None:
        self._header[END] = max(self._header[START], self._header[END])
        self._journal.apply()
        self._rebuild()
        self._header[DIRTY] = 0

    def _retry_until_ready(self, timeout: float | None, function: Callable[..., Result], *args: Any) -> Result:
        """`_locked`, repeated for as long as `function` lacks rows or room and the caller may wait."""
        timeout, began = self.timeout if timeout is None else checked_timeout(timeout), None
        while True:
            try:
                return self._lock.hold(timeout, self._repair_and_call, function, args)
            except (NotEnoughData, WriteBlocked) as unmet:
                began = began or time.monotonic()
                waited = time.monotonic() - began
                if error := self._reason_to_stop_waiting(unmet, waited, timeout):
                    raise error from None
            back_off(waited)

    def _reason_to_stop_waiting(self, unmet: Exception, waited: float, timeout: float | None) -> Exception | None:
        """The error to raise, or None if the caller should wait on."""
        reading = isinstance(unmet, NotEnoughData)
        if reading and ((timeout is None and not self._rate_limiter) or isinstance(unmet, ExceedsCapacity)):
            return NotEnoughData(f"{unmet} Add rows first, or draw fewer.")
        if self._header[CLOSED]:
            return TableClosed(f"The table was closed, so the wait has ended. {unmet}")
        timed_out = RowsTimeout if reading else WaitTimeout
        if timeout is None and self._memory.open_lock is None and threading.active_count() == 1:
            return timed_out(f"{unmet} No other thread or process can change that, so waiting would never end.")
        if timeout is not None and waited >= timeout:
            return timed_out(f"Timed out after {timeout:g} s. {unmet}")
        return None


def _set_beta(selector: Selector, value: float) -> None:
    if not hasattr(selector, "beta"):
        raise ConfigError(f"{selector!r} has no beta. Use rb.Prioritized.")
    selector.beta = value
