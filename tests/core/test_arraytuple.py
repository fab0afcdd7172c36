"""`namedarraytuple` against rlpyt's contract, and what it adds."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rlbuffers as rb

Pair = rb.namedarraytuple("Pair", "x y")
Outer = rb.namedarraytuple("Outer", ["pair", "nothing", "z"])


def outer():
    return Outer(Pair(np.arange(3), np.zeros((3, 2))), None, z=np.zeros(3))


def test_indexing_reaches_every_field_and_keeps_none():
    part = outer()[1:]
    assert type(part) is Outer and part.pair.x.tolist() == [1, 2] and part.nothing is None
    assert outer()[2].pair.y.shape == (2,)


def test_assignment_goes_by_field_or_to_every_field():
    nest = outer()
    nest[0] = 5
    nest[1] = Outer(Pair(6, [7, 8]), None, 9)
    nest[2] = {"z": 1, "pair": {"y": 2, "x": 3}}
    assert nest.pair.x.tolist() == [5, 6, 3] and nest.z.tolist() == [5, 9, 1]
    assert nest.pair.y.tolist() == [[5, 5], [7, 8], [2, 2]]


def test_a_missing_key_stops_the_whole_assignment():
    nest = Pair(np.zeros(1), Pair(np.zeros(1), np.zeros(1)))
    with pytest.raises(rb.SchemaError, match=r"got the keys \['x'\]"):
        nest[0] = {"x": 1, "y": {"x": 1}}
    assert nest.x[0] == 0


def test_the_tuple_methods_go_over_fields():
    pair = Pair._make([1, 2])
    assert len(pair) == 2 and list(pair) == [1, 2] and pair.get(1) == 2 and pair._fields == ("x", "y")
    assert "x" in pair and 1 not in pair and list(reversed(pair)) == [2, 1]
    assert dict(pair.items()) == pair._asdict() == {"x": 1, "y": 2}
    assert pair._replace(y=3) == Pair(1, 3) and repr(pair) == "Pair(x=1, y=2)"


def test_any_string_names_a_field():
    names = ["two words", "class", "items", "_fields", "a.b:c", ""]
    nest = rb.namedarraytuple("Odd", names)(*np.arange(12).reshape(6, 2))
    for other in (nest, pickle.loads(pickle.dumps(nest)), copy.deepcopy(nest)):
        assert [other[1][name] for name in names] == [1, 3, 5, 7, 9, 11]


def test_a_type_made_in_a_function_unpickles_in_a_new_process():
    data = pickle.dumps(rb.namedarraytuple("Local", "a b")(1, 2))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    assert subprocess.check_output([sys.executable, "-c", code], input=data).strip() == b"Local(a=1, b=2)"


def test_fields_change_in_place_but_are_not_replaced():
    nest = outer()
    nest.z += 1
    assert nest.z.tolist() == [1, 1, 1]
    with pytest.raises(AttributeError, match="Write into the array"):
        nest.z = np.zeros(3)


def test_a_replaced_field_is_not_read_by_the_old_schema():
    text = rb.allocate(rb.Text(2), 1)
    text[0] = "a"
    assert rb.unpad(text._replace(values=text.values + 1)) == ["b"]
    assert rb.unpad(text._replace(values=text.values / 2))[0].tolist() == [48.5]


def test_bad_definitions_and_calls():
    with pytest.raises(rb.SchemaError, match="different string"):
        rb.namedarraytuple("Twice", "a a")
    with pytest.raises(TypeError, match="takes the fields"):
        Pair(1)
    with pytest.raises(KeyError, match="no field 'z'"):
        Pair(1, 2)["z"]
