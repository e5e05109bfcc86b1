"""Every choice that depends on the machine: precision, memory, and the kernels for matrix products."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from keel.run.devices import has_onednn, onednn

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4


def choose_precision(name: str, device: torch.device) -> str:
    """bf16 where the hardware multiplies it natively. Emulated, it is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = has_onednn(device) and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def memory_bytes(device: torch.device) -> int:
    """The device's total memory. Unlike free memory it never varies, so the choices made from it do not either."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def avoid_page_faults(device: torch.device) -> None:
    """Put large tensors on huge pages, and have glibc reuse freed memory. Faults can take a third of a step.

    Whatever is small and lasting keeps freed tensors from merging, so the heap would grow at each step. That is glibc's
    fast bins, and the megabyte that oneDNN caches for each new shape. torch reads these variables on first use.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "128")
        for setting, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 1 << 30), (M_MXFAST, 0)):
            ctypes.CDLL(None).mallopt(setting, value)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = upstream.flatten(0, -2)
        return (
            onednn(upstream, weight.T) if ctx.needs_input_grad[0] else None,
            onednn(rows.T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Product:
    """A linear layer's `forward` through oneDNN.

    torch rearranges the weights on each call. Sampling therefore keeps them packed, until `unpack`.
    """

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self._layer, self._transposed = layer, isinstance(layer, Conv1D)
        self._packing = False
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._packing and not torch.is_grad_enabled():
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight.detach().contiguous(), 32)
                self._bias = self._layer.bias
            return onednn(x, self._packed, self._bias)
        if self._weight.dtype == torch.float32:
            return _Linear.apply(x, self._weight, self._layer.bias)  # type: ignore[no-any-return, no-untyped-call]
        return nn.functional.linear(x, self._weight, self._layer.bias)

    @property
    def _weight(self) -> Tensor:
        return self._layer.weight.T if self._transposed else self._layer.weight

    def pack(self) -> None:
        self._packing = True

    def unpack(self) -> None:
        self._packing, self._packed = False, None


def tune_products(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[Product]:
    """Give the model's linear layers the fastest kernels here, where torch's own are not."""
    if not has_onednn(device) or not (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return []
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear | Conv1D) and type(layer) in (nn.Linear, Conv1D)
    ]
    products = [Product(layer) for layer in layers]
    for layer, product in zip(layers, products, strict=True):
        layer.forward = product  # type: ignore[method-assign]
    return products
