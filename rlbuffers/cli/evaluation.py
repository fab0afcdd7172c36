"""The end of a run: its policy and a random one play the same unseen instances."""

from __future__ import annotations

import math

import numpy as np

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.cli.config import Config
from rlbuffers.cli.learners import acting_policy
from rlbuffers.core.text import format_table
from rlbuffers.envs.seeds import Seeds
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.selfplay import AgainstRandom, Match
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.sampler import Sampler

_MAX_STEPS = 10_000  # a policy may never end an episode that has no time limit


def evaluate(config: Config, sampler: Sampler, agent: Agent) -> str:
    """The comparison to print. This replaces the sampler's policy, and may cut its episodes."""
    agent.eval()
    if isinstance(agent, Match):
        return _against_random_players(config, sampler, agent)
    if config.env.success:
        return _with_successes(config, sampler, agent, config.env.success)
    returns = []
    for policy in (acting_policy(config.sampler, agent), agent.random_policy):
        sampler.set_policy(policy)
        episodes = sampler.evaluate(config.learner.eval_episodes, max_steps=_MAX_STEPS, seed=config.sampler.seed)
        returns.append(np.array([episode.total_reward for episode in episodes]))
    return comparison(returns[0], returns[1], config.env.cost)


def comparison(learned: np.ndarray, random: np.ndarray, cost: str | None) -> str:
    """A table of two policies' returns on the same instances. `cost` is a name for minus the return."""
    rows = [("policy", f"mean {cost or 'return'}", "standard error")]
    for name, returns in (("learned", learned), ("random", random)):
        error = returns.std(ddof=1) / math.sqrt(len(returns))
        rows.append((name, f"{-returns.mean() if cost else returns.mean():.2f}", f"{error:.2f}"))
    wins, losses = (learned > random).sum(), (learned < random).sum()
    return (
        f"On {len(learned)} unseen instances:\n{format_table(rows)}\n"
        f"The learned policy is better on {wins}, equal on {len(learned) - wins - losses} and worse on {losses}."
    )


def _with_successes(config: Config, sampler: Sampler, agent: Agent, key: str) -> str:
    """The comparison, and the share of episodes whose last step has `info[key]`."""
    returns, shares = [], []
    for policy in (acting_policy(config.sampler, agent), agent.random_policy):
        rollout = _unseen_episodes(config, sampler, policy)
        last_steps = rollout.mask.sum(0) - 1, np.arange(config.learner.eval_episodes)
        returns.append(rollout.samples.reward.sum(0, dtype=np.float64))
        shares.append((rollout.samples.env_info[key][last_steps] != 0).mean())
    return (
        f"{comparison(returns[0], returns[1], config.env.cost)}\n"
        f"It ends in success on {shares[0]:.0%} of them, and the random policy on {shares[1]:.0%}."
    )


def _against_random_players(config: Config, sampler: Sampler, match: Match) -> str:
    """The comparison for one seat of each game, taken in turn, and then the learned policy's results by seat."""
    games = np.arange(config.learner.eval_episodes)
    seats, totals = games % match.seats, np.zeros((2, len(games), match.seats))
    for policy, own_totals in zip((AgainstRandom(match.player, match.seats), None), totals, strict=True):
        for episode in _unseen_episodes(config, sampler, policy).agents.episodes:
            own_totals[episode.env_id, episode.player] = episode.total_reward
    learned, random = totals[:, games, seats]
    best_other = np.where(seats[:, None] == np.arange(match.seats), -np.inf, totals[0]).max(1)
    rows: list[tuple[str, ...]] = [("seat", "games", "won", "drawn", "lost")]
    for seat in np.unique(seats):
        lead = (learned - best_other)[seats == seat]
        rows.append((str(seat), str(len(lead)), *(f"{end.mean():.1%}" for end in (lead > 0, lead == 0, lead < 0))))
    return f"{comparison(learned, random, config.env.cost)}\n\nIts games against random players:\n{format_table(rows)}"


def _unseen_episodes(config: Config, sampler: Sampler, policy: Policy | None) -> Rollout:
    count, seeds = config.learner.eval_episodes, Seeds(config.sampler.seed, evaluation=True)
    sampler.set_policy(policy)
    return sampler.collect_episodes(count, seeds=[seeds.environment(i) for i in range(count)], max_steps=_MAX_STEPS)
