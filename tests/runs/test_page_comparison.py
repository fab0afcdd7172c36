"""What the report concludes: which group is ahead, what each is called, and how another library's log joins ours."""

import csv
import shutil
from pathlib import Path

import pytest

import rlbuffers as rb
from rlbuffers.cli.config import load_config
from tests.runs.pages import legend, table, traces, write

# Written by Stable-Baselines3 2.9: PPO on CartPole-v1 with an EvalCallback, whose evaluations have rows of their own.
SB3_LOG = Path(__file__).parent / "sb3_ppo/progress.csv"
CONFIGS = Path(__file__).parents[2] / "configs"


def test_a_short_run_is_named_and_does_not_decide_the_ranking(show, tmp_path):
    for lr, level in ((0.001, 400), (0.01, 330)):
        for seed in range(3):
            steps = range(1, 9 if (level, seed) == (400, 2) else 101)
            write(tmp_path, {"lr": lr, "seed": seed}, steps, [level * min(step / 50, 1) for step in steps])
    page = show()
    assert [row[:3] for row in table(page, "differ")[1:]] == [["2 of 3", "400 ± 0", "0.001"], ["3", "330 ± 0", "0.01"]]
    assert "Compared at CumSteps = 100. Left out: run_2 (ends at 8)." in page.inner_text("#final")

    page.get_by_label("Compare at").fill("8")
    page.keyboard.press("Enter")
    assert [row[:2] for row in table(page, "differ")[1:]] == [["3", "64 ± 0"], ["3", "52.8 ± 0"]]
    assert "Left out" not in page.inner_text("#final")

    page.get_by_role("group", name="lr").get_by_role("button", name="0.001").click()
    assert legend(page) == ["lr = 0.01"]
    page.get_by_role("checkbox", name="lr").uncheck()
    assert legend(page) == list(traces(page)[0]) == ["lr = 0.01"]


@pytest.mark.slow
def test_each_panel_is_compared_where_its_runs_can_be(show, tmp_path):
    """Every return is its step, so any difference within a panel comes from where or how the runs were read."""
    cases = {  # the last step of each run of two groups, and the common step
        "other budgets": ([160, 160, 160], [100, 100, 100], 100),
        "nearly equal": ([100, 96, 100], [100, 100, 92], 92),
        "one went on": ([100, 100, 300], [100, 100, 100], 100),
        "most of a group crashed": ([8, 8, 100], [100, 100, 100], 100),
        "a whole group crashed": ([8], [100], 100),
        "one crashed late": ([100, 100, 60], [100, 100, 100], 100),
    }
    for case, (*groups, _) in cases.items():
        for every, ends in zip((2, 4), groups, strict=True):
            for seed, end in enumerate(ends):
                steps = range(0, end + 1, every)
                write(tmp_path, {"case": case, "every": every, "seed": seed}, steps, steps)
    page = show()
    page.get_by_label("Split by").select_option(label="case")
    rows = table(page, "differ")
    for case, (*_, end) in cases.items():
        assert f"case = {case}: Compared at CumSteps = {end}." in page.inner_text("#final")
        finals = [row[1].split(" ±")[0] for row in rows if row[2] == case]
        assert finals[0] == ("left out" if case == "a whole group crashed" else finals[1])
        assert 0.9 * end < float(finals[1]) < end


def test_the_shipped_configs_are_named_by_their_algorithms(show, tmp_path):
    for name in ("cartpole", "dqn"):
        write(tmp_path / name, {"name": "CartPole-v1", **load_config(CONFIGS / f"{name}.toml").to_data()}, [1], [1])
    assert legend(show()) == ["algorithm = dqn", "algorithm = ppo"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ([{"B": 1, "lr": 3}, {"B": 2, "lr": 4}], ["B = 1, lr = 3", "B = 2, lr = 4"]),
        ([{"B": 1, "env": {"id": "x"}}, {"B": 2, "env": {"id": "y"}}], ["env.id = x", "env.id = y"]),
        (
            [{"algo": "dqn", "B": 1}, {"algo": "ppo", "B": 2, "clip": 1}, {"algo": "ppo", "B": 2, "clip": 2}],
            ["algo = dqn", "algo = ppo, clip = 1", "algo = ppo, clip = 2"],
        ),
        (
            [{"name": name, **dict.fromkeys("abcd", len(name))} for name in ("big", "small")],
            ["name = big", "name = small"],
        ),
        ([{"x": 1}, {}], ["x = 1", "x = (not set)"]),
    ],
)
def test_a_label_says_what_sets_its_group_apart(show, tmp_path, settings, labels):
    for params in settings:
        write(tmp_path, params, [1], [1])
    assert legend(show()) == labels


def test_stable_baselines_returns_share_our_plot(show, tmp_path):
    for seed in (0, 1):
        write(tmp_path / f"ours-{seed}", {"name": "ours", "lr": 1, "seed": seed}, [1000, 6000], [20, 60 + 2 * seed])
        shutil.copytree(SB3_LOG.parent, tmp_path / f"sb3_seed{seed}")
    with open(SB3_LOG) as file:
        rows = [row for row in csv.DictReader(file) if row["rollout/ep_rew_mean"]]
    theirs = tuple([float(row[name]) for row in rows] for name in ("time/total_timesteps", "rollout/ep_rew_mean"))
    page = show()
    assert traces(page) == [{"name = ours": ([1000, 6000], [20, 61]), "(folder) = sb3": theirs}]
    assert page.locator("#curves .xtitle").first.text_content() == "CumSteps"
    assert "rollout/ep_rew_mean as ReturnAverage" in page.inner_text("#notes")
    assert "rollout/ep_rew_mean" in rb.read_run(SB3_LOG).columns  # in Python the names stay theirs


@pytest.mark.slow
def test_evaluations_between_stable_baselines_rows_leave_no_gaps(show, tmp_path):
    (tmp_path / "progress.csv").write_text("".join(SB3_LOG.read_text().splitlines(keepends=True)[:8]))
    [(steps, returns)] = traces(show())[0].values()
    assert steps == [512, 1024, 1536, 2048, 2560] and None not in returns
