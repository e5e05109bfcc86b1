"""The control workloads, as keel's settings. `sides.py` gives each peer the same ones."""

from dataclasses import dataclass
from typing import Any

EPISODES, FIRST_SEED = 100, 1_000_000


@dataclass(frozen=True)
class Task:
    env: str
    settings: dict[str, Any]
    peers: tuple[str, ...]
    steps: int
    """The length of a learning run."""
    untimed: int
    timed: int


SAC = {"method": "sac", "envs": 1, "normalize": False, "gamma": 0.99, "tau": 0.005, "updates": 1}
PPO = {"method": "ppo", "hidden": [64, 64], "normalize": False, "scale_rewards": False, "entropy": 0, "clip": 0.2}

TASKS = {
    "sac-small": Task(
        "Pendulum-v1",
        SAC | {"hidden": [64, 64], "batch_size": 100, "lr": 1e-3, "warmup": 100},
        ("sb3", "sbx", "rltools"),
        steps=20_000,
        untimed=1000,
        timed=5000,
    ),
    "sac-large": Task(
        "HalfCheetah-v5",
        SAC | {"hidden": [256, 256], "batch_size": 256, "lr": 3e-4, "warmup": 500},
        ("sb3", "sbx", "rltools"),
        steps=50_000,
        untimed=1000,
        timed=2000,
    ),
    "ppo-small": Task(
        "CartPole-v1",
        PPO | {"envs": 8, "rollout": 32, "batch_size": 256, "epochs": 20, "lr": 1e-3, "gamma": 0.98, "lam": 0.8},
        ("sb3", "sbx"),
        steps=102_400,
        untimed=2048,
        timed=51_200,
    ),
    "ppo-large": Task(
        "HalfCheetah-v5",
        PPO | {"envs": 1, "rollout": 2048, "batch_size": 64, "epochs": 10, "lr": 3e-4, "gamma": 0.99, "lam": 0.95},
        ("sb3", "sbx"),
        steps=301_056,
        untimed=2048,
        timed=20_480,
    ),
}
