import copy
import multiprocessing
import pickle
import subprocess
import sys
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.interop import rlpyt
from tests.interop.rlpyt_kit import Action, Agent, Diary, Game, Lives, flat

Nested = namedtuple("Nested", "image lives nothing")
EXAMPLE = Nested(torch.ones(2, 3, dtype=torch.uint8), Lives(3, [0.5, 1.5]), None)


class Foreign(namedtuple("Foreign", "x y")):
    """A namedarraytuple of another library."""

    def __getitem__(self, index):
        return Foreign(*(part[index] for part in self))

    def __setitem__(self, index, value):
        for part, own in zip(self, value, strict=True):
            part[index] = own


def test_a_buffer_takes_its_examples_form():
    buffer = rlpyt.buffer_from_example(EXAMPLE, (4, 5))
    assert {path: (a.shape, a.dtype.name, a.any()) for path, a in flat(buffer).items()} == {
        ".image": ((4, 5, 2, 3), "uint8", False),
        ".lives.left": ((4, 5), "int64", False),
        ".lives.lost": ((4, 5, 2), "float64", False),
    }
    buffer[1, 2], buffer[3] = EXAMPLE, 7
    assert buffer[1, 2].lives.lost.tolist() == [0.5, 1.5] and buffer.image.sum() == 6 + 5 * 6 * 7
    assert buffer[0].nothing is None and "lives" in buffer and type(buffer).__name__ == "Nested"
    assert rlpyt.buffer_from_example(np.float32(1), 3).shape == (3,)
    assert rlpyt.buffer_from_example(None, 3) is None
    assert rlpyt.get_leading_dims(buffer, 2) == (4, 5) and rlpyt.get_leading_dims(buffer.image) == (4,)
    with pytest.raises(ValueError, match="leading dimensions differ"):
        rlpyt.get_leading_dims(buffer, 3)
    with pytest.raises(TypeError, match=r"lives\.left: .* no array can hold"):
        rlpyt.buffer_from_example(EXAMPLE._replace(lives=Lives(object(), 1)), 1)
    with pytest.raises(rb.MemoryLimitError):
        rlpyt.buffer_from_example(EXAMPLE, (10**7, 10**7))


class SchemaTuple(tuple):
    """Like the tuples that rlpyt's schemas make: one class for all, whose instances have the name and the fields."""

    def __new__(cls, typename, fields, values):
        self = super().__new__(cls, values)
        self._typename, self._fields = typename, fields
        return self

    def _make(self, values):
        return SchemaTuple(self._typename, self._fields, values)

    __setitem__ = Foreign.__setitem__


def test_use_natschema_gives_tuples_that_pickle_wherever_the_examples_types_were_made():
    class Local(Foreign):
        pass

    buffer = rlpyt.buffer_from_example(Local(Local(1.0, 2), EXAMPLE), 3, False, True)
    buffer[1] = 7
    other = pickle.loads(pickle.dumps(buffer))
    np.testing.assert_equal(flat(other), flat(buffer))
    assert (other._typename, other[1].y.lives._typename, other[1].x.y) == ("Local", "Lives", 7)
    assert rlpyt.buffer_from_example(0.5, 3, use_NatSchema=True).shape == (3,)


def test_a_schemas_tuple_keeps_its_type_unless_use_natschema_is_false():
    example = SchemaTuple("Pair", ("x", "y"), (1.0, Foreign(2, 3)))
    assert type(rlpyt.buffer_from_example(example, 3, use_NatSchema=None)) is SchemaTuple
    buffer = rlpyt.buffer_from_example(example, 3, use_NatSchema=False)
    assert type(buffer) is rlpyt.namedarraytuple("Pair", "x y") and type(buffer.y) is Foreign


Pair_nat, Pair_nt = rlpyt.namedarraytuple("Pair", "x y", True, True)


def test_the_tuple_helpers_take_what_rlpyts_take():
    assert rlpyt.namedarraytuple_like(SimpleNamespace(_typename="Pair", _fields=("x", "y")), True) is Pair_nat
    assert rlpyt.is_namedtuple(obj=Pair_nt(1, 2)) and rlpyt.is_namedarraytuple(obj=Pair_nat(1, 2))
    assert type(pickle.loads(pickle.dumps(Pair_nt(1, 2)))) is Pair_nt


def test_a_flag_that_is_no_bool_is_told():
    env, agent = Game(), Agent()
    agent.initialize(env.spaces)
    for function, names in [
        (partial(rlpyt.buffer_from_example, EXAMPLE, 2), "share_memory use_NatSchema"),
        (partial(rlpyt.namedarraytuple, "Pair", "x"), "return_namedtuple_cls classname_suffix"),
        (partial(rlpyt.build_samples_buffer, agent, env, (2.0, 1.0)), "bootstrap_value agent_shared env_shared"),
    ]:
        for name in names.split():
            with pytest.warns(RuntimeWarning, match=f"{name} must be True or False") as caught:
                function(**{name: "no"})
            assert len(caught) == 1


def test_the_helpers_keep_types_and_memory():
    buffer = rlpyt.buffer_from_example(Lives(Foreign(1.0, 2), EXAMPLE), 3)
    tensors = rlpyt.torchify_buffer((buffer, Lives(np.zeros(1), None)))
    assert type(tensors) is tuple and type(tensors[1]) is Lives and type(tensors[0].left) is Foreign
    rlpyt.numpify_buffer(rlpyt.buffer_to(tensors, "cpu"))[0].left[1] = (4, 5)
    assert (buffer.left.x.tolist(), tensors[0].left.y.tolist()) == ([0, 4, 0], [0, 5, 0])
    assert rlpyt.buffer_to(tensors, device="meta")[0].lost.image.is_meta
    assert rlpyt.buffer_method(buffer, "sum", axis=0).left == (4, 5)
    assert rlpyt.buffer_func(buffer, np.add, 1).left.y.tolist() == [1, 6, 1]
    with pytest.raises(TypeError, match="torchify_buffer"):
        rlpyt.buffer_to(buffer)


def test_tuple_types():
    kind, plain = rlpyt.namedarraytuple("Pair", "x y", return_namedtuple_cls=True, classname_suffix=True)
    assert (kind.__name__, plain.__name__, plain._fields) == ("Pair_nat", "Pair_nt", ("x", "y"))
    assert rlpyt.is_namedarraytuple(kind(1, 2)) and rlpyt.is_namedtuple(plain(1, 2))
    assert not rlpyt.is_namedtuple(kind(1, 2)) and not rlpyt.is_namedarraytuple((1, 2))
    assert rlpyt.namedarraytuple_like(Lives) is rlpyt.namedarraytuple_like(Lives(1, 2)) is not Lives
    assert rlpyt.namedarraytuple_like(Action(1, 2)) is Action and rlpyt.namedarraytuple_like(Foreign) is Foreign
    with pytest.raises(TypeError, match="needs a namedtuple"):
        rlpyt.namedarraytuple_like((1, 2))
    assert rlpyt.BatchSpec(T=3, B=4).size == 12 and rlpyt.BatchSpec(3, 4) == (3, 4)


def test_traj_info_is_a_dict_of_its_attributes_after_any_copy():
    info = type("Halved", (rlpyt.TrajInfo,), {"_discount": 0.5})()
    for reward in (4, 0, 4):
        info.step(None, None, reward, False, None, None)
    public = {key: value for key, value in info.terminate(None).items() if key[0] != "_"}
    assert public == {"Length": 3, "Return": 8, "NonzeroRewards": 2, "DiscountedReturn": 5}
    original = Diary()
    for other in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), copy.copy(original), original.copy()):
        other.Length += 2
        assert (type(other), other["Length"], original.Length) == (Diary, 2, 0)


def write_ones(samples):
    samples[0] = 1


@pytest.mark.parametrize("shared", [True, False])
def test_build_samples_buffer(shared):
    env, agent = Game(), Agent()
    agent.initialize(env.spaces)
    tensors, arrays, examples = rlpyt.build_samples_buffer(agent, env, rlpyt.BatchSpec(4, 3), True, shared, shared)
    assert agent.state is None and type(tensors) is rlpyt.Samples
    assert arrays.agent.bootstrap_value.shape == (1, 3) and arrays.agent.agent_info.prev_rnn_state.shape == (4, 3, 1, 2)
    assert (arrays.env.reward.dtype, arrays.env.done.dtype) == (np.float32, bool)
    arrays.agent.action[1], arrays.env.reward[2] = 5, 6
    assert tensors.agent.prev_action.force[2].tolist() == [[5, 5]] * 3 and tensors.env.prev_reward[3, 0] == 6

    child = multiprocessing.get_context("fork").Process(target=write_ones, args=(arrays,))
    child.start()
    child.join()
    assert child.exitcode == 0 and all(array[0].all() == shared for array in flat(tensors).values())

    again, _, same = rlpyt.build_samples_buffer(None, None, (2, 1), examples=examples)
    assert same is examples and "bootstrap_value" not in again.agent and again.env.observation.clock.shape == (2, 1)


def test_importing_the_adapter_does_not_load_torch():
    code = "import sys, rlbuffers.interop.rlpyt; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
