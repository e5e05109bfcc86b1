"""Each learner's traced update, beside the same one written with torch's distributions and optimisers."""

from copy import deepcopy

import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

from toys import MIXED, NESTED, Anything, Counter, box, trainer

RATE = 0.01


def warmed(method, action=None, **settings):
    """A learner that has not updated, with a batch of any rewards and endings, and targets that trail."""
    env = {"name": lambda: Anything(NESTED, action or box(-2, 2, 2))}
    with trainer(env, method=method, lr=RATE, gamma=0.9, **settings) as running:
        running.interval()
    learner = running.learner
    learner.replay.sample(learner._indices, learner.batch.rows)
    learner.batch.terminated[::3] = 1
    torch.manual_seed(0)
    for name, weight in learner.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * name.startswith("target")
    learner.bench.generator.manual_seed(1)
    torch.manual_seed(1)
    return learner, learner.batch


def step(loss, *modules):
    optimiser = torch.optim.Adam([weight for module in modules for weight in module.parameters()], RATE)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def trailed(target, network):
    for behind, weight in zip(target.parameters(), network.parameters(), strict=True):
        behind.data = 0.995 * behind.data + 0.005 * weight.data
    return target


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=2e-4, rtol=0)


def test_sac():
    learner, batch = warmed("sac", temperature=0.5)
    ours = learner.policy, learner.noise, learner.critics, learner.target.network, learner.temperature
    policy, noise, critics, target, temperature = theirs = deepcopy(ours)

    def sample(observation):
        features = policy.features(observation)
        normal = distributions.Normal(policy.head(features), noise.log_std(features).exp())
        u = normal.rsample()
        return u.tanh(), (normal.log_prob(u) - distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())).sum(-1)

    action, logprob = sample(batch.next_observation)
    soft = torch.minimum(*target(batch.next_observation, action)) - 0.5 * logprob
    wanted = (batch.reward + 0.9 * (1 - batch.terminated) * soft).detach()
    step(loss := sum(nn.functional.mse_loss(q, wanted) for q in critics(batch.observation, batch.action)) / 2, critics)
    action, logprob = sample(batch.observation)
    step((0.5 * logprob - torch.minimum(*critics(batch.observation, action))).mean(), policy, noise)
    step(-(temperature["log"] * (logprob.detach() - 2)).mean(), temperature)
    trailed(target, critics)
    learner.update()
    assert_same(ours, theirs)
    metrics = learner.bench.programs.metrics()
    assert (metrics["loss"], metrics["entropy"]) == pytest.approx((loss.item(), -logprob.mean().item()), rel=1e-4)


@pytest.mark.parametrize(("method", "count", "smoothing", "delay"), [("td3", 2, 0.2, 2), ("ddpg", 1, 0, 1)])
def test_td3(method, count, smoothing, delay):
    learner, batch = warmed(method)
    ours = learner.policy, learner.critics, learner.target.network, learner.target_policy.network
    policy, critics, target, target_policy = theirs = deepcopy(ours)
    noise = (smoothing * torch.randn_like(batch.action)).clamp(-0.5, 0.5)
    action = (target_policy.outputs(batch.next_observation).tanh() + noise).clamp(-1, 1)
    values = torch.stack(target(batch.next_observation, action))
    wanted = batch.reward + 0.9 * (1 - batch.terminated) * values.amin(0)
    step(loss := sum(nn.functional.mse_loss(q, wanted) for q in critics(batch.observation, batch.action)), critics)
    learner.update()
    assert (len(values), learner.bench.programs.metrics()["loss"]) == (count, pytest.approx(loss.item(), rel=1e-4))
    if delay == 2:
        assert_same(ours, theirs)
        learner._learn_policy()
    step(-critics(batch.observation, policy.outputs(batch.observation).tanh())[0].mean(), policy)
    trailed(target, critics), trailed(target_policy, policy)
    assert_same(ours, theirs)


@pytest.mark.parametrize("double", [True, False])
def test_dqn(double):
    learner, batch = warmed("dqn", spaces.Discrete(4, start=2), double=double)
    policy, values = deepcopy(learner.policy), learner.target.network.outputs(batch.next_observation)
    best = policy.outputs(batch.next_observation).argmax(1)
    following = values[range(16), best] if double else values.amax(1)
    assert not torch.equal(values[range(16), best], values.amax(1))
    wanted = batch.reward + 0.9**batch.span * (1 - batch.terminated) * following
    taken = policy.outputs(batch.observation)[range(16), batch.action[:, 0].long()]
    step(loss := nn.functional.mse_loss(taken, wanted) / 2, policy)
    learner.update()
    assert_same([learner.policy], [policy])
    assert learner.bench.programs.metrics()["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_dqn_explores_with_chance_epsilon_and_copies_by_environment_steps():
    env = {"name": lambda: Anything(spaces.Discrete(1), spaces.Discrete(4))}
    with trainer(
        env, method="dqn", envs=8, steps=4000, log_every=4000, warmup=0, epsilon=0.4, lr=0, updates=0.01
    ) as running:
        running.interval()
    counts = running.collector.spaces.view(running.learner.replay.newest(3900)).action.long().flatten().bincount()
    assert sorted((counts / 3900).tolist()) == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.025)
    with trainer(env, method="dqn", envs=8, warmup=0, n_step=1, target_every=32, log_every=8) as running:
        learner, copied = running.learner, []
        for _ in range(8):
            running.interval()
            copied.append(torch.equal(learner.target.network.head.bias, learner.policy.head.bias))
    assert copied == [False, False, False, True] * 2


def test_ppo_on_mixed_actions():
    settings = {"envs": 2, "rollout": 8, "steps": 16, "epochs": 1, "lr": 0.05, "entropy": 0.1}
    with trainer(lambda: Anything(NESTED, MIXED), **settings) as running:
        running.interval()
    learner = running.learner
    batch, policy = learner._samples, learner.policy
    mean, *scores = policy.outputs(batch.observation).split([4, 3, 2, 2], -1)
    normal = distributions.Independent(distributions.Normal(mean, learner.noise.log_scale.exp()), 1)
    choices = [distributions.Categorical(logits=score) for score in scores]
    logprob = normal.log_prob(batch.action[..., :4])
    logprob = logprob + sum(choice.log_prob(batch.action[..., 4 + index]) for index, choice in enumerate(choices))
    ratio, advantage = (logprob - batch.logprob).exp(), batch.advantage - batch.advantage.mean()
    advantage = advantage / advantage.std(correction=0)
    assert (abs(ratio - 1) > 0.2).any()
    surrogate = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    value_loss = nn.functional.mse_loss(learner.critic(batch.observation, mean[..., :0])[0], batch.target)
    entropy = (normal.entropy() + sum(choice.entropy() for choice in choices)).mean()
    learner._learn()
    expected = surrogate + 0.5 * value_loss - 0.1 * entropy
    assert learner.bench.programs.metrics()["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_ppo_samples_from_the_distribution_that_it_scores():
    env = {"name": lambda: Anything(spaces.Discrete(1), spaces.Tuple([spaces.Discrete(3), box()]))}
    with trainer(env, exploration={"scale": 0.3}) as running:
        running.learner.policy.head.weight.data.zero_()
        running.learner.policy.head.bias.data[:] = torch.tensor([1.5, 0.2, 0.3, 0.5]).log()
        running.learner._memory = torch.zeros(9999, 0)
        torch.manual_seed(0)
        reals, choices = running.learner.explore(torch.zeros(9999, 1), torch.zeros(9999)).detach().T
    assert (choices.long().bincount() / 9999).tolist() == pytest.approx([0.2, 0.3, 0.5], abs=0.02)
    assert (reals.mean().item(), reals.std().item()) == pytest.approx((0.405, 0.3), abs=0.02)


@pytest.mark.parametrize("settings", [{}, {"exploration": "gsde"}, {"method": "ppo_recurrent", "sequence": 4}])
def test_with_unchanged_weights_the_ratio_is_one(settings):
    with trainer(lambda: Anything(NESTED, box()), envs=2, rollout=16, lr=0, normalize=False, **settings) as running:
        running.learner.policy.head.weight.data *= 300
        assert running.interval()["kl"] < 1e-9


def test_rewards_are_scaled_by_the_deviation_of_their_discounted_sums():
    with trainer(Counter, envs=1, rollout=2, steps=6, gamma=0.5) as running:
        running.interval()
    assert 1 / running.learner.return_moments.scale.item() == pytest.approx(
        torch.tensor([1, 1.5, 1.75]).std(correction=0)
    )


@pytest.mark.parametrize(("rollout", "batch_size"), [(33, 32), (1, 32), (5, 1)])
def test_a_batch_of_one_gives_finite_losses(rollout, batch_size):
    with trainer(Counter, envs=1, rollout=rollout, batch_size=batch_size, steps=5) as running:
        assert abs(running.interval()["loss"]) < 1e4


@pytest.mark.parametrize(
    ("settings", "updates"),
    [({}, 54), ({"envs": 4}, 54), ({"updates": 0.25}, 13), ({"updates": 0.5, "train_every": 30}, 25)],
)
def test_updates_keep_their_ratio_to_steps(settings, updates):
    with trainer(Counter, method="td3", warmup=10, **settings) as running:
        assert running.interval()["updates"] == updates
