import codecs
import dataclasses
import re

import pytest

import rlbuffers as rb
from rlbuffers.cli.config import load_config
from rlbuffers.cli.default import ROUTING
from tests.cli.commands import CONFIGS, sets

CARTPOLE = '[env]\nid = "CartPole-v1"\n'


def test_the_built_in_config_is_the_routing_file():
    assert (CONFIGS / "routing.toml").read_text() == ROUTING
    assert load_config(None) == load_config(CONFIGS / "routing.toml")


def test_the_manual_names_every_key():
    manual, config = (CONFIGS.parent / "docs" / "commands.md").read_text(), load_config(None)
    for section, keys in dataclasses.asdict(config).items():
        text = manual.split(f"### [{section}]")[1].split("\n#")[0]
        assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ],
    ids=["bom", "crlf", "cr", "utf-16-le", "utf-16-be"],
)
def test_how_an_editor_saves_changes_nothing(tmp_path, save):
    (path := tmp_path / "config.toml").write_bytes(save("# größer\n" + (CONFIGS / "jobshop.toml").read_text()))
    assert load_config(path) == load_config(CONFIGS / "jobshop.toml")


def test_overrides_take_toml_values_and_bare_words():
    config = load_config(
        CONFIGS / "jobshop.toml",
        [
            "batch.B=3",
            "batch.B = 5",
            "sampler.kind=serial",
            "learner.steps=1e6",
            "learner.gamma=.5",
            "env.kwargs.jobs=[2, 4]",
            "env.kwargs.slippery=False",
            "env.kwargs.name=a=b",
            "schema.observation.graph.max_nodes=70",
        ],
    )
    assert (config.batch.T, config.batch.B, config.sampler.kind, config.learner.gamma) == (64, 5, "serial", 0.5)
    assert repr(config.learner.steps) == "1000000"
    assert config.env.kwargs == {"jobs": [2, 4], "machines": [3, 6], "slippery": False, "name": "a=b"}
    assert config.schema.declared()["observation"]["graph"] == rb.Graph(rb.Array(10), max_nodes=70, max_edges=450)


def test_maxima_by_path_may_be_quoted_or_nested():
    config = load_config(None, ['schema.max_length={"observation.a" = 3, observation.b = 4, action = 5}'])
    assert config.schema.maxima()["max_length"] == {"observation.a": 3, "observation.b": 4, "action": 5}


def assert_one_line(result, pattern):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert re.search(pattern, err), err


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (CARTPOLE + "[learner]\nlerning_rate = 1", "'learner.lerning_rate'. Did you mean learner.learning_rate"),
        (CARTPOLE + "[lerner]", "'lerner'. Did you mean learner"),
        (CARTPOLE + "[learner]\nseed = 1", "Did you mean sampler.seed"),
        (CARTPOLE + "[batch]\nt = 1", "Did you mean batch.T"),
        (CARTPOLE + '[batch]\n"[b]x\\ny" = 1', r"'batch.\[b\]x\\ny'. The keys there are batch.T, batch.B"),
        ("batch = 3\n" + CARTPOLE, "batch must be a table, got 3"),
        ("[[learner]]\n" + CARTPOLE, "learner must be a table, got a list"),
        (CARTPOLE + '[batch]\nT = "8"', "batch.T must be a whole number, got the string '8'"),
        (CARTPOLE + "[batch]\nT = true", "batch.T must be a whole number, got true"),
        (CARTPOLE + "[batch]\nT = 1.5", "batch.T must be a whole number"),
        (CARTPOLE + "[batch]\nT = 0", "batch.T must be from 1 to"),
        (CARTPOLE + "[learner]\ngamma = nan", "learner.gamma must be from 0 to 1"),
        (CARTPOLE + "[learner]\nreward_scale = inf", "learner.reward_scale must be below"),
        (CARTPOLE + '[learner]\nalgorithm = "dqn"', "learner.algorithm must be one of ppo"),
        (CARTPOLE + "[sampler]\nkind = []", "sampler.kind must be one of serial, cpu, gpu"),
        (CARTPOLE + "[schema]\nmax_length = {action = -1}", "schema.max_length.action must be from 1"),
        (CARTPOLE + '[schema.observation]\ntype = "Raged"', "schema.observation: got the type 'Raged'"),
        (CARTPOLE + '[schema.action]\ntype = "Array"\nshap = 3', "schema.action: .*'shap'"),
        (CARTPOLE + "[schema.observation]\nx = 3", "schema.observation.x"),
        (CARTPOLE + "\nkwargs = = 1\n", "config.toml: .*line 4"),
        (CARTPOLE + "kwargs = [1,\n", "config.toml: .*line 3"),
        (CARTPOLE + 'id = "again"\n', "config.toml: .*line 3"),
        (CARTPOLE + "# caf\xe9", "line 3 is not UTF-8"),
        ("[env]\nid =\xc2\xa0'x'", "line 2.*NO-BREAK SPACE"),  # the UTF-8 of one
        ("", "env.id is missing"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, command, text, pattern):
    (path := tmp_path / "config.toml").write_bytes(text.encode("latin-1"))
    assert_one_line(command("train", path), pattern)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["absent.toml"], "absent.toml: cannot read"),
        ([CONFIGS], "configs: cannot read"),
        (["--sett"], "unrecognized arguments: --sett"),
        (sets("batch.B"), "--set takes key=value.*'batch.B'"),
        (sets("batch..B=1"), "--set takes key=value"),
        (sets("batch.B.x=1"), "batch.B is a value"),
        (sets("env.kwargs.towns=[1,"), "env.kwargs.towns: .* is not a TOML value"),
        (sets("steps=5"), "Did you mean learner.steps"),
        (sets("env.id=CartPol-v1"), "env.id: .*CartPole"),
        (sets("env.id=no_such_module:make"), "env.id: cannot import 'no_such_module'"),
        (sets("env.id=math:make"), "env.id: .*no callable 'make'"),
        (sets("env.id=builtins:dict"), "env.id: .*no reset and step"),
        (sets("env.observe=look"), "env.observe must name"),
        (sets("env.kwargs.town=3"), "env.kwargs.*unexpected keyword argument 'town'"),
        (sets("env.kwargs.towns=[9, 3]"), "most of towns must be .* at least 9"),
        (sets("schema={max_length = 4}"), "observation.graph: .*Set schema.max_nodes"),
        (sets("sampler.kind=gpu", "sampler.device=tpu"), "device must be"),
    ],
)
def test_a_bad_argument_gets_one_line(command, arguments, pattern):
    assert_one_line(command("train", *arguments), pattern)
