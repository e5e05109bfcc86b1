"""Checkpoints: nested state as JSON, with its tensors in safetensors. Never pickle."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from keel.errors import UserError, describe
from keel.run.folder import FORMAT, check_format, replacing

TENSOR = "$tensor"


def save(folder: Path, state: dict[str, Any]) -> None:
    """Write the next checkpoint whole, and only then remove the earlier ones."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[str(len(tensors))] = value.detach().contiguous()
            return {TENSOR: str(len(tensors) - 1)}
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UserError(f"a part's state() may hold only JSON values and tensors, not a {type(value).__name__}.")

    earlier = _saved(folder)
    with replacing(folder / f"{int(earlier[-1].name) + 1 if earlier else 1:06d}") as draft:
        draft.mkdir()
        (draft / "state.json").write_text(json.dumps({"format": FORMAT, **state}, default=set_aside), "utf-8")
        save_file(tensors, draft / "tensors.safetensors")
    for path in earlier:
        shutil.rmtree(path)


def load(folder: Path) -> dict[str, Any] | None:
    """The latest checkpoint, with its tensors on the CPU."""
    if not (saved := _saved(folder)):
        return None
    try:
        tensors = load_file(saved[-1] / "tensors.safetensors")
        text = (saved[-1] / "state.json").read_bytes()
        state = json.loads(text, object_hook=lambda node: tensors[node[TENSOR]] if TENSOR in node else node)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"{saved[-1]} is damaged ({describe(error)}). Restore it, or remove it to start again."
        ) from None
    return check_format(state, saved[-1])


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6))
