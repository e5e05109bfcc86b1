"""A run's `model/` folder: writing it, and answering from it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig

from keel.lm.model.files import ModelCard, load_model
from keel.lm.model.network import attach_lora
from keel.lm.recipe import Setup
from keel.run.folder import FORMAT, to_json

PROMPTING = "keel.json"


def save_model(folder: Path, setup: Setup, card: ModelCard, masters: Mapping[str, Tensor]) -> None:
    """A plain Hugging Face folder in fp32, with adapters merged, that decodes as keel's evaluation does."""
    model = load_model(setup.model, torch.float32 if setup.lora else "auto")  # all of whose weights are replaced
    adapted = attach_lora(model, setup.lora, 0) if setup.lora else None
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = masters[f"model.{name}"].cpu()
    model = adapted.merge_and_unload() if adapted else model.float()
    tokenizer, stop_ids = card.chat.tokenizer, card.chat.stop_ids
    model.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=setup.eval.max_tokens,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=next((id for id in [tokenizer.pad_token_id, *stop_ids] if id is not None), None),
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    prompting = {"prompt": setup.data.prompt, "system": setup.data.system, "thinking": setup.thinking}
    decoding = {"max_tokens": setup.eval.max_tokens, "stop": setup.eval.stop}
    (folder / PROMPTING).write_text(to_json({"format": FORMAT, **prompting, **decoding}, 2), "utf-8")
