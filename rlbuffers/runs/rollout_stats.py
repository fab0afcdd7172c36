"""The steps, episodes, times and sizes that a log has counted since its last row."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.sizes import varying_fields
from rlbuffers.buffers.tensor_rollout import TensorRollout
from rlbuffers.buffers.turns import has_turns
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.runs.names import CROPS, FILL, TIME


@dataclass
class _FillStats:
    """How much of a field with a maximum is data, and how near its longest value came to the maximum."""

    real_entries: float = 0
    all_entries: float = 0
    longest: int = 0  # along the axis that came nearest to its maximum
    limit: int = 0  # that axis's maximum

    def add(self, padded: Padded) -> None:
        lengths, widths = padded.length.reshape(-1, len(padded.axes)), padded.widths
        self.real_entries += float(lengths.prod(1, dtype=float).sum())
        self.all_entries += len(lengths) * math.prod(widths)
        self.update_longest(padded)

    def update_longest(self, padded: Padded) -> None:
        lengths = padded.length.reshape(-1, len(padded.axes))
        for longest, limit in zip(lengths.max(0, initial=0).tolist(), padded.widths, strict=True):
            if not self.limit or longest * self.limit > self.longest * limit:
                self.longest, self.limit = longest, limit

    def columns(self) -> dict[str, float]:
        share = self.real_entries / self.all_entries if self.all_entries else math.nan
        return {"Share": round(share, 6), "Longest": self.longest, "Limit": self.limit}


@dataclass
class _SizeStats:
    """The lengths of a field with no maximum."""

    entries: int = 0
    rows: int = 0
    longest: int = 0

    def add(self, lengths: np.ndarray) -> None:
        self.entries += int(lengths.sum(dtype=np.int64))
        self.rows += lengths.size
        self.update_longest(lengths)

    def update_longest(self, lengths: np.ndarray) -> None:
        self.longest = max(self.longest, int(lengths.max(initial=0)))

    def columns(self) -> dict[str, float]:
        return {"Mean": round(self.entries / self.rows, 6) if self.rows else math.nan, "Longest": self.longest}


class RolloutStats:
    """Sums over rollouts. `seconds` is by part of the work, and `RunLog.timed` adds its own parts there."""

    def __init__(self) -> None:
        self.steps = self.restarts = 0
        self.returns: list[float] = []
        self._player_returns: defaultdict[int, list[float]] = defaultdict(list)
        self.lengths: list[int] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._fills: defaultdict[str, _FillStats] = defaultdict(_FillStats)
        self._sizes: defaultdict[str, _SizeStats] = defaultdict(_SizeStats)
        self._crops: Counter[str] = Counter()

    def add(self, rollout: Rollout) -> None:
        if isinstance(rollout, TensorRollout) and any(varying_fields(rollout.samples)):
            rollout = rollout.numpy()  # lengths are measured on the host
        samples = rollout.samples
        self.steps += int(rollout.mask.sum())
        self.restarts += len(rollout.restarts)
        for episode in rollout.episodes:
            self.returns.append(episode.total_reward)
            self.lengths.append(episode.length)
        if has_turns(samples):  # its env_info is the library's own, and its return the sum over the players
            samples = samples._replace(env_info=None)
            for _, player, _, total in rollout.agents.episodes:
                self._player_returns[player].append(total)
        for part, seconds in rollout.times._asdict().items():
            self.seconds[part] += seconds
        for path, node, real in varying_fields(samples[rollout.mask] if rollout._whole_episodes else samples):
            if isinstance(node, Jagged):
                self._sizes[path].add(node.length[real])
            else:
                self._fills[path].add(node)
        if any(varying_fields(samples.observation)):  # final and bootstrap observations must fit any maxima too
            for observations in (rollout.final_observations().observation, rollout.bootstrap_observation):
                for path, node, _ in varying_fields(observations, "observation"):
                    if isinstance(node, Jagged):
                        self._sizes[path].update_longest(node.length)
                    else:
                        self._fills[path].update_longest(node)
        self._crops.update(rollout.crops)

    def return_lists(self) -> dict[str, list[float]]:
        """`Return`. Where that is a sum over objectives or over a game's players, each has a list of its own."""
        if not self.returns or not np.ndim(self.returns[0]):
            return {"Return": self.returns} | {f"Return{i}": own for i, own in sorted(self._player_returns.items())}
        totals = np.array(self.returns)
        return {"Return": totals.sum(1).tolist()} | {f"Return{i}": own.tolist() for i, own in enumerate(totals.T)}

    def time_columns(self, elapsed: float) -> dict[str, float]:
        """The `Time/` columns, with the rest of the `elapsed` seconds as `Time/other`."""
        parts = dict(self.seconds)
        if parts:
            parts["other"] = parts.get("other", 0.0) + max(elapsed - sum(parts.values()), 0.0)
        return {TIME + part: round(float(seconds), 6) for part, seconds in parts.items()}

    def fill_columns(self) -> dict[str, float]:
        """The `Crops/` and `Fill/` columns."""
        columns: dict[str, float] = {CROPS + path: count for path, count in self._crops.items()}
        for path, stats in (self._fills | self._sizes).items():
            columns |= {f"{FILL}{path}/{name}": value for name, value in stats.columns().items()}
        return columns
