"""A graph as machine code, by AOTInductor. Libraries are kept on disk, and loading one imports nothing."""

import hashlib
import os
import platform
import shutil
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from keel.control.programs.graphs import Graph

# The pattern matcher would put biases back into products, and takes seconds to start.
OPTIONS = {"pattern_matcher": False, "cpp.use_decompose_tanh": True, "assert_indirect_indexing": False}


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX") or ("clang++" if platform.system() == "Darwin" else "g++")) is not None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "keel", "programs")


def library_of(graph: Graph) -> Path:
    """Named by all that the machine code depends on."""
    inputs = [(tensor.shape, tensor.dtype) for tensor in graph.inputs]
    processor = platform.machine(), np.show_config(mode="dicts")["SIMD Extensions"]
    facts = graph.module.code, inputs, OPTIONS, torch.__version__, torch.get_num_threads(), processor
    return cache_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.so"


def build(graph: Graph, library: Path) -> None:
    from torch._inductor import aot_compile

    library.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=library.parent) as folder,
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        _onednn_for_any_weights(),
    ):
        draft = Path(folder, library.name)
        options = OPTIONS | {"aot_inductor.output_path": str(draft), "cpp.threads": torch.get_num_threads()}
        aot_compile(graph.module, tuple(tensor.clone() for tensor in graph.inputs), options=options)
        draft.replace(library)


def _onednn_for_any_weights() -> AbstractContextManager[object]:
    """Inductor calls oneDNN only with frozen weights, though the call itself takes any."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lower(*operands: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*operands))

    product = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return patch.dict(lowering.lowerings, {product.default: lower} if product else {})


def load(graph: Graph, library: Path) -> Callable[[], object]:
    return partial(torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run, graph.inputs)
