"""What the copies of a torch policy keep, share and lose, and `sync="live"`, which makes none."""

import numpy as np
import psutil
import pytest
import torch

import rlbuffers as rb
from tests.sampling.kit import KINDS, SCHEMA, Counting, Walk, actions, build

pytestmark = [pytest.mark.usefixtures("nothing_is_left"), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.offset = torch.nn.Parameter(torch.ones(1)), 0.0

    def forward(self, step):
        return (self.weight * getattr(self.weight, "scale", 1) + self.offset).expand(len(step.first))


class Normalising(Scaled):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))
        self.update, self.calls, self.seen, self.mean = update, 0, [], np.zeros(1)

    def forward(self, step):
        action = (self.count + self.calls + len(self.seen) + float(self.mean[0])).expand(len(step.first)).clone()
        self.update(self)
        return action


UPDATES = {
    "policy.count": lambda net: net.count.add_(1),
    "policy.count (replaced)": lambda net: setattr(net, "count", net.count + 1),
    "policy.count (data)": lambda net: net.count.data.add_(1),
    "policy.calls": lambda net: setattr(net, "calls", net.calls + 1),
    "policy.seen": lambda net: net.seen.append(0),
    "policy.mean": lambda net: np.add(net.mean, 1, net.mean),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_workers_writes_are_undone_and_told_of_once(name):
    net = Normalising(UPDATES[name])
    with build("cpu2", policy=net, T=3) as sampler:
        with pytest.warns(RuntimeWarning, match=f"changed {name.split()[0]} while it acted.* lost") as told:
            assert actions(sampler.collect()) == [0, 1, 2]
        assert len(told) == 1
        for _ in range(2):
            assert actions(rollout := sampler.collect()) == [0, 1, 2]
        assert rollout.policy_version == 0


@pytest.mark.parametrize("name", ["policy.count", "policy.mean", "policy.seen"])
def test_a_streams_copy_in_the_caller_is_told_of_too(name):
    with build("serial", policy=Normalising(UPDATES[name]), T=3) as sampler:
        stream = sampler.stream()
        with pytest.warns(RuntimeWarning, match=name):
            assert [actions(next(stream)) for _ in range(3)] == [[0, 1, 2]] * 3
        assert name == "policy.count" or next(stream).policy_version == 0


def test_a_stream_takes_the_learners_changes_for_no_writes_of_its_copy():
    class Exploring(Normalising):
        rate = 0.0

        def forward(self, step):
            return super().forward(step) + Exploring.rate

    with build("serial", policy=(net := Exploring(id))) as sampler:
        for count, rollout in zip(range(4), sampler.stream(), strict=False):
            sampler.get_attr("steps")
            Exploring.rate, net.mean[0] = 0.0 * count, count + 1
            assert actions(rollout) == [max(count - 1, 0)]


def test_torchs_own_layers_change_nothing_in_eval_mode():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.memory = torch.nn.BatchNorm1d(3), torch.nn.LSTM(3, 1)

        def forward(self, step):
            return self.memory(self.norm(step.observation)[None])[0][0, :, 0]

    net = Recurrent().eval()
    with build("cpu2", policy=net, B=4) as sampler:
        assert [sampler.collect().policy_version for _ in range(2)] == [0, 0]
        net.train()
        with pytest.warns(RuntimeWarning, match="policy.norm.running_mean"):
            sampler.collect()


@pytest.mark.parametrize("kind", KINDS)
def test_copies_keep_the_attributes_of_a_parameter(kind):
    net = Scaled()
    net.weight.scale = 0.5
    with build(kind, policy=net) as sampler:
        assert actions(next(sampler.stream())) == [0.5]
        net.weight.scale = 0.25
        assert actions(sampler.collect()) == [0.25]


def test_workers_share_one_copy_of_a_large_policy():
    class Reading(Scaled):
        def forward(self, step):
            return sum(opponent.mean() for opponent in self.opponents).expand(len(step.first))

    net, megabytes = Reading(), []
    for count in (1, 20):
        net.opponents = [torch.ones(1 << 20) for _ in range(count)]
        with rb.CpuSampler(Walk, net, rb.BatchSpec(2, 2), workers=2, schema=SCHEMA) as sampler:
            for _ in range(3):
                assert actions(sampler.collect()) == [count]
            megabytes.append(max(psutil.Process(pid).memory_full_info().uss >> 20 for pid in sampler.call("pid")))
    assert megabytes[1] - megabytes[0] < 8


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    yield torch.nn.parallel.DistributedDataParallel(Scaled())
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_wrapper_is_a_policy_like_any_other(kind, distributed):
    distributed.module.weight.data.fill_(1)
    with build(kind, policy=distributed) as sampler:
        assert actions(sampler.collect()) == [1]
        distributed.module.weight.data += 1
        assert actions(next(sampler.stream())) == [2]


@pytest.mark.parametrize("kind", [*KINDS, "spawn"])
def test_live_follows_updates_in_place_and_counts_rollouts(kind):
    net = Scaled()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    if kind == "spawn":
        sampler = rb.CpuSampler(Counting, net, rb.BatchSpec(2, 2), schema=SCHEMA, sync="live")
    else:
        sampler = build(kind, policy=net, sync="live")
    with sampler:
        for count in range(3):
            rollout = sampler.collect()
            assert (actions(rollout), rollout.policy_version) == ([1 - count], count)
            optimizer.zero_grad()
            net.weight.sum().backward()
            optimizer.step()
        assert sampler.collect().policy_version == 3
        net.offset = 10.0
        assert actions(sampler.collect()) == [-2 if kind in ("cpu2", "spawn") else 8]
        sampler.set_policy(net)
        assert actions(sampler.collect()) == [8]
        assert len(sampler.evaluate(2)) == 2
        with pytest.raises(rb.ConfigError, match="live"):
            sampler.stream()


def test_live_in_the_caller_runs_the_very_object():
    net = Normalising(UPDATES["policy.calls"])
    with build("serial", policy=net, T=3, sync="live", schema={"policy_info": {}}) as sampler:
        assert [actions(sampler.collect()) for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    assert net.calls == 6


def test_live_reaches_workers_within_a_rollout():
    class Waiting(Scaled):
        def forward(self, step):
            self.register_buffer("steps", self.steps.add_(1))
            return self.steps.expand(len(step.first)).clone()

    net = Waiting()
    net.register_buffer("steps", torch.zeros(1))
    with build("cpu1", policy=net, T=3, sync="live", schema={"policy_info": {}}) as sampler:
        assert actions(sampler.collect()) == [1, 2, 3]
    assert net.steps.item() == 3


def test_live_tells_of_a_tensor_that_no_longer_reaches_the_workers():
    with build("cpu2", policy=(net := Normalising(id)), sync="live") as sampler:
        net.count.add_(1)
        assert actions(sampler.collect()) == [1]
        net.count = net.count + 1
        with pytest.warns(RuntimeWarning, match="policy.count was replaced"):
            assert actions(sampler.collect()) == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_live_refuses_torchscript_in_workers():
    (net := Scaled()).layer = torch.jit.script(torch.nn.Linear(1, 1))
    with pytest.raises(rb.ConfigError, match=r"policy\.layer, which is TorchScript"):
        build("cpu2", policy=net, sync="live")


@pytest.mark.parametrize("kind", ["serial", "cpu2"])
def test_the_trial_call_leaves_a_live_policy_alone(kind):
    build(kind, policy=(net := Normalising(UPDATES["policy.count"])), sync="live").close()
    assert net.count.item() == 0


def test_sync_takes_no_other_word():
    with pytest.raises(rb.ConfigError, match='"live"'):
        build("serial", sync="always")


def test_a_graphs_identity_changes_with_a_tensor_on_the_host():
    """A CUDA graph keeps what it read on the host, so the server captures again whenever the identity changes."""
    from rlbuffers.sampling.policy.tracker import Placement, PolicyTracker

    net, identities = Scaled(), []
    net.epsilon = torch.ones(1)
    tracker = PolicyTracker(net, True, Placement("caller", "cpu"), 0, set())
    for factor in (1.0, 1.0, 0.5):
        net.epsilon *= factor
        tracker.refresh()
        identities.append(tracker.snapshot().identity())
    assert identities[0] == identities[1] != identities[2]
