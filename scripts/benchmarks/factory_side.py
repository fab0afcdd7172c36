"""Sample Factory's PPO on HalfCheetah, as a command: python -m benchmarks.factory_side [its arguments].

It runs in Sample Factory's environment, and leaves the last episodes' returns in TRAIN_DIR/returns.json.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.workloads import WORKLOADS

# Sample Factory was written for Gymnasium 0.29, whose wrappers passed on attributes, but which has no HalfCheetah-v5.
gym.Wrapper.__getattr__ = lambda self, name: getattr(object.__getattribute__(self, "env"), name)


class Cheetahs(gym.Env):
    """Several environments as the agents of one, which is its fastest form: that spares it a tensor for each."""

    is_multiagent = True

    def __init__(self, _name: str, cfg: Any, *_: Any) -> None:
        self.num_agents, self._infos = cfg.agents, [{} for _ in range(cfg.agents)]
        self._first_seed = 1000 * cfg.seed
        makers, mode = [WORKLOADS["halfcheetah"].make_peer_env] * cfg.agents, gym.vector.AutoresetMode.SAME_STEP
        self._envs = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
        self.observation_space, self.action_space = self._envs.single_observation_space, self._envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """`seed` is the number of this group of environments."""
        return self._envs.reset(seed=self._first_seed + (seed or 0) * self.num_agents)[0], self._infos

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, _ = self._envs.step(actions.clip(-1, 1))
        return observations, rewards, terminated, truncated, self._infos


def main() -> int:
    parser, known = parse_sf_args()
    parser.add_argument("--agents", type=int, required=True)
    parser.set_defaults(lr_schedule="linear_decay")  # as its MuJoCo example does; the command line refuses it
    register_env(known.env, Cheetahs)
    cfg, runner = make_runner(parse_full_cfg(parser))
    status = runner.init() or runner.run()
    returns = runner.policy_avg_stats.get("reward", [[]])[0]
    Path(cfg.train_dir, "returns.json").write_text(json.dumps(list(map(float, returns))))
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
