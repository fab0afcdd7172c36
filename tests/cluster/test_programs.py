"""Whole programs on a cluster: joining it, the commands, the recipe and the manual."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rlbuffers as rb
from tests.cli.commands import CONFIGS, run, sets
from tests.cluster.kit import nothing_reserved, output_of, until
from tests.test_docs import ROOT, blocks

REFUSALS = """
    import os, signal, socket, sys, threading
    from ray._private import node
    from rlbuffers.cluster import joining
    original = node.Node.__init__
    node.Node.__init__ = lambda self, *a, head, **k: os._exit(9) if head else original(self, *a, head=head, **k)
    signal.signal(signal.SIGTERM, print)

    def hide_rays_resolver():  # as a later Ray might
        sys.modules["ray._private.services"] = None

    def attempt(address=None):
        try:
            rb.RaySampler("CartPole-v1", None, rb.BatchSpec(1, 1), address=address)
        except rb.RLBuffersError as error:
            print(type(error).__name__, str(error).splitlines()[0])
        assert signal.getsignal(signal.SIGTERM) is print
"""


def test_a_missing_cluster_or_a_wrong_token_is_an_error_and_starts_no_head(cluster, tmp_path):
    code = """
    attempt()
    attempt("10.77.0.1:1")
    attempt("10.77.0.99:6379")
    with socket.create_server(("10.77.0.1", 7000)) as server:
        threading.Thread(target=lambda: server.accept()[0].sendall(b"HTTP/1.1 400 Bad Request")).start()
        attempt("10.77.0.1:7000")
        joining._CONNECTING = 0.1
        attempt("10.77.0.1:7000")  # which now says nothing
    joining._CONNECTING = 30
    attempt("10.77.0.1")
    attempt("local")

    hide_rays_resolver()
    attempt("10.77.0.1:1")
    attempt()

    os.environ["RAY_ADDRESS"] = "local"
    attempt()
    """
    lines = output_of(REFUSALS + code, env={**os.environ, "RAY_AUTH_TOKEN": "0" * 64}).splitlines()
    expected = [
        "ClusterError The Ray cluster at 10.77.0.1:6379 did not accept this process's token",
        "ClusterError No Ray cluster answers at 10.77.0.1:1",
        "ClusterError No Ray cluster answers at 10.77.0.99:6379",
        *["ClusterError A program listens at 10.77.0.1:7000"] * 2,
        "ConfigError The Ray address is '10.77.0.1'",
        "ConfigError The Ray address is 'local'",
        "ClusterError No Ray cluster answers at 10.77.0.1:1",
        "ClusterError The Ray cluster on this machine did not accept this process's token",
        "ConfigError The Ray address is 'local'",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected

    # Where it can see no process of Ray's, and none of its files.
    alone, environment = ["unshare", "--pid", "--fork", "--mount-proc"], {**os.environ, "RAY_TMPDIR": str(tmp_path)}
    code = '    attempt(), attempt("10.77.0.1:6379"), hide_rays_resolver(), attempt()'
    missing, outside, unresolved = output_of(REFUSALS + code, alone, env=environment).splitlines()
    assert "No Ray cluster is running" in missing and missing == unresolved and "is not a node of" in outside
    command = [*alone, sys.executable, "-m", "rlbuffers", "train", CONFIGS / "cartpole.toml", *sets("sampler.kind=ray")]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert result.returncode and "No Ray cluster is running" in result.stderr and "Traceback" not in result.stderr

    with pytest.raises(rb.ConfigError, match=r"has joined 10\.77\.0\.1:6379"):
        rb.connect("any", address="10.77.0.1:1")


@pytest.mark.slow
def test_a_config_selects_ray(cluster, tmp_path):
    small = sets("sampler.kind=ray", "sampler.workers=1", "learner.steps=2000", "learner.eval_episodes=2")
    result = run("train", CONFIGS / "cartpole.toml", *small, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "RaySampler" in result.stdout and "actors=1, workers=1" in result.stdout
    result = run("collect", CONFIGS / "cartpole.toml", *small[:4], "--steps", 100, "--out", "steps", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(rb.load_dataset(tmp_path / "steps")) == 100


@pytest.mark.slow
def test_the_recipe_learns_from_two_collectors_at_the_set_rate(cluster):
    import gymnasium as gym
    import torch

    from rlbuffers.recipes import apex
    from rlbuffers.recipes.matching import make_q_agent
    from rlbuffers.recipes.settings import DqnSettings

    class Matching(gym.Env):
        """Pays for naming the sign of what it showed, ten times an episode."""

        observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.left, self.shown = 10, self.np_random.uniform(-1, 1, 1).astype(np.float32)
            return self.shown, {}

        def step(self, action):
            reward, self.left = float(action == (self.shown[0] > 0)), self.left - 1
            self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
            return self.shown, reward, not self.left, False, {}

    torch.manual_seed(0)
    torch.set_num_threads(1)
    with rb.SerialSampler(Matching, None, rb.BatchSpec(16, 4), seed=0) as judge:
        agent = make_q_agent(judge.schema, Matching.observation_space, Matching.action_space, 16, 1)
        settings = DqnSettings(steps=2560, updates=8, minibatch=32, n_step=1, gamma=0, warmup=128, learning_rate=0.02)
        with pytest.raises(rb.ConfigError, match="capacity must be at least"):
            next(apex.train(Matching, agent, judge.spec, DqnSettings(capacity=1000, warmup=1000)))
        reports = list(apex.train(Matching, agent, judge.spec, settings, collectors=2))
        assert np.mean([episode.total_reward for episode in judge.evaluate(40, policy=agent.eval())]) > 9
    assert reports[-1].steps == 2560 and sum(len(report.returns) for report in reports) == 256
    assert 8 * (40 - 6) <= reports[-1].updates <= 8 * 40
    until(nothing_reserved)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["clusters.md", "guides/cluster.md"])
def test_the_manuals_examples_run(cluster, tmp_path, page):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks(ROOT / "docs" / page, "py")), encoding="utf-8")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "rb.RaySampler" in script.read_text()
