"""`Replay` on small literal episodes, above all at their ends."""

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb

NUMBER = rb.Array((), "int64")
SCHEMA = {"observation": NUMBER, "action": NUMBER}


def play(replay, observations, end=None, rewards=None, **options):
    """One stream's steps, added one by one. Each action repeats its observation's last number."""
    for t in range(len(observations) - 1):
        last = t == len(observations) - 2
        action, reward = np.ravel(observations[t])[-1], rewards[t] if rewards else 0
        ends = [last and end == "terminated"], [last and end == "truncated"]
        replay.add([observations[t]], [action], [reward], [observations[t + 1]], *ends, **options)


def held(replay, *names):
    data = replay.get(replay.keys())
    return [data[name].T.tolist() for name in names]


@pytest.mark.parametrize("earlier", range(8))
def test_the_true_final_observation_survives_the_wrap(earlier):
    replay = rb.Replay(SCHEMA, 5)
    play(replay, range(earlier + 1), "terminated")
    play(replay, [10, 11, 12], "truncated")
    play(replay, [20, 21])
    assert held(replay, "observation", "next_observation", "terminated", "truncated", "first") == [
        [10, 11, 20],
        [11, 12, 21],
        [False] * 3,
        [False, True, False],
        [True, False, True],
    ]


@pytest.mark.parametrize(("restart", "options"), [(100, {}), (2, {"first": [True]})])
def test_a_forced_reset_cuts_as_a_truncation(restart, options):
    replay = rb.Replay(SCHEMA, 20, view=rb.Transitions(3, 0.5))
    play(replay, [0, 1, 2], rewards=[1, 2])
    assert replay.stats()["unreachable"] == len(replay) == 2
    play(replay, [restart, 101], "terminated", rewards=[64], **options)
    assert held(replay, "reward", "discount", "next_observation", "truncated") == [
        [2, 2, 64],
        [0.25, 0.5, 0],
        [2, 2, 101],
        [True, True, False],
    ]


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_an_n_step_return_stops_at_the_end(end, discount):
    replay = rb.Replay(SCHEMA, 20, view=rb.Transitions(3, 0.5))
    play(replay, [0, 1, 2], end, rewards=[1, 4])
    play(replay, [7, 8], rewards=[100])
    row = replay.get(replay.keys()[0])
    assert (row.reward, row.discount, row.next_observation, row[end]) == (3, discount, 2, True)


def test_rewards_may_be_vectors_of_doubles():
    replay = rb.Replay({**SCHEMA, "reward": rb.Array((2,), "float64")}, 9, view=rb.Transitions(2, 0.5))
    keys = replay.add_episode([0, 1, 2], [0, 0], [[1, 0.1], [4, 0.4]])
    assert replay.get(keys).reward.tolist() == [[3, 0.1 + 0.2], [4, 0.4]]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("padding", "slots"), [("zeros", 9), ("first", 9), ("others", 18)])
def test_stacks_are_what_the_policy_saw_from_one_frame_a_step(padding, slots, axis):
    shape = np.moveaxis(np.empty((4, 2, 3)), 0, axis).shape
    replay = rb.Replay({**SCHEMA, "observation": rb.Array(shape, "uint8")}, slots, frame_stack=4, stack_axis=axis)
    seen, successors = [], []
    for frames in ([1, 2, 3, 4], [11, 12], [21, 22, 23]):
        before = {"zeros": [0] * 3, "first": frames[:1] * 3, "others": [31, 32, 33]}[padding]
        images = np.multiply.outer(before + frames, np.arange(1, 7).reshape(2, 3)).astype(np.uint8)
        stacks = [np.moveaxis(images[t : t + 4], 0, axis) for t in range(len(frames))]
        play(replay, stacks, "terminated")
        seen, successors = seen + stacks[:-1], successors + stacks[1:]
    data = replay.get(replay.keys())
    np.testing.assert_array_equal(data.observation, seen)
    np.testing.assert_array_equal(data.next_observation, successors)


def test_a_stack_that_is_not_shifted_is_refused():
    observation = {"screen": rb.Array((3, 2), "int64"), "goal": rb.Array((3,), "int64")}
    replay = rb.Replay({**SCHEMA, "observation": observation}, 9, frame_stack=3)
    screens = np.array([[1, 2, 3], [2, 3, 4], [9, 4, 5]])[..., None].repeat(2, axis=-1)
    with pytest.raises(rb.SchemaError, match=r"next_observation.screen: is not .* shifted.*row 1"):
        replay.add_episode({"screen": screens, "goal": np.eye(3, dtype=int)}, [0, 0], [0, 0])
    assert len(replay) == 0
    twice = {**SCHEMA, "observation": {**observation, "depth": rb.Array((3, 2))}}
    with pytest.raises(rb.ConfigError, match="stack_field"):
        rb.Replay(twice, 9, frame_stack=3)
    with pytest.raises(rb.ConfigError, match="no array"):
        rb.Replay(twice, 9, frame_stack=5)


def test_gymnasiums_stacks_of_a_dict_come_back_through_a_sampler():
    def make_env():
        env = gym.make("CartPole-v1")
        space = gym.spaces.Dict(a=env.observation_space, b=env.observation_space)
        env = gym.wrappers.TransformObservation(env, lambda x: {"a": x, "b": -x}, space)
        return gym.wrappers.FrameStackObservation(env, 3)

    with rb.SerialSampler(make_env, None, rb.BatchSpec(40, 3), seed=0) as sampler:
        replay = rb.Replay(sampler.schema, 400, frame_stack=3, stack_field=["a", "b"])
        for _ in range(2):
            rollout = sampler.collect()
            data = replay.get(replay.extend(rollout))
            for name in "ab":
                np.testing.assert_array_equal(data.observation[name], rollout.samples.observation[name])
                np.testing.assert_array_equal(data.next_observation[name], rollout.next_observation()[name])
            np.testing.assert_array_equal(data.first, rollout.samples.first)


def test_windows_skip_an_episode_that_is_too_far_gone():
    replay = rb.Replay(SCHEMA, 12, view=rb.Windows(4))
    play(replay, range(8), "terminated")
    play(replay, range(7, 15), "terminated")
    assert [window[0] for window in held(replay, "observation")[0]] == [7, 8, 9, 10]
    assert {name: replay.stats()[name] for name in ("rows", "episodes", "unreachable")} == {
        "rows": 10,
        "episodes": 2,
        "unreachable": 3,
    }


def test_a_huge_priority_on_a_step_that_starts_no_window_counts_for_nothing():
    replay = rb.Replay(SCHEMA, 20, view=rb.Windows(3), selector=rb.Prioritized(1, 1, 0), seed=0)
    for start, stop in ((0, 2), (2, 3), (3, 6), (6, 10)):
        steps = np.arange(start, stop)
        replay.add_episode(np.arange(start, stop + 1), steps, steps, priorities=np.where(steps == 5, 1e9, steps))
    drawn = replay.sample(200)
    assert set(zip(drawn.data.observation[0], drawn.probabilities, strict=True)) == {(s, s / 16) for s in (3, 6, 7)}


def test_burn_in_and_short_episodes_are_masked_and_empty():
    replay = rb.Replay(SCHEMA, 20, view=rb.Windows(2, burn_in=1, stride=2, pad=True))
    play(replay, [1, 2, 3, 4, 5, 6], "terminated")
    play(replay, [7, 8], "truncated")
    assert held(replay, "observation", "next_observation", "mask") == [
        [[0, 1, 2], [2, 3, 4], [0, 7, 0]],
        [[0, 2, 3], [3, 4, 5], [0, 8, 0]],
        [[False, True, True], [True, True, True], [False, True, False]],
    ]
    assert replay.stats()["unreachable"] == 1


def test_a_window_has_the_state_before_its_first_step():
    class Counting(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(20), gym.spaces.Discrete(1)

        def reset(self, seed=None, options=None):
            self.t = 0
            return 0, {}

        def step(self, action):
            self.t += 1
            return self.t, 0.0, self.t == 11, False, {}

    def policy(step):
        return rb.Decision(0 * step.observation, state=step.state + 1)

    with rb.SerialSampler(Counting, policy, rb.BatchSpec(7, 2), schema={"state": NUMBER}) as sampler:
        replay = rb.Replay(sampler.schema, 40, view=rb.Windows(4), seed=0)
        for _ in range(6):
            replay.extend(sampler.collect())
    data = replay.sample(100).data
    assert (data.state == data.observation).all() and set(data.state[0]) == set(range(8))


def test_a_skipped_rollout_cuts_even_where_the_observations_agree():
    def make_env():
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: 0 * abs(x), None)

    with rb.SerialSampler(make_env, None, rb.BatchSpec(3, 1), seed=0) as sampler:
        replay = rb.Replay(sampler.schema, 40, view=rb.Episodes())
        for index in range(4):
            rollout = sampler.collect()
            if index != 2:
                replay.extend(rollout)
    replay.cut()
    assert replay.get(replay.keys()).mask.sum(axis=0).tolist() == [6, 3]


def test_a_stream_that_fell_behind_the_ring_goes_on_in_mid_episode():
    replay = rb.Replay(SCHEMA, 6, view=rb.Episodes())
    play(replay, [0, 1, 2], source="slow")
    play(replay, range(10, 20), source="fast")
    play(replay, [2, 3, 4], "terminated", source="slow")
    assert len(replay.keys()) == 0  # its start is gone, so it is no whole episode


def test_more_sources_than_entries_cut_the_longest_silent():
    replay = rb.Replay(SCHEMA, 256, view=rb.Episodes())
    for source in range(600):
        play(replay, [source, source + 1], source=source)
        play(replay, [source + 1, source + 2], "truncated" if source % 2 else None, source=source)
    assert held(replay, "observation")[0][-2:] == [[597, 598], [599, 600]]


def test_rows_of_one_stream_are_cut_where_they_jump():
    replay = rb.Replay(SCHEMA, 20, view=rb.Transitions(2, 1))
    steps = [(0, 1), (1, 2), (10, 11), (11, 12)]
    ends = {"action": 0, "reward": 1, "terminated": False, "truncated": False}
    replay.extend([{"observation": a, "next_observation": b, **ends} for a, b in steps])
    assert held(replay, "observation", "next_observation", "reward") == [[0, 1, 10], [2, 2, 12], [2, 1, 2]]


def test_lost_steps_are_counted_until_they_are_evicted():
    replay = rb.Replay(SCHEMA, 5)
    replay.add_episode([0, 1], [0], [0])
    replay.note_lost(2, episodes=1)
    assert [replay.stats()[name] for name in ("rows", "episodes", "unreachable")] == [3, 2, 2]
    replay.add_episode(np.arange(5), [0] * 4, [0] * 4)
    assert [replay.stats()[name] for name in ("rows", "episodes", "unreachable")] == [4, 1, 0]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda r: r.add([0], [0], [0], [1], [False], [False]), "extra: is missing"),
        (lambda r: r.add([0], [0], [0], [1], [False], [False], extra=[1], other=[1]), "other: is not in the schema"),
        (lambda r: r.add(0, 0, 0, 1, False, False, extra=1), "even if B is 1"),
        (lambda r: r.add([0], [0], [0], [1, 2], [False], [False], extra=[1]), "next_observation"),
        (lambda r: r.add([0], [0], [0], [1], [2], [False], extra=[1]), "terminated"),
        (lambda r: r.add([0], [0], [0], [1], [False], [False], extra=[1], priorities=-1), "priorities"),
        (lambda r: r.add_episode([0, 1], [0, 0], [0, 0], extra=[1, 1]), "observations: got 2 for 2 steps"),
        (lambda r: r.extend({"observation": [0], "reward": [0]}), "next_observation: is missing"),
    ],
)
def test_a_refused_write_cuts_nothing(write, message):
    replay = rb.Replay({**SCHEMA, "extra": NUMBER}, 9)
    play(replay, [5, 6], extra=[1])
    before = replay._memory.block.copy()
    with pytest.raises(rb.SchemaError, match=message):
        write(replay)
    assert (replay._memory.block == before).all()


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ({"observation": NUMBER}, {}, "observation and action"),
        ({**SCHEMA, "mask": NUMBER}, {"view": rb.Episodes()}, "mask: is a field that"),
        ({**SCHEMA, "reward": NUMBER}, {}, "float32 or float64"),
        (SCHEMA, {"selector": rb.Fifo()}, "queue"),
        (SCHEMA, {"view": rb.Windows(10)}, "must be from 11"),
        (SCHEMA, {"view": "windows"}, "view must be"),
    ],
)
def test_bad_arguments(schema, options, message):
    with pytest.raises(rb.RLBuffersError, match=message):
        rb.Replay(schema, 10, **options)


def test_a_ring_too_small_for_its_streams_says_so():
    zeros = np.zeros(16, int)
    with pytest.raises(rb.ConfigError, match="too small for 16 environments"):
        rb.Replay(SCHEMA, 16).add(*[zeros] * 6)
    with pytest.warns(RuntimeWarning, match="well above 48"):
        rb.Replay(SCHEMA, 48, view=rb.Transitions(3)).add(*[zeros] * 6)


def test_what_the_stored_steps_depend_on_cannot_be_changed():
    replay = rb.Replay(SCHEMA, 9, selector=rb.Prioritized())
    for owner, name in (
        (replay.view, "n_step"),
        (rb.Windows(2), "length"),
        (replay.selector, "alpha"),
        (replay, "min_size"),
    ):
        with pytest.raises(AttributeError):
            setattr(owner, name, 3)
    with pytest.raises(rb.ConfigError, match="gamma"):
        replay.view.gamma = 7
    replay.view.gamma, replay.beta = 0.5, 1
    assert replay.get(replay.add_episode([0, 1], [0], [0])).discount == 0.5 and replay.selector.beta == 1


class Backwards(rb.View):
    def fill(self, steps, keys, data):
        steps.read(keys[::-1], data)


def test_a_view_of_ones_own_may_pass_any_slice_of_its_keys():
    replay = rb.Replay({"observation": rb.Array(), "action": rb.Array()}, 9, view=Backwards())
    assert replay.get(replay.add_episode([1, 2, 3], [0, 0], [0, 0])).observation.tolist() == [2, 1]


@pytest.mark.parametrize("reach", [rb.Reach(0), rb.Reach(behind=-1), rb.Reach(stride=1.5), rb.Reach(tails="some")])
def test_a_reach_that_means_nothing_is_refused(reach):
    view = Backwards()
    view.reach = reach
    with pytest.raises(rb.ConfigError, match="reach"):
        rb.Replay({"observation": rb.Array(), "action": rb.Array()}, 9, view=view)
