"""PettingZoo's AEC environments, against a plain loop."""

import importlib
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.envs.seeds import Seeds
from tests.sampling.games import Odd, plain_loop
from tests.sampling.kit import SAMPLERS

pytestmark = [pytest.mark.usefixtures("nothing_is_left"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
STEP = ("observation", "action", "reward", "terminated", "truncated", "first", "next_observation")


def classic(name):
    return importlib.import_module(f"pettingzoo.classic.{name}").env()


def with_mask(observation, info):
    return {"seen": observation, "mask": info["action_mask"]}


def counting(step):
    """A legal move. Its state counts the player's own moves, and its info is what it was reminded of."""
    action = (step.random(5) * step.observation.values.mask).argmax(1)
    return rb.Decision(action, {"prev_action": step.prev_action, "prev_reward": step.prev_reward}, step.state + 1)


def odd(kind="serial", T=5, B=3, **options):
    schema = {"state": rb.Array((), "int64"), "env_info": {"time": rb.Array((), "int64")}}
    return SAMPLERS[kind](Odd, counting, rb.BatchSpec(T, B), seed=0, schema=schema, observe=with_mask, **options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return np.asarray(value).tolist()


def listed(steps, names=STEP):
    columns = [rb.unpad(steps[name]) if not isinstance(steps[name], np.ndarray) else steps[name] for name in names]
    return [plain(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def fed(rollouts):
    """Every stream's steps, by column and player."""
    streams = defaultdict(list)
    for rollout in rollouts:
        for (_, b, player), steps in rollout.agents.streams():
            streams[b, player] += listed(steps)
    return streams


GAMES = {
    "odd": Odd,
    "jagged": partial(Odd, jagged=True),
    **{name: partial(classic, name) for name in ("connect_four_v3", "tictactoe_v3", "leduc_holdem_v4")},
}


@pytest.mark.parametrize(
    ("game", "kind", "T"),
    [
        *((game, "serial", 7) for game in GAMES),
        ("odd", "serial", 1),
        ("odd", "gpu-ready", 2),
        ("jagged", "cpu2", 3),
        ("connect_four_v3", "cpu2", 40),
    ],
)
def test_streams_and_episodes_are_a_plain_loops_whatever_the_rollouts_length(game, kind, T):
    with SAMPLERS[kind](GAMES[game], None, rb.BatchSpec(T, 3), seed=1) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(80 // T)]
        replay = rb.Replay(sampler.agent_schema, 1000)
    streams, actions = fed(rollouts), np.concatenate([rollout.samples.action for rollout in rollouts])
    episodes = [episode for rollout in rollouts for episode in rollout.agents.episodes]
    closed = 0
    for b in range(3):
        moves, ends = plain_loop(GAMES[game](), Seeds(1).environment(b), actions[:, b])
        assert [own[1:] for own in episodes if own.env_id == b] == [end[1:] for end in sorted(ends)] != []
        for player in range(4):
            own = [move for move in moves if move["player"] == player and "reward" in move]
            assert streams[b, player] == [plain({name: move[name] for name in STEP}) for move in own]
            closed += len(own)
        for place, move in enumerate(moves):
            agents, t = rollouts[place // T].agents.samples, place % T
            assert agents.mask[t, b] == (move.get("closed_by", 10**6) // T == place // T)
            assert agents.reward[t, b] == (move["reward"] if agents.mask[t, b] else 0)
    for rollout in rollouts:
        for source, steps in rollout.agents.streams():
            replay.extend(steps, source=source)
    assert len(replay) == closed


def test_the_loser_ends_with_the_loss():
    def first_free(step):
        return step.observation.values.action_mask.argmax(1)

    with rb.SerialSampler(GAMES["tictactoe_v3"], first_free, rb.BatchSpec(7, 1)) as sampler:
        rollout = sampler.collect()
    agents = rollout.agents.samples
    assert agents.player[:, 0].tolist() == [0, 1, 0, 1, 0, 1, 0] and agents.mask.all()
    assert agents.reward[:, 0].tolist() == [0, 0, 0, 0, 0, -1, 1] and agents.terminated[5:].all()
    assert rollout.samples.terminated[:, 0].tolist() == [False] * 6 + [True]
    assert rollout.agents.episodes == [(0, 0, 4, 1.0), (0, 1, 3, -1.0)] and rollout.episodes == [(0, 7, 0.0)]


def value_of(step):
    """It depends on every input that is the player's own."""
    seen = step.observation.values.seen
    return (
        seen[..., 0]
        + seen[..., 2]
        + 10 * step.observation.player
        + step.state / 2
        + step.prev_action
        + step.prev_reward / 4
    )


@pytest.mark.parametrize("kind", ["serial", "cpu2", "gpu-groups"])
def test_memory_values_and_advantages_follow_each_players_own_moves(kind):
    T = 9
    with odd(kind, T) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(6)]
    actions = np.concatenate([rollout.samples.action for rollout in rollouts])
    moves = [plain_loop(Odd(), Seeds(0).environment(b), actions[:, b])[0] for b in range(3)]
    for index, rollout in enumerate(rollouts):
        samples, inputs, agents = rollout.samples, rollout.inputs(), rollout.agents
        assert (inputs.prev_action == samples.policy_info.prev_action).all()
        assert (inputs.prev_reward == samples.policy_info.prev_reward).all()
        assert (agents.samples.env_info.time == samples.observation.values.seen[..., 0] + 1).all()
        next_value = agents.next_values(value := value_of(inputs), value_of)
        advantage, returns = agents.gae(value, next_value, 0.9, 0.8)
        following = agents.next_observation().seen
        for b in range(3):
            later = {}  # the advantage of each player's next move
            for t, move in reversed(list(enumerate(moves[b][index * T : (index + 1) * T]))):
                previous = move["previous"] or {"action": 0, "reward": 0}
                assert (inputs.state[t, b], inputs.prev_action[t, b]) == (move["count"], previous["action"])
                assert inputs.prev_reward[t, b] == previous["reward"]
                expected = 0
                if agents.closed[t, b]:
                    seen, player = move["next_observation"], move["player"]
                    after = (
                        seen[0] + seen[2] + 10 * player + (move["count"] + 1) / 2 + move["action"] + move["reward"] / 4
                    )
                    assert next_value[t, b] == pytest.approx(after) and (following[t, b] == seen).all()
                    trace = 0 if move["terminated"] or move["truncated"] else later.get(player, 0)
                    expected = move["reward"] + 0.9 * after * (not move["terminated"]) - value[t, b] + 0.72 * trace
                    assert returns[t, b] == pytest.approx(expected + value[t, b], abs=1e-4)
                assert advantage[t, b] == pytest.approx(expected, abs=1e-4)
                later[move["player"]] = expected


def test_a_module_plays_and_is_valued_with_tensors():
    class Net(torch.nn.Module):
        def forward(self, step):
            return (step.random(7) * step.observation.values.action_mask).argmax(1)

    with SAMPLERS["cpu2"](GAMES["connect_four_v3"], Net(), rb.BatchSpec(30, 2), seed=0) as sampler:
        agents = sampler.collect().agents
        next_value = agents.next_values(value := torch.zeros(30, 2), lambda step: step.observation.player.float())
        assert agents.gae(value, next_value, 1, 1)[0].abs().max() == 1
        assert (
            sum(len(batch.reward) for batch in rb.minibatches(agents.samples, 16, mask=agents.closed))
            == agents.closed.sum()
        )
        assert all(episode.length >= 7 for episode in sampler.evaluate(3))
        sampler.collect()
        with pytest.raises(rb.RLBuffersError, match="gone"):
            list(agents.streams())


@pytest.mark.parametrize("kind", ["serial", "cpu2", "gpu-ready"])
def test_whole_games(kind):
    with odd(kind, T=3) as sampler:
        rollout = sampler.collect_episodes(6, seeds=range(6), repeats=2)
    agents, streams = rollout.agents, fed([rollout])
    assert (agents.closed == rollout.mask).all()
    assert (rollout.inputs().prev_action == rollout.samples.policy_info.prev_action).all()
    for b, (_, length, total) in enumerate(rollout.episodes):
        moves, ends = plain_loop(Odd(), b // 2, rollout.samples.action[:length, b])
        assert [own[1:] for own in agents.episodes if own.env_id == b] == sorted(end[1:] for end in ends)
        assert total == sum(end[3] for end in ends)
        for player in range(4):
            assert [step["reward"] for step in streams[b, player]] == [
                m["reward"] for m in moves if m["player"] == player
            ]


def test_a_cut_truncates_every_player_with_what_it_was_paid():
    with odd() as sampler:
        cut = sampler.collect_episodes(20, seeds=range(20), max_steps=3)
    assert (cut.agents.closed == cut.mask).all() and len(cut.agents.episodes) == 4 * 20
    for b in cut.mask[2].nonzero()[0].tolist():
        env, paid = Odd(), defaultdict(float)
        original = env._accumulate_rewards

        def accumulate(env=env, paid=paid, original=original):
            original()
            for agent, reward in env.rewards.items() if env.time else ():
                paid[agent] += reward

        env._accumulate_rewards = accumulate
        env.reset(seed=b)
        paid.update(env.rewards)
        plain_loop(env, b, cut.samples.action[:, b])
        assert [own.total_reward for own in cut.agents.episodes if own.env_id == b] == list(paid.values())
    with odd(stagger=4, T=4, B=8) as sampler:
        rollout = sampler.collect()
        assert (
            rollout.agents.closed[0].all()
            and len(rollout.agents.episodes) < rollout.samples.env_info.ended.length.sum()
        )


def test_other_fields_travel_with_a_move_that_a_later_rollout_closes():
    def extend(rollout):
        for source, steps in rollout.agents.streams(
            policy_info={"time": rollout.samples.observation.values.seen[..., 0]}
        ):
            replay.extend(steps, source=source)

    with odd(T=2) as sampler:
        replay = rb.Replay({**sampler.agent_schema, "policy_info": {"time": rb.Array(())}}, 1000)
        for _ in range(20):
            extend(sampler.collect())
        assert len(replay) > 100
        state = sampler.state_dict()
    with odd(T=2) as sampler:
        sampler.load_state_dict(state)
        with warnings.catch_warnings(action="error"):
            extend(sampler.collect())
        sampler.collect()
        with pytest.warns(RuntimeWarning, match="same fields for every rollout"):
            extend(sampler.collect())
    batch = replay.sample(2000).data
    assert (batch.policy_info.time == batch.observation.seen[:, 0]).all()
    assert (batch.next_observation.seen[:, 1] == batch.observation.seen[:, 1]).all()


def test_a_saved_state_keeps_the_open_moves_and_each_players_memory():
    with odd() as sampler, odd("cpu2") as resumed:
        sampler.collect()
        assert resumed.load_state_dict(sampler.state_dict()).exact
        one, other = sampler.collect(), resumed.collect()
        assert fed([one]) == fed([other]) and one.samples.env_info.carried.length.any()
        assert (one.samples.state == other.samples.state).all()


class Vanishing(Odd):
    def step(self, action):
        self.agents = []


class Lingering(Odd):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("make_env", "options", "words"),
    [
        (Vanishing, {}, r"step\(None\)"),
        (Lingering, {}, "_was_dead_step"),
        (Odd, {"maxima": {"max_agents": 4}}, "only the mover"),
        (Odd, {"schema": {"reward": rb.Array((2,))}}, "one agent"),
        ([Odd, "CartPole-v1"], {}, "one kind"),
    ],
)
def test_refusals(make_env, options, words):
    with pytest.raises(rb.RLBuffersError, match=words), rb.SerialSampler(make_env, None, (30, 2), **options) as sampler:
        sampler.collect()


def test_a_plain_replay_and_a_log_say_that_a_game_has_players(tmp_path):
    with rb.SerialSampler(GAMES["tictactoe_v3"], None, rb.BatchSpec(30, 2), seed=0) as sampler:
        rollout = sampler.collect()
    with pytest.raises(rb.SchemaError, match=r"agents\.streams"):
        rb.Replay(sampler.agent_schema, 100).extend(rollout)
    with pytest.warns(RuntimeWarning, match=r"agents\.streams"):
        rb.Replay(sampler.schema, 100).extend(rollout)
    with rb.RunLog(tmp_path) as log:
        log.add(rollout)
        row = log.write()
    totals = [episode.total_reward for episode in rollout.agents.episodes if episode.player == 1]
    assert row["Return1Average"] == pytest.approx(np.mean(totals)) == -row["Return0Average"]
    assert not any("env_info" in name for name in row)
