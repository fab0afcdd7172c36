import numpy as np
import torch

import rlbuffers as rb


def jagged_of(rows):
    return rb.Jagged(torch.cat(rows), [len(row) for row in rows])


def padded_of(rows, junk=None, spare=2):
    """Wider than the longest row, with something harmful in the padding."""
    width = max(map(len, rows)) + spare
    junk = (np.nan if rows[0].is_floating_point() else -7) if junk is None else junk
    values = [torch.cat([row, row.new_full((width - len(row), *row.shape[1:]), junk)]) for row in rows]
    return rb.Padded(torch.stack(values), [len(row) for row in rows])


FORMS = [jagged_of, padded_of]


def rows_of(varying):
    """The rows as a list of tensors, with their gradients."""
    if isinstance(varying, rb.Jagged):
        return list(varying.values.split(varying.length.tolist()))
    return [row[:length] for row, length in zip(varying.values, varying.length, strict=True)]


def random_rows(lengths, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return [torch.tensor(rng.normal(size=(length, *shape)), requires_grad=True) for length in lengths]


def assert_same_with_gradients(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    weights = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(result, inputs, weights, retain_graph=True, materialize_grads=True)
        for result in (got, expected)
    ]
    torch.testing.assert_close(*gradients)
