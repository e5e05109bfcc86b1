import pytest
import torch
from transformers import GenerationConfig

import tiny
from keel import UserError
from keel.lm.engine.protocol import Request
from keel.lm.learner.readout import read
from keel.lm.model.files import ModelCard
from keel.lm.model.network import Blueprint, Network

PROMPT = list(range(10, 50))


def alone(folder, request):
    return tiny.generate(tiny.scheduler(folder), [request])[0]


def watched(folder, **settings):
    """A scheduler, and the number of tokens in each of its forward passes."""
    network, passes = Network(Blueprint(folder)), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    return tiny.scheduler(folder, network, **settings), passes


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("cache_tokens", [52, 70, 10_000])
def test_an_answer_depends_on_its_seed_and_not_on_its_company_or_the_budget(models, kind, cache_tokens):
    requests = [Request([*PROMPT[: 40 - 9 * (seed % 3)], 60 + seed % 2], 2 + seed, seed=seed) for seed in range(9)]
    together = tiny.generate(tiny.scheduler(models(kind), cache_tokens=cache_tokens), requests)
    single = tiny.scheduler(models(kind))
    for request, completion in zip(requests, together, strict=True):
        [expected] = tiny.generate(single, [request])
        assert completion.tokens == expected.tokens
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert len({completion.tokens[0] for completion in together}) > 4


def test_a_shared_prompt_is_read_once_and_finished_rows_leave_at_once(llama):
    scheduler, passes = watched(llama)
    tiny.generate(scheduler, [Request([*PROMPT, 60 + limit], limit, 0) for limit in (1, 2, 4)])
    assert passes == [43, 2, 1, 1]


def test_a_later_request_finds_its_prefix_in_the_cache(llama):
    scheduler, passes = watched(llama)
    for last in (60, 61):
        tiny.generate(scheduler, [Request([*PROMPT, last], 1)])
    assert passes == [41, 1]


def test_a_request_joins_a_running_batch(llama):
    scheduler, passes = watched(llama)
    scheduler.advance([(0, Request(PROMPT, 5, 0))])
    assert [id for id, _ in scheduler.advance([(1, Request([5, 6, 7], 1, 0))])] == [1]
    assert passes == [40, 4]


def test_requests_past_the_budget_wait(llama):
    scheduler, passes = watched(llama, cache_tokens=50)
    tiny.generate(scheduler, [Request(PROMPT, 2, 0), Request(PROMPT[::-1], 2, 0)])
    assert passes == [40, 1, 40, 1]


def test_a_request_that_can_never_fit_is_refused(llama):
    with pytest.raises(UserError, match="need 48 cached tokens, and there is room for 45"):
        tiny.generate(tiny.scheduler(llama, cache_tokens=45), [Request(PROMPT, 8)])


def test_no_cached_key_outlives_its_weights(llama, models):
    other, scheduler, request = models("llama", seed=1), tiny.scheduler(llama), Request(PROMPT, 6, seed=3)
    tiny.generate(scheduler, [request])
    scheduler.publish(Network(Blueprint(other)).trainable(), 1)
    [completion] = tiny.generate(scheduler, [request])
    assert (completion.tokens, completion.logprobs) == (alone(other, request).tokens, alone(other, request).logprobs)


def test_a_row_in_flight_goes_on_under_new_weights_and_says_so(llama, models):
    other, scheduler = models("llama", seed=1), tiny.scheduler(llama)
    scheduler.advance([(0, Request(PROMPT, 3, 0))])
    scheduler.advance([])
    scheduler.publish(Network(Blueprint(other)).trainable(), 1)
    [(_, completion)] = scheduler.advance([])
    assert completion.versions == [0, 0, 1]
    [expected] = tiny.padded_logprobs(tiny.plain(other), tiny.episode(PROMPT, completion.tokens).turns)
    assert completion.logprobs[2] == pytest.approx(expected[2].item(), abs=1e-4)


def test_any_of_several_end_ids_finishes_a_turn_and_is_kept(llama, tmp_path):
    request = Request(PROMPT, 8, seed=1)
    free = alone(llama, request)
    folder = tiny.build(tmp_path / "two-ends")
    GenerationConfig(eos_token_id=[tiny.END, free.tokens[2]]).save_pretrained(folder)
    assert (free.finish, len(free.tokens)) == ("length", 8)
    assert (alone(folder, request).finish, alone(folder, request).tokens) == ("stop", free.tokens[:3])


def test_a_stop_string_may_span_tokens(llama):
    chat = ModelCard.read(llama).chat
    free = alone(llama, Request(PROMPT, 60, seed=2)).tokens
    at = next(at for at in range(3, 58) if len(stop := chat.decode(free[at : at + 2])) == 2 and stop.isascii())
    stopped = alone(llama, Request(PROMPT, 60, seed=2, stop=(stop,)))
    assert (stopped.finish, stopped.tokens) == ("stop", free[: at + 2])
    assert chat.reply(stopped.tokens, [stop]) == chat.decode(free[:at])


@torch.no_grad()
def test_an_id_past_the_tokenizer_is_accepted_everywhere(models):
    folder = models("qwen3")
    network, chat = Network(Blueprint(folder)), ModelCard.read(folder).chat
    feature = network.features([PROMPT])[0][-1]
    network.model.lm_head.weight[270] = feature
    [completion] = tiny.generate(tiny.scheduler(folder, network), [Request(PROMPT, 3)])
    assert completion.tokens[0] == 270 > len(chat.tokenizer)
    assert chat.decode([270]) == ""
    [learnt] = read(network, [tiny.episode(PROMPT, completion.tokens)], 1)
    assert learnt.logprobs.tolist() == pytest.approx(completion.logprobs, abs=1e-4)
