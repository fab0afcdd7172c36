"""What `Table` and `Replay` have in common: a ring of slots behind a lock, and the draw."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from rlbuffers.buffers.allocate import carve, check_memory, nbytes
from rlbuffers.buffers.trim import trim_padding
from rlbuffers.core.checks import switched_on, whole_number
from rlbuffers.core.errors import ConfigError, FormatError, MissingKey, NotEnoughData, TableClosed, WaitTimeout, warn
from rlbuffers.core.forks import watch_forks
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import tree_map
from rlbuffers.replay import header, opening, saving, settings, sharing
from rlbuffers.replay.drawn import Drawn, Outputs, Room
from rlbuffers.replay.feeding import Source
from rlbuffers.replay.header import CLOSED, DIRTY, END, SAMPLED, START
from rlbuffers.replay.intake import Columns, as_keys, as_priorities
from rlbuffers.replay.lock import Lock, holds_any_lock, pause
from rlbuffers.replay.memory import FileMemory, Memory
from rlbuffers.replay.pool import Pool
from rlbuffers.replay.selectors import Selection, Selector, Uniform, checked, is_built_in
from rlbuffers.replay.store import Store
from rlbuffers.replay.waiting import Hopeless, Limits, NoRoom, reason_to_stop, seconds
from rlbuffers.schema.field import Field, Schema, Site, Slot

Result = TypeVar("Result")

_WEIGHT = np.dtype(np.float32)
# What looks as if it could be assigned, as `beta` can, and the way to change each.
_SETTINGS = {
    "gamma": "Set replay.view.gamma.",
    **dict.fromkeys(
        ("capacity", "schema", "alpha", "eps", "n_step"), "Save the table, and load it with other options."
    ),
}


class _Released:
    """Stands for each part of a closed table that held its memory."""

    def __getattr__(self, name: str) -> Any:
        raise TableClosed("The table is closed.")


class BaseTable(Source[Drawn]):
    """A ring of slots behind a lock. A key counts the slots ever filled, and its slot is `key % capacity`.

    A write validates, evicts, stores, and then publishes, with DIRTY set throughout. So whoever finds it set can
    trust the published rows, and works everything else out again from them.
    """

    kind: ClassVar[str]
    _bound: ClassVar[tuple[str, ...]]  # the attributes that `_bind` sets
    # `sharing` sets these before the constructor runs, for another handle on a table that is open already.
    _memory: Memory
    _joining = False

    def __init_subclass__(cls) -> None:
        sharing.register(cls)

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        *,
        selector: Selector | None = None,
        shared: bool = False,
        path: str | os.PathLike[str] | None = None,
        packed_bytes: int | None = None,
        min_size: int | None = 0,
        samples_per_insert: float | None = None,
        max_lead: int | None = None,
        timeout: float | None = None,
        seed: Any = None,
    ) -> None:
        if selector is not None and not isinstance(selector, Selector):
            raise ConfigError(f"selector must be one such as rb.Prioritized(), got {describe(selector)}.")
        self.schema, self.capacity = schema, whole_number("capacity", capacity)
        self._selector, self._site, self._closed = selector or Uniform(), Site(), False
        self._seeded, self._repeats_draws = seed is not None and type(seed) is not settings.Seed, False
        self._unused_draws: list[np.ndarray] = []  # keys that wait to be put back
        self._first_mass, self._trusts_selector = self._selector.first_mass(), is_built_in(self._selector)
        self.timeout = None if timeout is None else seconds(timeout)
        limits = Limits(self.capacity, min_size, samples_per_insert, max_lead)
        self._limits = limits if limits.min_size or limits.rate else None
        self._options: dict[str, Any] = {
            "packed_bytes": None if packed_bytes is None else whole_number("packed_bytes", packed_bytes),
            "min_size": limits.min_size,
            "samples_per_insert": limits.rate,
            "max_lead": max_lead and limits.max_lead,
            "seed": settings.generator_key(seed),
        }
        parts, batch, own_slots = self._describe()
        self._store, self._outputs = Store(parts, self.capacity, self._options["packed_bytes"]), Outputs(batch)
        trees = Pool.slots(self.capacity, "links" in own_slots, self._selector.has_masses)
        slots = {"header": header.SLOT, **own_slots, **trees, **self._store.slots}
        if not hasattr(self, "_memory"):
            self._memory = opening.memory_for(self, slots, switched_on("shared", shared), path, seed is not None)
        if (found := self._memory.block.nbytes) < nbytes(slots):
            raise FormatError(f"The table's file is truncated: it has {found:,} of {nbytes(slots):,} bytes.")
        arrays = carve(slots, self._memory.block)
        for name in slots.keys() - {"records", "heap"}:  # those two are reserved as they fill
            self._memory.reserve(arrays[name], arrays[name].nbytes)
        self._header: Any = memoryview(arrays["header"])
        self._lock = Lock(self._header, self._memory.open_lock)
        self._store.bind(arrays, self._header, self._memory)
        self._pool = Pool(arrays, self._header, self.capacity, self._options["seed"])
        self._bind(arrays)
        self._maker = None if self._joining else os.getpid()
        if isinstance(self._memory, FileMemory) and not self._memory.is_new and not self._joining:
            self._maker = None
            self._lock.hold(self.timeout, opening.reopen, self, self._memory)
        watch_forks(self)

    def _after_fork(self) -> None:
        """A private table has been copied to another process, where its generator would repeat the original's draws."""
        if self._closed or self._memory.open_lock is not None:
            return
        if self._seeded:
            self._repeats_draws = True
        else:
            self._options["seed"] = self._pool.seed = settings.generator_key(None)

    # What a kind of table defines. All but the first two are called with the lock held.

    def _describe(self) -> tuple[Sequence[Any], Any, dict[str, Slot]]:
        """The layouts of a slot's parts and of a drawn row, and any further arrays."""
        raise NotImplementedError

    def _bind(self, arrays: dict[str, np.ndarray]) -> None:
        raise NotImplementedError

    def _rows(self) -> int:
        raise NotImplementedError

    def _holds(self, keys: np.ndarray, drawable: bool) -> np.ndarray:
        """Whether each key is that of a row, or of one that can be drawn."""
        raise NotImplementedError

    def _lead(self, n: int, keys: np.ndarray | None) -> tuple[Any, ...]:
        """The leading shape of a batch. Until its keys are known, a size that depends on them is None."""
        raise NotImplementedError

    def _read(self, keys: np.ndarray, columns: Columns, data: Any) -> None:
        raise NotImplementedError

    def _evict(self, floor: int, end: int) -> None:
        """Let go of the keys below `floor`, to make room for those below `end`. Only a queue's draw needs it."""
        raise NotImplementedError

    def _rebuild(self) -> None:
        """Work out again whatever follows from the published rows."""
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
    min_size, samples_per_insert, max_lead, packed_bytes = (
        property(lambda self, name=name: self._options[name])  # type: ignore[misc]
        for name in ("min_size", "samples_per_insert", "max_lead", "packed_bytes")
    )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "_pool" in self.__dict__ and type(self).__name__ == self.kind:
            warn(f"Setting {name} on a {self.kind} changes nothing that it stores or draws. {_SETTINGS[name]}")
            if name in self.__dict__:
                return
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return self._inspect(self._rows, mid_write=True) if self._closed or self._header[DIRTY] else self._rows()

    def sample(self, n: int, *, out: Any = None, trim: bool = False, timeout: float | None = None) -> Drawn:
        """Draw `n` rows.

        Args:
            out: an earlier draw of the same size, which is overwritten and returned.
            trim: pad only to the longest row drawn. Fields with equal maxima get one width.
            timeout: seconds to wait for rows, or for the rate limit.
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
        room, trim = None, trim and switched_on("trim", trim)
        if out is not None:
            if trim:
                raise ConfigError("A trimmed batch has shapes of its own, so give either out or trim.")
            lead = self._lead(n, None)
            room = self._outputs.accept(out, (*lead[:-1], None) if self._selector.may_fall_short else lead)
        drawn = self._patiently(timeout, self._draw, n, room)
        if drawn.data is not None:
            return drawn._replace(data=trim_padding(drawn.data)) if trim else drawn
        if type(out) is not Drawn:
            return drawn._replace(data=out)
        out.keys[:], out.weights[:], out.probabilities[:] = drawn[1:]
        return out

    def _draw(self, n: int, room: Room | None) -> Drawn:
        """Its `data` is None if the rows went into `room`."""
        pool, selector, header = self._pool, self._selector, self._header
        if self._limits:
            self._limits.check_reader(header, self._rows(), n)
        if (count := len(pool)) < selector.needs(n):
            raise self._too_few(count, n)
        chosen = selector.select(pool, n) if self._trusts_selector else self._select_and_check(n)
        if type(chosen) is np.ndarray:
            keys, weights, probabilities = chosen, np.empty(len(chosen), _WEIGHT), np.empty(len(chosen))
            weights.fill(1.0)
            probabilities.fill(1 / count)
        else:
            keys, weights, probabilities = chosen
        data = self._batch(keys, room)
        header[SAMPLED] += len(keys)
        if selector.consumes:
            header[DIRTY] = 1
            self._evict(header[START] + len(keys), header[END])
            header[DIRTY] = 0
        return tuple.__new__(Drawn, (data, keys, weights, probabilities))

    def _select_and_check(self, n: int) -> Selection:
        """Any other key than a drawable row's would be read as whatever lies in its slot."""
        chosen = checked(self._selector, self._selector.select(self._pool, n), n)
        keys = chosen[0] if isinstance(chosen, tuple) else chosen
        if not (found := self._holds(keys, True)).all():
            raise MissingKey(
                f"{type(self._selector).__name__}.select returned the key {keys[~found][0]}, which is not among the "
                "table's keys(). Turn ranks into keys with pool.keys(ranks)."
            )
        return chosen

    def _batch(self, keys: np.ndarray, room: Room | None) -> Any:
        """The rows of `keys` [n] in new arrays, or None if they fitted into `room`."""
        lead = self._lead(len(keys), keys)
        reused = room[1] if room is not None and room[0] == lead else None
        columns = reused or self._outputs.allocate(lead)
        data = self._outputs.assemble(columns)
        self._read(keys, columns, data)
        return None if reused else data

    def _too_few(self, count: int, n: int) -> NotEnoughData:
        needed, rows = self._selector.needs(n), self._rows()
        has = f"has {rows}" if count == rows else f"has {rows} steps, of which its view can draw {count}"
        return (Hopeless if needed > self.capacity else NotEnoughData)(
            f"{self._selector!r} needs {needed} {'row' if needed == 1 else 'rows'} to draw {n}, but the table {has}."
        )

    def _may_draw_ahead(self) -> bool:
        return self._hold(self._selector.may_draw_ahead, self._pool)

    def _put_back(self, keys: np.ndarray) -> None:
        """The garbage collector may call this in the middle of another call. The next call then does the work."""
        self._unused_draws.append(keys)
        if not holds_any_lock():
            self._hold(lambda: None)

    def keys(self) -> np.ndarray:
        """The keys that can be drawn, oldest first."""
        return self._inspect(self._keys)

    def _keys(self) -> np.ndarray:
        keys = np.arange(self._header[START], self._header[END])
        return keys[self._holds(keys, True)]

    def get(self, keys: Any, *, trim: bool = False) -> Any:
        """The rows with these keys, as `drawn.data` would have them, without drawing."""
        keys = as_keys(keys)
        data = self._inspect(self._get, keys.reshape(-1))
        if keys.ndim != 1:
            axis = len(self._lead(0, None)) - 1
            data = tree_map(lambda rows: rows.reshape(rows.shape[:axis] + keys.shape + rows.shape[axis + 1 :]), data)
        return trim_padding(data) if switched_on("trim", trim) else data

    def _get(self, keys: np.ndarray) -> Any:
        if not (found := self._holds(keys, True)).all():
            raise MissingKey(
                f"The key {keys[~found][0]} is not among the table's keys(): its row was evicted or never stored, "
                "or the view cannot draw it."
            )
        return self._batch(keys, None)

    def stats(self) -> dict[str, Any]:
        """`rows`, `episodes`, `unreachable` (rows that no draw can return), `nbytes` (when full), and `crops` (by
        field, of this process's writes)."""
        return self._inspect(self._stats)

    def _stats(self) -> dict[str, Any]:
        size = self._memory.block.nbytes
        return {"rows": self._rows(), **self._counts(), "nbytes": size, "crops": dict(self._site.crops)}

    def __repr__(self) -> str:
        if self._closed:
            return f"{type(self).__name__}, closed"
        size = format_bytes(self._memory.block.nbytes)
        return f"{type(self).__name__} of {self._rows():,} rows, capacity {self.capacity:,}, {self._selector!r}, {size}"

    # Writing.

    def update_priorities(self, keys: Any, priorities: Any) -> int:
        """Set the priorities of the rows that are still in the table, and return how many keys were theirs.

        For a repeated key the last priority wins. A selector without priorities only checks them.
        """
        keys = as_keys(keys)
        masses = self._selector.masses(as_priorities(priorities, keys.shape))
        return self._hold(self._update, keys if keys.ndim == 1 else keys.reshape(-1), masses)

    def _update(self, keys: np.ndarray, masses: np.ndarray | None) -> int:
        if masses is None:
            return int(self._holds(keys, False).sum())
        count, highest = self._pool.set_masses(self._or_no_key(keys), masses)
        self._pool.saw(highest)
        return count

    def _or_no_key(self, keys: np.ndarray) -> np.ndarray:
        """The keys, with -1 for any in the ring's span that is no row's."""
        return keys

    def _masses(self, priorities: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        return None if priorities is None else self._selector.masses(as_priorities(priorities, shape))

    # Life.

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write everything to a folder, for `rb.load`. An earlier save there stays whole until this one is.

        A signal handler may call it, whatever call of the table the signal has interrupted.
        """
        saving.save(self, folder)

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
        self.__dict__.update(dict.fromkeys(("_memory", "_store", "_pool", *self._bound), _Released()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close(self._maker == os.getpid())  # a guest that leaves does not end the others' waits

    def __reduce__(self) -> tuple[Any, ...]:
        return sharing.reduce_by_copy(self)

    def _handle(self) -> dict[str, Any]:
        return sharing.to_handle(self)

    def _arguments(self) -> dict[str, Any]:
        """What makes an empty table like this one."""
        given = {"schema": self.schema, "capacity": self.capacity, "selector": self._selector, "timeout": self.timeout}
        return {**given, **self._options}

    # The lock, and waiting.

    def _hold(self, work: Callable[..., Result], *args: Any) -> Result:
        """`work(*args)` with the lock held."""
        return self._lock.hold(self.timeout, self._repaired, work, args)

    def _inspect(self, work: Callable[..., Result], *args: Any, mid_write: bool = False) -> Result:
        """`_hold` for work that changes nothing, and so may run in the middle of this thread's own call.

        Work that needs only the published rows may run `mid_write` too.
        """

        def run() -> Result:
            if self._lock.depth > 1 and not self._closed and (mid_write or not self._header[DIRTY]):
                return work(*args)
            return self._repaired(work, args)

        return self._lock.hold(self.timeout, run)

    def _repaired(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        """`work(*args)`, after mending whatever a write that stopped halfway has left."""
        if self._closed:
            raise TableClosed("The table is closed.")
        if self._lock.depth > 1:
            raise WaitTimeout(
                "This thread is in the middle of another call of the same table, so waiting would never end. During "
                "a draw, as in a selector, the table can only be read and saved, and during a write only saved. In a "
                "signal handler, set a flag, and make the call from your loop."
            )
        if self._header[DIRTY]:
            self._header[END] = max(self._header[START], self._header[END])
            self._rebuild()
            self._header[DIRTY] = 0
        while self._unused_draws:
            keys = self._unused_draws.pop(0)
            self._header[SAMPLED] -= len(keys)
            self._selector.put_back(self._pool, keys)
        return work(*args)

    def _patiently(self, timeout: float | None, work: Callable[..., Result], *args: Any) -> Result:
        """`work` with the lock held, tried again for as long as it lacks rows or room and the caller may wait."""
        timeout, began = self.timeout if timeout is None else seconds(timeout), None
        while True:
            try:
                return self._lock.hold(timeout, self._repaired, work, args)
            except (NotEnoughData, NoRoom) as unmet:
                began = began or time.monotonic()
                waited = time.monotonic() - began
                if error := reason_to_stop(self, unmet, waited, timeout):
                    raise error from None
            pause(waited)


def _set_beta(selector: Any, value: float) -> None:
    if not hasattr(selector, "beta"):
        raise ConfigError(f"{selector!r} has no beta. Use rb.Prioritized.")
    selector.beta = value
