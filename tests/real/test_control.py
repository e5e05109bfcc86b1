"""What control learns on Gymnasium's tasks and on other packages' environments, and that compiling changes nothing."""

from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import pytest
import torch

import keel
from keel.control.envs import making
from keel.control.recipe import ControlRecipe
from keel.control.settings import Environment
from keel.run.statistics import paired_gain, show
from toys import MIXED, NESTED, PICTURE, Anything, box, trainer

pytestmark = pytest.mark.real
EXAMPLES = Path(__file__).parents[2] / "examples" / "control"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.mark.parametrize(
    ("env", "method", "steps", "bar"),
    [
        ("CartPole-v1", "ppo", 100_000, 495),
        ("CartPole-v1", "dqn", 50_000, 450),
        ("Pendulum-v1", "sac", 20_000, -170),
        ("Pendulum-v1", "td3", 20_000, -170),
    ],
)
def test_defaults_solve(env, method, steps, bar):
    recipe = {"env": env, "stages": [{"online": {"method": method, "steps": steps}}]}
    runs = [keel.train(recipe, f"seed={seed}", quiet=True) for seed in range(3)]
    scores = [run.summary["after"]["mean"] for run in runs]
    policy, gaps = keel.load(runs[0]), []
    observations = visited(policy, gymnasium.make(env))
    for format in ("c", "onnx"):
        writer, path = (
            import_module(f"keel.control.export.{format}"),
            keel.export(runs[0], f"p.{format}"),
        )
        actions = writer.run(policy, path, "p", observations, observations[:, :0])[0]
        gaps.append(abs(actions.ravel() - policy.act(observations).ravel()).max())
    print(
        f"\n{env}, {method}: {[round(score, 1) for score in scores]}; C and ONNX differ by {gaps[0]:.1e}, {gaps[1]:.1e}"
    )
    assert fmean(scores) >= bar
    assert max(gaps) <= 1e-5


def visited(policy, env):
    seen = []
    for seed in range(10):
        seen.append(env.reset(seed=seed)[0])
        for _ in range(200):
            observation, _, terminated, truncated, _ = env.step(policy.act(seen[-1]))
            seen.append(observation)
            if terminated or truncated:
                break
    return np.array(seen, np.float32)


def returns(settings: Environment, seeds, act):
    """By a plain loop, which shares no code with keel's evaluation."""
    with closing(making.make(settings)) as env:
        totals = []
        for seed in seeds:
            observation, total = env.reset(seed=seed)[0], 0.0
            env.action_space.seed(seed)
            for _ in range(settings.time_limit or 10_000):
                observation, reward, terminated, truncated, _ = env.step(act(env, observation))
                total += float(reward)
                if terminated or truncated:
                    break
            totals.append(total)
    return totals


@pytest.mark.parametrize("name", ["highway", "motor", "controlgym", "point_maze"])
def test_improves_on_a_random_policy(name):
    recipe = keel.Recipe.read(EXAMPLES / f"{name}.yaml")
    settings, policy = recipe.validate(ControlRecipe), keel.load(keel.train(recipe, "eval.episodes=1", quiet=True))
    seeds = range(settings.eval.seed, settings.eval.seed + settings.eval.episodes)
    random = returns(settings.env, seeds, lambda env, _: env.action_space.sample())
    trained = returns(settings.env, seeds, lambda _, observation: policy.act(observation))
    gain = paired_gain(random, trained)
    print(f"\n{name}: random {fmean(random):.1f}, trained {fmean(trained):.1f}, gain {show(gain, '+')}")
    assert gain["low"] > 0


@pytest.mark.parametrize(
    ("observation", "action", "settings"),
    [
        (NESTED, MIXED, {"method": "ppo_robot", "curiosity": 0.1, "envs": 2, "rollout": 16, "epochs": 2}),
        (
            NESTED,
            box(),
            {"method": "ppo_recurrent", "recurrent": 4, "sequence": 2, "envs": 2, "rollout": 16, "epochs": 2},
        ),
        (PICTURE, box(), {"method": "gsde", "warmup": 56, "n_step": 2}),
        (
            NESTED,
            box(size=2),
            {"method": "td3", "warmup": 56, "hidden": [160, 160], "batch_size": 160, "exploration": "ou"},
        ),
        (NESTED, gymnasium.spaces.Discrete(3), {"method": "dqn", "warmup": 48}),
        (NESTED, box(), {"method": "open_loop", "envs": 4}),
    ],
)
def test_compiling_changes_nothing_but_rounding(observation, action, settings):
    states = []
    for compile in (False, True):
        with trainer(lambda: Anything(observation, action), {"compile": compile}, **settings) as running:
            start = {name: value.clone() for name, value in running.learner.state_dict().items()}
            running.interval()
            assert running.programs.compiled == compile
            states.append(running.learner.state_dict())
    for name, value in states[0].items():
        moved, gap = (value - start[name]).double().norm(), (value - states[1][name]).double().norm()
        assert gap <= 0.02 * moved + 1e-6, name
    assert not torch.equal(*(torch.cat([v.flatten() for v in state.values()]) for state in (start, states[0])))
