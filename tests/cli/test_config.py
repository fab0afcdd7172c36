import codecs
import dataclasses
import json
import random
import re

import pytest

import rlbuffers as rb
from rlbuffers.cli.config import config_from, load_config
from rlbuffers.cli.config_file import MAX_BYTES
from rlbuffers.cli.default_config import ROUTING
from rlbuffers.recipes.settings import SETTINGS
from tests.cli.commands import CONFIGS, sets

CARTPOLE = '[env]\nid = "CartPole-v1"\n'


def test_the_built_in_config_is_the_routing_file():
    assert (CONFIGS / "routing.toml").read_text() == ROUTING
    assert load_config(None) == load_config(CONFIGS / "routing.toml")


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_the_manual_names_every_key(algorithm):
    manual = (CONFIGS.parent / "docs" / "commands.md").read_text()
    config = config_from({"env": {"id": "any"}, "learner": {"algorithm": algorithm}})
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


def test_none_stands_for_no_maximum():
    maxima = ["schema.max_nodes=none", 'schema.max_length={observation.a = "none", action = 5}']
    fields = [
        'schema.observation.graph={type = "Graph", nodes = {type = "Array"}, max_nodes = 9, max_edges = "none"}',
        'schema.observation.legal={type = "Ragged", max_shape = ["none", 3]}',
        'schema.observation.max_words={type = "Sequence", item = {type = "Text"}}',
        'schema.action={type = "AnyShape", max_size = "none", max_rank = 2}',
    ]
    config = load_config(None, maxima + fields)
    for each in (config, config_from(json.loads(json.dumps(config.to_data())))):  # as a checkpoint keeps it
        lengths = {"observation.a": None, "action": 5}
        assert each.schema.maxima() == {"max_edges": 94, "max_length": lengths, "overflow": "error"}
        graph, legal, words = rb.Graph(rb.Array(), max_nodes=9), rb.Ragged((None, 3)), rb.Sequence(rb.Text())
        observation = {"graph": graph, "legal": legal, "max_words": words}
        assert each.schema.declared() == {"observation": observation, "action": rb.AnyShape(None, 2)}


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
        (CARTPOLE + '[learner]\nalgorithm = "td3"', "learner.algorithm must be one of ppo, dqn, cloning"),
        (CARTPOLE + "[learner]\nn_step = 3", "learner.n_step is a setting of dqn, but learner.algorithm is ppo"),
        (CARTPOLE + '[learner]\nalgorithm = "dqn"\nclip = 0.1', "learner.clip is a setting of ppo, grpo"),
        (CARTPOLE + '[learner]\nalgorithm = "cloning"\ngamma = 1', "learner.gamma is a setting of ppo, dqn, sac"),
        (CARTPOLE + '[sampler]\non_failure = "retry"', "sampler.on_failure must be one of raise, restart"),
        (CARTPOLE + "[sampler]\ntimeout = 0", "sampler.timeout must be from"),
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
        (sets("schema.max_nodes=None"), 'schema.max_nodes must be a whole number or a table, or "none" for no maximum'),
        (sets("sampler.kind=gpu", "sampler.device=tpu"), "device must be"),
    ],
)
def test_a_bad_argument_gets_one_line(command, arguments, pattern):
    assert_one_line(command("train", *arguments), pattern)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("#" * MAX_BYTES, "256 KiB at most"),
        ("kwargs.x = " + "[" * 50_000, "nested more than 64 deep"),
        ("kwargs.x = " + "{a = " * 70 + "1" + "}" * 70, "nested more than 64 deep"),
        ("kwargs" + ".a" * 100_000 + " = 1", "nested more than 64 deep"),  # the parser alone would take minutes
        ("[schema" + ' . "=,"' * 30_000 + "]", "nested more than 64 deep"),
        ("[batch]\nT = " + "9" * 5000, "too many digits"),
        ("[batch]\nT = 0x" + "f" * 5000, "too many digits"),
    ],
    ids=["size", "lists", "tables", "key", "quoted-key", "decimal", "hexadecimal"],
)
def test_an_absurd_config_is_refused(tmp_path, command, text, pattern):
    (path := tmp_path / "config.toml").write_text(CARTPOLE + text)
    assert_one_line(command("train", path), pattern)


def test_dots_in_values_and_comments_are_not_nesting(tmp_path):
    dots = "." * 200
    lines = [
        f"# it's {dots}",
        f'a = "\\"{dots}"',
        f"b = '{dots}'",
        f'c = """\n{dots}"\n{dots}"""',
        f"d = {[0.5] * 200}",
    ]
    (path := tmp_path / "config.toml").write_text(CARTPOLE + "[env.kwargs]\n" + "\n".join(lines))
    assert load_config(path).env.kwargs == {"a": f'"{dots}', "b": dots, "c": f'{dots}"\n{dots}', "d": [0.5] * 200}


ODD_VALUES = [
    *(
        "0",
        "-1",
        "1e400",
        "nan",
        "9" * 30,
        "0.5",
        "true",
        '""',
        '"x"',
        '"\\u0000"',
        "1979-05-27",
        "07:32:00",
        "[]",
        "{}",
    ),
    *("[[]]", "[1, 'a']", "[{}]", "{a = {}}", "{type = 1}", "{type = 'dict'}", "{type = 'dict', items = [[[], 1]]}"),
    *("{type = 'Array'}", "{type = 'Maybe', item = 1}", "{type = 'float', value = []}", "'O'", "'U3'", "'(2,)f4'"),
    *("[2147483647, 2147483647, 2147483647]", "'Sequence'", "'OneOf'", "'Text'", "'AnyShape'", "'dqn'", "'cloning'"),
]


def damaged(text, chance):
    lines = text.splitlines()
    for _ in range(chance.randint(1, 3)):
        at, other, how = chance.randrange(len(lines)), chance.choice(lines), chance.randrange(6)
        key, cut = lines[at].partition("=")[0], chance.randint(0, len(lines[at]))
        noise = chance.choice("[]{}\"'=.,#\\\0\r\x7f\xe9\u2028")
        odd = f"{key} = {chance.choice(ODD_VALUES)}"
        lines[at] = [odd, odd, "", other, lines[at][:cut], lines[at][:cut] + noise + lines[at][cut:]][how]
    data = bytearray("\n".join(lines).encode())
    if chance.random() < 0.1:
        data[chance.randrange(len(data))] = chance.randrange(256)
    return data


@pytest.mark.parametrize("source", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_damage_to_a_config_raises_only_config_errors(tmp_path, source):
    chance, path, refused = random.Random(0), tmp_path / "config.toml", 0
    keys = [f"{name}.{key}" for name, table in dataclasses.asdict(load_config(source)).items() for key in table]
    for _ in range(300):
        path.write_bytes(damaged(source.read_text(), chance))
        overrides = [f"{chance.choice(keys)}={chance.choice(ODD_VALUES)}"] if chance.random() < 0.3 else []
        try:
            config = load_config(path, overrides)
        except rb.ConfigError:
            refused += 1
        else:
            assert repr(config_from(config.to_data())) == repr(config)
    assert 100 < refused < 300
