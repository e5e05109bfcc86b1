"""Writes a policy as one file, and keeps it only if it acts as the live policy does."""

from copy import deepcopy
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from keel.control.policy import NetworkPolicy, Policy
from keel.errors import UserError, suggest
from keel.run.folder import replacing

FORMATS = ("onnx", "c")
PROBES, TOLERANCE = 256, 1e-5


def write(policy: Policy, path: Path, format: str) -> str:
    """Returns a sentence on how well the two agree."""
    if format not in FORMATS:
        raise UserError(f"unknown format '{format}'. {suggest(format, FORMATS)}")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file, as in --to {path / f'policy.{format}'}.")
    writer = import_module(f"keel.control.export.{format}")
    observations, memory = probes(policy)
    with replacing(path) as draft, torch.no_grad():
        ours = torch.cat(policy(observations, memory), 1)
        # Sums in fp32 suit more hardware. They stay if they leave room for observations that the probes lack.
        for wide in (False, True):
            writer.write(policy, draft, path.stem, wide)
            theirs = np.concatenate(writer.run(policy, draft, path.stem, observations.numpy(), memory.numpy()), 1)
            if (gap := float(abs(theirs - ours.numpy()).max())) <= TOLERANCE / 4:
                break
        # No file can be held closer than the policy's own rounding, which for large values is above the tolerance.
        exact = torch.cat(deepcopy(policy).double()(observations.double(), memory.double()), 1)
        if not gap <= max(TOLERANCE, 4 * float((ours - exact).abs().max())):
            raise UserError(f"the {format} file differs from the policy by {gap:.2g}, so it was not kept.")
    sums = " Its sums are in fp64, as fp32 rounded too much." if wide else ""
    return f"On {len(observations)} observations it differs from the policy by at most {gap:.1e}.{sums}"


@torch.no_grad()
def probes(policy: Policy) -> tuple[Tensor, Tensor]:
    """Observations spread like those of training, and memories. None has two choices so close that rounding decides."""
    random, layout = torch.Generator().manual_seed(0), policy.source
    observations = torch.zeros(PROBES, layout.size)
    for field in layout.fields:
        if field.kind != "real":
            low, high = (torch.tensor(bound, dtype=torch.float32) for bound in field.bounds)
            values = low + (high - low) * torch.rand(PROBES, field.size, generator=random)
            observations[:, field.columns] = values.round() if np.issubdtype(field.dtype, np.integer) else values
    memory = 2 * torch.rand(PROBES, policy.memory_size, generator=random) - 1
    if not isinstance(policy, NetworkPolicy):
        return observations, memory
    moments = policy.encoder.moments
    reals = moments.mean + torch.randn(PROBES, len(moments.mean), generator=random) / moments.scale
    for field, values in zip(
        policy.encoder.reals, reals.split([f.size for f in policy.encoder.reals], 1), strict=False
    ):
        observations[:, field.columns] = values
    clear = torch.ones(PROBES, dtype=torch.bool)
    outputs = policy.head(policy.recall(observations, memory)[0])
    for scores in outputs.split([policy.actions.reals, *policy.actions.counts], 1)[1:]:
        if scores.shape[1] > 1:
            best, second = scores.topk(2).values.unbind(1)
            clear &= best - second > 1e-5 * best.abs().clamp(min=0.1)
    return (observations[clear], memory[clear]) if clear.any() else (observations, memory)
