"""`RunLog`, read back by the csv module as viskit does, and by TensorBoard's own readers."""

import argparse
import csv
import dataclasses
import functools
import json
import math
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.runs.cells import escape, unescape
from rlbuffers.runs.reader import read_run

RunLog = functools.partial(rb.RunLog, tensorboard=False)
FORMULAS = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "a;=1+1", 'a;"=1', "a\n=1", "a\t@b", "\uff1d1+1"]
LOOKALIKES = ["007", "1e5", "nan", "NaN", "inf", "TRUE", "None", "", "1,5", "'quoted", 'a,"b"\r\nc', "é\0", "# note"]


def rows(log):
    with open(log.path / "progress.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(log, name):
    return [row[name] for row in rows(log)]


def test_the_files_are_those_that_viskit_expects(tmp_path):
    with RunLog(tmp_path / "sweep", {"algo": {"lr": 3e-4}}) as log:
        log.write(loss=[1, 2, 6], epsilon=np.float32(0.1), done=np.True_, nothing=None, none=[], eval={"score": 2**60})
        (row,) = rows(log)  # without waiting for close
    assert log.path == tmp_path / "sweep" / "run_0"
    assert json.loads((log.path / "params.json").read_text()) == {"name": "sweep", "algo": {"lr": 3e-4}, "run_ID": 0}
    assert float(row.pop("Diagnostics/CumTime (s)")) >= 0 and float(row.pop("lossStd")) == np.std([1, 2, 6])
    assert row == {
        "Diagnostics/Iteration": "0",
        **{"lossAverage": "3.0", "lossMedian": "2.0", "lossMin": "1.0", "lossMax": "6.0"},
        **{"epsilon": "0.1", "done": "1", "nothing": "nan", "eval/score": str(2**60)},
        **{f"none{summary}": "nan" for summary in ("Average", "Std", "Median", "Min", "Max")},
    }


def test_tensors_are_logged_as_their_values(tmp_path):
    import torch

    loss = torch.tensor(1.5, requires_grad=True) * 2
    row = RunLog(tmp_path).write(one=loss, many=[loss, 1.0], half=torch.ones(2, 2, dtype=torch.bfloat16))
    assert (row["one"], row["manyAverage"], row["halfMax"]) == (3, 2, 1)


@pytest.mark.parametrize("seed", range(5))
def test_columns_that_come_and_go_keep_their_rows_across_resumes(tmp_path, seed):
    chance, log, model, saved = random.Random(seed), RunLog(tmp_path), [], []
    names = ["a", "b,c", "=d", 'e"', "f\ng", "7", *"hijklmnopq"]
    for turn in range(60):
        if chance.random() < 0.15:
            saved.append((json.loads(json.dumps(log.state_dict())), len(model)))
        if chance.random() < 0.15:
            with open(log.path / "progress.csv", "a") as file:  # a crash in the middle of a row
                file.write(chance.choice(["", "3,0.", '3,"half\n']) if model else "")
            resume = True
            if saved and chance.random() < 0.6:
                resume, count = saved[-1]
                del model[count:]
            log = RunLog(tmp_path, run_id=0, resume=resume)
        chosen = chance.sample(names[: 3 + turn // 4], 3)
        model.append({name: chance.choice([chance.uniform(-9, 9), chance.choice(FORMULAS)]) for name in chosen})
        log.write(model[-1])
        found = [{unescape(name): cell for name, cell in row.items() if cell != "nan"} for row in rows(log)]
        assert [row.pop("Diagnostics/Iteration") for row in found] == [str(i) for i in range(len(model))]
        assert sorted(seconds := [float(row.pop("Diagnostics/CumTime (s)")) for row in found]) == seconds
        assert found == [{k: escape(v) if isinstance(v, str) else repr(v) for k, v in row.items()} for row in model]


@pytest.mark.parametrize("separator", ",;\t")
def test_no_spreadsheet_finds_a_formula_or_a_number_in_text(tmp_path, separator):
    with RunLog(tmp_path) as log:
        for text in FORMULAS + LOOKALIKES:
            log.write({"text": text, text.strip() or "x": 1})
    with open(log.path / "progress.csv", newline="", encoding="utf-8") as file:
        cells = [cell.lstrip() for row in csv.reader(file, delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@", "\uff1d"))] == []
    assert list(map(unescape, column(log, "text"))) == FORMULAS + LOOKALIKES
    assert all(cell.startswith("'") for cell in column(log, "text")[len(FORMULAS) :][:10])
    run = read_run(log.path)
    assert "text" not in run.columns and run.notes == [] and run.rows == len(FORMULAS + LOOKALIKES)
    assert {"=1+1", "a;=1+1", "007", "nan", "'quoted", 'a,"b"\r\nc'} < set(run.columns)


def test_escaping_is_undone_exactly():
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices("a1;'= \t\n\"-", k=chance.randrange(7)))
        assert unescape(escape(text)) == text


@dataclasses.dataclass
class Settings:
    rate: float = math.inf
    folder: Path = Path("data")


def test_any_params_become_strict_json_that_is_the_same_for_each_run(tmp_path):
    def params():
        return argparse.Namespace(
            name="mine", settings=Settings(), kind=rb.Table, sizes=np.arange(2), rate=np.float32(0.1), tags={"b", "a"},
            thing=object(), make=functools.partial(gym.make, "CartPole-v1"), by_number={1: None},
        )  # fmt: skip

    first, second = (json.loads((RunLog(tmp_path, params()).path / "params.json").read_text()) for _ in range(2))
    assert (first.pop("run_ID"), second.pop("run_ID")) == (0, 1) and first == second
    assert first == {
        **{"name": "mine", "settings": {"rate": "inf", "folder": "data"}, "kind": "rlbuffers.replay.table.Table"},
        **{"sizes": [0, 1], "rate": 0.1, "tags": ["a", "b"], "thing": "<object object>", "by_number": {"1": None}},
        "make": {"function": "gymnasium.envs.registration.make", "0": "CartPole-v1"},
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": [1]}, "params must be a dict"),
        ({"params": {1: 0, "1": 0}}, "same as text"),
        ({"run_id": "../up"}, "run_id must be"),
        ({"run_id": 1.5}, "run_id must be"),
        ({"resume": True}, "needs the run_id"),
        ({"run_id": 0, "resume": {"rows": 1}}, "state_dict"),
    ],
)
def test_a_bad_argument_leaves_no_folder(tmp_path, options, message):
    with pytest.raises(rb.ConfigError, match=message):
        RunLog(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "values",
    [
        *({"x": value} for value in (1j, object(), ["a"], [[1], [1, 2]], b"x", "x" * 10**6)),
        *({name: 1} for name in (3, "", " x")),
        {"x": [1], "xMax": 2},
        {"Diagnostics/CumSteps": math.nan},
        [1, 2],
    ],
    ids=range(12),
)
def test_a_refused_row_changes_nothing(tmp_path, values):
    log = RunLog(tmp_path)
    with pytest.raises(rb.ConfigError):
        log.write(values)
    assert list(log.write(y=1)) == list(rows(log)[0]) and column(log, "Diagnostics/Iteration") == ["0"]


def test_resuming_reads_the_totals_and_no_text(tmp_path):
    with RunLog(tmp_path, run_id=0, subfolder=False) as log:
        log.write({"Diagnostics/CumTime (s)": 5e-05, "move": "e4"})
    with RunLog(tmp_path, run_id=0, subfolder=False, resume=True) as log:
        assert log.totals == {"Diagnostics/Iteration": 0, "Diagnostics/CumTime (s)": 5e-05} and log.run_id == 0


def test_a_run_is_never_overwritten(tmp_path):
    with RunLog(tmp_path, {"lr": 1}, run_id="a") as log:
        log.write(x=1)
        state = log.state_dict()
        code = f"import rlbuffers; rlbuffers.RunLog({str(tmp_path)!r}, run_id='a', resume=True)"
        assert "Stop it first" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    with pytest.raises(rb.RLBuffersError, match="is closed"):
        log.write(x=2)
    with pytest.raises(rb.ConfigError, match="already holds a run"):
        RunLog(tmp_path, {"lr": 2}, run_id="a")
    with pytest.warns(RuntimeWarning, match=r"other params: lr \(was 1\)"):
        RunLog(tmp_path, {"lr": 2}, run_id="a", resume=True)
    path = log.path / "progress.csv"
    path.write_text(edited := path.read_text().replace(",", ";"))
    for resume in (state, True):
        with pytest.raises(rb.FormatError, match="Restore it"):
            RunLog(tmp_path, run_id="a", resume=resume)
    assert path.read_text() == edited


def test_a_log_that_is_saved_by_another_program_meanwhile_is_set_aside(tmp_path):
    log = RunLog(tmp_path)
    log.write(x=1)
    path = log.path / "progress.csv"
    path.write_bytes(path.read_bytes())  # the same bytes are no change
    log.write(x=2)
    path.write_text(edited := path.read_text().replace(",", ";") + "\n")
    with pytest.warns(RuntimeWarning, match=r"is now progress-1\.csv"):
        log.write(x=3)
    assert column(log, "x") == ["3"] and (log.path / "progress-1.csv").read_text() == edited
    path.unlink()
    with pytest.warns(RuntimeWarning, match="was removed"):
        log.write(x=4)
    assert column(log, "x") == ["4"]


@pytest.mark.parametrize("late", [{}, {"late": 1}])
def test_rows_wait_while_the_disk_is_full(tmp_path, late):
    resource = pytest.importorskip("resource")
    log, limits = RunLog(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.write(x=0)
    before = (log.path / "progress.csv").read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 3, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="wait in memory") as caught:
            log.write(late, x=1), log.write(x=2)
        with pytest.raises(rb.StorageError):
            log.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1 and (log.path / "progress.csv").read_bytes() == before
    log.close()
    assert column(log, "x") == ["0", "1", "2"] and not list(log.path.glob(".*"))


class Growing(gym.Env):
    """Episodes of three steps, whose observations grow."""

    observation_space, action_space = gym.spaces.Dict(), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.observation(), {}

    def step(self, action):
        self.age += 1
        time.sleep(0.001)
        return self.observation(), 2.0, self.age == 3, False, {}

    def observation(self):
        n = self.age
        return {"list": np.ones(n + 1), "grid": np.ones((1, n)), "nested": [np.ones(2)] * n, "cut": np.ones(n)}


def test_rollouts_give_returns_times_and_fills(tmp_path):
    observation = {
        "list": rb.Ragged((8,), "float32"),
        "grid": rb.Ragged((5, 4), "float32", axes=(0, 1)),
        "nested": rb.Sequence(rb.Ragged((5,), "float32"), 4),
        "cut": rb.Ragged((1,), "float32", overflow="crop"),
    }
    log, times = RunLog(tmp_path), []
    with rb.SerialSampler(Growing, None, rb.BatchSpec(3, 2), schema={"observation": observation}) as sampler:
        for _ in range(2):
            log.add(rollout := sampler.collect())
            times.append(rollout.times)
            with log.timed(), log.timed("saving"):
                time.sleep(0.01)
    row, later = log.write(), log.write(score=1)

    assert (row["ReturnAverage"], row["LengthMax"], row["Diagnostics/CumCompletedTrajs"]) == (6, 3, 4)
    assert row["Diagnostics/CumSteps"] == later["Diagnostics/CumSteps"] == 12 and "ReturnAverage" not in later
    assert row["Diagnostics/StepsPerSecond"] == pytest.approx(12 / row["Diagnostics/CumTime (s)"], rel=1e-3)
    parts = {name[5:]: seconds for name, seconds in row.items() if name.startswith("Time/")}
    assert sum(parts.values()) == pytest.approx(row["Diagnostics/CumTime (s)"], abs=1e-4)
    assert [parts[part] for part in ("environments", "policy", "waiting")] == pytest.approx(np.sum(times, 0), abs=1e-5)
    assert parts["environments"] >= 0.012 and parts["saving"] >= 0.02 and parts["learning"] >= 0

    def fill(field):
        return [row[f"Fill/observation.{field}/{part}"] for part in ("Share", "Longest", "Limit")]

    assert [fill("list"), fill("grid"), fill("nested")] == [[2 / 8, 4, 8], [1 / 20, 3, 4], [1 / 4, 3, 4]]
    assert fill("nested.values") == [2 / 20, 2, 5] and row["Crops/observation.cut"] >= 4


def test_fields_with_no_maximum_give_their_sizes(tmp_path):
    observation = {
        "list": rb.Ragged((None,), "float32"),
        "grid": rb.Sequence(rb.Ragged((4,), "float32"), stack=True),
        "nested": rb.Sequence(rb.Ragged((None,), "float32"), 4),
        "cut": rb.Ragged((None,), "float32"),
    }
    with (
        RunLog(tmp_path) as log,
        rb.SerialSampler(Growing, None, rb.BatchSpec(3, 2), schema={"observation": observation}) as sampler,
    ):
        log.add(sampler.collect())
        log.add(rollout := sampler.collect())
        row = log.write()
    assert rollout.samples.observation.list._in_place() is not None  # which was measured without being gathered
    assert {name.removeprefix("Fill/observation."): value for name, value in row.items() if "Fill/" in name} == {
        **{"list/Mean": 2, "list/Longest": 4, "cut/Mean": 1, "cut/Longest": 3, "grid/Mean": 1, "grid/Longest": 1},
        **{"grid.values/Share": 1 / 4, "grid.values/Longest": 3, "grid.values/Limit": 4},
        **{"nested/Share": 1 / 4, "nested/Longest": 3, "nested/Limit": 4},
        **{"nested.values/Mean": 2, "nested.values/Longest": 2},
    }


@pytest.mark.parametrize("reader", ["event_accumulator", "plugin_event_accumulator"])
def test_tensorboard_reads_the_events_and_forgets_the_steps_that_were_run_again(tmp_path, reader):
    module = pytest.importorskip(f"tensorboard.backend.event_processing.{reader}")
    log = rb.RunLog(tmp_path)
    for step in (10, 20, 30, 40):
        log.write({"Diagnostics/CumSteps": step, "score": step / 4, "gap": math.nan, "text": "a", "huge": 1e300})
        if step == 20:
            state = log.state_dict()
    rb.RunLog(tmp_path, run_id=0, resume=state).write({"Diagnostics/CumSteps": 35, "score": -1})

    events = module.EventAccumulator(str(log.path)).Reload()
    if reader == "event_accumulator":
        found, tags = [(event.step, event.value) for event in events.Scalars("score")], events.Tags()["scalars"]
    else:
        found = [(event.step, *event.tensor_proto.float_val) for event in events.Tensors("score")]
        tags = events.Tags()["tensors"]
    assert found == [(10, 2.5), (20, 5), (35, -1)] and "huge" in tags and not {"gap", "text"} & set(tags)


def test_without_tensorboard_only_asking_for_it_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with rb.RunLog(tmp_path) as log:
        log.write(x=1)
    assert not list(log.path.glob("events*"))
    with pytest.raises(rb.MissingExtraError, match=r"rlbuffers\[tensorboard\]"):
        rb.RunLog(tmp_path, tensorboard=True)


@pytest.mark.parametrize(("T", "longest"), [(2, 2), (4, 3)], ids=["bootstrap", "final"])
def test_the_longest_value_may_be_in_no_row(tmp_path, T, longest):
    class Lengthening(gym.Env):
        observation_space = gym.spaces.Sequence(gym.spaces.Discrete(9), stack=True)
        action_space = gym.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.t = 0
            return np.arange(0), {}

        def step(self, action):
            self.t += 1
            return np.arange(self.t), 1.0, self.t == 3, False, {}

    sampler = rb.SerialSampler(Lengthening, None, rb.BatchSpec(T, 2), maxima={"max_length": 8})
    with sampler, RunLog(tmp_path) as log:
        log.add(sampler.collect())
        assert log.write()["Fill/observation/Longest"] == longest


def test_masked_entries_are_left_out(tmp_path):
    some, none = np.ma.array([1, 99, 3], mask=[0, 1, 0]), np.ma.array([7.0], mask=True)
    with RunLog(tmp_path) as log:
        row = log.write(a=some, b=[[some], [some]], c=list(some), d=none, e=none.mean(), f=np.ma.array(5))
    assert [(row[f"{name}Average"], row[f"{name}Max"]) for name in "abc"] == [(2, 3)] * 3
    assert math.isnan(row["dAverage"]) and math.isnan(row["e"]) and row["f"] == 5
