"""A copy of the policy that runs, in a worker or in the caller, and noticing what it writes to itself."""

from __future__ import annotations

import gc
import importlib
import mmap
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.arena import Arena
from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.policy.arrays import ArraySpec, ArrayStore, description_in, stamps_at
from rlbuffers.sampling.policy.module_globals import GlobalsFollower
from rlbuffers.sampling.policy.pickling import Outline, load_outline, outline_of
from rlbuffers.sampling.policy.reach import Binding, Key, Reach, class_variables, is_generator
from rlbuffers.workers.namespaces import Namespace, is_stand_in
from rlbuffers.workers.pickling import CallPickler, UnpicklesAs, dumps, is_importable

Policy = Callable[[Any], Any]  # from a `Step` to actions or a `Decision`

_SMALL_ARRAY = 1 << 16  # bytes


class PolicyCopy(NamedTuple):
    """What a worker gets of the policy for one rollout. It stays the same object while only weights change."""

    token: str  # of the outline
    memory: Arena | np.ndarray  # an `ArrayStore`'s
    undoes_writes: bool
    live_tensors: Mapping[int, Any] = {}  # by place: the caller's own memory, instead of the store's


class Description(NamedTuple):
    """What a shared store says of its policy."""

    outline: bytes
    specs: list[ArraySpec]
    references: list[bytes]
    generators: list[int]  # their places among the references
    namespaces: list[int]  # the same
    watched: list[Key]  # the policy's globals that workers follow anyway, as plain values


def pickled_reference(obj: Any) -> bytes:
    """What one of an outline's references is in a worker."""
    if isinstance(obj, dict):
        obj = UnpicklesAs(Namespace.for_policy, Namespace.of(obj))
    elif isinstance(obj, types.ModuleType):
        obj = UnpicklesAs(_module, Namespace.of(vars(obj)), is_importable(obj.__name__))
    elif is_generator(obj):
        obj = UnpicklesAs(_fresh_generator, type(obj), type(getattr(obj, "bit_generator", None)))
    return dumps(obj, lambda file: CallPickler(file, Namespace.for_policy, with_values=False))


class Writes:
    """Tells what a replica has changed in itself since this was made, or since the last call."""

    def __init__(self, policy: Policy, skipped: Collection[Key] = ()) -> None:
        self.reach = reach = Reach([policy], skipped)
        self._tensors = [array for array in reach.arrays if is_tensor(array) and not array.is_inference()]
        self._versions = [tensor._version for tensor in self._tensors]
        self._members = [dict(obj) if isinstance(obj, dict) else gc.get_referents(obj) for obj in reach.watched]

    def to_tensors(self) -> list[Any]:
        before, self._versions = self._versions, [tensor._version for tensor in self._tensors]
        return [tensor for tensor, old, new in zip(self._tensors, before, self._versions, strict=True) if old != new]

    def to_objects(self) -> Iterator[str]:
        """Their paths."""
        reach = self.reach
        for obj, before in zip(reach.watched, self._members, strict=True):
            if isinstance(before, dict):
                keys = [key for key in {**before, **obj} if not _same(before.get(key, ...), obj.get(key, ...))]
                if keys and not self._is_librarys_cache(obj):
                    yield from (reach.path_in(obj, key) for key in keys[:3])
            else:
                now = gc.get_referents(obj)
                if not (len(now) == len(before) and all(map(_same, before, now))) and not self._is_librarys_cache(obj):
                    yield reach.path_of(obj)
        for binding in reach.bindings.values():
            variables = binding.owner if isinstance(binding.owner, dict) else class_variables(binding.owner)
            if not _same(binding.value, variables.get(binding.name, ...)):
                yield ".".join(filter(None, binding.key[1:]))

    def _is_librarys_cache(self, container: Any) -> bool:
        """Some of torch's layers keep what they work out, such as an LSTM's list of weights, and so do our fields."""
        holder = container
        while isinstance(holder, dict | list):
            holder = self.reach.parents[id(holder)]
        if is_module(holder):
            return type(holder).__module__.startswith("torch.") and container is not holder._buffers
        return type(holder).__module__.startswith(("rlbuffers.schema.", "rlbuffers.core."))


def _same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in (int, float, str) and before == now)


class CallerReplica:
    """The policy's copy in the caller. Its functions have copies of their globals, but its classes are the user's.

    Its tensors are the store's own. If it is `watched` for writes, its NumPy arrays are copies, since those count none.
    """

    def __init__(self, outline: Outline, store: ArrayStore, device: str | None, watched: bool) -> None:
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []  # each with its original in the store

        def array(place: int) -> Any:
            stored = store.on_device[place] if place in store.on_device else store.specs[place].view(store.memory)
            if not watched or is_tensor(stored):
                return stored
            self._copies.append((stored.copy("K"), stored))
            return self._copies[-1][0]

        self.policy = _load_in_caller(outline, array, device)
        if store.on_device and is_module(self.policy):
            for layer in self.policy.modules():
                if isinstance(layer, sys.modules["torch"].nn.RNNBase):
                    layer.flatten_parameters()  # or cuDNN copies them at every call
        if watched:
            bindings = Reach([self.policy]).bindings.values()
            self._writes = Writes(self.policy, {each.key for each in bindings if _is_shared_with_caller(each)})

    def update(self) -> None:
        for copy, stored in self._copies:
            copy[...] = stored

    def lost_writes(self) -> tuple[list[str], bool]:
        """What the replica has changed in itself, and whether only a new replica is sure to be rid of that."""
        writes = self._writes
        written = [copy for copy, stored in self._copies if copy.tobytes() != stored.tobytes()]
        paths, changed = list(map(writes.reach.path_of, written + writes.to_tensors())), writes.reach.has_changed()
        return [*paths, *(writes.to_objects() if changed else ())], changed or bool(written or writes.reach.opaque)


def _is_shared_with_caller(binding: Binding) -> bool:
    module = sys.modules.get(binding.key[0])
    return isinstance(binding.owner, type) or binding.owner is getattr(module, "__dict__", None)


def _load_in_caller(outline: Outline, array: Callable[[int], Any], device: str | None) -> Any:
    modules: dict[int, types.ModuleType] = {}

    def reference(place: int) -> Any:
        obj = outline.references[place]
        if not isinstance(obj, dict | types.ModuleType):
            return obj
        variables = obj if isinstance(obj, dict) else vars(obj)
        if id(variables) not in modules:
            modules[id(variables)] = types.ModuleType("")
            vars(modules[id(variables)]).update(variables)
        return vars(modules[id(variables)]) if isinstance(obj, dict) else modules[id(variables)]

    policy, bindings = load_outline(outline.data, array, reference, device)
    _bind(binding for binding in bindings if isinstance(binding.owner, dict))
    return policy


class WorkerReplica:
    """The policy in a worker. Its arrays are a private view of the caller's store: all workers read one copy, and a
    worker's own writes go to pages of its own, which are dropped before the next rollout.

    A global that the environments name too is theirs as much as the policy's. It is set only when the caller's has
    changed, and writes to it stay.
    """

    def __init__(self, envs: Callable[[], Iterable[Any]], follower: GlobalsFollower) -> None:
        self._envs, self._follower = envs, follower
        self._own_bindings: list[Binding] = []  # those that only the policy names
        self._named_by_envs: set[Key] | None = None
        self._delivered: dict[Key, Any] = {}  # for each of those, a mark of the value that it was last given
        self._copy: PolicyCopy | None = None
        self._must_rebuild = True

    def open(self, copy: PolicyCopy) -> Policy:
        """The policy as the caller has sent it."""
        if self._copy is None or copy.token != self._copy.token or copy.memory is not self._copy.memory:
            self._read(copy)
        elif not (copy.undoes_writes or self._must_rebuild):
            return self._policy
        self._copy = copy
        if self._mapping is None:
            self._own[:] = self._stored
        else:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        if self._must_rebuild or self._description.generators:
            self._rebuild(copy)
        for binding, outline, places in self._shared_with_envs:
            if self._delivered.get(binding.key) != (mark := (outline, self._stamps[places].tolist())):
                self._delivered[binding.key] = mark
                _bind([binding._replace(value=_with_own_arrays(binding.value)) if places else binding])
        return self._policy

    def bind_in_modules(self, imported: types.ModuleType | None = None) -> None:
        """For a module that the policy imports only as it runs, and whose globals had to wait in a stand-in."""
        for binding in self._own_bindings:
            module = sys.modules.get(binding.key[0])
            if module is not None and imported in (None, module) and is_stand_in(binding.owner, module.__name__):
                vars(module)[binding.name] = binding.value

    def forget_writes(self) -> None:
        """After a trial call."""
        self._must_rebuild = True

    def lost_writes(self) -> list[str]:
        """After a rollout: what the policy has changed in itself, and the next rollout will not see."""
        if self._copy is None or not self._copy.undoes_writes:
            return []
        self._rollouts += 1
        writes, differs = self._writes, np.zeros(1, bool)
        written = {id(tensor): tensor for tensor in writes.to_tensors()}
        # Not every write is counted. Large arrays take long to compare, so they are in rollouts 1, 2, 4, 8 and so on.
        for array, own, stored in self._compared:
            if len(own) < _SMALL_ARRAY or self._rollouts.bit_count() == 1:
                native.mark_unequal(differs, own, stored)
                if differs[0]:
                    written[id(array)], differs[0] = array, False
        paths = [writes.reach.path_of(array) for array in written.values()]
        changed = writes.reach.has_changed()
        self._must_rebuild = changed or bool(paths) or bool(writes.reach.opaque)
        return sorted({*paths, *(writes.to_objects() if changed else ())})

    def _read(self, copy: PolicyCopy) -> None:
        if self._copy is None or copy.memory is not self._copy.memory:
            self._stored, self._mapping, self._rollouts = np.frombuffer(copy.memory, np.uint8), None, 0
            if isinstance(copy.memory, Arena) and copy.memory.descriptor is not None:
                self._mapping = mmap.mmap(copy.memory.descriptor, len(copy.memory), access=mmap.ACCESS_COPY)
                self._own = np.frombuffer(self._mapping, np.uint8)
            else:
                self._own = np.frombuffer(mmap.mmap(-1, len(self._stored), access=mmap.ACCESS_COPY), np.uint8)
        self._description: Description = pickle.loads(description_in(self._stored))
        start = stamps_at(specs := self._description.specs)
        self._stamps, self._must_rebuild = self._stored[start : start + 8 * len(specs)].view(np.int64), True

    def _rebuild(self, copy: PolicyCopy) -> None:
        outline, specs, pickled, generators, namespaces, watched = self._description
        # Namespaces come last, since a class may import their module.
        order = sorted(set(range(len(pickled))) - set(generators), key=namespaces.__contains__)
        references = {place: pickle.loads(pickled[place]) for place in order}
        views: dict[int, Any] = {}

        def reference(place: int) -> Any:
            return references[place] if place in references else pickle.loads(pickled[place])

        def array(place: int) -> Any:
            if place in copy.live_tensors:
                return copy.live_tensors[place].detach()
            views[place] = specs[place].view(self._own)
            return views[place]

        self._policy, bindings = load_outline(outline, array, reference, "cpu")
        if bindings and self._named_by_envs is None:
            self._named_by_envs = {binding.key for binding in Reach(self._envs()).bindings.values()}
        shared = self._named_by_envs or set()
        self._own_bindings = [binding for binding in bindings if binding.key not in shared]
        _bind(self._own_bindings)
        self.bind_in_modules()
        places = {_address(view): place for place, view in views.items() if specs[place].nbytes}
        self._shared_with_envs = []
        for binding in bindings:
            if binding.key in shared and binding.key in watched:
                self._follower.offer(binding.key, pickle.dumps(binding.value), named_by_policy=True)
            elif binding.key in shared:
                own = outline_of(binding.value)
                own_places = [places[address] for address in map(_address, own.arrays) if address in places]
                self._shared_with_envs.append((binding, own.data, own_places))
        self._writes = Writes(self._policy, shared)
        by_place = {places.get(_address(each)): each for each in self._writes.reach.arrays}
        self._compared = [
            (by_place[place], spec.bytes_in(self._own), spec.bytes_in(self._stored))
            for place, spec in enumerate(specs)
            if place in by_place
        ]
        self._must_rebuild = False


def _bind(bindings: Iterable[Binding]) -> None:
    for owner, name, value in bindings:
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, value)


def _address(array: Any) -> int:
    return int(array.data_ptr() if is_tensor(array) else array.ctypes.data)


def _with_own_arrays(value: Any) -> Any:
    outline = outline_of(value)
    arrays: Sequence[Any] = [
        array.detach().clone() if is_tensor(array) else array.copy("K") for array in outline.arrays
    ]
    return load_outline(outline.data, arrays.__getitem__, outline.references.__getitem__, None)[0]


def _module(namespace: Namespace, importable: bool) -> types.ModuleType:
    if not importable and namespace.key not in sys.modules:
        sys.modules[namespace.key] = types.ModuleType(namespace.key)
        vars(sys.modules[namespace.key]).update(namespace.identity)
    return importlib.import_module(namespace.key)


def _fresh_generator(kind: Any, bits: Any) -> Any:
    """A copy of the caller's generator would repeat the same numbers in every worker and every rollout."""
    seed = random.getrandbits(32)
    if kind is np.random.Generator:
        return kind(bits(seed))
    return kind().manual_seed(seed) if hasattr(kind, "manual_seed") else kind(seed)
