"""Play a routing run's policy and a random one on larger maps: python scripts/larger_maps.py RUN [--help]"""

from __future__ import annotations

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

import rlbuffers as rb
from rlbuffers.cli.evaluation import comparison
from rlbuffers.recipes.matching import make_agent
from rlbuffers.recipes.routing import Routing


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder that rlbuffers train wrote")
    parser.add_argument("--towns", type=int, nargs=2, default=(40, 100), help="the least and the most")
    parser.add_argument("--vehicles", type=int, nargs=2, default=(5, 20), help="the least and the most")
    parser.add_argument("--episodes", type=int, default=500, help="for each policy")
    options = parser.parse_args(arguments)
    checkpoints = sorted(options.run.glob("checkpoint-*/learner.pt"))
    if not checkpoints:
        parser.error(f"{options.run} has no checkpoint. Make one with rlbuffers train configs/routing_jagged.toml.")
    settings = json.loads((options.run / "params.json").read_text(encoding="utf-8"))["learner"]

    torch.set_num_threads(settings["threads"])
    make_env = partial(Routing, options.towns, options.vehicles)
    with rb.SerialSampler(make_env, None, rb.BatchSpec(T=1, B=50)) as sampler:
        agent = make_agent(sampler.schema, None, None, settings["hidden"], settings["layers"])
        agent.load_state_dict(torch.load(checkpoints[-1], map_location="cpu")["agent"])
        learned, random = (
            np.array([episode.total_reward for episode in sampler.evaluate(options.episodes, policy=policy, seed=1)])
            for policy in (agent.eval(), agent.random_policy)
        )
    print(comparison(learned, random, None))


if __name__ == "__main__":
    main()
