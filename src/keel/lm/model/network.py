"""A model in its compute precision, as sampling and training both run it."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from keel.lm.model import hardware, probe
from keel.lm.model.attention import Plan
from keel.lm.model.files import load_model
from keel.lm.model.tree import pack

COMMON_TOKENS = 1024


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build the same network again, in any process."""

    model: str
    device: str = "cpu"
    precision: str = "fp32"
    lora: int | None = None
    seed: int = 0


def attach_lora(model: Any, rank: int, seed: int) -> Any:
    """Add adapters, in fp32, to the model's linear layers in place. Returns peft's wrapper."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself for GPT-2
        torch.manual_seed(seed)
        return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")).eval()


class Network(nn.Module):
    """Maps tokens to features, and features to logits and values, so that logits exist only where they are wanted.

    The features are the last hidden state. For a model that does not end in its output layer, they are the logits.
    """

    def __init__(self, blueprint: Blueprint, originals: dict[str, Tensor] | None = None) -> None:
        """`originals`, if given, is filled with the trainable weights in fp32, from before they were rounded."""
        super().__init__()
        self.blueprint, self.device = blueprint, torch.device(blueprint.device)
        self.dtype = hardware.PRECISIONS[blueprint.precision]
        hardware.avoid_page_faults(self.device)
        exact = originals is not None and not blueprint.lora
        self.model = load_model(blueprint.model, torch.float32 if exact else self.dtype).to(self.device)
        self.ending = probe.find_ending(self.model)
        found = probe.adopt_tree_attention(self.model) if self.ending else "it does not end in its output layer"
        self.obstacle = found if isinstance(found, str) else None
        """Why the model takes the plain path, a sequence per row. None on the fast path."""
        config = self.model.config.get_text_config()
        numbers = found if isinstance(found, int) else 2 * config.hidden_size * config.num_hidden_layers
        self.cache_bytes = numbers * self.dtype.itemsize
        """Of keys and values, per token."""
        if blueprint.lora:
            attach_lora(self.model, blueprint.lora, blueprint.seed)
        width = self.model.get_output_embeddings().in_features if self.ending else config.vocab_size
        self.value_head = nn.Parameter(torch.zeros(width + 1, device=self.device))
        if originals is not None:
            originals |= {name: weight.data for name, weight in self.trainable().items()}
        for weight in self.model.parameters() if exact else ():
            weight.data = weight.data.to(self.dtype)  # buffers such as RoPE's frequencies stay in fp32
        self._products = hardware.tune_products(self.model, self.device, self.dtype)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Set the trainable weights."""
        self.unpack()
        for name, weight in self.trainable().items():
            if weight.data_ptr() != weights[name].data_ptr():
                weight.copy_(weights[name])

    def snapshot(self) -> Self:
        """A copy that later updates do not reach. Frozen weights are shared."""
        self.unpack()
        return copy.deepcopy(self, {id(weight): weight for weight in self.parameters() if not weight.requires_grad})

    def pack(self) -> None:
        """Spend memory on a copy of the weights that makes small batches faster."""
        for product in self._products:
            product.pack()

    def unpack(self) -> None:
        for product in self._products:
            product.unpack()

    def forward(self, **inputs: Any) -> Any:
        """The plain path. The result's first item holds the features, [rows, tokens, width]."""
        return (self.model.base_model if self.ending else self.model)(**inputs)

    def features(self, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, list[Any]]:
        """Features [tokens, width], and for each sequence the rows that hold its tokens'."""
        if self.obstacle is None:
            tree = pack(sequences)
            return probe.run_tree(self.model, torch.from_numpy(tree.tokens), Plan(tree.spans, self.device)), tree.paths
        # Padding follows each sequence, where a causal model cannot see it.
        ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True).to(
            self.device
        )
        rows = [row * ids.shape[1] + np.arange(len(tokens)) for row, tokens in enumerate(sequences)]
        return self(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0].flatten(0, 1), rows

    def logits(self, features: Tensor) -> Tensor:
        """[tokens, vocabulary], up to a constant in each row.

        bf16 rounds a logit near 25 to a multiple of 1/8, and one of GPT-2's near -100 to 1/2. So the product subtracts
        the best logit among the commonest tokens before it rounds, which leaves the likely ones near 0.
        """
        if self.ending is None:
            return features
        head = self.model.get_output_embeddings()
        if self.dtype == torch.float32 or self.ending.cap or head.bias is not None:
            return self.ending(head(features).float())
        best = nn.functional.linear(features.detach(), head.weight[:COMMON_TOKENS].detach()).amax(1, keepdim=True)
        return self.ending(torch.addmm(-best, features, head.weight.T))

    def values(self, features: Tensor) -> Tensor:
        return features.float() @ self.value_head[:-1] + self.value_head[-1]

    @contextmanager
    def recomputing(self, enabled: bool) -> Iterator[None]:
        """Activation checkpointing. `transformers`' own switch acts only in training mode, which turns dropout on."""
        layers = [layer for layer in self.model.modules() if enabled and isinstance(layer, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
