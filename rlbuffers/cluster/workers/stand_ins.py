"""Calls for workers on other nodes, which cannot open the caller's shared memory.

The caller pickles a call with a `StandIn` in place of each piece of the sampler's memory. An actor has a counterpart
of its own for each stand-in, and forwards the pickle with those counterparts. Only a worker unpickles the call, so an
actor does not import the user's environments or policy.
"""

from __future__ import annotations

import io
import itertools
import pickle
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from rlbuffers.buffers.allocate import nbytes, new_memory
from rlbuffers.buffers.arena import Arena
from rlbuffers.buffers.storage import Storage, check_storage, storage_slots
from rlbuffers.core.errors import ConfigError
from rlbuffers.sampling.loop import Signals
from rlbuffers.sampling.policy.replica import PolicyCopy
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.workers.messages import Call
from rlbuffers.workers.pickling import CallPickler, dumps
from rlbuffers.workers.worker import Handler

POLICY = 0  # the number that stands in for a `PolicyCopy`'s memory


class StandIn(NamedTuple):
    """One of the caller's `Storage` or `Signals` objects."""

    number: int
    layout: bytes | None  # a storage's schema, T and B, pickled; None for signals

    def allocate(self, own_columns: int, workers: int) -> Storage | Signals:
        """In an actor. A storage is as wide as the whole batch, so that a column has one number everywhere. The pages
        of other actors' columns are never written, and cost nothing. The actor has at most that many `workers` at once,
        with consecutive indices."""
        if self.layout is None:  # only the stop flag is used, since the caller does not act for these workers
            return Signals([EnvSlice(0, 0, range(1))], shared=True, spare_core=False)
        schema, T, B = pickle.loads(self.layout)
        check_storage(storage_slots(schema, T, own_columns)[0])
        arenas = [new_memory(nbytes(slots), shared=True) for slots in storage_slots(schema, T, B, workers)]
        return Storage(schema, T, B, True, arenas, workers)


class PickledCall(NamedTuple):
    data: bytes
    stand_ins: list[StandIn]  # that `data` refers to


class StandIns:
    """The caller's side. An object keeps its stand-in for as long as the object lives."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Storage | Signals, StandIn] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(POLICY + 1)

    def of(self, shared: Storage | Signals) -> StandIn:
        if shared not in self._known:
            layout = dumps((shared.schema, shared.T, shared.B)) if isinstance(shared, Storage) else None
            self._known[shared] = StandIn(next(self._numbers), layout)
        return self._known[shared]

    def in_use(self) -> set[int]:
        return {stand_in.number for stand_in in self._known.values()}

    def halted(self) -> set[int]:
        """The numbers of the signals that tell workers to abandon their rollout."""
        known = self._known.items()
        return {stand_in.number for shared, stand_in in known if isinstance(shared, Signals) and shared.stop[0, 0]}

    def pickled(self, call: Call) -> tuple[PickledCall, PolicyCopy | None]:
        """The call, and the policy that is among its arguments, which the actor must be sent too."""
        pickler = _StandInPickler(file := io.BytesIO(), self)
        try:
            pickler.dump(call)
        except Exception as error:
            raise ConfigError(f"An argument must be sent to the workers, but cannot be pickled: {error}") from error
        return PickledCall(file.getvalue(), pickler.stand_ins), pickler.policy


class _StandInPickler(CallPickler):
    def __init__(self, file: io.BytesIO, known: StandIns) -> None:
        super().__init__(file)
        self._known = known
        self.stand_ins: list[StandIn] = []
        self.policy: PolicyCopy | None = None

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) is Storage or type(obj) is Signals:
            self.stand_ins.append(stand_in := self._known.of(obj))
            return stand_in.number
        if type(obj) is PolicyCopy:  # whose members are pickled next
            self.policy = obj
        return POLICY if self.policy is not None and obj is self.policy.memory else None


Counterparts = Mapping[int, Storage | Signals | Arena]  # an actor's own memory, by the number that stands in for it


def run_pickled(worker: Handler, data: bytes, counterparts: Counterparts) -> object:
    """The method of every call from an actor: it runs the caller's own call, over the actor's memory."""
    call: Call = _StandInUnpickler(data, counterparts).load()
    return call.method(worker, *call.arguments)


class _StandInUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, counterparts: Counterparts) -> None:
        super().__init__(io.BytesIO(data))
        self._counterparts = counterparts

    def persistent_load(self, number: int) -> Storage | Signals | Arena:
        return self._counterparts[number]
