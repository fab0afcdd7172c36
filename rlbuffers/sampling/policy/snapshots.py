"""The policy as it is when a rollout starts: noticing that it has changed, and copying it to where it runs."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import allocate
from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.policy.pickling import Outliner, Packer, Rebuilder, ToWorkers, clone, raw_bytes
from rlbuffers.schema import Array

_INLINE_BYTES = 1 << 16  # a larger policy goes through shared memory instead of each worker's pipe


class Snapshot(NamedTuple):
    """A policy for one rollout. A host opens it anew each time, unless it already holds one with this `token`."""

    open: Callable[[], Any]
    token: str | None = None
    identity: Any = None  # equal for two snapshots that run the same code on the same tensors


class RemotePolicy:
    """A policy that runs in workers, on their CPUs."""

    def __init__(self, policy: Any, sync: bool, version: int = 0) -> None:
        self.policy, self.version = policy, version
        self._pack = Packer(ToWorkers)
        self._token = None if sync else uuid.uuid4().hex
        self._data, self._mailbox = self._pickle(), np.zeros(0, np.uint8)
        self.used = False
        self._snapshot: Snapshot | None = None

    def refresh(self) -> bool:
        """Look at the policy again. Whether it differs from the one that the last rollout used."""
        if self._token or (data := self._pickle()) == self._data:
            return False
        self._data, self._snapshot = data, None
        self.version += self.used
        self.used = False
        return True

    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        self.used |= not trial
        if self._snapshot is None:
            data: Any = self._data
            if (size := len(data)) > _INLINE_BYTES:
                if len(self._mailbox) < size:
                    self._mailbox = allocate(Array((), "uint8"), size + size // 8, shared=True)
                self._mailbox[:size] = np.frombuffer(data, np.uint8)
                data = self._mailbox[:size]
            self._snapshot = Snapshot(partial(pickle.loads, data), self._token)
        return self._snapshot._replace(token=None) if trial else self._snapshot

    def _pickle(self) -> bytes:
        try:
            return self._pack(self.policy)[0]
        except Exception as error:
            raise _unpicklable(error, "CpuSampler sends it to its workers") from error


class LocalPolicy:
    """A policy that runs in the caller: the object itself where possible, and otherwise a replica on `device`."""

    def __init__(self, policy: Any, sync: bool, version: int = 0, device: Any = "cpu") -> None:
        self.policy, self.version = policy, version
        self._device = device if is_module(policy) else None
        self._pack, self._sync, self.used = Packer(Outliner), True, False
        self._outline: bytes | None = None
        self._failure: Exception | None = None
        self._originals: list[Any] = []
        self._parts: list[Any] = []
        self.refresh()
        self._sync = sync
        self._only = None if sync or self._failure else self._replica()

    def refresh(self) -> bool:
        """Look at the policy again. Whether it differs from the one that the last rollout used."""
        if not self._sync:
            return False
        try:
            outline, self._originals = self._pack(self.policy)
            changed, self._failure = self._copy_tensors(outline), None
        except Exception as error:  # it can still run as it is, but whether it changed cannot be known
            outline, changed, self._failure = None, True, error
        self._outline = outline
        if changed:
            self.version += self.used
            self.used = False
        return changed

    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        """`frozen` keeps later changes to the policy out. A `trial` leaves the policy untouched, if it can."""
        self.used |= not trial
        home = device_of(self.policy) if self._device is not None else None
        elsewhere = home is not None and str(home) != str(self._device)
        if self._failure and (frozen or elsewhere):
            reason = f"it must run on {self._device}" if elsewhere else "stream() runs a copy of it"
            raise _unpicklable(self._failure, reason) from self._failure
        policy, parts = self.policy, self._originals
        if self._only is not None and not trial:
            policy, parts = self._only, self._parts
        elif (frozen or elsewhere or trial) and not self._failure:
            policy, parts = self._replica(), self._parts
        addresses = [part.data_ptr() for part in parts if is_tensor(part)]
        return Snapshot(lambda: policy, None, self._outline and (self._outline, addresses))

    def _copy_tensors(self, outline: bytes) -> bool:
        """Bring the replica's tensors up to date, in place if possible, since a CUDA graph holds their addresses."""
        if outline != self._outline:
            self._parts = [clone(part, self._device) if is_tensor(part) else part for part in self._originals]
            return True
        changed = False
        for place, original in enumerate(self._originals):
            if not is_tensor(original):
                self._parts[place] = original
            elif changed or not raw_bytes(copy := self._parts[place]).equal(raw_bytes(original).to(copy.device)):
                self._parts[place].detach().copy_(original.detach())
                changed = True
        return changed

    def _replica(self) -> Any:
        return Rebuilder(self._outline or b"", self._parts, self._device).load()


def _unpicklable(error: Exception, reason: str) -> ConfigError:
    return ConfigError(f"The policy cannot be pickled, but {reason}: {error}. Keep that object out of the policy.")
