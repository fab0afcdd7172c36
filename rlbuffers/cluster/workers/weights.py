"""A policy on its way to other nodes."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from rlbuffers.sampling.policy.snapshots import RemotePolicy, Snapshot


class Weights:
    """One version of a pickled policy. It goes into Ray's object store when it is first needed, and only then."""

    def __init__(self, data: bytes) -> None:
        self._data, self._reference = data, None

    def __call__(self) -> Any:
        return pickle.loads(self._data)

    def reference(self, ray: Any) -> Any:
        if self._reference is None:
            self._reference = ray.put(np.frombuffer(self._data, np.uint8))
        return self._reference


class ClusterPolicy(RemotePolicy):
    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = Snapshot(Weights(self._data), self._token)
        return super().snapshot(frozen=frozen, trial=trial)
