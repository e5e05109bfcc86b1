import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import keel
from keel.control.envs import world
from toys import NESTED, Anything, Counter, Sliders, box, control, trainer


def mode_of(env, **online):
    return keel.check(control(env, **online))["stages"]["online"]["vector"]


def test_the_fastest_way_of_stepping_is_chosen(monkeypatch):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.001)
            return super().step(action)

    monkeypatch.setattr(world, "cores", lambda: 2)
    monkeypatch.setattr(world.Trial, "examine", lambda *_: None)
    assert mode_of("CartPole-v1") == "native"
    assert mode_of("CartPole-v1", randomize={"gravity": [9, 10]}) == "loop"
    assert (mode_of(Slow), mode_of(Slow, envs=1), mode_of(Sliders)) == ("subprocess", "loop", "tensor")


def test_subprocesses_give_the_same_policy_and_leave_none_behind(monkeypatch):
    monkeypatch.setattr(world, "cores", lambda: 2)
    for vector in ("loop", "subprocess"):
        recipe = control(lambda: Anything(NESTED, box()), envs=3, rollout=8, vector=vector)
        keel.train(recipe, "online.randomize.sensor_noise=[0,1]", out=vector, quiet=True)
    assert (
        Path("loop/model/policy.safetensors").read_bytes() == Path("subprocess/model/policy.safetensors").read_bytes()
    )
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("vector", ["loop", "subprocess"])
def test_an_environments_exception_names_its_line(command, vector):
    Path("envs.py").write_text(
        "from toys import Counter\nclass Brittle(Counter):\n def step(self, action):\n"
        "  if self.age == 12: raise OSError('no motor')\n  return super().step(action)\n"
    )
    Path("r.yaml").write_text("env: {name: envs.py:Brittle, length: 99}\neval: {max_steps: 3}\nstages: [online]")
    status, _, err = command("train", "r.yaml", f"online.vector={vector}", "compile=false")
    assert (status, "Traceback" in err) == (2, False)
    assert "envs.py, line 4: OSError: no motor" in err


@pytest.mark.parametrize("settings", [{"rollout": 20, "steps": 6000}, {"method": "sac", "steps": 3000, "updates": 0.2}])
def test_a_tensor_environment_learns_without_numpy(settings, monkeypatch):
    recipe = control(Sliders, {"eval": {"episodes": 32}}, envs=16, **settings | {"batch_size": 80, "lr": 0.01})
    summary = keel.train(recipe, quiet=True).summary
    assert summary["after"]["mean"] > summary["before"]["mean"] / 3
    with trainer(Sliders, envs=4, **settings | {"steps": 640}) as running:
        running.collector.batch._recorded = None  # as on a device, where there is no journal
        monkeypatch.setattr(torch.Tensor, "numpy", None, raising=False)
        monkeypatch.setattr(torch.Tensor, "cpu", None, raising=False)
        assert running.interval()["env_steps"] == 640


def test_parameters_follow_their_schedule_and_evaluation_keeps_the_nominal():
    schedule = {"pay": {"start": 0, "end": 5, "over": 0.5}}
    run = keel.train(control(Counter, method="sac", steps=10, log_every=3, parameters=schedule), quiet=True)
    assert [line["parameter/pay"] for line in run.metrics] == [2, 5, 5, 5]
    assert [line["reward"] for line in run.metrics] == [0 + 1 + 2, 3 + 4 + 5, 15, None]
    assert run.summary["after"]["mean"] == 3
    assert keel.evaluate(run, "eval.parameters.pay=5", env=Counter, quiet=True)["mean"] == 15


def test_randomisation_draws_for_each_episode_from_the_nominal():
    with trainer(Counter, method="sac", steps=300, randomize={"pay": {"scale": [2, 4]}}) as running:
        running.interval()
        rewards = running.collector.spaces.view(running.learner.replay.newest(300)).reward.reshape(100, 3)
    assert (rewards == rewards[:, :1]).all()
    assert (len(rewards.unique()), rewards.min() >= 2, rewards.max() <= 4) == (100, True, True)
    assert rewards.mean() == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("settings", [{"parameters": {"pay": 5}}, {"randomize": {"pay": [5, 5]}}])
def test_a_parameter_holds_where_reset_assigns_it(settings):
    class Tidy(Counter):
        def reset(self, *, seed=None, options=None):
            self.pay = 0.0
            return super().reset(seed=seed)

    with trainer(Tidy, method="sac", **settings) as running:
        assert running.interval()["reward"] == 15


def test_the_preset_randomises_mujoco_physics_and_skips_it_elsewhere():
    with trainer("InvertedPendulum-v5", method="domain_randomization", envs=2, rollout=4) as running:
        nominal = running.learner.bench.env.unwrapped.model.body_mass[1:]
        running.interval()
        factors = np.array(
            [copy.env.unwrapped.model.body_mass[1:] / nominal for copy in running.collector.batch.copies]
        )
    assert len(np.unique(factors)) == factors.size
    assert 0.8 <= factors.min() < factors.max() <= 1.2
    assert mode_of("Pendulum-v1", method="domain_randomization") == "loop"


def test_actions_arrive_late_and_scaled_and_sensors_are_noisy():
    received = []

    class Recording(Counter):
        def step(self, action):
            received.append(action.item())
            return super().step(action)

    faults = {"action_delay": 2, "action_gain": 0.5, "sensor_noise": 0.1}
    with trainer({"name": Recording, "length": -1, "stride": 0}, method="sac", steps=400, parameters=faults) as running:
        received.clear()
        running.interval()
        rows = running.collector.spaces.view(running.learner.replay.newest(400))
    sent = (rows.action[:, 0] / 2).tolist()
    assert received == [sent[0], sent[0], *sent[:-2]]
    assert rows.observation.std() == pytest.approx(0.1, rel=0.15)
    assert torch.equal(rows.observation[1:], rows.next_observation[:-1])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"parameters": {"max_torq": 1}}, "no parameter 'max_torq'. Did you mean 'max_torque'"),
        ("Pendulum-v1", {"randomize": {"metadata": [0, 1]}}, "not a number"),
        ("Pendulum-v1", {"randomize": {"g": [2, 1]}}, "low end"),
        ("Pendulum-v1", {"randomize": {"g": [1, 2]}, "parameters": {"g": 1}}, "in both"),
        ("Pendulum-v1", {"vector": "native"}, "registered vector version"),
        (type("Fixed", (Counter,), {"gains": (1, 2)}), {"parameters": {"gains.0": 3}}, "in a tuple"),
        (type("Whole", (Counter,), {"k": np.array([1, 2])}), {"randomize": {"k": [0, 3]}}, "holds integers"),
        (Sliders, {"randomize": {"speed": [0, 1]}}, "must randomise them"),
    ],
)
def test_parameters_are_checked_at_once(env, settings, message):
    with pytest.raises(keel.UserError, match=message):
        keel.check(control(env, **settings))
