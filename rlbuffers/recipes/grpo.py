"""Group-relative policy optimisation of a tiny transformer, from top to bottom, as in Shao et al. (2024).

An observation is the conversation so far, and an action is a reply. They and the replies' log-probabilities have no
maximum, so each is a `Jagged`. There is no critic: an episode is judged against others that began alike.

Every token of an episode has the same advantage: its return, standardised within its group. `steps` counts turns.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

import rlbuffers as rb
from rlbuffers.recipes.agent import Agent, output_layer
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.packing_list import END
from rlbuffers.recipes.settings import GrpoSettings

POLICY_INFO = {"log_prob": rb.Ragged((None,), "float32")}  # one for each token of a reply
HEADS = 4


class TokenAgent(Agent):
    """A causal transformer that writes a reply, token by token, until `END` or `max_reply` tokens."""

    def __init__(self, vocabulary: int, hidden: int, layers: int, max_reply: int) -> None:
        super().__init__()
        self.vocabulary, self.max_reply = vocabulary, max_reply
        self.embedding = nn.Embedding(vocabulary + 1, hidden)  # the last stands before the first token
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden, HEADS, 2 * hidden, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(hidden), output_layer(hidden, vocabulary))

    def logits(self, tokens: Tensor) -> Tensor:
        """[n, width, vocabulary] for `tokens` [n, width]: the logits of each place, from the tokens before it."""
        x = self.embedding(nn.functional.pad(tokens, (1, -1), value=self.vocabulary))
        _, width, hidden = x.shape
        frequencies = torch.logspace(0.5, -1.5, hidden // 2, device=x.device)
        angles = torch.arange(width, device=x.device)[:, None] * frequencies
        x = x + 2 * torch.cat([angles.sin(), angles.cos()], 1)
        earlier = nn.Transformer.generate_square_subsequent_mask(width, x.device)
        for block in self.blocks:
            x = block(x, earlier, is_causal=True)
        return self.head(x)

    def forward(self, step: rb.Step) -> rb.Decision:
        prompt = step.observation
        tokens = nn.functional.pad(prompt.padded().values, (0, self.max_reply)).long()
        rows, length = torch.arange(len(tokens), device=tokens.device), torch.zeros_like(prompt.length)
        writing, reply, log_probs = length == 0, list[Tensor](), list[Tensor]()
        while writing.any() and len(reply) < self.max_reply:
            place = prompt.length + len(reply)
            choice = rb.Categorical(self.logits(tokens[:, : place.max() + 1])[rows, place])
            tokens[rows, place] = token = choice.sample(step) if self.training else choice.mode
            reply.append(token)
            log_probs.append(choice.log_prob(token))
            length, writing = length + writing, writing & (token != END)
        action, log_prob = (rb.Padded(torch.stack(each, 1), length).jagged() for each in (reply, log_probs))
        return rb.Decision(action, {"log_prob": log_prob})

    def distribution(self, prompt: rb.Jagged, reply: rb.Jagged) -> rb.Categorical:
        """The distribution of each token of the replies, in one pass over the prompts and the replies."""
        tokens = prompt.padded(int((prompt.length + reply.length).max())).values.long()
        place = torch.arange(len(reply.values), device=tokens.device) + (prompt.length - reply.offsets[:-1])[reply.row]
        tokens[reply.row, place] = reply.values.long()
        return rb.Categorical(rb.Jagged(self.logits(tokens)[reply.row, place], reply.length))


class Grpo(Learner):
    """GRPO with no reference policy, and one weight for every token. Its rollouts come from `collect(sampler)`."""

    agent: TokenAgent
    settings: GrpoSettings

    def collect(self, sampler: rb.Sampler) -> rb.Rollout:
        settings = self.settings
        return sampler.collect_episodes(settings.groups, repeats=settings.repeats, max_steps=settings.max_turns)

    def steps_in(self, rollout: rb.Rollout) -> int:
        return int(rollout.mask.sum())

    def update(self, rollout: rb.Rollout, progress: float) -> Iterator[float]:
        settings, samples, group = self.settings, rollout.samples, rollout.group

        # Each column is one episode, and the rows below its end are empty.
        returns = samples.reward.sum(0, dtype=np.float64)
        excess = returns - (np.bincount(group, returns) / settings.repeats)[group]
        spread = np.sqrt(np.bincount(group, excess**2) / settings.repeats)[group]
        advantage = np.where(rollout.mask, excess / (spread + 1e-6), 0).astype(np.float32)

        rows = (samples.observation, samples.action, samples.policy_info.log_prob, advantage)
        for prompt, reply, old_log_prob, advantage in rb.minibatches(
            rows, settings.minibatch, settings.epochs, mask=rollout.mask, seed=self.generator, device=self.device
        ):
            distribution = self.agent.distribution(prompt, reply)
            ratio = (distribution.log_prob(reply).values - old_log_prob.values).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * advantage[reply.row], clipped * advantage[reply.row])
            # Not the mean, under which a token would count for more in a smaller batch.
            total = (gain + settings.entropy_weight * distribution.entropy().values).sum()
            yield self.gradient_step(-total / settings.minibatch)
