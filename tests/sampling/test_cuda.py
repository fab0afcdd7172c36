"""The CUDA layer. These need a GPU, but not gymnasium."""

import itertools
import multiprocessing
import warnings

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.buffers.cuda import PageLock
from rlbuffers.core.tree import leaves

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

MODES = pytest.mark.parametrize(("groups", "cuda_graph"), list(itertools.product([1, 2], [False, True])))
SPEC = rb.BatchSpec(T=6, B=5)
NUMBER = rb.Array((), "int64")


def echo_env():
    """Made inside a function so that it travels by value, and workers import neither torch nor pytest."""

    class Echo:
        def reset(self, seed=None):
            self.steps = 0
            return {"count": 0, "echo": -1, "bulk": np.zeros(200_000, np.uint8)}, {}

        def step(self, action):
            self.steps += 1
            bulk = np.full(200_000, self.steps % 256, np.uint8)
            return {"count": self.steps, "echo": action, "bulk": bulk}, float(action), False, False, {}

    return Echo


ECHO = {"observation": {"count": NUMBER, "echo": NUMBER, "bulk": rb.Array(200_000, "uint8")}, "action": NUMBER}


def graph_env():
    class Graphs:
        def reset(self, seed=None):
            if seed is not None:
                self.rng = np.random.default_rng(seed)
            return self.observe(), {}

        def observe(self):
            self.nodes, edges = int(self.rng.integers(1, 6)), int(self.rng.integers(9))
            nodes = self.rng.integers(9, size=(self.nodes, 2)).astype(np.float32)
            return {"nodes": nodes, "links": self.rng.integers(self.nodes, size=(edges, 2))}

        def step(self, action):
            assert action.shape == (self.nodes,)
            return self.observe(), float(action.sum()), self.rng.random() < 0.2, self.rng.random() < 0.1, {}

    return Graphs


GRAPHS = {
    "observation": rb.Graph(rb.Array((2,), "float32"), max_nodes=5, max_edges=8),
    "action": rb.Ragged((5,), "float32", pad=-1),
    "state": NUMBER,
}


class Counter(torch.nn.Module):
    """Acts the step's number plus its offsets, behind a kernel that takes about a millisecond."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.offset = 0

    def forward(self, step):
        if step.first.is_cuda:
            torch.cuda._sleep(2_000_000)
        action = step.observation.count + self.weight.long() + self.offset
        return rb.Decision(action, {"last_byte": step.observation.bulk[:, -1].clone()})


class PerNode(torch.nn.Module):
    """Uses every input, with arithmetic that is exact on any device."""

    def forward(self, step):
        nodes = step.observation.nodes
        action = nodes.values.sum(-1) + (step.random(5) * 8).floor() + step.state[:, None]
        seen = {"previous": step.prev_action, "reward": step.prev_reward, "first": step.first, "env": step.env_id}
        return rb.Decision(rb.Padded(action, nodes.length), {**seen, "noise": step.random(3)}, step.state + 1)


def on_gpu(env, policy, schema, **options):
    return rb.GpuSampler(env(), policy, SPEC, workers=2, device="cuda", seed=3, schema=schema, **options)


def as_bytes(rollout):
    parts = [rollout.samples, rollout.final_observations(), rollout.bootstrap_observation]
    return [leaf.tobytes() for leaf in leaves(parts)]


@MODES
def test_every_echo_matches_behind_a_slow_kernel(groups, cuda_graph):
    with on_gpu(echo_env, Counter().cuda(), ECHO, groups=groups, cuda_graph=cuda_graph) as sampler:
        for index in range(3):
            rollout = sampler.collect()
            expected = np.tile(np.arange(SPEC.T)[:, None] + index * SPEC.T, SPEC.B)
            np.testing.assert_array_equal(rollout.samples.action, expected)
            np.testing.assert_array_equal(rollout.next_observation().echo, expected)
            np.testing.assert_array_equal(rollout.samples.policy_info.last_byte, expected)


@MODES
@pytest.mark.parametrize("streaming", [False, True])
def test_gives_the_serial_samplers_bytes(groups, cuda_graph, streaming):
    with rb.SerialSampler(graph_env(), PerNode(), SPEC, seed=3, schema=GRAPHS) as serial:
        expected, episodes = [as_bytes(serial.collect()) for _ in range(4)], serial.evaluate(7)
    with on_gpu(graph_env, PerNode(), GRAPHS, groups=groups, cuda_graph=cuda_graph) as sampler:
        rollouts = sampler.stream() if streaming else iter(sampler.collect, None)
        assert [as_bytes(rollout) for rollout in itertools.islice(rollouts, 4)] == expected
        assert sampler.evaluate(7) == episodes


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_follows_weights_and_plain_attributes(home, cuda_graph):
    policy = Counter().to(home)

    def shift():
        samples = sampler.collect().samples
        return set((samples.action - samples.observation.count).flat)

    with on_gpu(echo_env, policy, ECHO, cuda_graph=cuda_graph) as sampler:
        assert shift() == {0}
        with torch.no_grad():
            torch.cuda._sleep(200_000_000)  # the update is still queued when the rollout is asked for
            policy.weight += 10
        assert shift() == {10}
        policy.offset = 100
        assert shift() == {110}
        policy.weight = torch.nn.Parameter(torch.tensor(20.0, device=home))
        assert shift() == {120}
    assert policy.weight.device.type == home


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_stream_is_one_version_behind_a_learner_on_the_same_gpu(cuda_graph):
    policy, seen = Counter().cuda(), []
    with on_gpu(echo_env, policy, ECHO, groups=2, cuda_graph=cuda_graph) as sampler:
        for rollout in itertools.islice(sampler.stream(), 5):
            seen.append(
                (rollout.policy_version, set((rollout.samples.action - rollout.samples.observation.count).flat))
            )
            with torch.no_grad():
                policy.weight += 1 + 0 * torch.rand((), device="cuda")
    assert seen == [(0, {0}), (0, {0}), (1, {1}), (2, {2}), (3, {3})]


@pytest.mark.parametrize("kind", [rb.SerialSampler, rb.CpuSampler])
def test_cpu_samplers_follow_a_module_that_learns_on_the_gpu(kind):
    policy = Counter().cuda()
    with kind(echo_env(), policy, rb.BatchSpec(2, 2), schema=ECHO) as sampler:
        sampler.collect()
        with torch.no_grad():
            policy.weight += 10
        rollout = sampler.collect()
        assert rollout.samples.action.tolist() == [[12, 12], [13, 13]]
        value = torch.zeros(2, 2, device="cuda")
        next_value = rollout.next_values(value, lambda step: step.observation.count * policy.weight)
        assert next_value.is_cuda and next_value.tolist() == [[0, 0], [40, 40]]


def test_the_arena_is_page_locked_until_the_sampler_closes():
    with warnings.catch_warnings(action="error", category=RuntimeWarning), on_gpu(echo_env, Counter(), ECHO) as sampler:
        bulk = rb.to_torch(sampler.collect().samples).observation.bulk
        assert bulk.is_pinned()
    assert not bulk.is_pinned()
    assert bulk[5, 0, 0] == 5


def test_a_lock_that_fails_warns_and_leaves_cuda_usable():
    from rlbuffers.buffers.arena import Arena

    arena, device = Arena.create(1 << 20), torch.device("cuda", 0)
    lock = PageLock(arena, device)
    with pytest.warns(RuntimeWarning, match="Page-locking"):
        PageLock(arena, device).release()
    assert (torch.ones(3, device=device) + 1).sum().item() == 6
    lock.release()


def test_a_policy_that_cannot_be_captured_is_refused():
    class ReadsOnTheHost(torch.nn.Module):
        def forward(self, step):
            return step.observation.count + step.observation.count.max().item()

    class ReturnsAnArray(torch.nn.Module):
        def forward(self, step):
            return np.zeros(len(step.first), np.int64)

    for policy, message in ((ReadsOnTheHost(), "cannot be captured"), (ReturnsAnArray(), "only CUDA tensors")):
        with on_gpu(echo_env, policy, ECHO, cuda_graph=True) as sampler:
            with pytest.raises(rb.ConfigError, match=message):
                sampler.collect()
            sampler.set_policy(Counter())
            assert sampler.collect().samples.action[:, 0].tolist() == list(range(SPEC.T))
    assert torch.rand(3, device="cuda").max().item() < 1


def test_a_captured_policy_draws_fresh_torch_randomness():
    class Noisy(torch.nn.Module):
        def forward(self, step):
            return torch.randint_like(step.env_id, 1 << 22)

    with on_gpu(echo_env, Noisy(), ECHO, cuda_graph=True) as sampler:
        assert len(set(sampler.collect().samples.action.flat)) == SPEC.size


def test_the_optimizers_helpers_work_on_the_device():
    with on_gpu(graph_env, PerNode(), GRAPHS) as sampler:
        samples = sampler.collect().samples
    on_device = rb.to_torch(samples, "cuda")
    nodes = on_device.observation.nodes
    assert nodes.mask.is_cuda and rb.unpack(rb.pack(nodes).values, like=nodes).values.equal(nodes.values)
    np.testing.assert_allclose(rb.masked_mean(nodes).cpu(), rb.masked_mean(samples.observation.nodes), rtol=1e-6)
    advantage, _ = rb.gae(on_device.reward, on_device.reward, on_device.reward, samples.terminated, samples.truncated)
    tree = {"samples": samples, "reward": on_device.reward, "advantage": advantage}
    batches = list(rb.minibatches(tree, 8, device="cuda", trim=True))
    assert [len(batch["advantage"]) for batch in batches] == [8, 8, 8, 6]
    assert all(batch["samples"].reward.equal(batch["reward"]) for batch in batches)
    on_device.observation[0, 0] = {"nodes": [[1, 2]], "links": [[0, 0]]}
    assert rb.unpad(on_device.observation[0, 0])["nodes"].tolist() == [[1, 2]]


@MODES
def test_a_worker_is_replaced(groups, cuda_graph):
    options = {"groups": groups, "cuda_graph": cuda_graph, "on_failure": "restart"}
    with on_gpu(echo_env, Counter().cuda(), ECHO, **options) as sampler:
        sampler.collect()
        multiprocessing.active_children()[0].kill()
        rollout = sampler.collect()
        expected = np.arange(SPEC.T)[:, None] + SPEC.T * ~np.isin(range(SPEC.B), rollout.restarts[0].envs)
        np.testing.assert_array_equal(rollout.next_observation().echo, expected)
        np.testing.assert_array_equal(sampler.collect().samples.action, expected + SPEC.T)


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"cuda_graph": True}, {"min_batch": 1}], ids=str)
def test_whole_episodes_and_ready_workers_give_the_serial_samplers_bytes(options):
    def collected(sampler):
        with sampler:
            return [as_bytes(sampler.collect_episodes(7, repeats=2)), as_bytes(sampler.collect())]

    expected = collected(rb.SerialSampler(graph_env(), PerNode(), SPEC, seed=3, schema=GRAPHS))
    assert collected(on_gpu(graph_env, PerNode(), GRAPHS, **options)) == expected
