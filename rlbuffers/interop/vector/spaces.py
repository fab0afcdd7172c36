"""A vector environment's spaces, from those of its environments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium import Space, spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from rlbuffers.core.errors import ConfigError, warn
from rlbuffers.schema.spaces import _places

ObservationMode: TypeAlias = str | tuple[Space, Space]  # "same", "different", or the batch's space and a single one


def common_space(name: str, found: Sequence[Space], fix: str = "Give every environment the same one.") -> Space:
    for index, space in enumerate(found):
        if not _equal(found[0], space):
            raise ConfigError(f"The {name} of env {index} is {space}, but that of env 0 is {found[0]}. {fix}")
    return found[0]


def observation_spaces(found: Sequence[Space], mode: ObservationMode) -> tuple[Space, Space]:
    """The batch's space and a single environment's, under Gymnasium's `observation_mode`."""
    if isinstance(mode, str) and mode == "same":
        single = common_space(
            "observation_space", found, 'If only their bounds differ, set observation_mode="different".'
        )
        return batch_space(single, len(found)), single
    batched, single = (None, found[0]) if isinstance(mode, str) else mode
    for index, space in enumerate(found):
        if not is_space_dtype_shape_equiv(space, single):
            raise ConfigError(
                f"The observation_space of env {index} is {space}, which differs from {single} in shape or dtype. "
                "Only their bounds may differ."
            )
    return batch_differing_spaces(list(found)) if batched is None else batched, single


def check_observation_mode(mode: object) -> None:
    pair = isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(part, Space) for part in mode)
    if not pair and not (isinstance(mode, str) and mode in ("same", "different")):
        raise ConfigError(
            f'observation_mode must be "same", "different", or the batch\'s space and a single one, got {mode!r}.'
        )


def warn_of_unused_maxima(maxima: Mapping[str, Any], found: Sequence[Space]) -> None:
    """Warn of the keys of `maxima` that no part of these spaces takes."""
    taken = sorted({name for space in found for name, _ in _places(space, "")})
    used = [*taken, "overflow"] if taken else []
    if unused := [name for name, value in maxima.items() if value is not None and name not in used]:
        warn(
            f"maxima has {unused}, which has no effect: these spaces take {taken or 'no maximum'}. Leave it out. "
            "For arrays that vary in size, give schema={'observation': ...}; for several agents, use a sampler."
        )


def _equal(a: Any, b: Any) -> bool:
    """`a == b`, but a custom space that defines no equality gets the benefit of the doubt: the one object that all
    environments share has become a copy in each worker."""
    if a == b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, spaces.Dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, spaces.Tuple | spaces.OneOf):
        return len(a.spaces) == len(b.spaces) and all(map(_equal, a.spaces, b.spaces))
    if isinstance(a, spaces.Sequence):
        return a.stack == b.stack and _equal(a.feature_space, b.feature_space)
    return type(a).__eq__ is object.__eq__ and (a.shape, a.dtype) == (b.shape, b.dtype)
