from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

import keel
import tiny
from keel.lm.learner.readout import read
from keel.lm.learner.weights import Weights
from keel.lm.model.network import Blueprint
from keel.run import checkpoint

QUESTIONS = ["q9", "something else", "x"]


@pytest.fixture
def trained(recipe):
    def train(**top):
        settings = recipe(top, max_tokens=8, lr=0.01)
        settings["data"] |= {"prompt": "Q: {prompt}", "system": "S", "eval": [{"prompt": q} for q in QUESTIONS]}
        return keel.train(settings, quiet=True)

    return train


@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("llama", 4), ("gpt2", 4), ("qwen3_5_text", None)])
def test_plain_transformers_gives_keels_greedy_answers(trained, models, kind, lora):
    run = trained(model=models(kind), lora=lora)
    before, live = (
        pyarrow.parquet.read_table(run.path / f"episodes/eval.{when}.parquet")["completion"].to_pylist()
        for when in ("before", "after-rl")
    )
    chats = [[{"role": "system", "content": "S"}, {"role": "user", "content": f"Q: {q}"}] for q in QUESTIONS]
    assert tiny.plain_answers(keel.export(run, "exported"), chats) == live != before
    assert keel.load("exported", precision="fp32").answer_all(QUESTIONS) == live
    assert keel.load(run, precision="fp32").act({"prompt": "x"}) == live[2]


@pytest.mark.parametrize("lora", [None, 4])
@torch.no_grad()
def test_a_tied_head_stays_tied_and_the_logits_survive(trained, llama, lora):
    with torch.enable_grad():
        run = trained(lora=lora)
    weights, episode = Weights(Blueprint(llama, lora=lora)), tiny.episode([5, 6, 7], [8, 9, 10])
    [before] = read(weights.network, [episode], 1)
    weights.restore(checkpoint.load(run.path / "checkpoints")["session"]["weights"])
    [live], model = read(weights.network, [episode], 1), tiny.plain(run.model)
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
    torch.testing.assert_close(tiny.padded_logprobs(model, episode.turns)[0], live.logprobs, atol=1e-4, rtol=0)
    assert (live.logprobs - before.logprobs).abs().max() > 0.01


def test_a_bf16_model_is_saved_with_its_fp32_master_weights(trained, llama):
    AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16).save_pretrained("narrow")
    tiny.tokenizer().save_pretrained("narrow")
    run = trained(model="narrow", precision="bf16")
    masters = checkpoint.load(run.path / "checkpoints")["session"]["weights"]
    for name, weight in AutoModelForCausalLM.from_pretrained(run.model).named_parameters():
        torch.testing.assert_close(weight, masters[f"model.{name}"], atol=0, rtol=0)


def test_a_run_is_a_model_for_the_next(trained, recipe):
    first = trained()
    second = keel.train(recipe({"model": first}, lr=0), out="second", quiet=True)
    assert (second.model / "model.safetensors").read_bytes() == (first.model / "model.safetensors").read_bytes()


def test_export_overwrites_nothing(trained):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    with pytest.raises(keel.UserError, match="exists already"):
        keel.export(trained(), "mine")
    assert Path("mine/notes.txt").read_text() == "keep"
