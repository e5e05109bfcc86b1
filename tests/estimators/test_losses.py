import pytest
import torch

from keel.estimators.losses import clipped_surrogate, kl_estimate


def test_the_clip_stops_only_moves_in_the_advantages_favour():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    losses = clipped_surrogate(log_ratio, torch.tensor([1.0, -1, 1, -1, 1]), low=0.2, high=0.28)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.28, 1.5, -0.5, 0.8, -1.25])
    assert log_ratio.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -1.25])


def test_the_kl_estimate_averages_to_the_divergence():
    p, q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
    assert (p * kl_estimate(p.log(), q.log())).sum().item() == pytest.approx((p * (p / q).log()).sum().item())


def test_an_extreme_log_prob_of_zero_weight_gives_no_nan():
    logprobs = torch.tensor([-1e10], requires_grad=True)
    loss = 0 * kl_estimate(logprobs, torch.zeros(1)) + clipped_surrogate(-logprobs, torch.zeros(1), 0.2, 0.2)
    loss.backward()
    assert (loss.item(), logprobs.grad.item()) == (0, 0)
