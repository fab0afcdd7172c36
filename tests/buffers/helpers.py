"""Filled buffers over random schemas, and comparisons of their bytes."""

import numpy as np

import rlbuffers as rb
from rlbuffers.core.tree import leaves, named_leaves
from tests.random_schemas import random_schema, random_value

SHAPE = (3, 2)


def random_rows(schema, rng):
    return [[random_value(schema, rng) for _ in range(SHAPE[1])] for _ in range(SHAPE[0])]


def written(schema, rows, **options):
    buffer = rb.allocate(schema, SHAPE, **options)
    for t, b in np.ndindex(SHAPE):
        buffer[t, b] = rows[t][b]
    return buffer


def random_case(seed, **options):
    """A schema, a [3, 2] buffer of it, the values that it holds, and a generator for more."""
    rng = np.random.default_rng(seed)
    schema = {"field": random_schema(rng)}
    rows = random_rows(schema, rng)
    return schema, written(schema, rows, **options), rows, rng


def contents(buffer):
    return {path: (a.shape, a.dtype, a.tobytes()) for path, a in named_leaves(rb.to_numpy(buffer))}


def spoil_padding(node):
    """Put junk wherever a buffer holds no real value."""

    def spoil(part, unused):
        for array in leaves(part):
            array[unused] = np.nan if array.dtype.kind in "fc" else 113

    if not isinstance(node, tuple):
        return
    for member in node:
        spoil_padding(member)
    if isinstance(node, rb.Padded):
        lead = len(node.leading_shape)
        places = [lead + axis for axis in node.axes], range(lead, lead + len(node.axes))
        spoil([np.moveaxis(array, *places) for array in leaves(node.values)], ~node.mask)
    elif type(node).__name__ == "Maybe":
        spoil(node.values, ~node.present)
    elif type(node).__name__ == "OneOf":
        for index, option in enumerate(node.values):
            spoil(option, node.which != index)
