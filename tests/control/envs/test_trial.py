import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import keel
from toys import Counter, Sliders, box, control


def changed(step=lambda result: result, reset=lambda result: result, **attributes):
    class Changed(Counter):
        def reset(self, *, seed=None):
            return reset(super().reset(seed=seed))

        def step(self, action):
            return step(super().step(action))

    return type("Changed", (Changed,), attributes)


class Seedless(Counter):
    def reset(self):
        return super().reset()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (changed(step=lambda result: result[:4]), r"step\(\) must return.*old Gym"),
        (changed(reset=lambda result: result[0]), r"reset\(\) must return \(observation, info\)"),
        (Seedless, "must take `seed`"),
        (changed(observation_space=box(size=2)), r"observation has shape \(1,\), and its space \(2,\)"),
        (changed(observation_space=spaces.Dict({"x": box()})), r"does not fit observation\.x"),
        (changed(observation_space=spaces.Discrete(2)), "at step 2, observation is 2, which is not among"),
        (changed(action_space=None), "has no action_space"),
        (changed(step=lambda r: (r[0] * np.nan, *r[1:])), r"at step 1, observation\[0\] is nan"),
        (changed(step=lambda r: (r[0], None, *r[2:])), "reward is None"),
        (changed(step=lambda r: (r[0], np.ones(2), *r[2:])), r"reward has shape \(2,\)"),
        (changed(step=lambda r: (*r[:2], 0.5, *r[3:])), r"terminated is 0\.5. It must be a bool"),
        (type("Silent", (Sliders,), {"metadata": {}}), "autoreset_mode"),
        (lambda: gymnasium.wrappers.NormalizeObservation(Counter()), "remove the wrapper NormalizeObservation"),
        (lambda: gymnasium.make_vec("Pendulum-v1", wrappers=[gymnasium.wrappers.NormalizeReward]), "NormalizeReward"),
        (lambda: None, "not an environment"),
        (lambda size: Counter(), "missing a required argument: 'size'"),
        (lambda one=Counter(): one, "the same environment each time"),  # noqa: B008
        ("Pendulun-v1", "Did you mean: `Pendulum`"),
        ("no_such_package:Thing-v0", "no_such_package"),
        ({"name": "Pendulum-v1", "gravity": 3}, "gravity"),
    ],
)
def test_check_names_what_is_wrong(env, message):
    with pytest.raises(keel.UserError, match=message):
        keel.check(control(env))


@pytest.mark.parametrize(
    ("env", "doubt"),
    [
        (changed(observation_space=box(0, 2)), "At step 3, observation[0] is 3, which is outside its space."),
        (lambda: Counter(length=-1), "No episode ended in 2000 steps"),
        (changed(reset=lambda r: (r[0] + np.random.rand(), {})), "The same seed and actions gave different"),
    ],
)
def test_check_warns_of_what_may_harm(env, doubt):
    [found] = keel.check(control(env))["doubts"]
    assert found.startswith(doubt)


def test_the_command_describes_a_sound_environment(command):
    status, out, _ = command("check", "pendulum")
    assert (status, "Warning" in out) == (0, False)
    assert "takes   action (1 real, -2 to 2)" in out
    stage = json.loads(command("check", "pendulum", "--json")[1])["stages"]["online"]
    assert stage["parameters"] == (3 + 1) * 64 + (64 + 1) * 64 + 65


def test_an_observation_that_changes_shape_later_is_placed():
    env = changed(step=lambda result: (np.zeros(1 + (result[0][0] == 8).item()), *result[1:]))
    with pytest.raises(keel.UserError, match="environment 0, at step 8 of its episode"):
        keel.train(control({"name": env, "length": 9}), quiet=True)


def test_another_environment_from_python_is_another_run():
    for _ in range(2):
        keel.train(control(gymnasium.make("Pendulum-v1", g=10.0), rollout=32), quiet=True)
    with pytest.raises(keel.UserError, match="the environment's first steps"):
        keel.train(control(gymnasium.make("Pendulum-v1", g=1.0), rollout=32), quiet=True)


def test_an_environment_itself_can_be_given():
    env = gymnasium.make("Pendulum-v1")
    run = keel.train(control(env, rollout=32, parameters={"g": 3}), quiet=True)
    assert (run.metrics[-1]["env_steps"], env.unwrapped.g) == (64, 10)
