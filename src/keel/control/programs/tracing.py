"""Records the tensor operations of a function, backward passes and in-place updates included.

The function takes no arguments. It reads and writes static tensors: those that exist before it is called, such as
weights and batches. A static tensor is known by its memory, so views of one buffer stay views of it.

torch's `make_fx` would treat such views as unrelated constants, and costs a second to import.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from keel.errors import UserError

aten = torch.ops.aten
NOISE = {aten.randn: "normal_", aten.randn_like: "normal_", aten.rand: "uniform_", aten.rand_like: "uniform_"}
ESCAPES = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}


def memory_of(tensor: Tensor) -> int:
    """The same for all views of one buffer."""
    return int(tensor.untyped_storage()._cdata)


def identity(tensor: Tensor) -> Hashable:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def whole(tensor: Tensor) -> Tensor:
    """The buffer that `tensor` is a view of, flat."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()).detach()


@dataclass(frozen=True)
class Call:
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    """In order, without those that only take a view of a static tensor."""
    noise: list[Callable[..., Tensor]] = field(default_factory=list)
    """Each random tensor becomes a static one. These fill them, from a `generator`."""


def trace(function: Callable[[], object]) -> Trace:
    """Call `function` once, and undo what it wrote."""
    recorder = _Recorder()
    try:
        with _TensorsOnly(), recorder:
            function()
    finally:
        for buffer, before in recorder.written.values():
            buffer.copy_(before)
    return recorder.trace


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.written: dict[int, tuple[Tensor, Tensor]] = {}
        self._temporary: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:  # `torch.tensor`, whose result must be new at each call
            func = aten.clone.default
        if func.overloadpacket in NOISE:
            with torch.random.fork_rng(devices=[]):
                noise = func(*args, **kwargs)
            self.trace.noise.append(getattr(noise, NOISE[func.overloadpacket]))
            return noise
        if torch.Tag.nondeterministic_seeded in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            _refuse_unless_gather(func, args)
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if memory_of(target) not in self._temporary and memory_of(target) not in self.written:
                self.written[memory_of(target)] = whole(target), whole(target).clone()
        result = func(*args, **kwargs)
        read = {memory_of(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        made = {memory_of(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        self._temporary |= made - read
        if func._schema.is_mutable or made & self._temporary:
            self.trace.calls.append(Call(func, args, kwargs, result))
        return result


def _refuse_unless_gather(func: Any, args: Any) -> None:
    if func is not aten.index.Tensor or any(index is not None and index.dtype == torch.bool for index in args[1]):
        raise UserError(
            f"a part that runs inside the update uses {func}. There, shapes may not depend on values, "
            "and random numbers come from torch.rand or torch.randn."
        )


class _TensorsOnly(TorchFunctionMode):
    """A value that left torch would be recorded as a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ESCAPES:
            raise UserError(
                f"a part that runs inside the update reads a tensor's value ({func.__name__}). It is traced once, "
                "so it must use torch operations alone: torch.where in place of `if`, and no numpy."
            )
        return func(*args, **(kwargs or {}))
