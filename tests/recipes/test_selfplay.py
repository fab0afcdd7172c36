"""Self-play on a game whose best moves are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.recipes import selfplay
from rlbuffers.recipes.matching import make_player
from rlbuffers.recipes.settings import SelfPlaySettings
from tests.recipes.test_replay_recipes import finish

pettingzoo = pytest.importorskip("pettingzoo")


class Nim(pettingzoo.AECEnv):
    """Move 0 takes one stone and move 1 two, and the last stone wins. The best move leaves a multiple of 3."""

    possible_agents = ("first", "second")
    seen = spaces.Dict(pile=spaces.Discrete(9), action_mask=spaces.Box(0, 1, (2,), np.int8))
    moves = spaces.Discrete(2)

    def __init__(self, piles=(7, 8)):
        self.piles = piles

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.pile, self.agents, self.agent_selection = self.random.choice(self.piles), ["first", "second"], "first"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, value) for value in (0, 0, False, False, {})
        )

    def observe(self, agent):
        return {"pile": self.pile, "action_mask": np.int8([1, self.pile > 1])}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.pile -= 1 + action
        assert self.pile >= 0
        self.agent_selection = "second" if mover == "first" else "first"
        if self.pile == 0:
            self._cumulative_rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


def new_match():
    torch.manual_seed(0)
    schema = {"observation": rb.schema_from_space(Nim.seen), "action": rb.schema_from_space(Nim.moves)}
    return selfplay.Match(make_player(schema, Nim.seen, Nim.moves, 32, 1), seats=2)


def test_self_play_finds_the_winning_moves_and_their_value():
    match = new_match()
    settings = SelfPlaySettings(steps=7200, learning_rate=1e-2, gamma=1, reward_scale=3, pool=3, pool_every=2)
    with rb.SerialSampler(Nim, match, rb.BatchSpec(5, 48), seed=0) as sampler:
        learner = selfplay.SelfPlay(sampler, match, settings)
        finish(learner, sampler)
        rows = [{"values": {"pile": pile, "action_mask": [1, pile > 1]}, "player": 0} for pile in (1, 2, 4, 5, 7, 8)]
        choice, value = match.player.distribution_and_value(
            rb.to_torch(rb.collate(sampler.schema["observation"], rows))
        )
    assert choice.mode.tolist() == [0, 1] * 3 and value.tolist() == pytest.approx([3] * 6, abs=0.5)
    is_opponent = [torch.equal(past["actor.weight"], match.opponent.actor.weight) for past in learner.pool]
    assert sorted(is_opponent) == [False, False, True]


def test_the_opponent_has_each_seat_in_turn_and_its_moves_are_not_learned(monkeypatch):
    match, learned, ppo_loss = new_match(), [], selfplay.ppo_loss
    match.player.actor.bias.data[0] = match.opponent.actor.bias.data[1] = 100
    monkeypatch.setattr(selfplay, "ppo_loss", lambda *given: learned.append(given[2][1]) or ppo_loss(*given))
    with rb.SerialSampler(lambda: Nim([8]), match, rb.BatchSpec(4, 3), seed=0) as sampler:
        rollout = sampler.collect()
        assert rollout.samples.action.T.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]]
        list(selfplay.SelfPlay(sampler, match, SelfPlaySettings(epochs=1)).learn(rollout))
    assert torch.cat(learned).tolist() == [0] * 6  # the player's 8 moves, less 2 that are still open
