import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.buffers.helpers import contents, random_rows, written
from tests.random_schemas import DTYPES, random_schema


@pytest.mark.parametrize("convert", [rb.to_numpy, rb.to_torch])
@pytest.mark.parametrize("seed", range(30))
def test_unpack_inverts_pack(seed, convert):
    rng = np.random.default_rng(seed)
    axes = [(0,), (1,), (0, 2), (0, 1, 2)][seed % 4]
    for field in (rb.Sequence(random_schema(rng, 2), 3), rb.Ragged((2, 3, 2), DTYPES[seed % 10], axes, pad=1)):
        padded = convert(written(field, random_rows(field, rng)))
        assert contents(rb.unpack(rb.pack(padded).values, like=padded)) == contents(padded)


def test_rows_end_to_end():
    field = rb.Ragged((4, 2))
    rows = random_rows(field, np.random.default_rng(0))
    flat = [value for row in rows for value in row]
    packed = rb.pack(written(field, rows))
    np.testing.assert_array_equal(packed.values, np.concatenate(flat))
    assert packed.offsets.tolist() == [0, *np.cumsum([len(value) for value in flat])]


def test_in_a_nest_each_padded_is_packed():
    buffer = rb.allocate({"x": rb.Ragged(2), "n": rb.Array(())}, 2)
    buffer[1] = {"x": [5], "n": 1}
    plain = rb.unpad(rb.pack({"inner": buffer}))["inner"]
    assert plain["x"]["values"].tolist() == [5] and plain["n"].tolist() == [0, 1]


def test_gradients_reach_only_real_entries():
    values = torch.ones(2, 3, 4, requires_grad=True)
    nodes = rb.Padded(values, [2, 0])
    action = rb.unpack(3 * rb.pack(nodes).values.sum(-1), like=nodes)
    assert action.values.tolist() == [[12, 12, 0], [0, 0, 0]]
    action.values.sum().backward()
    assert values.grad[..., 0].tolist() == [[3, 3, 0], [0, 0, 0]]


def test_bad_arguments():
    like = rb.Padded(np.zeros((1, 3)), [2])
    assert rb.unpack([4, 5], like).values.tolist() == [[4, 5, 0]]
    for values, message in ((np.zeros(1), "has 2 real entries"), (None, "got None"), (3, "got the int")):
        with pytest.raises(rb.SchemaError, match=message):
            rb.unpack(values, like)
    with pytest.raises(rb.SchemaError, match=r"^like"):
        rb.unpack(np.zeros(2), np.zeros(2))
    with pytest.raises(rb.SchemaError, match="no padding"):
        rb.pack(np.zeros(2))
