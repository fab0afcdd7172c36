"""Calling the policy when only some columns need an action: those that are playing, or whose workers are ready."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.storage import BOOTSTRAPPED, Storage
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.policy.actor import Actor, PolicyCall

PartialAct = Callable[[int | np.ndarray, np.ndarray], None]  # takes the step of all or of each, and the columns


class PartialActor:
    """Gathers up to `width` rows of a storage into a storage of one step, acts there, and scatters the answer back."""

    def __init__(self, storage: Storage, width: int, crops: Counter[str], state_optional: bool) -> None:
        self._storage, self._crops, self._state_optional = storage, crops, state_optional
        self._gathered = Storage(storage.schema, 1, width, shared=False, heap=storage.heap)
        self._actors: dict[int, Actor] = {}  # by their number of rows

    def compile(self, caller: Callable[[Actor], PolicyCall]) -> PartialAct:
        own, real, B, phases = self._gathered, self._storage, self._storage.B, dict[int, Phase]()
        by_row = _flat(own, BOOTSTRAPPED), _flat(real, BOOTSTRAPPED)
        by_column = leaves([own.carry, own.env_id]), leaves([real.carry, real.env_id])
        outputs = list(zip(*(_flat(each, ("action", "policy_info")) for each in (real, own)), strict=True))
        states = zip(_flat(real, ("state",)), _flat(own, ("state",)), strict=True)
        outputs += [(target[B:], source[own.B :]) for target, source in states]  # these belong to the next step

        def act(t: int | np.ndarray, columns: np.ndarray) -> None:
            count, rows = len(columns), t * B + columns
            if count not in phases:
                if count not in self._actors:
                    self._actors[count] = Actor(own, range(count), self._crops, self._state_optional)
                phases[count] = self._actors[count].phase(caller(self._actors[count]))
            self._actors[count].envs = columns
            native.gather(*by_row, rows)
            native.gather(*by_column, columns)
            phases[count](0)
            for target, source in outputs:
                target[rows] = source[:count]

        return act


def only_for_players(actor: Actor, act: Phase, act_on_some: PartialAct) -> Phase:
    """The policy's phase in whole episodes, which leaves the idle columns out. `act` is for all of the actor's."""
    first, count = actor.columns.start, len(actor.columns)
    playing = actor.storage.playing[first : first + count]

    def phase(t: int) -> None:
        if len(places := playing.nonzero()[0]) == count:
            act(t)
        elif len(places):
            act_on_some(t, places + first)

    return phase


def with_full_batches(actor: Actor, act: Phase, own_env_ids: bool) -> Phase:
    """The same for a policy that needs a batch of one size: an idle column repeats a playing one's inputs."""
    storage, own = actor.storage, slice(actor.columns.start, actor.columns.stop)
    playing, by_step = storage.playing[own], leaves([storage.rows[:, own][name] for name in BOOTSTRAPPED])
    by_column = leaves([storage.carry[own], None if own_env_ids else storage.env_id[own]])

    def phase(t: int) -> None:
        if len(idle := (~playing).nonzero()[0]) == len(playing):
            return
        if len(idle):
            model = playing.argmax()
            for array in (*(rows[t] for rows in by_step), *by_column):
                array[idle] = array[model]
        act(t)

    return phase


def _flat(storage: Storage, names: tuple[str, ...]) -> list[np.ndarray]:
    """The arrays of some of a storage's fields, with the row `t * B + b` for step `t` of column `b`."""
    return leaves([merge_axes(storage.rows[name]) for name in names])
