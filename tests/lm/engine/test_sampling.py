import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keel.lm.engine.sampling import sample


def draw(logits, uniforms, temperature=1.0):
    uniforms = torch.as_tensor(uniforms)
    rows = torch.zeros(len(uniforms), dtype=torch.long)
    return sample(torch.as_tensor(logits)[None], rows, torch.full_like(uniforms, temperature), uniforms)


def test_temperature_scales_the_logits_of_both_the_draw_and_its_log_prob():
    tokens, logprobs = draw([2.0, 0.0], [0.981, 0.983], temperature=0.5)
    assert tokens.tolist() == [0, 1]
    assert logprobs.exp().tolist() == pytest.approx([0.982, 0.018], abs=1e-3)


def test_temperature_zero_takes_the_likeliest():
    tokens, logprobs = draw([0.0, math.log(3)], [0.0, 0.99], temperature=0)
    assert tokens.tolist() == [1, 1]
    assert logprobs.exp().tolist() == pytest.approx([0.75, 0.75])


def test_evenly_spread_uniforms_give_each_token_its_share():
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    tokens, logprobs = draw(logits, (torch.arange(20_000) + 0.5) / 20_000)
    assert (tokens.bincount(minlength=700) - 20_000 * logits.softmax(0)).abs().max() <= 1.01
    torch.testing.assert_close(logprobs, logits.log_softmax(0)[tokens])


@given(st.sets(st.integers(0, 599), min_size=1, max_size=5), st.floats(0, 1))
def test_an_impossible_token_is_never_drawn(possible, uniform):
    logits = torch.full([600], -torch.inf)
    logits[list(possible)] = 0
    assert set(draw(logits, [uniform, 0.0, 1.0])[0].tolist()) <= possible
