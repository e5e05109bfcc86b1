"""Sampler, learner and a plain `transformers` forward compute the same function, on every architecture."""

from dataclasses import replace

import pytest
import torch

import tiny
from keel.lm.engine.protocol import Request
from keel.lm.learner.readout import read
from keel.lm.learner.weights import Weights
from keel.lm.model import attention
from keel.lm.model.network import Blueprint, Network
from keel.lm.records import Episode, Turn

KINDS = [*tiny.FAST, *tiny.PLAIN]
SYSTEM = list(range(10, 30))
CONTEXTS = [[*SYSTEM, 40, 41, 42], [*SYSTEM, 40, 50], [60, 61, 62, 63, 64, 65, 66, 67, 68]]
TEMPERATURE = 0.7


def sampled_turns(folder, network):
    requests = [Request(context, 3 + 4 * seed, TEMPERATURE, seed) for context in CONTEXTS for seed in range(3)]
    completions = tiny.generate(tiny.scheduler(folder, network), requests)
    return [Turn(asked.context, got.tokens, got.logprobs) for asked, got in zip(requests, completions, strict=True)]


@pytest.fixture
def tree_passes(monkeypatch):
    calls, attend = [], attention.Plan.attend
    monkeypatch.setattr(attention.Plan, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    return calls


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_sampler_learner_and_transformers_agree(models, kind, tree_passes):
    network = Network(Blueprint(models(kind)))
    tree_passes.clear()
    turns = sampled_turns(models(kind), network)
    in_sampler = len(tree_passes)
    learnt = read(network, [Episode([turn]) for turn in turns], TEMPERATURE)

    assert (in_sampler > 0, len(tree_passes) > in_sampler) == (kind in tiny.FAST,) * 2, network.obstacle
    expected = torch.cat(tiny.padded_logprobs(tiny.plain(models(kind)), turns, TEMPERATURE))
    from_sampler = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    from_learner = torch.cat([readout.logprobs for readout in learnt])
    for first, second in [(from_sampler, expected), (from_learner, expected), (from_sampler, from_learner)]:
        torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gemma2", {"sliding_window": 512}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3_text", {"sliding_window": 512}),
        ("gemma3_text", {"final_logit_softcapping": None}),
        ("mistral", {"sliding_window": 512}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    ],
)
def test_the_windows_and_caps_of_these_models_bind(models, kind, change):
    turns = [Turn(CONTEXTS[0], list(range(70, 80)))]
    [kept], [dropped] = (tiny.padded_logprobs(tiny.plain(models(kind), **edit), turns) for edit in ({}, change))
    assert (kept - dropped).abs().max() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_a_padded_batchs_under_any_split(models, kind):
    weights = Weights(Blueprint(models(kind)))
    noise = torch.Generator().manual_seed(0)
    # The sampler's log-probs are moved, so that some ratios are clipped and others are not.
    turns = [
        replace(
            turn, logprobs=(torch.tensor(turn.logprobs) + 0.3 * torch.randn(len(turn.tokens), generator=noise)).tolist()
        )
        for turn in sampled_turns(models(kind), weights.network)
    ]
    advantages = [1.0, -1.0, 0.5, 0.0, 2.0, -0.3, -1.5, 0.7, 0.0]

    model, losses = tiny.plain(models(kind)), []
    for turn, logprobs, advantage in zip(
        turns, tiny.padded_logprobs(model, turns, TEMPERATURE), advantages, strict=True
    ):
        ratio = (logprobs - torch.tensor(turn.logprobs)).exp()
        losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    torch.cat(losses).mean().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}

    episodes = [
        tiny.episode(t.context, t.tokens, a, logprobs=t.logprobs) for t, a in zip(turns, advantages, strict=True)
    ]
    for tokens, recompute in [(1, False), (45, False), (70, True), (10_000, False)]:
        learner = tiny.learner(weights, tokens, TEMPERATURE, recompute)
        update = learner.accumulate(tiny.batch(episodes), tiny.loss("clipped"))
        assert update.loss == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
        torch.testing.assert_close(tiny.gradients(weights), expected, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_a_recurrent_layer_carries_nothing_from_one_sample_to_the_next(models):
    network, second = Network(Blueprint(models("qwen3_5_text"))), tiny.episode([20, 21, 22], [23, 24])
    beside = [read(network, [tiny.episode(first, [9]), second], 1)[1].logprobs for first in ([5, 6, 7], [15, 8, 3])]
    torch.testing.assert_close(*beside, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", tiny.FAST)
@pytest.mark.parametrize("lora", [None, 4])
@torch.no_grad()
def test_bf16_takes_the_fast_path_and_stays_near_fp32(models, kind, lora):
    network = Network(Blueprint(models(kind), precision="bf16", lora=lora))
    turns = sampled_turns(models(kind), network)
    expected = torch.cat(tiny.padded_logprobs(tiny.plain(models(kind)), turns, TEMPERATURE))
    assert network.obstacle is None
    assert (torch.tensor([logprob for turn in turns for logprob in turn.logprobs]) - expected).abs().mean() < 0.08


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2"])
def test_bf16_gradients_point_the_way_of_fp32s(models, kind):
    batch, flat = tiny.batch([tiny.episode(context, [70, 71, 72, 73]) for context in CONTEXTS]), []
    for precision in ("fp32", "bf16"):
        weights = Weights(Blueprint(models(kind), precision=precision))
        tiny.learner(weights, tokens=30).accumulate(batch, tiny.loss("likelihood"))
        flat.append(torch.cat([gradient.flatten() for gradient in tiny.gradients(weights).values()]))
    assert (flat[1] - flat[0]).norm() < 0.08 * flat[0].norm()


@torch.no_grad()
def test_a_prompt_longer_than_a_tile_of_attention(models):
    context = torch.randint(3, 250, [700], generator=torch.Generator().manual_seed(0)).tolist()
    network = Network(Blueprint(models("gemma2")))
    requests = [Request(context[: 700 - 300 * seed], 4, seed=seed) for seed in range(3)]
    completions = tiny.generate(tiny.scheduler(models("gemma2"), network), requests)
    turns = [Turn(request.context, done.tokens) for request, done in zip(requests, completions, strict=True)]
    expected = tiny.padded_logprobs(tiny.plain(models("gemma2")), turns)
    for done, learnt, plain in zip(completions, read(network, [Episode([t]) for t in turns], 1), expected, strict=True):
        torch.testing.assert_close(torch.tensor(done.logprobs), plain, atol=1e-4, rtol=0)
        torch.testing.assert_close(learnt.logprobs, plain, atol=1e-4, rtol=0)
