"""A policy as one ONNX file, for any batch size."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keel.control.policy import Policy
from keel.errors import require


class Signature(nn.Module):
    """An observation that is one array keeps its shape, and memory appears only if there is some."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensor, memory: Tensor | None = None) -> tuple[Tensor, ...]:
        flat = observation.flatten(1)
        return (self.policy(flat, flat)[0],) if memory is None else self.policy(flat, memory)


def inputs(policy: Policy, observations: np.ndarray, memory: np.ndarray) -> dict[str, np.ndarray]:
    fields = policy.source.fields
    shape = fields[0].shape if len(fields) == 1 and fields[0].shape else (policy.source.size,)
    return {"observation": observations.reshape(-1, *shape)} | ({"memory": memory} if policy.memory_size else {})


def write(policy: Policy, path: Path, name: str, wide: bool) -> None:
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx")
    example = inputs(policy, *(np.zeros((2, size), np.float32) for size in (policy.source.size, policy.memory_size)))
    batch, logger = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                Signature(policy.widened(wide)).eval(),
                tuple(map(torch.from_numpy, example.values())),
                input_names=[*example],
                output_names=["action", "next_memory"][: len(example)],
                dynamic_shapes=[{0: batch}] * len(example),
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    for layout in (policy.source, policy.blueprint.actions):
        program.model.metadata_props[layout.role] = json.dumps([asdict(field) for field in layout.fields])
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    path.write_bytes(program.model_proto.SerializeToString())


def run(
    policy: Policy, path: Path, name: str, observations: np.ndarray, memory: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    session = require("onnxruntime", "onnx").InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    action, following = [*session.run(None, inputs(policy, observations, memory)), memory][:2]
    return action, following
