import copy
from types import SimpleNamespace

import pytest
import torch

import rlbuffers as rb
from rlbuffers.recipes.adam import Adam
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import LearnerSettings


@pytest.mark.parametrize("most", [0.01, 1e6])
def test_a_step_is_torchs_own_clipping_and_adam(most):
    torch.manual_seed(0)
    ours = torch.nn.ModuleList([torch.nn.Linear(3, 2), torch.nn.Linear(1, 1)])  # the second gets no gradient
    plain, settings = copy.deepcopy(ours), LearnerSettings(max_grad_norm=most)
    learner = Learner(SimpleNamespace(seed=0, spec=rb.BatchSpec(1, 1)), ours, settings)
    optimizer = torch.optim.Adam(plain.parameters(), settings.learning_rate, eps=1e-5)
    for inputs in torch.randn(4, 5, 3):
        learner.gradient_step(ours[0](inputs).square().sum())
        optimizer.zero_grad()
        plain[0](inputs).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), most)
        optimizer.step()
        torch.testing.assert_close(ours[0].weight.grad, plain[0].weight.grad)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    with pytest.raises(rb.RLBuffersError, match="not finite"):
        learner.gradient_step(ours[0](inputs * torch.nan).sum())
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_adam_goes_on_from_the_state_of_torchs_and_takes_the_very_same_steps():
    torch.manual_seed(0)
    models = [torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(3, 2)])]  # the first gets no gradient
    optimizers = [torch.optim.Adam(models[0].parameters(), 0.1, eps=1e-5, fused=True)]
    for step, inputs in enumerate(torch.randn(6, 5, 3)):
        if step == 3:
            models.append(copy.deepcopy(models[0]))
            optimizers.append(Adam(models[1].parameters(), 0.1))
            optimizers[1].load_state_dict(optimizers[0].state_dict())
        for model, optimizer in zip(models, optimizers, strict=True):
            model.zero_grad()
            model[1](inputs).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), rtol=0, atol=0)
