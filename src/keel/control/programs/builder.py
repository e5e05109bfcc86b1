"""Compiles the graph on its standard input with AOTInductor, in a process of its own.

So several programs compile at once, and the training process never imports the compiler.
"""

import pickle
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch._inductor import aot_compile, ir, lowering, mkldnn_ir


def _onednn(*operands: Any) -> Any:
    """Inductor calls oneDNN only with frozen weights, though the call itself takes any."""
    return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*operands))


def main() -> None:
    library, (module, inputs, options) = Path(sys.argv[1]), pickle.load(sys.stdin.buffer)
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = _onednn
    library.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=library.parent) as folder, torch.no_grad():
        draft, examples = Path(folder, library.name), tuple(torch.empty(shape, dtype=dtype) for shape, dtype in inputs)
        aot_compile(module, examples, options=options | {"aot_inductor.output_path": str(draft)})
        draft.replace(library)


if __name__ == "__main__":
    main()
