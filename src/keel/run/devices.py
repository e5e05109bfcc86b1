"""The choice of device, and the CPU's fastest matrix product."""

import os
import platform

import torch
from torch import Tensor

from keel.errors import UserError


def choose_device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name == "auto" else torch.device(name)
    except RuntimeError:
        raise UserError(f"device: '{name}' is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type != "cpu" and (device.type != best.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise UserError(f"device: this machine has no '{name}'. Leave `device` out to use {best.type}.")
    return device


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. torch itself sends fp32 products to MKL, which runs at half speed on AMD processors."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
