"""Turn-based games with every oddity, and the plain AEC loop that the samplers must agree with."""

import copy
from collections import defaultdict

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Odd(AECEnv):
    """Four players in a random order. They move twice in a row, are paid before their first move, leave early by either
    flag, and the last never moves. Each sees [time, its index, a random number], always in the same array."""

    possible_agents = ("a", "b", "c", "idle")

    def __init__(self, jagged=False):
        self.jagged, self.memory = jagged, np.zeros(3, np.float32)

    def observation_space(self, agent):
        return spaces.Sequence(spaces.Box(0, 99, ()), stack=True) if self.jagged else spaces.Box(0, 99, (3,))

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.time, self.length = list(self.possible_agents), 0, self.rng.integers(1, 15)
        self.rewards = {agent: float(self.rng.integers(3)) for agent in self.agents}
        self._cumulative_rewards = dict(self.rewards)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.choose()

    def choose(self):
        self.noise, mask = self.rng.random(), (self.rng.permutation(5) < 2).astype(np.int8)
        self.infos = {agent: {"action_mask": mask, "time": self.time} for agent in self.agents}
        if movers := [a for a in self.agents[:-1] if not (self.terminations[a] or self.truncations[a])]:
            self.agent_selection = str(self.rng.choice(movers))

    def observe(self, agent):
        self.memory[:] = self.time, self.possible_agents.index(agent), self.noise
        return self.memory[: 1 + self.time % 3] if self.jagged else self.memory

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert self.infos[agent]["action_mask"][action], "an illegal move"
        self.time, self._cumulative_rewards[agent] = self.time + 1, 0
        self.rewards = {each: float(self.rng.integers(-2, 3) + action) for each in self.agents}
        self._accumulate_rewards()
        leaving = [self.rng.choice(self.agents[:-1])] if self.rng.random() < 0.2 else []
        over = self.time == self.length or (leaving and len(self.agents) == 2)
        for each in self.agents if over else leaving:
            (self.terminations if self.rng.random() < 0.5 else self.truncations)[each] = True
        self.choose()
        self._deads_step_first()


def plain_loop(env, seed, actions):
    """Play `actions` in order, through as many games as they make.

    The result has a dict for each move, which gets its outcome when that comes, and each player's episodes.
    """
    moves, episodes, actions = [], [], list(actions)
    env.reset(seed=seed)
    while True:
        latest, totals, counts = {}, defaultdict(float), defaultdict(int)
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = copy.deepcopy(env.last())
            player = env.possible_agents.index(agent)
            totals[agent] += reward
            if agent in latest:
                outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
                latest[agent] |= {**outcome, "next_observation": observation, "closed_by": len(moves) - 1}
            if terminated or truncated:
                episodes.append((len(moves) - 1, player, counts[agent], totals[agent]))
                env.step(None)
            elif len(moves) == len(actions):
                return moves, episodes
            else:
                move = {"observation": observation, "action": actions[len(moves)], "first": agent not in latest}
                moves.append(move | {"player": player, "previous": latest.get(agent), "count": counts[agent]})
                latest[agent], counts[agent] = moves[-1], counts[agent] + 1
                env.step(move["action"])
        env.reset()
