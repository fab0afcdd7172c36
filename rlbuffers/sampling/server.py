"""The caller's half of a `GpuSampler`'s loop: one batched policy call for each group, at each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rlbuffers.buffers.storage import Storage
from rlbuffers.core.tree import is_module
from rlbuffers.sampling import loop
from rlbuffers.sampling.actor import Actor, Call, info_schema
from rlbuffers.sampling.snapshots import Snapshot

if TYPE_CHECKING:
    from rlbuffers.sampling.cuda import CudaCalls


class Server:
    """Everything but the calls on a CUDA device is the same on every device."""

    def __init__(
        self,
        groups: Sequence[range],
        signals: loop.Signals,
        device: str,
        cuda_graph: bool,
        state_optional: bool,
    ) -> None:
        self._groups, self._signals, self._state_optional = groups, signals, state_optional
        self._device, self._cuda_graph = device, cuda_graph
        self._cuda: CudaCalls | None = None
        self._actors: dict[tuple[Storage, range], Actor] = {}
        self._crops: Counter[str] = Counter()

    def probe(self, origin: Storage, snapshot: Snapshot) -> Any:
        actor, policy = Actor(origin, self._groups[0], Counter()), snapshot.open()
        cuda = self._cuda_for(policy)
        return info_schema(cuda.call_once(policy, origin, actor.columns) if cuda else actor.caller(policy)(0))

    def prepare(
        self, source: Storage, target: Storage, snapshot: Snapshot, look_around: Callable[[], None]
    ) -> Callable[[], dict[str, int]]:
        """Set a rollout up in the caller's thread. The result serves it, from any thread, and counts its crops."""
        signals, policy, phases = self._signals, snapshot.open(), []
        cuda = self._cuda_for(policy)
        signals.rewind()
        for group, columns in enumerate(self._groups):
            if (target, columns) not in self._actors:
                self._actors[target, columns] = Actor(target, columns, self._crops, self._state_optional)
            actor = self._actors[target, columns]
            call: Call = cuda.caller(policy, snapshot.identity, actor, source) if cuda else actor.caller(policy)
            wait, release = (
                signals.waiter(signals.ready(group), look_around),
                signals.poster(signals.served(group)),
            )
            phases += [wait, actor.phase(call), release]

        def serve() -> dict[str, int]:
            self._crops.clear()
            loop.run(target.T, phases, signals)
            return dict(self._crops)

        return serve

    def _cuda_for(self, policy: Any) -> CudaCalls | None:
        if self._device == "cpu" or not is_module(policy):
            return None
        if self._cuda is None:
            from rlbuffers.sampling.cuda import CudaCalls

            self._cuda = CudaCalls(self._device, self._cuda_graph)
        return self._cuda

    def close(self) -> None:
        self._actors.clear()
        if self._cuda is not None:
            self._cuda.close()
