"""The policy as it is when a rollout starts: noticing that it has changed, and copying it to where it runs."""

from __future__ import annotations

import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.errors import ConfigError, warn
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.policy.arrays import ArraySpec, ArrayStore
from rlbuffers.sampling.policy.module_globals import is_watched
from rlbuffers.sampling.policy.pickling import Outline, outline_of
from rlbuffers.sampling.policy.reach import Binding, Key, Reach, is_generator
from rlbuffers.sampling.policy.replica import (
    CallerReplica,
    Description,
    Policy,
    PolicyCopy,
    pickled_reference,
)
from rlbuffers.workers.pickling import SharedTensor, is_importable

Sync = bool | Literal["live"]

_COSTLY_BYTES = 4 << 20  # to copy at every rollout


class Placement(NamedTuple):
    """Where a sampler's policy runs. In the caller, a module runs on `device`."""

    place: Literal["caller", "workers", "cluster"]
    device: str = "cpu"


class LocalPolicy(NamedTuple):
    """A policy that runs in the caller for one rollout: the user's own object, or a replica."""

    policy: Policy
    # Its result is equal while the same code runs on the same tensors, so that one CUDA graph serves. None if unknown.
    identity: Callable[[], object]


Snapshot = LocalPolicy | PolicyCopy | None  # None acts at random


class PolicyTracker:
    """Follows one policy. `version` counts the changes between the rollouts that have `used` it.

    `warned` has what the sampler has warned of already. `home` is the device of a module's tensors.
    """

    def __init__(self, policy: Policy | None, sync: Sync, placement: Placement, version: int, warned: set[str]) -> None:
        self.policy, self.sync, self.version, self.used = policy, sync, version, False
        self.needs_torch = False
        self._placement, self.warned, self._remote = placement, warned, placement.place != "caller"
        self._device = placement.device if is_module(policy) and not self._remote else None
        self._store = ArrayStore(placement.place == "workers", "cpu" if self._remote else self._device)
        self._reach: Reach | None = None
        self._outline: Outline | None = None
        self._outline_is_old = False  # whether a number in the policy has changed since
        self._failure: Exception | None = None  # of pickling, which a policy in the caller can do without
        self._left_behind: set[Key] = set()  # globals that cannot be pickled
        self._by_name = False
        self._pickled_references: dict[int, tuple[Any, bytes]] = {}
        self._live_tensors: dict[int, SharedTensor] = {}
        self._token = uuid.uuid4().hex
        self._snapshots: dict[bool, Snapshot] = {}  # by whether it is a replica
        self._replica: CallerReplica | None = None  # if its writes are to be undone
        if policy is not None and (sync != "live" or self._remote):
            self._look()
        self._find_home()
        if sync == "live" and placement.device != "cpu" and self._is_elsewhere:
            raise ConfigError(
                f'sync="live" runs the policy itself, but it is on {self.home} and device is {placement.device}. '
                "Move it there first."
            )

    def refresh(self) -> None:
        """Look at the policy again, while no rollout is under way."""
        if self.sync is False or self.policy is None:
            return
        if self._live_tensors and "live" not in self.warned:
            self._check_still_shared()
        if self.sync == "live" or self._look():
            self.version += self.used
            self.used = False

    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        """What is to act. `frozen` keeps later changes to the policy out. A `trial` leaves it untouched, if it can."""
        if self.policy is None:
            return None
        if self._remote:
            return self._snapshots.get(True) or self._snapshots.setdefault(True, self._for_workers())
        if self._outline_is_old and (frozen or trial or self._is_elsewhere):
            self._outline_again()
        if self._failure and (frozen or self._is_elsewhere):
            reason = f"it must run on {self._device}" if self._is_elsewhere else "stream() runs a copy of it"
            raise _unpicklable(self._failure, reason) from self._failure
        copied = self._outline is not None and (frozen or trial or self._is_elsewhere or self.sync is False)
        if trial and copied:
            return self._in_caller(copied=True, watched=False)
        if copied not in self._snapshots:
            self._snapshots[copied] = self._in_caller(copied, watched=self.sync is True)
        return self._snapshots[copied]

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned:
            self.warned.add(subject)
            warn(message)

    def _in_caller(self, copied: bool, watched: bool) -> LocalPolicy:
        policy = self.policy
        assert policy is not None
        if copied:
            assert self._outline is not None
            replica = CallerReplica(self._outline, self._store, self._device, watched)
            policy, self._replica = replica.policy, replica if watched else self._replica
        return LocalPolicy(policy, partial(PolicyTracker._identity, weakref.proxy(self), copied))

    def _identity(self, copied: bool) -> Any:
        if self._outline is None:
            return self._token if self.sync == "live" else None
        store = self._store
        on_gpu = (
            store.on_device
            if copied
            else {i: each for i, each in enumerate(store.originals) if getattr(each, "is_cuda", False)}
        )
        # A CUDA graph keeps whatever was read on the host when it was captured.
        host_stamps = [stamp for i, stamp in enumerate(store.stamps.tolist()) if i not in on_gpu]
        return self._token, [each.data_ptr() for each in on_gpu.values()], host_stamps

    def _for_workers(self) -> PolicyCopy:
        memory = self._store.memory.copy() if self._store.arena is None else self._store.arena
        return PolicyCopy(self._token, memory, self.sync is True, self._live_tensors)

    def _look(self) -> bool:
        """Whether the policy has changed."""
        self._check_replica()
        reach, store = self._reach, self._store
        changed: bool | None = False
        if reach is None or reach.opaque or reach.has_new_variables() or store.has_other_forms():
            changed = self._outline_again()
        elif reach.has_changed():
            if self._remote or (changed := reach.follow_scalars()) is None:
                changed = self._outline_again()
            elif changed:  # only a copy would need a new outline, and in the caller there is usually none
                self._outline_is_old, self._token, self._replica = True, uuid.uuid4().hex, None
                self._snapshots.pop(True, None)
        if self._failure is None and store.update():
            changed = True
            if self._placement.place == "cluster":  # an earlier rollout's copy may still be wanted
                self._snapshots.clear()
            elif self._replica is not None:
                self._replica.update()
        return bool(changed)

    def _check_still_shared(self) -> None:
        """A tensor that was replaced, and not updated in place, no longer reaches the workers."""
        assert self._reach is not None
        if self._reach.has_changed():
            self._reach = Reach([self.policy], self._left_behind)
        for tensor in filter(is_tensor, self._reach.arrays):
            if tensor.data_ptr() not in self._live_addresses:
                self.warn_once(
                    "live",
                    f'{self._reach.path_of(tensor)} was replaced, but with sync="live" the workers see only updates in '
                    "place, as by an optimizer or tensor.copy_(new). Update it so, or call set_policy.",
                )

    def _find_home(self) -> None:
        self.home = (device_of(self.policy) or "cpu") if is_module(self.policy) else None
        has_tensors = self._device is not None and device_of(self.policy) is not None
        self._is_elsewhere = has_tensors and str(self.home) != self._device

    def _check_replica(self) -> None:
        """A replica in the caller is like a worker's: its own writes are undone."""
        if self._replica is not None:
            paths, must_rebuild = self._replica.lost_writes()
            if must_rebuild:
                self._replica = None
                self._snapshots.pop(True, None)
            warn_of_lost_writes(paths, self.warned)

    def _outline_again(self) -> bool:
        """Whether the outline differs from the last. If the policy cannot be pickled, that cannot be known."""
        before, self._outline_is_old = None if self._outline_is_old else self._outline, False
        self._find_home()
        try:
            reach, outline = self._pickle()
            self._warn_if_costly(reach, outline)
            arrays = self._share_tensors(reach, outline.arrays) if self.sync == "live" else outline.arrays
            specs = self._store.plan(arrays)
            differs = before is None or specs != self._store.specs or not _alike(before, outline)
            description = self._describe(reach, outline, specs) if self._remote else b""
        except Exception as error:
            if isinstance(error, ConfigError | Warning):
                raise
            if self._remote:
                raise _unpicklable(error, "CpuSampler sends it to its workers") from error
            self._reach, self._outline, self._failure, self._replica = None, None, error, None
            self._snapshots.clear()
            return True
        self._reach, self._outline, self._failure = reach, outline, None
        self.needs_torch = self._remote and (outline.needs_torch or reach.uses_torch)
        if self._store.assign(arrays, specs, description) or differs:
            self._token, self._replica = uuid.uuid4().hex, None
            self._snapshots.clear()
        return differs

    def _pickle(self) -> tuple[Reach, Outline]:
        try:
            return self._reach_and_outline()
        except Exception as error:
            # A worker can import the globals of a module, and can take its functions by name.
            bindings = Reach([self.policy], self._left_behind).bindings.values()
            stuck = {each.key for each in bindings if is_importable(each.key[0]) and not _can_pickle(each)}
            earlier = self._left_behind, self._by_name
            self._left_behind, self._by_name = self._left_behind | stuck, self._by_name or not _can_pickle(self.policy)
            try:
                result = self._reach_and_outline()
            except Exception:
                self._left_behind, self._by_name = earlier
                raise
            if self._remote:
                names = ", ".join(sorted(".".join(filter(None, key)) for key in stuck)) or "something"
                self.warn_once(
                    "left behind",
                    f"The policy's code reads {names}, which cannot be pickled ({error}). Workers will read their own "
                    "imports of that, and miss the changes that you make to it.",
                )
            return result

    def _reach_and_outline(self) -> tuple[Reach, Outline]:
        reach = Reach([self.policy], self._left_behind)
        while True:  # only pickling shows the code that an opaque object holds
            outline = outline_of(self.policy, reach.bindings.values(), self._by_name)
            code = [
                *outline.functions,
                *(each for each in outline.references if isinstance(each, type | types.ModuleType)),
            ]
            if not (unseen := [each for each in code if id(each) not in reach.parents]):
                return reach, outline
            reach.extend(unseen)

    def _describe(self, reach: Reach, outline: Outline, specs: list[ArraySpec]) -> bytes:
        known = self._pickled_references
        self._pickled_references = known = {
            id(each): known.get(id(each)) or (each, pickled_reference(each)) for each in outline.references
        }
        generators = [place for place, each in enumerate(outline.references) if is_generator(each)]
        namespaces = [place for place, each in enumerate(outline.references) if isinstance(each, dict)]
        watched = [binding.key for binding in reach.bindings.values() if is_watched(binding)]
        references = [data for _, data in known.values()]
        return pickle.dumps(Description(outline.data, specs, references, generators, namespaces, watched))

    def _share_tensors(self, reach: Reach, arrays: list[Any]) -> list[Any]:
        """For `sync="live"`. The result has nothing in place of each tensor, for the store."""
        if device := next((each.device for each in arrays if is_tensor(each) and not each.is_cpu), None):
            raise ConfigError(
                f'sync="live" shares the policy\'s memory with the workers, but it has tensors on {device}. '
                "Use a GpuSampler, or sync=True."
            )
        modules = filter(is_module, [*reach.watched, *reach.opaque])
        if scripts := [each for each in modules if isinstance(each, sys.modules["torch"].jit.ScriptModule)]:
            raise ConfigError(
                f'sync="live" cannot share the weights of {reach.path_of(scripts[0])}, which is TorchScript, with the '
                "workers. Use sync=True, or the module as it was before it was scripted."
            )
        if views := list(filter(_is_view_of_a_tensor, reach.arrays)):
            self.warn_once(
                "live views",
                f'{reach.path_of(views[0])} is a NumPy view of a tensor, but with sync="live" the workers share only '
                "tensors, and keep this as it is now. Use sync=True, which follows it, or act with the tensor.",
            )
        self._live_tensors = {
            i: SharedTensor(each.detach().share_memory_()) for i, each in enumerate(arrays) if is_tensor(each)
        }
        self._live_addresses = {each.data_ptr() for each in (*arrays, *reach.arrays) if is_tensor(each)}
        return [each.new_empty(0) if is_tensor(each) else each for each in arrays]

    def _warn_if_costly(self, reach: Reach, outline: Outline) -> None:
        if not reach.opaque or self._outline is None or "costly" in self.warned:
            return
        lasting = set(map(id, self._outline.arrays))
        size = len(outline.data) + sum(array.nbytes for array in outline.arrays if id(array) not in lasting)
        if size > _COSTLY_BYTES:
            culprit = max(reach.opaque, key=_pickled_size)
            self.warn_once(
                "costly",
                f"The policy reads {reach.path_of(culprit)}, a {type(culprit).__name__}, which is copied at every "
                f"rollout to see whether it has changed: {format_bytes(size)} in all. Have the policy read only what "
                "it needs of that, from a variable that your loop sets, such as size = len(replay).",
            )


def warn_of_lost_writes(paths: Collection[str], warned: set[str]) -> None:
    if new := sorted(set(paths) - warned):
        warned.update(new)
        warn(
            f"The policy changed {', '.join(new[:8])}{' and more' * (len(new) > 8)} while it acted, but that was a "
            "copy of it. Each rollout starts from your own policy, so those changes are lost. Update such values in "
            "the learner, from the rollout, and keep memory between steps in rb.Decision's state. For a layer such as "
            "BatchNorm, call eval() before collecting."
        )


def _is_view_of_a_tensor(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (is_tensor(array.base) or _is_view_of_a_tensor(array.base))


def _alike(one: Outline, other: Outline) -> bool:
    def marks(outline: Outline) -> list[Any]:
        return [type(each) if is_generator(each) else id(each) for each in outline.references]

    return one.data == other.data and marks(one) == marks(other)


def _can_pickle(value: Any) -> bool:
    return _pickled_size(value.value if isinstance(value, Binding) else value) >= 0


def _pickled_size(value: Any) -> int:
    try:
        outline = outline_of(value)
    except Exception:
        return -1
    return len(outline.data) + sum(array.nbytes for array in outline.arrays)


def _unpicklable(error: Exception, reason: str) -> ConfigError:
    return ConfigError(f"The policy cannot be pickled, but {reason}: {error}. Keep that object out of the policy.")
