import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import keel
import tiny
from keel.lm.learner import microbatches, readout
from keel.lm.learner.weights import Weights
from keel.lm.model.network import Blueprint
from keel.lm.model.tree import pack
from keel.lm.records import Episode, Turn

PROMPT = [10, 11, 12, 13]


@pytest.fixture
def weights(llama):
    return Weights(Blueprint(llama))


def expected_gradients(model, loss):
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def turns(episodes):
    return [turn for episode in episodes for turn in episode.turns]


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_shared_token_is_clipped_for_each_advantage_separately(llama, weights, tokens):
    """Token 20 has ratio e. With advantage +1 it is clipped and with -1 it is not, so the two must not cancel."""
    model, sampled = tiny.plain(llama), [Turn(PROMPT, [20, 21]), Turn(PROMPT, [20, 22])]
    good, bad = tiny.padded_logprobs(model, sampled)
    episodes = [
        tiny.episode(PROMPT, turn.tokens, advantage, logprobs=[now[0].item() - 1, now[1].item()])
        for turn, now, advantage in zip(sampled, (good, bad), (1, -1), strict=True)
    ]
    tiny.learner(weights, tokens).accumulate(tiny.batch(episodes), tiny.loss("clipped"))
    expected = expected_gradients(model, (torch.e * bad[0] + bad[1] - good[1]) / 4)
    torch.testing.assert_close(tiny.gradients(weights), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_pairwise_loss_against_a_reference(llama, models, weights, tokens):
    @keel.part(unit="group", needs="reference")
    def dpo(pair):
        chosen, rejected = ((outputs.logprobs - outputs.under["reference"]).sum() for outputs in pair)
        return -F.logsigmoid(0.1 * (chosen - rejected))

    pairs = [[tiny.episode([*PROMPT, at], [20, 21 + at]), tiny.episode([*PROMPT, at], [20, 30, 31])] for at in (5, 6)]
    other = models("llama", seed=1)
    learner = tiny.learner(weights, tokens, others={"reference": Weights(Blueprint(other)).network})
    learner.accumulate(tiny.batch(*pairs), tiny.loss(dpo))

    model, every = tiny.plain(llama), turns(pairs[0] + pairs[1])
    now, then = (torch.stack([row.sum() for row in tiny.padded_logprobs(m, every)]) for m in (model, tiny.plain(other)))
    margins = (now - then.detach()).view(2, 2) @ torch.tensor([0.1, -0.1])
    expected = expected_gradients(model, F.softplus(-margins).mean())
    torch.testing.assert_close(tiny.gradients(weights), expected, atol=1e-5, rtol=1e-3)


def test_a_value_head_learns_the_return_of_each_state(weights):
    value = keel.part(needs="values")(lambda outputs: (outputs.values - outputs.episode.reward) ** 2)
    episodes = [Episode([Turn(PROMPT, [first, 30])], reward) for first, reward in ((20, 1.0), (21, 0.0))]
    learner = tiny.learner(weights, lr=0.003)
    for step in range(150):
        learner.update(tiny.batch(episodes), tiny.loss(value), step)
    learner.annotate(episodes, ["values"])
    assert [e.signals.values.tolist() for e in episodes] == [pytest.approx(v, abs=0.03) for v in ([0.5, 1], [0.5, 0])]


def test_signals_match_transformers_across_chunks_of_logits(llama, weights, monkeypatch):
    monkeypatch.setattr(readout, "CHUNK_LOGITS", 3 * 272)
    monkeypatch.setattr(readout, "CPU_BLOCK_LOGITS", 2 * 272)
    episodes = [tiny.episode(PROMPT, tokens) for tokens in ([20, 21, 22, 23, 24], [20, 25, 26], [27])]
    tiny.learner(weights).annotate(episodes, ["logprobs", "entropy", "hidden"])
    for episode in episodes:
        outputs = tiny.plain(llama)(torch.tensor([PROMPT + episode.tokens]), output_hidden_states=True)
        choice = torch.distributions.Categorical(logits=outputs.logits[0, 3:-1])
        expected = choice.log_prob(torch.tensor(episode.tokens)), choice.entropy(), outputs.hidden_states[-1][0, 3:-1]
        got = episode.signals.logprobs, episode.signals.entropy, episode.signals.hidden
        torch.testing.assert_close(tuple(map(torch.tensor, got)), expected, atol=1e-4, rtol=0)
        assert episode.signals.values is None


def test_the_tree_is_read_once_and_logits_are_computed_only_where_a_token_is_trained(weights):
    model, sizes = weights.network.model, []
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-2]))
    episodes = [
        tiny.episode(PROMPT, [20, 21, 22], 1),
        tiny.episode(PROMPT, [20, 23, 24], -1),
        tiny.episode([7], [8], 0),
    ]
    tiny.learner(weights).accumulate(tiny.batch(episodes), tiny.loss("reinforce"))
    assert sizes == [7, 4]


@pytest.mark.parametrize(("recompute", "passes"), [(False, 1), (True, 2)])
def test_activation_checkpointing_runs_a_layer_again_in_the_backward_pass(weights, recompute, passes):
    calls = []
    weights.network.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    batch = tiny.batch([tiny.episode(PROMPT, [20])])
    tiny.learner(weights, recompute=recompute).accumulate(batch, tiny.loss("likelihood"))
    assert len(calls) == passes


def test_an_end_token_is_trained_though_it_is_also_the_pad_token(llama, weights):
    episodes, model = [tiny.episode(PROMPT, [7, tiny.END]), tiny.episode(PROMPT, [7, 8, 9, 10])], tiny.plain(llama)
    update = tiny.learner(weights).accumulate(tiny.batch(episodes), tiny.loss("likelihood"))
    assert update.loss == pytest.approx(-torch.cat(tiny.padded_logprobs(model, turns(episodes))).sum().item() / 6, 1e-5)


def test_a_turn_whose_context_was_rewritten_is_scored_under_its_real_one(llama, weights):
    """As when a chat template strips earlier thinking: the second context does not extend the first turn."""
    episode = Episode([Turn(PROMPT, [20, 21, 22]), Turn([*PROMPT, 22, 40], [41, 42])])
    expected = torch.cat(tiny.padded_logprobs(tiny.plain(llama), episode.turns))
    torch.testing.assert_close(tiny.learner(weights).logprobs(episode), expected, atol=1e-4, rtol=0)


def test_small_steps_add_up_under_bf16(llama):
    weights = Weights(Blueprint(llama, precision="bf16"))
    learner, norm = tiny.learner(weights, lr=1e-6), weights.masters["model.model.norm.weight"]
    assert set(norm.tolist()) == {1.0}
    for step in range(100):
        learner.update(tiny.batch([tiny.episode(PROMPT, [20])]), tiny.loss("likelihood"), step)
    assert (norm - 1).abs().median().item() == pytest.approx(1e-4, rel=0.1)
    assert {moment.dtype for state in learner.state()["state"].values() for moment in state.values()} == {torch.float32}


@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("gpt2", None), ("gpt2", 4)])
def test_dropout_is_off_in_training(models, kind, lora):
    learner, episode = (
        tiny.learner(Weights(Blueprint(models(kind), lora=lora)), recompute=True),
        tiny.episode(PROMPT, [20]),
    )
    learner.update(tiny.batch([episode]), tiny.loss("likelihood"), 0)
    first, second = (learner.accumulate(tiny.batch([episode]), tiny.loss("likelihood")).loss for _ in range(2))
    assert first == second == pytest.approx(-learner.logprobs(episode).item(), abs=1e-5)


def test_an_update_that_is_not_finite_is_refused(weights):
    before = {name: master.clone() for name, master in weights.masters.items()}
    learner, batch = tiny.learner(weights), tiny.batch([tiny.episode(PROMPT, [20])])
    assert learner.update(batch, tiny.loss(lambda outputs: outputs.logprobs.sqrt()), 0).refused
    torch.testing.assert_close(weights.masters, before, atol=0, rtol=0)
    assert not learner.update(batch, tiny.loss("likelihood"), 1).refused


def test_warm_up_scales_the_first_steps(weights):
    norm = weights.masters["model.model.norm.weight"]
    tiny.learner(weights, lr=0.01, warmup=3).update(
        tiny.batch([tiny.episode(PROMPT, [20])]), tiny.loss("likelihood"), 0
    )
    assert (norm - 1).abs().max().item() == pytest.approx(0.0025, rel=1e-3)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12), st.integers(1, 30))
def test_micro_batches_hold_each_sample_once_within_the_budget(contexts, budget):
    batches = microbatches.split([[tiny.episode(context, [9])] for context in contexts], budget, shared=True)
    assert sorted(index for indices, _ in batches for index in indices) == list(range(len(contexts)))
    for indices, size in batches:
        assert size == len(pack([contexts[index] for index in indices]).tokens)
        assert size <= budget or len(indices) == 1
