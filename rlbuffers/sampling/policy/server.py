"""The caller's half of a `GpuSampler`'s loop: one batched policy call for each group, at each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rlbuffers.buffers.storage import Storage
from rlbuffers.core.tree import is_module, leaves
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.actor import Actor, Call, info_schema
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.spec import Lane

if TYPE_CHECKING:
    from rlbuffers.sampling.policy.cuda import CudaCalls


class Server:
    """Everything but the calls on a CUDA device is the same on every device."""

    def __init__(
        self,
        groups: Sequence[range],
        signals: loop.Signals,
        device: str,
        cuda_graph: bool,
        state_optional: bool,
        balance: Callable[[], None] | None,
    ) -> None:
        self._groups, self._signals, self._state_optional = groups, signals, state_optional
        self._device, self._cuda_graph, self._balance = device, cuda_graph, balance
        self._cuda: CudaCalls | None = None
        self._actors: dict[tuple[Storage, range], Actor] = {}
        self._crops: Counter[str] = Counter()

    def probe(self, origin: Storage, snapshot: Snapshot) -> Any:
        actor, policy = Actor(origin, self._groups[0], Counter()), snapshot.open()
        cuda = self._cuda_for(policy)
        return info_schema(cuda.call_once(policy, origin, actor.columns) if cuda else actor.caller(policy)(0))

    def prepare(
        self,
        source: Storage,
        target: Storage,
        snapshot: Snapshot,
        look_around: Callable[[], None],
        only: Sequence[Lane] | None = None,
    ) -> Callable[[], tuple[dict[str, int], float]]:
        """Set a rollout up, for all columns or `only` some. The result serves it, from any thread, and returns its
        counts of crops and its seconds in the policy."""
        signals, policy, phases = self._signals, snapshot.open(), []
        example = source if only is None else None
        acting: list[int] = []  # the places of the phases that call the policy
        signals.rewind()
        for group, whole in enumerate(self._groups):
            parts = [(None, whole)] if only is None else [(w, columns) for w, g, columns in only if g == group]
            for worker, columns in parts:
                act = self._phase(policy, snapshot, example, target, columns)
                phases += [signals.waiter(signals.ready(group, worker), look_around), act]
                acting.append(len(phases) - 1)
            phases.append(signals.poster(signals.served(group)))
        if (balance := self._balance) and len(self._groups) == 1:  # with more, the caller is seldom idle
            phases.append(lambda _: balance())

        def serve() -> tuple[dict[str, int], float]:
            self._crops.clear()
            spent = loop.run(target.T, phases, signals)
            return self.take_crops(), sum(spent[place] for place in acting)

        return serve

    def beside(self, source: Storage, target: Storage, snapshot: Snapshot) -> loop.Phase:
        """The policy's phase for a host that is in the caller too, and so needs no signals."""
        return self._phase(snapshot.open(), snapshot, source, target, self._groups[0])

    def take_crops(self) -> dict[str, int]:
        crops = dict(self._crops)
        self._crops.clear()
        return crops

    def _phase(
        self, policy: Any, snapshot: Snapshot, example: Storage | None, target: Storage, columns: range
    ) -> loop.Phase:
        if (target, columns) not in self._actors:
            self._actors[target, columns] = Actor(target, columns, self._crops, self._state_optional)
        actor, cuda = self._actors[target, columns], self._cuda_for(policy)
        call: Call = cuda.caller(policy, snapshot.identity, actor, example) if cuda else actor.caller(policy)
        return actor.phase(call)

    def stand_in(self, lane: Lane, origin: Storage, target: Storage) -> None:
        """Let the rollout go on without a lane's worker, which has ended.

        The others must be served in batches of the same shape as ever, or their last bits could differ. So the
        lane's rows, which may be torn, are filled with a real step until they are collected again.
        """
        columns = slice(lane.columns.start, lane.columns.stop)
        for stale, real in zip(leaves(target.inputs(columns)), leaves(origin.inputs(columns)), strict=True):
            stale[...] = real
        self._signals.poster(self._signals.ready(lane.group, lane.worker))(target.T)

    def _cuda_for(self, policy: Any) -> CudaCalls | None:
        if self._device == "cpu" or not is_module(policy):
            return None
        if self._cuda is None:
            from rlbuffers.sampling.policy.cuda import CudaCalls

            self._cuda = CudaCalls(self._device, self._cuda_graph)
        return self._cuda

    def close(self) -> None:
        self._actors.clear()
        if self._cuda is not None:
            self._cuda.close()
