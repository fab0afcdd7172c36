"""A vector environment's spaces, from those of its environments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from rlbuffers.core.errors import ConfigError, warn
from rlbuffers.schema.spaces import _places


def common_space(name: str, found: Sequence[Any], fix: str = "Give every environment the same one.") -> Any:
    for index, space in enumerate(found):
        if not _same(found[0], space):
            raise ConfigError(f"The {name} of env {index} is {space}, but that of env 0 is {found[0]}. {fix}")
    return found[0]


def observation_spaces(found: Sequence[Any], mode: Any) -> tuple[Any, Any]:
    """The batch's space and a single environment's, under Gymnasium's `observation_mode`."""
    if isinstance(mode, str) and mode == "same":
        single = common_space(
            "observation_space", found, 'If only their bounds differ, set observation_mode="different".'
        )
        return batch_space(single, len(found)), single
    single = found[0] if isinstance(mode, str) else mode[1]
    for index, space in enumerate(found):
        if not is_space_dtype_shape_equiv(space, single):
            raise ConfigError(
                f"The observation_space of env {index} is {space}, which differs from {single} in shape or dtype. "
                "Only their bounds may differ."
            )
    return batch_differing_spaces(list(found)) if isinstance(mode, str) else mode[0], single


def check_observation_mode(mode: Any) -> None:
    pair = isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(part, spaces.Space) for part in mode)
    if not pair and not (isinstance(mode, str) and mode in ("same", "different")):
        raise ConfigError(
            f'observation_mode must be "same", "different", or the batch\'s space and a single one, got {mode!r}.'
        )


def warn_of_unused(maxima: Mapping[str, Any], found: Sequence[Any]) -> None:
    """Tell of the keys of `maxima` that no part of these spaces takes."""
    taken = sorted({name for space in found for name, _ in _places(space, "")})
    used = [*taken, "overflow"] if taken else []
    if unused := [name for name, value in maxima.items() if value is not None and name not in used]:
        warn(
            f"maxima has {unused}, which has no effect: these spaces take {taken or 'no maximum'}. Leave it out. "
            "For arrays that vary in size, give schema={'observation': ...}; for several agents, use a sampler."
        )


def _same(a: Any, b: Any) -> bool:
    """`a == b`, but a custom space that defines no equality gets the benefit of the doubt: the one object that all
    environments share has become a copy in each worker."""
    if a == b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, spaces.Dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, spaces.Tuple | spaces.OneOf):
        return len(a.spaces) == len(b.spaces) and all(map(_same, a.spaces, b.spaces))
    if isinstance(a, spaces.Sequence):
        return a.stack == b.stack and _same(a.feature_space, b.feature_space)
    return type(a).__eq__ is object.__eq__ and (a.shape, a.dtype) == (b.shape, b.dtype)
