"""Graphs as machine code. Libraries are kept on disk, and loading one takes milliseconds."""

import hashlib
import os
import pickle
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keel.control.programs.graphs import Graph

OPTIONS = {
    "pattern_matcher": False,  # it would put biases back into products
    "assert_indirect_indexing": False,
    "memory_planning": True,
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    # These two each take seconds that two or three programs do not repay.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
}


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX") or ("clang++" if platform.system() == "Darwin" else "g++")) is not None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "keel", "programs")


class Library:
    """Named by all that its machine code depends on."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inputs = [(tensor.shape, tensor.dtype) for tensor in graph.inputs]
        self._request: tuple[Any, ...] = inputs, OPTIONS | {"cpp.threads": torch.get_num_threads()}
        processor = platform.machine(), np.show_config(mode="dicts")["SIMD Extensions"]
        facts = graph.module.code, self._request, torch.__version__, processor
        self.path = cache_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.so"

    def build(self) -> None:
        command = [sys.executable, "-P", "-m", "keel.control.programs.builder", str(self.path)]
        ended = subprocess.run(command, input=pickle.dumps((self._graph.module, *self._request)), capture_output=True)
        if ended.returncode:
            lines = ended.stderr.decode(errors="replace").splitlines()
            raise RuntimeError(next((line for line in reversed(lines) if "Error" in line), ended.returncode))

    def load(self) -> Callable[[], object]:
        try:
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(self.path), 1)
        except RuntimeError:
            self.path.unlink(missing_ok=True)  # so that the next run builds it again
            raise
        return partial(runner.run, self._graph.inputs)
