"""Finding out, from a model's config and by trying it, which shortcuts give exactly its own results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from keel.errors import describe
from keel.lm.model import attention
from keel.lm.model.tree import pack

# Two sequences that branch from a third, and one that shares nothing.
SEQUENCES = [[3, 5, 7, 9, 4, 6], [3, 5, 7, 8, 10, 11], [3, 12, 6, 6, 13, 5], [4, 9, 14, 3, 7, 8]]


@dataclass(frozen=True)
class Ending:
    """What the model does to the output of its last linear layer: multiply, then cap softly."""

    scale: float
    cap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


@torch.no_grad()
def find_ending(model: Any) -> Ending | None:
    """The `Ending` with which backbone and output layer make up the model, or None if they do not."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    ending = Ending(scale, getattr(config, "final_logit_softcapping", None))
    if head is None or model.base_model is model:
        return None
    tokens = torch.tensor(SEQUENCES, device=model.device)
    hidden = model.base_model(input_ids=tokens, use_cache=False)[0]
    # Amplified, so that a cap shows even on a model whose logits are small.
    with head.register_forward_hook(lambda _, __, logits: logits * 64):
        expected = model(input_ids=tokens, use_cache=False).logits
        fits = hidden.shape[-1] == getattr(head, "in_features", None) and _agree(ending(head(hidden)), expected)
    return ending if fits else None


class _Observer:
    """A key store that stores nothing, and notes what each layer asks for."""

    def __init__(self) -> None:
        self.windows: list[int | None] = []
        self.numbers = 0

    def write(self, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        self.windows.append(window)
        self.numbers += key[0].numel() + value[0].numel()
        return key, value


@torch.no_grad()
def adopt_tree_attention(model: Any) -> int | str:
    """Switch to tree attention and return the numbers cached per token, or leave the model and return why not."""
    config, before = model.config.get_text_config(), model.config._attn_implementation
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    tree, seen = pack(SEQUENCES), _Observer()
    try:
        with _in_fp32(model):
            model.set_attn_implementation("eager")
            expected = model.base_model(input_ids=torch.tensor(SEQUENCES, device=model.device), use_cache=False)[0]
            model.set_attn_implementation(attention.NAME)
            hidden = run_tree(model, torch.from_numpy(tree.tokens), attention.Plan(tree.spans, model.device, seen))
        # The sequences are too short to show a window, so each layer must be seen to ask for the config's.
        if seen.windows != [window if kind == "sliding_attention" else None for kind in kinds]:
            obstacle = "its layers do not attend as its config says"
        elif not _agree(torch.stack([hidden[path] for path in tree.paths]), expected):
            obstacle = "it mixes tokens outside attention"
        else:
            return seen.numbers
    except Exception as error:
        obstacle = f"it fails on a tree ({describe(error)})"
    model.set_attn_implementation(before)
    return obstacle


def run_tree(model: Any, tokens: Tensor, plan: attention.Plan) -> Tensor:
    """The last hidden state, [tokens, width]."""
    ids = tokens.to(plan.positions.device)[None]
    outputs = model.base_model(input_ids=ids, position_ids=plan.positions[None], use_cache=False, keel_plan=plan)
    hidden: Tensor = outputs[0].squeeze(0)
    return hidden


@contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Widen each module's weights while it runs. In bf16, rounding alone differs by more than a leak would."""
    narrow = {weight: weight.data for weight in model.parameters()}

    def widen(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = narrow[weight]

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def _agree(actual: Tensor, expected: Tensor) -> bool:
    error, size = (actual - expected).float().norm(), expected.float().norm()
    return bool(error <= 2e-4 * size)
