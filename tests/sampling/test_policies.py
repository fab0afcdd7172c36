"""What a policy sees, and which version of it acts."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.sampling.kit import KINDS, NUMBER, Constant, Counting, actions, build, uniform

pytestmark = pytest.mark.parametrize("kind", KINDS)
LEVEL = 1


def from_global(step):
    return np.full(len(step.first), LEVEL)


class Net(torch.nn.Module):
    """Acts the sum of a weight, a buffer, an attribute and 1000 in training mode."""

    def __init__(self, ballast=0):
        super().__init__()
        self.weight, self.epsilon = torch.nn.Parameter(torch.ones(())), 0
        self.register_buffer("offset", torch.zeros(3, 2)[:1, 0])
        self.register_buffer("ballast", torch.full((ballast,), torch.nan), persistent=False)
        self.eval()

    def forward(self, step):
        assert isinstance(step.observation, torch.Tensor) and not torch.is_grad_enabled()
        return (self.weight + self.offset + self.epsilon + 1000 * self.training).expand(len(step.first))


def acted(rollout):
    return actions(rollout), rollout.policy_version


@pytest.mark.parametrize("ballast", [0, 50_000])
def test_every_change_to_a_module_is_followed(kind, ballast):
    net = Net(ballast)
    changes = [
        (lambda: None, 1, 0),
        (lambda: None, 1, 0),
        (lambda: net.weight.data.add_(1), 2, 1),
        (lambda: net.offset.add_(10), 12, 2),
        (lambda: setattr(net, "epsilon", 100), 112, 3),
        (net.train, 1112, 4),
        (lambda: setattr(net, "weight", torch.nn.Parameter(torch.zeros(()))), 1110, 5),
        (lambda: net.weight.backward(), 1110, 5),
    ]
    with build(kind, policy=net) as sampler:
        for change, action, version in changes:
            change()
            assert acted(sampler.collect()) == ([action], version)


def test_objects_closures_and_globals_are_followed(kind, monkeypatch):
    constant, level = Constant(1), 1

    def closure(step):
        return np.full(len(step.first), level)

    for policy in (constant, closure, from_global):
        constant.value = level = 1
        monkeypatch.setitem(globals(), "LEVEL", 1)
        with build(kind, policy=policy) as sampler:
            assert [acted(sampler.collect()) for _ in range(2)] == [([1], 0)] * 2
            constant.value = level = 2
            monkeypatch.setitem(globals(), "LEVEL", 2)
            assert acted(sampler.collect()) == ([2], 1)


def test_a_class_sent_by_value_keeps_its_version(kind):
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTM(3, 1)

        def forward(self, step):
            return rb.Decision(self.cell(step.observation[None])[0][0, :, 0], {"id": step.env_id})

    with build(kind, policy=Local()) as sampler:
        assert [sampler.collect().policy_version for _ in range(3)] == [0, 0, 0]
        assert sampler.collect().samples.policy_info.id.tolist() == [[0, 1, 2]] * 4


def test_a_parametrized_module_is_followed(kind):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 1))

        def forward(self, step):
            return self.layer.weight.norm().round().expand(len(step.first))

    net = Normed()
    with build(kind, policy=net) as sampler:
        for size, take in ((2, sampler.collect), (3, sampler.collect), (4, sampler.stream().__next__)):
            net.layer.parametrizations.weight.original0.data.fill_(size)
            assert actions(take()) == [size]


@pytest.mark.parametrize("sync", [True, False])
def test_lazy_layers_get_the_same_weights_everywhere(kind, sync):
    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.LazyLinear(1)

        def forward(self, step):
            return self.layer(0 * step.observation)[:, 0]

    first, second = Lazy(), Lazy()
    with build(kind, policy=first, sync=sync) as sampler:
        assert acted(sampler.collect()) == ([first.layer.bias.item()], 0)
        sampler.set_policy(second)
        assert acted(next(sampler.stream())) == ([second.layer.bias.item()], 1)


def test_inference_mode_may_come_and_go(kind):
    net = Net()
    with torch.inference_mode():
        sampler = build(kind, policy=net)
        sampler.collect()
    with sampler:
        net.weight.data.add_(1)
        assert acted(next(sampler.stream())) == ([2], 1)


@pytest.mark.parametrize("make", [Net, partial(Constant, 1)])
def test_without_sync_changes_are_ignored_until_set_policy(kind, make):
    policy = make()
    with build(kind, policy=policy, sync=False) as sampler:
        policy.value, policy.epsilon = 5, 4
        assert [acted(sampler.collect()), acted(next(sampler.stream()))] == [([1], 0)] * 2
        sampler.set_policy(policy)
        assert acted(sampler.collect()) == ([5], 1)


def test_set_policy_goes_between_all_kinds(kind):
    def informed(step):
        return rb.Decision(Constant(2)(step), {"seven": Constant(7)(step)}, step.state + 1)

    with build(kind, policy=informed, schema={"state": NUMBER}) as sampler:
        assert sampler.schema["policy_info"] == {"seven": NUMBER}
        assert sampler.collect().samples.state[:, 0].tolist() == [0, 1, 2, 0]
        sampler.set_policy(None)
        rollout = sampler.collect()
        assert len(actions(rollout)) == 12
        assert not rollout.samples.policy_info.seven.any() and not rollout.samples.state[1:].any()
        sampler.set_policy(informed)
        assert acted(sampler.collect()) == ([2], 2)
        sampler.set_policy(Net())
        with pytest.raises(rb.SchemaError, match=r"policy_info.seven: is missing"):
            sampler.collect()


@pytest.mark.parametrize("make", [partial(Net, 50_000), partial(Constant, 1)])
def test_a_stream_is_exactly_one_version_behind(kind, make):
    policy, seen = make(), []
    with build(kind, policy=policy, T=30) as sampler:
        for rollout in itertools.islice(sampler.stream(), 5):
            policy.value = 2 + rollout.index
            getattr(policy, "weight", torch.zeros(())).data.add_(1)
            seen.append(acted(rollout))
    assert seen == [([1], 0), ([1], 0), ([2], 1), ([3], 2), ([4], 3)]


def test_leaving_a_stream(kind):
    policy = Constant(1)
    with build(kind, partial(Counting, 99), policy) as sampler:
        next(sampler.stream())
        rollout = sampler.collect()
        assert (rollout.index, rollout.samples.observation[0, 0].tolist()) == (1, [0, 4, 1])
        next(sampler.stream())
        policy.value = 2
        rollout = sampler.collect()
        assert (rollout.index, actions(rollout)) == (4, [2])
        assert rollout.samples.first[0].all() and rollout.samples.observation[0, 0].tolist() == [1, 0, 0]


def test_a_stream_goes_on_through_other_calls(kind):
    with build(kind, partial(Counting, 99), uniform) as sampler:
        for rollout in itertools.islice(sampler.stream(), 3):
            assert sampler.get_attr("steps") == [4 * rollout.index + 8] * 3
            assert len(sampler.evaluate(2, max_steps=3)) == 2
            assert rollout.samples.observation[:, 0, 1].tolist() == [4 * rollout.index + t for t in range(4)]


@pytest.mark.parametrize("name", ["observation", "prev_action", "prev_reward", "first", "state", "env_id"])
@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_a_step_is_read_only(kind, name, base):
    class Scribbler(base):
        def __call__(self, step):
            getattr(step, name)[0] = 1

    with pytest.raises((ValueError, rb.RLBuffersError), match="read-only"):
        build(kind, policy=Scribbler(), schema={"state": NUMBER})


def test_random_depends_on_seed_environment_step_and_call(kind):
    def draws(step):
        return rb.Decision(step.prev_reward, {"one": step.random(2), "two": step.random(2)})

    class Draws(torch.nn.Module):
        forward = staticmethod(draws)

    def numbers(kind, policy, T, B, seed):
        with build(kind, policy=policy, T=T, B=B, seed=seed) as sampler:
            return np.concatenate([np.stack(list(sampler.collect().samples.policy_info), 2) for _ in range(60 // T)])

    drawn = numbers(kind, draws, 20, 5, 0)
    assert len(np.unique(drawn)) == drawn.size and drawn.min() > 0 and drawn.max() < 1
    assert abs(drawn.mean() - 0.5) < 0.04
    np.testing.assert_array_equal(drawn[:, :2], numbers("serial", draws, 3, 2, 0))
    np.testing.assert_array_equal(drawn.astype(np.float32), numbers(kind, Draws(), 30, 5, 0))
    assert not np.isin(numbers(kind, draws, 20, 5, 1), drawn).any()


@pytest.mark.parametrize("source", ["numpy", "torch", "own"])
def test_generators_repeat_neither_across_workers_nor_rollouts(kind, source):
    rng = np.random.default_rng(0)

    def policy(step):
        return {"numpy": np.random.rand, "torch": torch.rand, "own": rng.random}[source](len(step.first))

    with build(kind, policy=policy, B=4) as sampler:
        drawn = [actions(rollout) for rollout in itertools.islice(sampler.stream(), 3)]
    assert len(np.unique(np.concatenate(drawn))) > 44


def test_a_policy_that_cannot_be_pickled_runs_only_in_the_caller(kind):
    policy = Constant(1)
    policy.lock = threading.Lock()
    with pytest.raises(rb.ConfigError, match="cannot be pickled"), build(kind, policy=policy) as sampler:
        assert actions(sampler.collect()) == [1] and not kind.startswith("cpu")
        next(sampler.stream())


def test_state_must_match_its_declaration(kind):
    for policy, schema in ((uniform, {"state": NUMBER}), (lambda s: rb.Decision(uniform(s), state=uniform(s)), {})):
        with pytest.raises(rb.SchemaError, match=r"^state: "), build(kind, None, policy, schema=schema) as sampler:
            sampler.collect()
