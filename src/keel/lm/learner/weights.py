"""The trained weights, which are fp32 whatever precision computes with them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from keel.lm.model.network import Blueprint, Network

CPU_PIECE = 1 << 20


class Weights:
    """Gradients are summed and updates applied in fp32, because bf16 rounds a small step to nothing."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.masters: dict[str, Tensor] = {}
        self.network = Network(blueprint, self.masters)
        # A micro-batch touches few of the embedding's rows. Not every device has sparse gradients.
        self.network.model.get_input_embeddings().sparse = self.network.device.type == "cpu"
        for name, weight in self.network.trainable().items():
            master = self.masters[name]
            weight.register_post_accumulate_grad_hook(partial(_hand_over, master, torch.empty_like(master)))

    @property
    def current(self) -> dict[str, Tensor]:
        """The trainable weights in compute precision: what an engine is sent."""
        return {name: weight.data for name, weight in self.network.trainable().items()}

    def refresh(self) -> None:
        """Bring the network up to date with the masters."""
        self.network.assign(self.masters)

    def restore(self, masters: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(masters[name])
        self.refresh()


@torch.no_grad()
def _hand_over(master: Tensor, room: Tensor, weight: Tensor) -> None:
    """Every update's gradient goes to the same `room`, which keeps the heap from fragmenting."""
    assert weight.grad is not None
    if master.grad is None:
        master.grad = room.zero_()
    if weight.grad.is_sparse:
        room.add_(weight.grad.float())
    else:
        # The CPU widens an operand before it adds, so a large one goes in pieces.
        pieces = 1 + room.numel() // CPU_PIECE if room.is_cpu else 1
        for total, piece in zip(room.view(-1).chunk(pieces), weight.grad.reshape(-1).chunk(pieces), strict=True):
            total.add_(piece)
    weight.grad = None
