"""Each part and variant, by the effect that it claims."""

import math

import pytest
import torch

import keel
from keel.control.learners.ppo_parts import AdaptiveRate
from toys import Aim, Bits, Corridor, Counter, Cue, control, trainer

QUICK = {"rollout": 32, "batch_size": 128, "lr": 0.01, "epochs": 4}
MANY = {"eval": {"episodes": 100}}


def score(env, out, **online):
    return keel.train(control(env, MANY, **online), out=out, quiet=True).summary["after"]["mean"]


def mirror(observation, action):
    return -observation, -action


def test_the_rate_follows_the_kl_within_its_bounds():
    part = AdaptiveRate(1e-3, target=0.01)
    rates = [part.rate(None, torch.tensor(kl)).item() for kl in [0.03, 0.01, 0.004, 0.004, 0.0, *[1.0] * 20]]
    assert rates[:5] + rates[-1:] == pytest.approx([1e-3 / 1.5, 1e-3 / 1.5, 1e-3, 1.5e-3, 1.5e-3, 1e-5])


def test_ppo_robot_holds_the_kl_where_a_fixed_rate_does_not():
    def kl(**settings):
        with trainer(
            "Pendulum-v1", method="ppo_robot", envs=8, batch_size=48, lr=0.1, steps=2000, **settings
        ) as running:
            return [running.interval()["kl"] for _ in range(2)][-1]

    assert kl() < 0.03 < kl(adaptive_lr=None)


def test_memory_solves_what_no_reactive_policy_can():
    assert score(Cue, "a", method="ppo_recurrent", recurrent=8, sequence=8, steps=4000, **QUICK) == 1
    assert score(Cue, "b", steps=4000, **QUICK) < 0.65
    policy = keel.load("a")
    for side in (0, 1):
        policy.reset()
        assert [policy.act(seen) for seen in (side, 2, 2, 2)][-1] == side


def test_curiosity_finds_a_distant_reward():
    settings = QUICK | {"steps": 16_000, "lr": 0.003, "hidden": [32]}
    assert (score(Corridor, "a", curiosity=0.1, **settings), score(Corridor, "b", **settings)) == (1, 0)


def test_hindsight_learns_from_sparse_reward():
    settings = {"method": "dqn", "n_step": 1, "hidden": [128], "batch_size": 64, "lr": 0.003, "gamma": 0.9}
    settings |= {"steps": 6000, "envs": 4, "target_every": 100, "normalize": True}
    assert score(Bits, "a", hindsight=4, **settings) > -6
    assert score(Bits, "b", **settings) < -9


def test_relabelled_goals_were_reached_later_in_the_same_episode():
    with trainer(Bits, method="dqn", n_step=1, hindsight=4, steps=11) as running:
        running.interval()
    rows = running.collector.spaces.view(running.learner.replay.newest(51))
    reached, copies = rows.next_observation[:10, :10].tolist(), running.collector.spaces.view(rows.rows[11:])
    assert len(copies.rows) == 40
    for index, (before, after) in enumerate(
        zip(copies.observation.tolist(), copies.next_observation.tolist(), strict=True)
    ):
        assert (after[:10], before[10:]) == (reached[index // 4], after[10:])
        assert after[10:] in reached[index // 4 :]
        assert (copies.reward[index], copies.terminated[index]) == ((0, 1) if after[:10] == after[10:] else (-1, 0))
    assert 4 <= copies.terminated.sum() < 30


def test_relabelled_rewards_follow_the_parameters_and_must_match_the_real_ones():
    class Costly(Bits):
        cost = 1

        def compute_reward(self, *arguments):
            return self.cost * super().compute_reward(*arguments)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * self.wrapped, *rest

    settings = {"method": "dqn", "n_step": 1, "hindsight": 4, "parameters": {"cost": 100}}
    Costly.wrapped = 1
    with trainer(Costly, **settings) as running:
        running.interval()
    assert running.collector.spaces.view(running.learner.replay.newest(999)).reward.unique().tolist() == [-100, 0]
    Costly.wrapped = 0.01
    with pytest.raises(keel.UserError, match="gives -100 where the step paid -1"):
        keel.train(control(Costly, **settings), quiet=True)


def test_a_loss_for_each_sample_is_refused():
    class Unreduced:
        def loss(self, batch, outputs):
            return outputs.square()

    with pytest.raises(keel.UserError, match=r"Unreduced\.loss must return one number"):
        keel.check(control(Counter, parts=Unreduced))


@pytest.mark.parametrize("method", ["ppo", "sac"])
def test_only_the_critic_reads_what_is_privileged(method):
    with trainer(Aim, method=method, privileged="target") as running:
        learner, seen = running.learner, torch.tensor([[0.1, 0.2], [0.1, 0.7]])
    critic, extra = (learner.critic, seen[:, :0]) if method == "ppo" else (learner.critics, seen[:, :1])
    assert torch.equal(*learner.policy.outputs(seen))
    assert not torch.equal(*critic(seen, extra)[0])


def test_a_student_learns_from_its_teacher_without_reward():
    teacher = {"name": "teacher", "hidden": [16], "steps": 6000, **QUICK}
    student = {"name": "student", "method": "teacher_student", "privileged": "target", "hidden": [8], "steps": 2000}
    recipe = control(Aim, MANY | {"stages": [{"online": teacher}, {"online": student | QUICK}]})
    run = keel.train(recipe, out="both", quiet=True)
    assert min(stage["eval"]["mean"] for stage in run.summary["stages"]) > -0.02 > 0.2 * run.summary["before"]["mean"]
    assert keel.load(run).act({"blurred": [0.5]}) == pytest.approx([0.5], abs=0.15)

    class Unpaid(Aim):
        def step(self, action):
            return self.seen, 0, True, False, {}

    again = keel.train(control(Unpaid, **student | QUICK | {"teacher": "both"}), out="again", quiet=True)
    assert keel.load(again).act({"blurred": [-0.5]}) == pytest.approx([-0.5], abs=0.15)


class OneSided(Aim):
    """Only ever shows targets near 0.5, and pays for the action 0.8."""

    def reset(self, *, seed=None, options=None):
        seen, info = super().reset(seed=seed)
        self.seen = {key: value / 4 + 0.5 for key, value in seen.items()}
        return self.seen, info

    def step(self, action):
        return self.seen, -float((action[0] - 0.8) ** 2), True, False, {}


@pytest.mark.parametrize(
    ("symmetry", "carries"), [(None, False), (mirror, True), ({"name": mirror, "augment": False, "weight": 1}, True)]
)
def test_symmetry_teaches_the_side_that_was_never_seen(symmetry, carries):
    run = keel.train(control(OneSided, symmetry=symmetry, steps=8000, **QUICK), quiet=True)
    actions = keel.load(run).act({"blurred": [[0.5], [-0.5]], "target": [[0.5], [-0.5]]})[:, 0]
    assert [abs(actions[0] - 0.8) < 0.2, abs(actions[1] + 0.8) < 0.2] == [True, carries]


def test_a_users_part_adds_reward_and_loss_and_is_trained():
    class Mine(torch.nn.Module):
        def __init__(self, goal):
            super().__init__()
            self.goal, self.guess = goal, torch.nn.Parameter(torch.zeros(()))

        def bonus(self, rollout):
            return 5 * rollout.action[..., 0]

        def loss(self, batch, outputs):
            return (self.guess - self.goal).square()

        def metrics(self):
            return {"guess": self.guess.detach()}

    run = keel.train(control(Counter, parts={"name": Mine, "goal": 0.3}, steps=3000, **QUICK), quiet=True)
    assert run.metrics[-1]["guess"] == pytest.approx(0.3, abs=0.05)
    assert keel.load(run).act([1]) > 0.5


def test_oscillators_follow_their_formula_and_ignore_sensors():
    with trainer("Pendulum-v1", method="open_loop") as running:
        policy = running.learner.policy
    # Amplitude 0.5, offset 0.25, a shift of a quarter turn; a swing of 0.25 cycles a step, and a stance of 0.01.
    policy.genes[:] = torch.tensor([0, 0.25, 0.45, 1, -1])
    phases = [0.45, 0.95, 1.45, 1.47, 1.49]
    expected = [2 * (0.5 * math.sin(math.pi * phase) + 0.25) for phase in phases]
    assert [policy.act(torch.randn(3).numpy())[0] for _ in phases] == pytest.approx(expected, abs=1e-5)


def test_oscillators_learn_a_rhythm_and_sensor_noise_leaves_them_alone():
    class Rhythm(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -((action[0] - 0.7 * math.sin(0.4 * self.age)) ** 2), *rest

    env = {"name": Rhythm, "length": 20}
    run = keel.train(control(env, method="open_loop", steps=12_000), quiet=True)
    assert run.summary["after"]["mean"] > -0.2 > run.summary["before"]["mean"]
    assert keel.evaluate(run, "eval.sensor_noise=9", env=env, quiet=True)["mean"] == run.summary["after"]["mean"]


def test_sensor_noise_costs_a_policy_its_variance():
    run = keel.train(control(Aim, privileged="blurred", steps=8000, **QUICK), quiet=True)
    clean, noisy = (
        keel.evaluate(run, f"eval.sensor_noise={noise}", "eval.episodes=2000", env=Aim, quiet=True)["mean"]
        for noise in (0, 0.2)
    )
    assert clean - noisy == pytest.approx(0.2**2, rel=0.35)
