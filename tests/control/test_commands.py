import json
from pathlib import Path

import gymnasium
import imageio.v3 as imageio
import pytest

import keel
from keel.run.recipe import BUILT_IN
from toys import Counter, control

BRIEFLY = ["online.steps=600", "eval.episodes=3"]


def test_train_then_eval_agree_with_a_plain_loop(command):
    status, out, _ = command("train", "pendulum", *BRIEFLY, "--out", "r")
    assert (status, "--to policy.onnx" in out) == (0, True)
    run, policy, env, total = keel.Run("r"), keel.load("r"), gymnasium.make("Pendulum-v1"), 0
    assert {key: run.metrics[0][key] for key in ("stage", "step", "env_steps", "episodes")} == {
        "stage": "online",
        "step": 600,
        "env_steps": 600,
        "episodes": 3,
    }
    for episode in range(3):
        observation, _ = env.reset(seed=1_000_000 + episode)
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
    assert json.loads(command("eval", "r", "--json")[1]) == run.summary["after"]
    assert run.summary["after"]["mean"] == pytest.approx(total / 3, rel=1e-3)
    assert "finished already" in command("train", "r/recipe.yaml", "--out", "r")[2]


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_video_shows_every_step(command, name):
    keel.train(control({"name": "Pendulum-v1", "time_limit": 9}), out="r", quiet=True)
    assert command("eval", "r", "--video", name)[0] == 0
    frames = imageio.imread(name, index=None)
    assert (frames.shape[:3], (frames[0] != frames[-1]).any()) == ((10, 500, 500), True)
    assert sorted(path.name for path in Path().iterdir()) == [name, "r"]
    assert "exists already" in command("eval", "r", "--video", name)[2]


def test_video_needs_an_environment_that_renders():
    with pytest.raises(keel.UserError, match="renders as `rgb_array`"):
        keel.evaluate(control(Counter), video="a.mp4")


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("{method: sca}", "line 4: online.method: unknown method 'sca'. Did you mean 'sac'?"),
        ("{method: grpo}", "unknown method 'grpo'"),
        ("{method: sac, rollout: 5}", "line 4: online.rollout: unknown key"),
        ("{learning_rate: 1}", "It is called `lr`"),
        ("{gamma: 1.5}", "online.gamma: must be from 0 to 1, but got 1.5"),
        ("{lr: fast}", "expected a number, or a schedule"),
        ("{method: td3, exploration: gsde}", "explores by gaussian or ou"),
        ("{method: ppo_recurrent, rollout: 20}", "multiple of `sequence`"),
        ("{method: her}", "needs a goal environment"),
        ("{method: teacher_student}", "no policy before it"),
        ("{privileged: speed}", "Make the observation a Dict"),
        ("{method: sac, steps: 1e12, replay: 1e12}", "Lower `replay`"),
        ("[1]", "expected settings"),
    ],
)
def test_mistakes_name_their_place(command, stage, message):
    Path("r.yaml").write_text(f"env: Pendulum-v1\nstages:\n  - online:\n      {stage}\n")
    status, _, err = command("train", "r.yaml")
    assert (status, message in err, Path("runs").exists()) == (2, True, False), err


def test_an_override_is_blamed_for_its_own_mistake(command):
    assert "'online.tau=7': online.tau: must be" in command("train", "pendulum", "online.tau=7")[2]


def test_a_stage_that_ends_in_its_warmup_says_so(command):
    assert "will learn nothing" in command("check", "pendulum", "online.steps=400")[2]


def test_a_stage_without_an_environment_asks_for_one():
    with pytest.raises(keel.UserError, match="env: this key is required"):
        keel.check({"stages": ["online"]})


@pytest.mark.parametrize("recipe", [file.stem for file in BUILT_IN.glob("*.yaml") if "\nenv:" in file.read_text()])
def test_built_in_recipes_hold(recipe):
    assert keel.check(recipe)["doubts"] == []
