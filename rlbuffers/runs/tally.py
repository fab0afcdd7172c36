"""What the rollouts and the timers since a log's last row add up to."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.trim import padded_nodes
from rlbuffers.core.padded import Padded
from rlbuffers.runs.names import CROPS, FILL, TIME


@dataclass
class _Fill:
    real: float = 0
    room: float = 0
    longest: int = 0  # and its limit, along the axis that came nearest to its own
    limit: int = 0

    def add(self, padded: Padded) -> None:
        lengths, widths = padded.length.reshape(-1, len(padded.axes)), padded.widths
        self.real += float(lengths.prod(1, dtype=float).sum())
        self.room += len(lengths) * math.prod(widths)
        self.note_longest(padded)

    def note_longest(self, padded: Padded) -> None:
        lengths = padded.length.reshape(-1, len(padded.axes))
        for longest, limit in zip(lengths.max(0, initial=0).tolist(), padded.widths, strict=True):
            if not self.limit or longest * self.limit > self.longest * limit:
                self.longest, self.limit = longest, limit


class Tally:
    def __init__(self) -> None:
        self.steps = self.restarts = 0
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._fills: defaultdict[str, _Fill] = defaultdict(_Fill)
        self._crops: Counter[str] = Counter()

    def add(self, rollout: Rollout) -> None:
        samples = rollout.samples
        self.steps += samples.reward.size
        self.restarts += len(rollout.restarts)
        for episode in rollout.episodes:
            self.returns.append(episode.total_reward)
            self.lengths.append(episode.length)
        for part, seconds in rollout.times._asdict().items():
            self.seconds[part] += seconds
        for path, padded, _ in padded_nodes(samples):
            self._fills[path].add(padded)
        if any(padded_nodes(samples.observation)):  # those that are in no row must fit the maxima too
            for observations in (rollout.final_observations().observation, rollout.bootstrap_observation):
                for path, padded, _ in padded_nodes(observations, "observation"):
                    self._fills[path].note_longest(padded)
        self._crops.update(rollout.crops)

    def times(self, elapsed: float) -> dict[str, float]:
        """Columns of seconds, with the rest of `elapsed` as `other`."""
        parts = dict(self.seconds)
        if parts:
            parts["other"] = parts.get("other", 0.0) + max(elapsed - sum(parts.values()), 0.0)
        return {TIME + part: round(float(seconds), 6) for part, seconds in parts.items()}

    def fills(self) -> dict[str, float]:
        columns: dict[str, float] = {CROPS + path: count for path, count in self._crops.items()}
        for path, fill in self._fills.items():
            columns[f"{FILL}{path}/Share"] = round(fill.real / fill.room, 6) if fill.room else math.nan
            columns[f"{FILL}{path}/Longest"], columns[f"{FILL}{path}/Limit"] = fill.longest, fill.limit
        return columns
