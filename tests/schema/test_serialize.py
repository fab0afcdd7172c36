import json

import numpy as np
import pytest

import rlbuffers as rb


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {},
        {"type": rb.Text(1), "items": (), 3: None},
        rb.Ragged(2, pad=np.nan),
        rb.Ragged(2, pad=-np.inf),
        rb.Ragged(2, "complex64", pad=1j),
        rb.Ragged(2, "uint64", pad=2**64 - 1),
    ],
)
def test_awkward_schemas_are_strict_json(schema):
    text = rb.schema_to_json(schema)
    json.loads(text, parse_constant=pytest.fail)
    assert rb.schema_from_json(text) == rb.schema_from_json(text.encode("utf-8-sig")) == schema


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not readable JSON"),
        ({}, "not readable JSON"),
        ('{"a": 3}', "a: got the int 3"),
        ('{"a": {"type": "Tensor"}}', "a: got the type 'Tensor'"),
        ('{"a": {"type": "Ragged"}}', "a: is no valid Ragged.*max_shape"),
        ('{"a": {"type": "Array", "size": 1}}', "a: is no valid Array.*size"),
        ('{"a": {"type": "Array", "shape": [-1]}}', r"a\.shape: got the int -1"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.schema_from_json(text)
