from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from keel.control.exploration import OrnsteinUhlenbeck, StateDependent
from keel.control.networks import Memory, Moments
from keel.control.optimisers import Adam, Target


@given(st.lists(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5), min_size=2, max_size=5))
def test_moments_do_not_depend_on_the_batching(batches):
    moments, values = Moments(1), np.concatenate(batches)
    for batch in batches:
        moments.observe(torch.tensor(batch, dtype=torch.float64)[:, None])
    assert moments.mean.item() == pytest.approx(values.mean(), abs=1e-6 * abs(values).max() + 1e-30)
    assert 1 / moments.scale.item() == pytest.approx(
        np.sqrt(values.var() + 1e-8), abs=1e-6 * abs(values).max(), rel=1e-5
    )


def test_memory_is_torchs_gru():
    ours, theirs = Memory(3, 4), nn.GRUCell(3, 4)
    ours.reads.weight, ours.reads.bias = theirs.weight_ih, theirs.bias_ih
    ours.recalls.weight, ours.recalls.bias = theirs.weight_hh, theirs.bias_hh
    inputs = torch.randn(2, 3), torch.randn(2, 4)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


def test_adam_is_torchs():
    theirs, inputs = deepcopy(ours := nn.Linear(3, 2)), 10 * torch.randn(5, 3)
    optimiser, reference = Adam(ours), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(400):
        optimiser.descend((ours(inputs) - 50).square().mean(), torch.tensor(0.01), torch.tensor(0.5))
        reference.zero_grad()
        (theirs(inputs) - 50).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.weight, theirs.weight, atol=1e-3, rtol=0)


def test_a_target_has_its_networks_buffers():
    network, inputs = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(8, 2) + 5
    optimiser = Adam(network)
    target = Target(network, optimiser)
    optimiser.descend(network(inputs).sin().sum(), torch.tensor(0.1))
    assert not torch.equal(target.network.eval()(inputs), network.eval()(inputs))
    target.follow(1.0)
    torch.testing.assert_close(target.network(inputs), network(inputs))


def test_gsde_holds_its_noise_and_has_the_deviation_that_it_reports():
    torch.manual_seed(0)
    noise, features = StateDependent(2, 1, scale=0.5, envs=4000, resample=3), torch.tensor([3.0, 4]).expand(4000, 2)
    draws = [noise.draw(features, None, torch.full([4000], float(step == 4))) for step in range(7)]
    assert [torch.equal(*draws[step : step + 2]) for step in range(6)] == [True, True, False, False, True, True]
    assert noise.log_std(features)[0].exp().item() == pytest.approx(0.5 * 5)
    assert draws[0].std().item() == pytest.approx(2.5, rel=0.05)


def test_ou_noise_settles_at_its_stationary_deviation_and_restarts():
    torch.manual_seed(0)
    noise, mean = OrnsteinUhlenbeck(1, 0.2, 4000), torch.zeros(4000, 1)
    spreads = [noise.draw(None, mean, torch.full([4000], float(step == 40))).std().item() for step in range(41)]
    assert spreads[39:] == pytest.approx([0.2 / (1 - 0.85**2) ** 0.5, 0.2], rel=0.05)
