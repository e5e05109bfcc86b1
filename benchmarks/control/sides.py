"""keel and its peers behind two calls: `speed` times training once it is warm, and `learn` trains and scores.

    python sides.py speed|learn SIDE TASK [SEED]

prints one JSON line. A process imports one side only, so that its whole time is that side's.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
import numpy as np

from tasks import EPISODES, FIRST_SEED, TASKS, Task

Curve = list[tuple[int, float]]


class Baselines:
    """Stable-Baselines3, or SBX, which has the same interface."""

    def __init__(self, side: str, task: Task, seed: int, steps: int) -> None:
        from stable_baselines3.common.env_util import make_vec_env

        library, given = __import__({"sb3": "stable_baselines3", "sbx": "sbx"}[side]), task.settings
        names = {"lr": "learning_rate", "warmup": "learning_starts", "rollout": "n_steps", "epochs": "n_epochs"}
        names |= {"lam": "gae_lambda", "clip": "clip_range", "entropy": "ent_coef", "updates": "gradient_steps"}
        names |= {name: name for name in ("batch_size", "gamma", "tau")}
        settings = {theirs: given[ours] for ours, theirs in names.items() if ours in given}
        self._envs = make_vec_env(task.env, given["envs"], seed)
        self._model = getattr(library, given["method"].upper())(
            "MlpPolicy", self._envs, seed=seed, device="cpu", policy_kwargs={"net_arch": given["hidden"]}, **settings
        )

    def train(self, steps: int) -> None:
        self._model.learn(steps, reset_num_timesteps=False)

    def act(self, observations: np.ndarray) -> Any:
        return self._model.predict(observations, deterministic=True)[0]

    def curve(self) -> Curve:
        return [
            (int(end) * self._envs.num_envs, reward)
            for env in self._envs.envs
            for end, reward in zip(np.cumsum(env.get_episode_lengths()), env.get_episode_rewards(), strict=True)
        ]


class RLtools:
    def __init__(self, side: str, task: Task, seed: int, steps: int) -> None:
        import rltools

        def make() -> gymnasium.Env:
            env = gymnasium.wrappers.RescaleAction(gymnasium.make(task.env), np.float32(-1), np.float32(1))
            env.reset(seed=seed)
            return env

        given, self._scale = task.settings, gymnasium.make(task.env).action_space.high
        sizes = {"BATCH_SIZE": given["batch_size"], "HIDDEN_DIM": given["hidden"][0]}
        self._state = rltools.SAC(
            make,
            interface_name=f"{task.env.split('-')[0]}_{steps}",
            enable_evaluation=False,
            STEP_LIMIT=steps,
            N_WARMUP_STEPS=given["warmup"],
            OPTIMIZER_ALPHA=given["lr"],
            ALPHA=1.0,
            **{f"{network}_{name}": size for network in ("ACTOR", "CRITIC") for name, size in sizes.items()},
        ).State(seed)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._state.step()

    def act(self, observations: np.ndarray) -> Any:
        return [self._state.action(observation) * self._scale for observation in observations]

    def curve(self) -> Curve:
        return []


PEERS = {"sb3": Baselines, "sbx": Baselines, "rltools": RLtools}


def score(task: Task, act: Callable[[np.ndarray], Any]) -> float:
    """The mean return from the starts that keel's evaluation uses."""
    envs = [gymnasium.make(task.env) for _ in range(EPISODES)]
    observations = np.stack([env.reset(seed=FIRST_SEED + index)[0] for index, env in enumerate(envs)])
    total, running = 0.0, set(range(EPISODES))
    while running:
        actions = act(observations)
        for index in sorted(running):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += float(reward)
            running -= {index} if terminated or truncated else set()
    return total / EPISODES


def run_keel(task: Task, seed: int, steps: int, **top: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    import keel

    with TemporaryDirectory() as folder:
        recipe = {"env": task.env, "seed": seed, "stages": [{"online": task.settings | {"steps": steps}}], **top}
        run = keel.train(recipe, out=f"{folder}/run", quiet=True)
        return run.metrics, run.summary


def speed(side: str, task: Task, seed: int) -> dict[str, Any]:
    steps = task.untimed + task.timed
    if side in PEERS:
        peer = PEERS[side](side, task, seed, steps)
        peer.train(task.untimed)
        start = time.perf_counter()
        peer.train(task.timed)
        return {"speed": task.timed / (time.perf_counter() - start)}
    lines, _ = run_keel(task, seed, steps, compile=side == "keel", eval={"episodes": 1})
    warm = next(index for index, line in enumerate(lines) if line["env_steps"] >= task.untimed)
    seconds = sum(line["seconds"] for line in lines[warm + 1 :])
    return {"speed": (lines[-1]["env_steps"] - lines[warm]["env_steps"]) / seconds}


def learn(side: str, task: Task, seed: int) -> dict[str, Any]:
    if side in PEERS:
        peer = PEERS[side](side, task, seed, task.steps)
        peer.train(task.steps)
        return {"score": score(task, peer.act), "curve": peer.curve()}
    lines, summary = run_keel(task, seed, task.steps)
    curve = [(line["env_steps"], line["reward"]) for line in lines if line["reward"] is not None]
    return {"score": summary["after"]["mean"], "curve": curve}


if __name__ == "__main__":
    job, side, name, seed = [*sys.argv[1:], "0"][:4]
    with redirect_stdout(sys.stderr):
        result = {"speed": speed, "learn": learn}[job](side, TASKS[name], int(seed))
    print(json.dumps(result))
