"""Reading a step's actions from a storage, as the environments' own copies in the form of their spaces."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.schema import Array, Field
from rlbuffers.schema.record import Record
from rlbuffers.schema.space_forms import array_form, space_form

ActionReader = Callable[[int], Any]  # takes the step's number


def for_single_envs(
    spaces: Sequence[Any], field: Field, actions: Any, columns: range, clip: bool, playing: list[int] | None
) -> ActionReader:
    """Each result has an action for each of `columns`, or for the places among them that are `playing` by then.

    `actions` is [T, B], and a space may be None.
    """
    first, shape = spaces[0], getattr(spaces[0], "shape", None)
    if type(field) is Array and all(space == first for space in spaces):
        scalar_box = shape == () and hasattr(first, "low")  # whose samples are arrays, not scalars
        if first is None or (shape == field.shape and not scalar_box):
            every = _for_arrays(first, field, actions[:, columns.start : columns.stop], clip, copy=bool(field.shape))
            return every if playing is None else lambda t: map(every(t).__getitem__, playing)
    read, B = field.reader(merge_axes(actions)), leaves(actions)[0].shape[1] if leaves(actions) else 0
    forms = [
        (b, (space_form if hasattr(space, "np_random") else array_form)(space, clip))
        for b, space in zip(columns, spaces, strict=True)
    ]
    if playing is not None:
        return lambda t: [form(read(t * B + b)) for b, form in map(forms.__getitem__, playing)]
    return lambda t: [form(read(t * B + b)) for b, form in forms]


def for_vector_env(space: Any, field: Field, actions: Any, clip: bool) -> ActionReader:
    """Each result is batched as Gymnasium batches `space`. `actions` has only the vector environment's columns."""
    parts = getattr(space, "spaces", None)
    if type(field) is Array:
        return _for_arrays(space, field, actions, clip, copy=True)
    if isinstance(field, Record) and parts is not None and not isinstance(space, sys.modules["gymnasium"].spaces.OneOf):
        spaces = parts if isinstance(parts, Mapping) else dict(zip(field.keys, parts, strict=False))
        members = zip(field.keys, field.fields, actions, strict=True)
        readers = [for_vector_env(spaces.get(key), member, child, clip) for key, member, child in members]
        return lambda t: field.join([read(t) for read in readers])
    if actions is None:
        return lambda _: None
    form, places = space_form(space, clip), range(leaves(actions)[0].shape[1])
    return lambda t: tuple(form(field.read(actions[t, i])) for i in places)


def _for_arrays(space: Any, field: Array, actions: Any, clip: bool, copy: bool) -> ActionReader:
    """Scalars that are taken from a row one by one need no `copy`."""
    steps = list(actions)
    if clip or getattr(space, "dtype", field.dtype) != field.dtype:
        form = array_form(space, clip)
        return lambda t: form(steps[t].copy())
    return (lambda t: steps[t].copy()) if copy else steps.__getitem__
