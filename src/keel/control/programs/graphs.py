"""A trace as a torch.fx graph, whose inputs are the static tensors."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from keel.control.programs.tracing import Call, Trace, aten, identity, memory_of, whole
from keel.run.devices import has_onednn

# A call to oneDNN costs about 12 microseconds, which it repays from this many multiplications.
LARGE_PRODUCT = 1_400_000
# The gradient of a first layer with fewer inputs than this is several times faster as its transpose.
NARROW = 32
PRODUCTS = (aten.mm.default, aten.addmm.default)


@dataclass(frozen=True)
class Graph:
    module: fx.GraphModule
    inputs: list[Tensor]


def multiplications(call: Call) -> int:
    if call.operation in PRODUCTS:
        return int(call.result.numel() * call.args[-1].shape[0])
    return int(call.result.numel() * call.args[1][0].numel()) if call.operation is aten.convolution.default else 0


def to_graph(trace: Trace, compiling: bool) -> Graph:
    """A compiler assumes that inputs never overlap, so for one each buffer is passed once, with its views inside."""
    graph, inputs = fx.Graph(), list[Tensor]()
    nodes: dict[Hashable, fx.Node] = {}

    def placeholder(key: Hashable, tensor: Tensor) -> fx.Node:
        if key not in nodes:
            with graph.inserting_after(nodes["last input"]) if inputs else graph.inserting_before(None):
                nodes[key] = nodes["last input"] = graph.placeholder(f"static_{len(inputs)}")
            inputs.append(tensor.detach())
        return nodes[key]

    def node_of(tensor: Tensor) -> fx.Node:
        if identity(tensor) in nodes or not compiling:
            return placeholder(identity(tensor), tensor)
        buffer = whole(tensor)
        base = placeholder(memory_of(tensor), buffer)
        if tensor.is_contiguous() and tensor.numel() == buffer.numel():
            return graph.call_function(aten.view.default, (base, [*tensor.shape]))
        geometry = [*tensor.shape], [*tensor.stride()], tensor.storage_offset()
        return graph.call_function(aten.as_strided.default, (base, *geometry))

    for call in trace.calls:
        if call.operation is aten.detach.default:
            continue
        args, kwargs = tree_map_only(Tensor, node_of, (call.args, call.kwargs))
        node = _emit(graph, call, args, kwargs, compiling)
        if isinstance(call.result, list | tuple):
            for index, part in enumerate(call.result):
                if part is not None:
                    nodes[identity(part)] = graph.call_function(getitem, (node, index))
        elif not call.operation._schema.is_mutable:
            nodes[identity(call.result)] = node
    graph.output(())
    graph.eliminate_dead_code()
    return Graph(fx.GraphModule({}, graph), inputs)


def _emit(graph: fx.Graph, call: Call, args: Any, kwargs: Any, compiling: bool) -> fx.Node:
    """The call, and for a matrix product its fastest form. Under a compiler, a bias fuses with what follows."""
    if compiling and call.operation in (aten.view.default, aten._unsafe_view.default):
        return graph.call_function(aten.reshape.default, args)  # the compiler may lay the operand out differently
    if call.operation not in PRODUCTS or kwargs or not (compiling or _suits_onednn(call)):
        return graph.call_function(call.operation, args, kwargs)

    def apply(operation: Any, *operands: Any) -> fx.Node:
        return graph.call_function(operation, operands)

    (*bias, x, weight), (rows, inner), columns = args, call.args[-2].shape, call.result.shape[1]
    if min(rows, inner, columns) == 1:
        node = apply(aten.sum.dim_IntList, apply(aten.mul.Tensor, apply(aten.unsqueeze.default, x, 2), weight), [1])
    elif columns < NARROW <= rows and not call.args[-2].is_contiguous():
        flipped = apply(aten.mm.default, apply(aten.t.default, weight), apply(aten.t.default, x))
        node = apply(aten.contiguous.default, apply(aten.t.default, flipped))
    elif _suits_onednn(call):
        node = apply(torch.ops.mkldnn._linear_pointwise.default, x, apply(aten.t.default, weight), None, "none", [], "")
    else:
        node = apply(aten.mm.default, x, weight)
    return apply(aten.add.Tensor, node, *bias) if bias else node


def _suits_onednn(call: Call) -> bool:
    return multiplications(call) >= LARGE_PRODUCT and has_onednn(call.result.device)
