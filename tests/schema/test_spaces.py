"""Every Gymnasium space, nested, against its own samples."""

import copy
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import rlbuffers as rb
from rlbuffers.schema.space_forms import space_form

BOX, DISCRETE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=-1)
SPACES = [
    BOX,
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(0, 1, (), np.float64),
    DISCRETE,
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
    spaces.MultiBinary([2, 3]),
    spaces.Text(4, min_length=0, charset="aé✓"),
    spaces.Dict(b=BOX, a=DISCRETE),
    spaces.Tuple([BOX, DISCRETE]),
    spaces.OneOf([BOX, DISCRETE]),
    spaces.Sequence(DISCRETE),
    spaces.Sequence(BOX, stack=True),
    spaces.Graph(BOX, DISCRETE),
    spaces.Graph(DISCRETE, None),
]
NESTS = {
    "alone": lambda space: space,
    "dict": lambda space: spaces.Dict({"two words": space, "values": BOX}),
    "tuple": lambda space: spaces.Tuple([space, DISCRETE]),
    "one of": lambda space: spaces.OneOf([DISCRETE, space]),
    "sequence": spaces.Sequence,
    "stack": lambda space: spaces.Sequence(space, stack=True),
    "stack of dicts": lambda space: spaces.Sequence(spaces.Dict(x=space, y=BOX), stack=True),
    "graph": lambda space: spaces.Graph(spaces.Dict(x=space), space),
}


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize("inner", SPACES, ids=str)
def test_samples_come_back_in_the_form_of_their_space(inner, nest):
    space = copy.deepcopy(NESTS[nest](inner))
    space.seed(0)
    schema = {"x": rb.schema_from_space(space, max_length=40, max_nodes=10, max_edges=90)}
    buffer, form = rb.allocate(schema, 1), space_form(space)
    for _ in range(3):
        sample = space.sample()
        buffer[0] = {"x": sample}
        back = form(rb.unpad(buffer[0])["x"])
        assert data_equivalence(back, sample, exact=True)
        assert back in space or sample not in space


def test_maxima_and_fields_by_path():
    space = spaces.Dict(a=spaces.Sequence(BOX), b=spaces.Sequence(BOX), c=BOX)
    schema = rb.schema_from_space(space, max_length={"a": 2, "b": 3}, fields={"c": rb.Ragged(2)})
    assert schema == {"a": rb.Sequence(rb.Array(2), 2), "b": rb.Sequence(rb.Array(2), 3), "c": rb.Ragged(2)}


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Dict(a=spaces.Space()), {}, "^a: no field is known"),
        (BOX, {"fields": {"typo": None}}, "no part at.*typo"),
        (BOX, {"overflow": "corp"}, "^overflow: got the str 'corp'"),
        (spaces.Dict(note=spaces.Text(9)), {"max_bytes": {"ntoe": 4}}, r"^max_bytes: .*'ntoe'.*\['note'\]"),
        (spaces.Dict(note=spaces.Text(9)), {"max_length": {"note": 4}}, "^max_length: .*no space takes it"),
    ],
)
def test_what_is_missing_or_mistyped_is_named(space, options, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.schema_from_space(space, **options)


class Notes(gymnasium.Env):
    observation_space = spaces.Dict(note=spaces.Text(9), rows=spaces.Tuple([spaces.Sequence(spaces.Text(9))]))
    action_space = spaces.Graph(spaces.Dict(name=spaces.Text(9)), None)

    def reset(self, *, seed=None, options=None):
        return {"note": "a", "rows": ((),)}, {}


class NotesForOne:
    """The same as a PettingZoo parallel environment."""

    possible_agents = agents = ("one",)

    def observation_space(self, agent):
        return Notes.observation_space

    def action_space(self, agent):
        return Notes.action_space

    def reset(self, seed=None, options=None):
        return {"one": Notes().reset()[0]}, {"one": {}}

    def step(self, actions):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make",
    [
        lambda maxima: rb.SerialSampler(Notes, None, rb.BatchSpec(1, 1), maxima=maxima),
        lambda maxima: rb.SerialSampler(NotesForOne, None, rb.BatchSpec(1, 1), maxima=maxima),
        lambda maxima: rb.VectorEnv([Notes], maxima=maxima, start_method="fork"),
    ],
    ids=["sampler", "agents", "vector environment"],
)
def test_one_set_of_maxima_serves_the_observation_and_the_action(make):
    texts = ["observation.note", "observation.rows.item0.item", "action.nodes.name"]
    maxima = {"max_nodes": 3, "max_edges": {"action": 3}, "max_length": {"observation.rows.item0": 2}}
    make({**maxima, "max_bytes": dict.fromkeys(texts, 4)}).close()
    for wrong in ("observation.ntoe", "note", "action.note", "observation.rows.item0"):
        with pytest.raises(rb.SchemaError, match=re.escape(f"{wrong!r}, but only the spaces at {texts}")):
            make({**maxima, "max_bytes": {wrong: 4}})


def test_clipping_reaches_nested_and_ragged_boxes():
    form = space_form(spaces.Dict(a=spaces.Box(np.float32([0, 1, 2]), np.float32([1, 2, 3]))), clip=True)
    assert form({"a": np.array([9.0, -9.0])})["a"].tolist() == [1, 1]


def test_a_maximum_that_is_not_given_is_none():
    item = rb.schema_from_space(BOX)
    assert rb.schema_from_space(spaces.Dict(a=spaces.Sequence(BOX))) == {"a": rb.Sequence(item)}
    assert rb.schema_from_space(spaces.Graph(BOX, None), max_nodes=2) == rb.Graph(item, max_nodes=2)
    assert rb.schema_from_space(spaces.Space(dtype=str)) == rb.Text()
