"""One step of one vector environment, compiled for its columns of a storage."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.sampling.envs.group import Observe, rememberer, turnover
from rlbuffers.sampling.envs.results import REWARD, STORED_REWARD
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.policy.actor import batch_writer
from rlbuffers.sampling.vector.batches import Observations, action_reader, info_writer
from rlbuffers.sampling.vector.block import Block, blame_block
from rlbuffers.sampling.vector.source import Mode
from rlbuffers.sampling.workers.pulse import Activity, Pulse
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site

_FLAG, _FLOAT32, _SEQUENCES = Array((), "bool"), np.dtype(np.float32), (tuple, list)
_OUTCOMES = ("reward", "terminated", "truncated")


def compile_step(
    block: Block,
    storage: Storage,
    observe: Observe | None,
    clip_actions: bool,
    max_steps: int | None,
    crops: Counter[str],
    pulse: Pulse,
) -> Phase:
    """In next-step mode, a row that follows an end is no transition. It holds the final observation and state."""
    source, B, start, count = block.source, storage.B, block.columns.start, len(block.columns)
    columns, ends = slice(start, start + count), block.ends
    rows = storage.rows[:, columns]
    same_step, lagging = source.mode is Mode.SAME_STEP, source.mode is Mode.NEXT_STEP
    observations, write_infos = Observations(block, storage, observe, crops), info_writer(block, storage, crops)
    reads_infos = observe is not None or write_infos is not None
    info_keys = getattr(as_field(storage.schema["env_info"]), "keys", ()) if write_infos else ()
    env_step = pulse.marking(source.stepper(reads_infos, info_keys), Activity.STEP, start)
    reset_some = pulse.marking(source.partial_reset(observe is not None), Activity.RESET, start)
    read_actions = action_reader(source.action_space, as_field(storage.schema["action"]), rows.action, clip_actions)
    write_batch = observations.write_batch
    write_terminated = batch_writer(_FLAG, rows.terminated, count, Site("terminated"))
    write_truncated = batch_writer(_FLAG, rows.truncated, count, Site("truncated"))
    rewards, shape = np.zeros(count), (count,)
    write_rewards = native.array_writer(rewards[None], partial(_fit_rewards, count))
    stored, keys = storage.rows.reward.reshape(-1), storage.carry.key[columns]
    tally = native.step_tally(rewards, block.totals, stored, keys, int(KEY_STRIDE))
    remember, turn_over = rememberer(storage), _compile_turnover(block, storage)

    def step(t: int) -> None:
        try:
            result = env_step(read_actions(t))
            if not isinstance(result, _SEQUENCES) or len(result) != 5:
                fix = "Return (observations, rewards, terminations, truncations, infos)."
                raise SchemaError(f"returned {describe(result)}", fix, "step")
            batch, reward, terminated, truncated, infos = result
            after, base = t + 1, t * B + start
            try:
                if type(reward) is np.ndarray and reward.dtype is _FLOAT32 and reward.shape == shape:
                    rewards[...] = reward  # the usual form, which a writer would widen only through its callback
                else:
                    write_rewards(0, reward)
                write_terminated(t, terminated)
                write_truncated(t, truncated)
            except SchemaError as error:
                _explain_outcome(error, result[1 + _OUTCOMES.index(error.path)], count)
                raise
            if observe is None:
                write_batch(after, batch)
            else:
                observations.write_all(after, batch, infos)
            if tally(base) >= 0:
                STORED_REWARD.assign(np.empty(count, np.float32), count, rewards, Site("reward"))  # which raises
            remember(start, base, count)
            if write_infos is not None:
                write_infos(t, infos, over(t).nonzero()[0].tolist() if same_step else ())
            if max_steps and block.age + after == max_steps:  # only in an evaluation, which reads no final observation
                block.limited += [(t, b, 0, max_steps, block.totals[b - start].item(), True) for b in block.columns]
            cut: Sequence[int] = ()
            if block.staggers is not None:
                rows.truncated[t, cut := block.count_down(over(t))] = True
            ended = turn_over(t)
            if lagging:
                if ended is None or (ended and type(infos) is dict and "final_obs" in infos):
                    raise _not_next_step()
            elif ended:
                if cut or same_step:
                    complete_ends(len(ended), cut, infos)
                if chosen := cut if same_step else ended:
                    observations.write_some(after, chosen, *reset_some(chosen))
        except BaseException:
            with blame_block(block.columns):
                raise

    def over(t: int) -> np.ndarray:
        return rows.terminated[t] | rows.truncated[t]

    def complete_ends(latest: int, cut: Sequence[int], infos: Any) -> None:
        """Mark the `latest` ends that were cuts. In same-step mode, store the others' final observations."""
        for place in range(len(ends) - latest, len(ends)):
            t, b, slot, length, total, _ = ends[place]
            if b - start in cut:
                ends[place] = t, b, slot, length, total, False
            elif same_step:
                observations.write_final(slot, infos, b - start)

    return step


def _compile_turnover(block: Block, storage: Storage) -> Callable[[int], list[int] | None]:
    source, episodes = block.source, (block.totals, block.starts, block.ends)
    if source.mode is Mode.NEXT_STEP:  # the backlog takes the final rows from the rollout
        return turnover(storage, block.columns, episodes, (), block.resetting)
    # In same-step mode the next row is already the new episode's, unless a stagger made the end.
    kept = ("state",) if source.mode is Mode.SAME_STEP and not source.resets_partially else ("observation", "state")
    return turnover(storage, block.columns, episodes, kept)


def _not_next_step() -> ConfigError:
    return ConfigError(
        "This vector environment says that it resets in the step after an end, but it does not. "
        "Correct its metadata['autoreset_mode']."
    )


def _explain_outcome(error: SchemaError, value: Any, count: int) -> None:
    """Reword an error about rewards or flags, since the usual words are for fields that users declare."""
    is_reward = error.path == "reward"
    try:
        shape = tuple(np.shape(value))
    except ValueError:  # the rows differ in length
        shape = None
    if shape != (count,):
        came = f"the shape {shape}" if shape else describe(value)
        error.problem, error.row = f"got {came} from a vector environment of {count}", None
    if error.row is None:
        error.fix = f"Return an array of shape ({count},), with one {'number' if is_reward else 'bool'} for each."
        if shape and shape[0] == count and math.prod(shape) > count:
            how = "a weighted sum" if is_reward else "any(axis=1)"
            error.fix += f" Combine an environment's values in a wrapper, as by {how}; the parts can go in the info."


def _fit_rewards(count: int, rewards: Any) -> np.ndarray:
    if type(rewards) is np.ndarray and rewards.shape == (count,) and rewards.dtype.char in "fi":
        return rewards.astype(np.float64)
    REWARD.assign(fitted := np.empty(count), count, rewards, Site("reward"))
    return fitted
