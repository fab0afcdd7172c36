"""From the arguments of `collect_episodes` to the start of each column's episode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import as_numpy, is_tensor
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import ResetOptions
from rlbuffers.envs.vector.vendors import VectorTraits
from rlbuffers.sampling.episodes.player import EpisodeStart
from rlbuffers.sampling.limits import MAX_SIDE


def checked_counts(n: Any, repeats: Any) -> tuple[int, int]:
    n, repeats = whole_number("n", n), whole_number("repeats", repeats)
    if n * repeats > MAX_SIDE:
        raise ConfigError(f"n * repeats is {n * repeats:,}, but a rollout has at most {MAX_SIDE:,} columns. Use fewer.")
    return n, repeats


def checked_seeds(seeds: Any, n: int) -> list[int] | None:
    """As Python ints, which are all that Gymnasium takes."""
    if seeds is None:
        return None
    if isinstance(seeds, np.ndarray) or is_tensor(seeds):
        seeds = as_numpy(seeds).tolist()
    if isinstance(seeds, str | bytes) or not isinstance(seeds, Sequence):
        raise ConfigError(f"seeds must be a list of {n} whole numbers, one for each episode, got {describe(seeds)}.")
    if len(seeds) != n:
        raise ConfigError(f"seeds has {len(seeds)} items for {n} episodes. Give one for each; its repeats share it.")
    return [whole_number(f"seeds[{i}]", seed, 0) for i, seed in enumerate(seeds)]


def check_vector_seeds(vectors: Sequence[VectorTraits], has_seeds: bool, repeats: int) -> None:
    if vectors and not vectors[0].seeds_each and (has_seeds or repeats > 1):
        raise ConfigError(
            f"This vector environment takes no seed for each column, so it cannot honour "
            f"{'seeds' if has_seeds else 'repeats'}. Leave that out, or give the sampler a function that makes single "
            'environments, or gymnasium.make_vec(..., vectorization_mode="sync").'
        )


def episode_starts(
    defaults: Seeds, seeds: list[int] | None, options: Sequence[ResetOptions], repeats: int
) -> list[EpisodeStart]:
    """One for each column of the result. `options` has an item for each episode."""
    seeds, keys = seeds or defaults.environments(len(options)), defaults.random_keys(len(options) * repeats)
    return [EpisodeStart(b, b, seeds[b // repeats], options[b // repeats], key) for b, key in enumerate(keys)]
