"""`Hindsight` against Stable-Baselines3's buffer, and what it does with its reward function."""

import collections

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb

GOAL = rb.Array((1,))
SCHEMA = {"observation": dict.fromkeys(("achieved_goal", "desired_goal"), GOAL), "action": GOAL}


def distance(achieved, goal, info):
    return -abs(achieved - goal)[:, 0]


def filled(view, schema=SCHEMA, **options):
    replay, counts = rb.Replay(schema, 20, view=view, seed=0, **options), np.arange(4.0)[:, None]
    fields = {"env_info": {"bonus": [10, 20, 30]}} if schema.get("env_info") else {}
    rewards = np.zeros((3, *schema.get("reward", rb.Array()).shape))
    replay.add_episode({"achieved_goal": counts, "desired_goal": counts * 0 - 1}, counts[:3], rewards, **fields)
    return replay


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_it_draws_the_rows_that_stable_baselines3_draws_as_often(strategy):
    sb3 = pytest.importorskip("stable_baselines3")

    class Goals(gym.Env):
        action_space = gym.spaces.Box(-99, 99, (1,))
        observation_space = gym.spaces.Dict(dict.fromkeys(SCHEMA["observation"], action_space))
        compute_reward = staticmethod(distance)

    envs = sb3.common.vec_env.DummyVecEnv([Goals] * 2)
    spaces = envs.observation_space, envs.action_space
    theirs = sb3.HerReplayBuffer(99, *spaces, envs, "cpu", n_envs=2, goal_selection_strategy=strategy)
    ours, began = rb.Replay(SCHEMA, 99, view=rb.Hindsight(distance, strategy, gamma=1), seed=0), np.zeros(2)
    for t in range(9):  # the last step of each stream is in an open episode
        terminated, truncated = np.array([t in (0, 7), t == 4]), np.array([t == 3, t == 7])
        now = (t + 20 * np.arange(2) + began / 16)[:, None].astype(np.float32)
        before, after = ({"achieved_goal": now + step, "desired_goal": -1 - began[:, None]} for step in (0, 1))
        ours.add(before, now, [5, 5], after, terminated, truncated)
        infos = [{"TimeLimit.truncated": flag} for flag in truncated]
        theirs.add(before, after, now, np.array([5, 5]), terminated | truncated, infos)
        began += terminated | truncated

    def shares(observation, successor, *rest):
        columns = [each[name] for each in (observation, successor) for name in SCHEMA["observation"]]
        rows = np.column_stack([np.asarray(column) for column in (*columns, *rest)])
        return {row: count / len(rows) for row, count in collections.Counter(map(tuple, rows.tolist())).items()}

    np.random.seed(0)
    data, samples = ours.sample(20_000).data, theirs.sample(20_000)
    expected = shares(samples.observations, samples.next_observations, samples.actions, samples.rewards, samples.dones)
    found = shares(data.observation, data.next_observation, data.action, data.reward, 1 - data.discount)
    assert found == pytest.approx(expected, abs=0.007) and len(found) >= 32


@pytest.mark.parametrize("env_info", [None, {}, {"bonus": rb.Array()}], ids=repr)
def test_the_function_gets_the_stored_info_and_may_return_vectors(env_info):
    def rewards(achieved, goal, info):
        assert (info is None) == (not env_info)
        return np.column_stack([goal, achieved if info is None else info.bonus])

    schema = {**SCHEMA, "reward": rb.Array((2,)), "env_info": env_info}
    replay = filled(rb.Hindsight(rewards, "final", ratio=1), schema)
    assert replay.get(replay.keys()).reward.T.tolist() == [[3, 3, 3], [10, 20, 30] if env_info else [1, 2, 3]]


def test_a_ratio_of_0_gives_the_stored_transitions():
    data = filled(rb.Hindsight(lambda *_: 1 / 0, ratio=0)).sample(50).data
    assert (data.observation.desired_goal == -1).all() and (data.reward == 0).all()


@pytest.mark.parametrize("in_file", [False, True])
def test_loading_asks_for_the_function_again(in_file, tmp_path):
    source = tmp_path / "replay"
    replay = filled(rb.Hindsight(distance, ratio=1), path=source if in_file else None)
    if not in_file:
        replay.save(source)
    with pytest.raises(rb.ConfigError, match=r"compute_reward.*view="):
        rb.load(source)
    doubled = rb.Hindsight(lambda *given: 2 * distance(*given), ratio=1)
    for loaded in (rb.load(source, view=doubled), rb.load(source, view=doubled, path=tmp_path / "copy")):
        assert set(loaded.sample(99).data.reward.tolist()) == {0, -2, -4}


def test_an_attached_handle_writes_but_has_no_function_to_draw_with():
    replay = filled(rb.Hindsight(distance, ratio=1), shared=True)
    attached = rb.attach(rb.handle(replay))
    attached.add_episode(dict.fromkeys(SCHEMA["observation"], np.zeros((2, 1))), [[0]], [0])
    assert len(replay.keys()) == 4
    with pytest.raises(rb.ConfigError, match="compute_reward"):
        attached.sample(1)


@pytest.mark.parametrize("function", [lambda a, g, _: -np.linalg.norm(a - g), lambda *_: None, lambda a, g, _: a - g.T])
def test_a_reward_function_that_takes_no_batch_is_refused(function):
    with pytest.raises(rb.SchemaError, match=r"compute_reward.*batch"):
        filled(rb.Hindsight(function, ratio=1)).sample(8)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (GOAL, "achieved="),
        ({"achieved_goal": GOAL, "goal": GOAL}, "desired_goal.*missing"),
        ({"achieved_goal": GOAL, "desired_goal": rb.Array((2,))}, "cannot hold"),
        ({"achieved_goal": GOAL, "desired_goal": rb.Array((1,), "int64")}, "cannot hold"),
        (dict.fromkeys(SCHEMA["observation"], rb.Ragged((None,))), "no maximum"),
    ],
)
def test_an_observation_without_two_like_goals_is_refused(observation, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.Replay({**SCHEMA, "observation": observation}, 9, view=rb.Hindsight(distance))


@pytest.mark.parametrize(
    "bad", [{"compute_reward": 1}, {"strategy": "random"}, {"ratio": 4}, {"desired": "achieved_goal"}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(rb.ConfigError, match=next(iter(bad))):
        rb.Hindsight(**{"compute_reward": distance, **bad})


def test_goals_may_be_nests_beside_fields_with_no_maximum():
    goal, words = {"place": rb.Array(), "items": rb.Ragged((2,))}, rb.Ragged((None,))
    observation = {"achieved_goal": goal, "desired_goal": dict(reversed(goal.items())), "words": words}
    schema = {"observation": observation, "action": GOAL, "env_info": {"words": words}}
    view = rb.Hindsight(lambda achieved, goal, info: goal.place - achieved.place + 10 * info.words.length, "final", 1)
    replay, goals = rb.Replay(schema, 9, view=view), [{"place": t, "items": [7] * t} for t in range(3)]
    rows = [{"achieved_goal": goals[t], "desired_goal": goals[0], "words": [t] * t} for t in range(3)]
    data = replay.get(replay.add_episode(rows, [[0], [0]], [0, 0], env_info={"words": [[1], [1, 2]]}))
    assert data.reward.tolist() == [11, 20] and data.next_observation.words.values.tolist() == [1, 2, 2]
    assert data.observation.desired_goal["items"].values.tolist() == [[7, 7]] * 2
