"""Keeping an actor's copy of the policy's memory equal to the caller's, by sending only the parts that differ."""

from __future__ import annotations

import pickle
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.arena import Arena
from rlbuffers.sampling.policy.arrays import HEADER_BYTES, description_in, stamps_at
from rlbuffers.sampling.policy.replica import PolicyCopy


class PolicyUpdate(NamedTuple):
    size: int  # of the whole memory
    parts: dict[int, np.ndarray]  # the new bytes, by their offset

    def apply(self, arena: Arena | None) -> Arena:
        """In an actor whose workers are idle. An update that changes the size has every part."""
        if arena is None or len(arena) != self.size:
            arena = Arena.create(self.size)
        memory = np.frombuffer(arena, np.uint8)
        for offset, part in self.parts.items():
            memory[offset : offset + len(part)] = part
        return arena


class Fingerprint(NamedTuple):
    """Tells which parts of two copies of a policy are equal. The default is for an actor that has no copy."""

    size: int = 0
    token: str = ""  # of the description
    stamps: frozenset[int] = frozenset()  # of the arrays


class PolicyParts:
    """Where the parts of one `PolicyCopy` lie in its memory."""

    def __init__(self, policy: PolicyCopy) -> None:
        assert isinstance(policy.memory, np.ndarray)
        self.memory = policy.memory
        description = description_in(self.memory)
        specs = pickle.loads(description).specs
        start = stamps_at(specs)
        self._stamps = slice(start, start + 8 * len(specs))
        self._description = slice(self._stamps.stop, self._stamps.stop + len(description))
        stamps = self.memory[self._stamps].view(np.int64).tolist()
        self._arrays = {
            stamp: slice(spec.offset, spec.offset + spec.nbytes) for stamp, spec in zip(stamps, specs, strict=True)
        }
        self.fingerprint = Fingerprint(len(self.memory), policy.token, frozenset(stamps))

    def update_for(self, held: Collection[Fingerprint]) -> PolicyUpdate | None:
        """One update with every part that any of the `held` copies lacks, or None if all are up to date."""
        size, token, _ = self.fingerprint
        if not (stale := {each if each.size == size else Fingerprint() for each in held} - {self.fingerprint}):
            return None
        common = frozenset.intersection(*(each.stamps for each in stale))
        parts = [self._stamps, *(part for stamp, part in self._arrays.items() if stamp not in common)]
        if any(each.token != token for each in stale):
            parts += [slice(0, HEADER_BYTES), self._description]
        return PolicyUpdate(size, {part.start: self.memory[part] for part in parts if part.stop > part.start})
