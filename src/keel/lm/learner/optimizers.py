"""Optimiser parts."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keel.run.settings import NonNegative, Positive

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer
else:
    Tensor = Optimizer = Any

Decay = Annotated[float, Field(ge=0, lt=1)]


def adamw(
    parameters: list[Tensor],
    lr: float,
    *,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """AdamW (Loshchilov and Hutter 2019, arXiv 1711.05101), in one pass over memory."""
    from torch.optim import AdamW

    return AdamW(parameters, lr, betas, eps, weight_decay, fused=True)
