"""TRL's GRPOTrainer on a workload."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from workloads import LR, MODEL, PROMPTS, SAMPLES, Workload, parity


def run(workload: Workload, out: Path, *, micro_batch: int, weights: str, continuous: bool) -> list[dict[str, float]]:
    """Train on every conversation once, and return each step's seconds and token counts."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks: list[float] = []
    sampled: list[int] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.append(sum(map(len, completion_ids)))
        return [parity(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(
        output_dir=str(out),
        use_cpu=True,
        bf16=weights == "float32",
        model_init_kwargs={"dtype": weights},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=workload.max_tokens,
        max_steps=len(workload.chats) // PROMPTS,
        learning_rate=LR,
        optim="adamw_torch_fused",
        shuffle_dataset=False,
        use_transformers_continuous_batching=continuous,
        transformers_continuous_batching_config={"num_blocks": 128, "max_batch_tokens": 1024} if continuous else None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_dict({"prompt": workload.chats})
    GRPOTrainer(MODEL, reward_funcs=reward, args=config, train_dataset=data, callbacks=[Clock()]).train()
    return [
        {"seconds": end - start, "sampled": tokens, "trained": tokens}
        for (start, end), tokens in zip(pairwise(marks), sampled, strict=True)
    ]
