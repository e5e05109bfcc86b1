"""Where episodes end, in every way of stepping environments."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import keel
from toys import Counter, Sliders, control, trainer

MODES = list(AutoresetMode)


def counters(mode, lengths=(2, 3), kind=SyncVectorEnv, **settings):
    makers = [partial(Counter, length, start=100 * index, **settings) for index, length in enumerate(lengths)]
    return lambda: kind(makers, autoreset_mode=mode)


def stored(running):
    replay = running.learner.replay
    return running.collector.spaces.view(replay.newest(len(replay)))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_a_reset_is_never_stored_or_counted(mode, kind):
    with trainer(counters(mode, kind=kind), method="sac", steps=24) as running:
        metrics, rows = running.interval(), stored(running)
    assert metrics["env_steps"] == len(rows.reward)
    assert metrics["reward"] == metrics["length"]
    assert torch.equal(rows.next_observation, rows.observation + 1)
    assert rows.truncated.tolist() == [value in (2, 103) for value in rows.next_observation[:, 0].tolist()]
    assert rows.first.tolist() == [value in (0, 100) for value in rows.observation[:, 0].tolist()]


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_reaches_no_loss_or_statistic(mode):
    with trainer(counters(mode, lengths=[2]), rollout=12, steps=1) as running:
        steps, learner = running.interval()["env_steps"], running.learner
    samples = learner._samples
    assert samples.observation[samples.weight > 0].flatten().tolist() == [0, 1] * (steps // 2)
    assert learner.policy.encoder.moments.mean.item() == 0.5


@pytest.mark.parametrize("env", [partial(Counter, 5), *(counters(mode, [5]) for mode in MODES)])
def test_a_truncated_step_bootstraps_from_its_own_last_observation(env):
    with trainer(env, envs=1, rollout=8, steps=1, gamma=0.9, lam=0, scale_rewards=False, epochs=1) as running:
        running.interval()
        running.learner.critic.forward = lambda observation, memory: [observation[..., 0]]
        targets = running.learner.estimate()[2]
    assert targets[:5, 0].tolist() == pytest.approx([1 + 0.9 * following for following in range(1, 6)])


@pytest.mark.parametrize(("ends", "value"), [("truncated", 10), ("terminated and truncated", 1 / (1 - 0.9 * 0.8))])
@pytest.mark.parametrize("method", ["ppo", "ddpg", "dqn"])
def test_a_time_limit_keeps_the_future_and_termination_wins(method, ends, value):
    def make():
        env = Counter(5, ends, start=1, stride=0)
        env.action_space = spaces.Discrete(1) if method == "dqn" else env.action_space
        return env

    settings = {
        "ppo": {"envs": 1, "rollout": 20, "batch_size": 20, "lam": 0, "scale_rewards": False, "steps": 2000},
        "ddpg": {"warmup": 50, "tau": 0.3, "steps": 600, "batch_size": 128},
        "dqn": {"warmup": 50, "target_every": 5, "n_step": 1, "updates": 1, "steps": 600, "batch_size": 128},
    }[method] | {"normalize": False}
    with trainer(make, method=method, gamma=0.9, lr={"start": 0.03, "end": 0}, log_every=9999, **settings) as running:
        running.interval()
    learner, one = running.learner, torch.ones(1, 1)
    outputs = learner.policy.outputs(one)
    if method != "dqn":
        outputs = learner.critic(one, one[:, :0])[0] if method == "ppo" else learner.critics(one, outputs.tanh())[0]
    assert outputs.item() == pytest.approx(value, rel=0.07)


@pytest.mark.parametrize("env", [partial(Counter, 4), *(counters(mode, [4]) for mode in MODES)])
def test_several_steps_fold_within_their_episode(env):
    with trainer(env, method="td3", n_step=3, gamma=0.5, steps=12) as running:
        running.interval()
        rows = stored(running)
    assert rows.observation[:8, 0].tolist() == [0, 1, 2, 3] * 2
    assert rows.next_observation[:8, 0].tolist() == [3, 4, 4, 4] * 2
    assert rows.reward[:8].tolist() == [1.75, 1.75, 1.5, 1] * 2
    assert rows.discount(torch.tensor(0.5))[:8].tolist() == [0.125, 0.125, 0.25, 0.5] * 2


def test_a_full_buffer_keeps_the_newest_with_their_successors():
    with trainer(Counter, method="sac", envs=2, replay=5, steps=8) as running:
        running.interval()
        rows = stored(running)
    assert [*zip(rows.observation[:, 0].tolist(), rows.next_observation[:, 0].tolist(), strict=True)] == [
        (1, 2),
        *[(2, 3)] * 2,
        *[(0, 1)] * 2,
    ]


def test_time_limit_truncates_an_endless_environment():
    with trainer({"name": Counter, "length": -1, "time_limit": 4}, method="sac", steps=8) as running:
        assert running.interval()["reward"] == 4
        assert (stored(running).truncated.tolist(), stored(running).terminated.sum()) == ([0, 0, 0, 1] * 2, 0)


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_does_not_favour_short_episodes(mode):
    score = keel.evaluate(control(counters(mode, (1, 100)), {"eval": {"episodes": 10}}), quiet=True)
    assert (score["mean"], score["n"]) == (50.5, 10)


def test_evaluation_ends_and_says_so(capsys):
    score = keel.evaluate(control(partial(Counter, -1), {"eval": {"episodes": 3, "envs": 2, "max_steps": 7}}))
    assert (score["mean"], score["n"], score["cut"]) == (7, 3, 3)
    assert "3 episodes had not ended" in capsys.readouterr().err


def test_a_lost_final_observation_is_refused():
    class Forgetful(Sliders):
        def step(self, action):
            return *super().step(action)[:4], {}

    with pytest.raises(keel.UserError, match="final_obs"):
        keel.train(control(Forgetful), quiet=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step: (step[0] * np.nan, *step[1:]), r"environment 2 returned nan in observation\[0\] at step 7 "),
        (lambda step: (step[0], np.inf, *step[2:]), "environment 2 returned inf in reward at step 7 "),
    ],
)
@pytest.mark.parametrize("settings", [{"rollout": 2}, {"method": "sac", "warmup": 4}])
@pytest.mark.parametrize("mode", ["loop", *MODES])
def test_a_nan_stops_the_run_before_anything_changes(spoil, message, settings, mode):
    made = []

    class Spoilt(Counter):
        def __init__(self):
            super().__init__(length=7)
            made.append(self)

        def step(self, action):
            result = super().step(action)
            return spoil(result) if self is made[-2] and self.age == 7 else result

    def env():
        return Spoilt() if mode == "loop" else SyncVectorEnv([Spoilt] * 4, autoreset_mode=mode)

    made.append(None)
    with trainer(env, envs=4, log_every=24, **settings) as running:
        running.interval()
        before = running.state()
        with pytest.raises(keel.UserError, match=message):
            running.interval()
        after = running.state()
    assert before["learner"]["policy.encoder.moments.totals"].any()
    assert all(torch.equal(value, after["learner"][name]) for name, value in before["learner"].items())
    assert "replay" not in after["experience"] or after["experience"]["replay"]["added"] == 24


def test_a_diverged_policy_sends_nothing():
    with trainer(Counter) as running:
        running.learner.optimiser.vector.fill_(torch.nan)
        with pytest.raises(keel.UserError, match=r"diverged.*not sent"):
            running.interval()
        assert running.collector.batch.copies[0].env.age == 0
