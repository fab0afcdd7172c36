"""The environments' half of the loop, where they are vector environments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import leaves
from rlbuffers.sampling.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.sampling.envs.factories import Factory
from rlbuffers.sampling.envs.group import EnvGroup, Observe, SavedEnv, input_starter
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.vector.batches import Observations
from rlbuffers.sampling.vector.block import Block, blame_block
from rlbuffers.sampling.vector.infos import info_row
from rlbuffers.sampling.vector.source import Mode, VectorSource
from rlbuffers.sampling.vector.step import compile_step
from rlbuffers.sampling.workers.pulse import Activity, Pulse

_WITH_THE_FIRST = b"in the first column of its vector environment"  # in place of a column's own pickle
_NO_BACKLOG = "the steps by which its vector environment's columns are ahead of one another are not saved"


class VectorGroup(EnvGroup):
    """Vector environments of `width` columns each, side by side. `envs` has each one's source, once a column."""

    def __init__(
        self,
        columns: range,
        observe: Observe | None,
        clip_actions: bool,
        crops: Counter[str],
        pulse: Pulse,
        width: int,
        max_steps: int | None,
    ) -> None:
        """With `max_steps`, every column is reported to end that long after a `reset`, but goes on."""
        super().__init__(columns, observe, clip_actions, crops, pulse)
        self._width, self._max_steps = width, max_steps
        self.blocks: list[Block] = []

    def open(self, factories: Sequence[Factory]) -> None:
        """The factories give sources, one for each `width` columns."""
        for start in self.columns[:: self._width]:
            self._pulse.mark(Activity.CONSTRUCTOR, start)
            with blame_block(columns := range(start, start + self._width)):
                self.blocks.append(Block(factories[start // self._width](), columns))
            self._pulse.mark(Activity.CHORE)
        self._list_sources()

    def _list_sources(self) -> None:
        self.envs = [block.source for block in self.blocks for _ in block.columns]

    def peek(self, seeds: Seeds) -> Any:
        assert self.observe is not None
        block = self.blocks[0]
        with blame_block(block.columns):
            observations, infos = self._reset(block, seeds)
            self._peeked = [(observations, infos)]
            return self.observe(block.source.pick(observations, 0), info_row(infos, 0))

    def _reset(self, block: Block, seeds: Seeds | None) -> tuple[Any, Any]:
        self._pulse.mark(Activity.RESET, block.columns.start)
        result = block.source.reset(seeds, block.columns)
        self._pulse.mark(Activity.CHORE)
        return result

    def reset(
        self, origin: Storage, seeds: Seeds, reseed: bool, stagger: int, only: Collection[int] | None = None
    ) -> None:
        start_inputs = input_starter(origin, seeds if reseed else None)
        for block in self.blocks:
            if only is not None and block.columns.start not in only:
                continue
            with blame_block(block.columns):
                result = self._peeked.pop() if self._peeked else self._reset(block, seeds if reseed else None)
                Observations(block, origin, self.observe, self.crops).write_all(0, *result)
            for column in block.columns:
                start_inputs(column)
            block.begin_episodes(np.array([seeds.stagger(b, stagger) for b in block.columns]) if stagger else None)

    def save(self, latest: Storage, copies: bool, generators: dict[range, list[Any]]) -> dict[int, SavedEnv]:
        saved, inputs = {}, leaves(latest.following)
        for block in self.blocks:
            self._pulse.mark(Activity.CHORE)
            held = generators[block.columns] = []
            try:
                if block.source.mode is Mode.NEXT_STEP:
                    raise NotCopyable(_NO_BACKLOG)
                data, problem = freeze(block.source.env, held) if copies else None, ""
            except NotCopyable as error:
                data, problem = None, str(error)
            for i, column in enumerate(block.columns):
                own = [np.array(leaf[column]) for leaf in inputs]
                length, total = -int(block.starts[i]), float(block.totals[i])
                stagger = 0 if block.staggers is None else int(block.staggers[i])
                saved[column] = SavedEnv(
                    data and (_WITH_THE_FIRST if i else data), problem, own, length, total, stagger
                )
        return saved

    def load(self, origin: Storage, saved: Mapping[int, SavedEnv]) -> dict[int, str]:
        problems: dict[int, str] = {}
        inputs = leaves(origin.following)
        for block in self.blocks:
            self._pulse.mark(Activity.CHORE)
            columns = [saved[column] for column in block.columns]
            try:
                replaced, block.source = block.source, self._thawed(block.source, columns)
            except NotCopyable as error:
                problems |= dict.fromkeys(block.columns, str(error))
                continue
            with blame_block(block.columns):
                replaced.close()
            for i, (column, own) in enumerate(zip(block.columns, columns, strict=True)):
                for leaf, value in zip(inputs, own.inputs, strict=True):
                    leaf[column] = value
                block.starts[i], block.totals[i] = -own.length, own.total_reward
            staggers = np.array([own.stagger for own in columns])
            block.staggers = staggers if staggers.any() else None
        self._list_sources()
        return problems

    @staticmethod
    def _thawed(like: VectorSource, columns: list[SavedEnv]) -> VectorSource:
        first, *others = columns
        if first.data is None:
            raise NotCopyable(first.problem)
        if like.mode is Mode.NEXT_STEP:
            raise NotCopyable(_NO_BACKLOG)
        unlike = NotCopyable("the saved environments are not vector environments of this size and autoreset mode")
        if first.data == _WITH_THE_FIRST or any(other.data != _WITH_THE_FIRST for other in others):
            raise unlike
        source = VectorSource(thaw(first.data, like.env))
        if source.traits != like.traits:
            source.close()
            raise unlike
        return source

    def stepper(self, storage: Storage) -> Phase:
        settings = self.observe, self.clip_actions, self._max_steps, self.crops, self._pulse
        steps = [compile_step(block, storage, *settings) for block in self.blocks]

        def step_all(t: int) -> None:
            for step in steps:
                step(t)

        return steps[0] if len(steps) == 1 else step_all

    def finish(self, T: int) -> list[End]:
        return [end for block in self.blocks for end in block.finish(T)]

    def each(self, function: Callable[[Any, Any], Any]) -> dict[int, Any]:
        """`function(source, columns)` gives a result for each column."""
        results: dict[int, Any] = {}
        for block in self.blocks:
            with blame_block(block.columns):
                own = function(block.source, block.columns)
                if len(own) != len(block.columns):
                    raise ConfigError(f"A vector environment of {len(block.columns)} gave {len(own)} results.")
            results |= dict(zip(block.columns, own, strict=True))
        return results

    def close(self) -> None:
        self.envs, self.blocks = [block.source for block in self.blocks], []
        super().close()
