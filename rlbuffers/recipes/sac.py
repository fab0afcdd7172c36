"""Soft actor-critic, from top to bottom: one gradient step for each environment step, with hindsight for goal tasks.

Give the sampler `sync="live"`, so that it acts with the weights as they are, and spends no time on comparing them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import rlbuffers as rb
from rlbuffers.recipes.agent import Agent, Observations
from rlbuffers.recipes.inputs import Inputs
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import SacSettings


class Mlps(nn.Module):
    """`count` ReLU networks of the same `sizes`, from [n, sizes[0]] to [count, n, sizes[-1]].

    A small network's time goes on the number of torch's operations, so the networks share one product for each layer.
    """

    def __init__(self, count: int, sizes: list[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList((2 * torch.rand(count, i, o) - 1) / math.sqrt(i) for i, o in pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, 1, size) for size in sizes[1:])

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, 1)
        for layer, (weight, bias) in enumerate(zip(self.weights.parameters(), self.biases.parameters(), strict=True)):
            x = torch.baddbmm(bias, x.relu() if layer else x.expand(len(weight), -1, -1), weight)
        return x


class SacAgent(Agent):
    """A squashed Gaussian policy for a bounded `Box`, with its critics. The networks' actions lie from -1 to 1."""

    centre: Tensor
    half_width: Tensor

    def __init__(self, inputs: Inputs, action_space: spaces.Box, hidden: int, layers: int) -> None:
        super().__init__()
        low, high = torch.tensor(action_space.low).float(), torch.tensor(action_space.high).float()
        self.register_buffer("centre", low / 2 + high / 2)
        self.register_buffer("half_width", (high / 2 - low / 2).clamp(min=1e-6))
        self.inputs, self.count = inputs, low.numel()
        self.actor = Mlps(1, [inputs.size, *[hidden] * layers, 2 * self.count])
        self.critics = Mlps(2, [inputs.size + self.count, *[hidden] * layers, 1])
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.1)))

    def act(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [n, count] for standard normal `noise` of that shape, and their log-densities [n, 1]."""
        mean, log_std = self.actor(inputs)[0].chunk(2, 1)
        log_std = log_std.clamp(-20, 2)
        unsquashed = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))  # of tanh
        return unsquashed.tanh(), (-(noise**2 + math.log(2 * math.pi)) / 2 - log_std - log_slope).sum(1, keepdim=True)

    def forward(self, step: rb.Step) -> rb.Decision:
        noise = torch.special.ndtri(step.random(self.count))
        action, _ = self.act(self.inputs(step.observation), noise if self.training else torch.zeros_like(noise))
        return rb.Decision(self.centre + self.half_width * action.view(-1, *self.centre.shape))

    def update_normalization(self, observations: Observations) -> None:
        self.inputs.update_normalization(observations)


class Sac(Learner):
    """SAC with a learned temperature, on `replay`. `Learner` has an example of the loop."""

    agent: SacAgent
    settings: SacSettings
    log_interval = 200

    def __init__(self, sampler: rb.Sampler, agent: SacAgent, settings: SacSettings, replay: rb.Replay) -> None:
        super().__init__(sampler, agent, settings)
        self.replay = replay
        self.target = copy.deepcopy(agent.critics).requires_grad_(False)

    def update(self, rollout: rb.Rollout, progress: float) -> Iterator[float]:
        agent, settings = self.agent, self.settings
        self.replay.extend(rollout)
        agent.update_normalization(rollout.samples.observation)
        if self.steps < settings.warmup:  # the untrained policy's actions are nearly uniform
            return

        for _ in range(self.steps_per_iteration):
            try:
                batch = rb.to_torch(self.replay.sample(settings.minibatch).data, self.device)
            except rb.NotEnoughData:  # hindsight waits for an episode to end
                if self.steps > settings.capacity:
                    raise rb.ConfigError(
                        "The replay is full, and no step can be drawn. Raise learner.capacity above batch.B episodes."
                    ) from None
                return
            inputs, next_inputs = agent.inputs(batch.observation), agent.inputs(batch.next_observation)
            taken = ((batch.action.float() - agent.centre) / agent.half_width).reshape(-1, agent.count)
            noise, next_noise = rb.to_torch(self.generator.standard_normal((2, *taken.shape), "float32"), self.device)
            temperature = agent.log_temperature.detach().exp()

            with torch.no_grad():
                next_action, next_log_prob = agent.act(next_inputs, next_noise)
                next_value = self.target(next_inputs, next_action).amin(0) - temperature * next_log_prob
                # The discount is 0 after a termination, and a truncated episode goes on from its final observation.
                td_target = batch.reward[:, None] * settings.reward_scale + batch.discount[:, None] * next_value
            critic_loss = (agent.critics(inputs, taken) - td_target).square().mean()

            action, log_prob = agent.act(inputs, noise)
            agent.critics.requires_grad_(False)  # so that each loss moves only its own weights, in one backward pass
            actor_loss = (temperature * log_prob - agent.critics(inputs, action).amin(0)).mean()
            agent.critics.requires_grad_(True)
            # The temperature falls while the policy's entropy is above -1 for each number in an action.
            temperature_loss = agent.log_temperature * (agent.count - log_prob.detach().mean())

            loss = self.gradient_step(critic_loss + actor_loss + temperature_loss)
            with torch.no_grad():
                torch._foreach_lerp_(list(self.target.parameters()), list(agent.critics.parameters()), settings.tau)
            yield loss

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "target": self.target.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.target.load_state_dict(state["target"])


def replay_view(settings: SacSettings, compute_reward: Callable[..., Any] | None) -> rb.View:
    """What the replay returns for each step. Hindsight needs the goal environment's `compute_reward`."""
    if compute_reward is None:
        return rb.Transitions(gamma=settings.gamma)
    return rb.Hindsight(compute_reward, ratio=settings.hindsight, gamma=settings.gamma)
