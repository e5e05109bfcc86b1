"""The work that both sides do: one GRPO step of 4 prompts x 8 samples, all weights trained."""

import json
from csv import DictReader
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
SAMPLES = 8
LR = 1e-6


@dataclass(frozen=True)
class Workload:
    """Conversations in the order that they are trained on, and the limit on new tokens."""

    chats: list[list[dict[str, str]]]
    max_tokens: int


def parity(text: str) -> float:
    """A reward that splits nearly every group, so that little can be skipped."""
    return float(sum(text.encode()) % 2)


def math(data: Path, steps: int) -> Workload:
    """GSM8K questions: short prompts, long answers."""
    lines = (data / "gsm8k/train.jsonl").read_text("utf-8").splitlines()[: steps * PROMPTS]
    return Workload([[{"role": "user", "content": json.loads(line)["question"]}] for line in lines], 128)


def labels(data: Path, steps: int) -> Workload:
    """Banking77 messages under a system prompt that lists all 77 labels: long prompts, short answers."""
    names = json.loads((data / "banking77/categories.json").read_text("utf-8"))
    system = {"role": "system", "content": "Reply with the one label that fits the message: " + ", ".join(names)}
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(DictReader(file))[::131][: steps * PROMPTS]
    return Workload([[system, {"role": "user", "content": row["text"]}] for row in rows], 12)


WORKLOADS = {"math": math, "labels": labels}
