"""Parts that extend PPO. Each is a class with any of these methods, and the last three run inside the traced update.

    attach(policy, bench)                   once, before training
    bonus(rollout) -> [time, envs]          added to the rewards
    augment(batch) -> batch                 the original samples must stay first
    loss(batch, outputs) -> scalar          added to the loss; `outputs` are those of the policy's head
    rate(lr, kl) -> lr

A part that is a torch module is trained with the policy and saved with it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keel.control import recipe
from keel.control.learners.base import Bench
from keel.control.networks import Moments, layers
from keel.control.policy import NetworkPolicy, Policy
from keel.control.transitions import Transitions
from keel.errors import UserError
from keel.run.parts import Hooks

HOOKS = ("bonus", "augment", "loss", "rate")


class Samples(NamedTuple):
    """Sequences of steps, [batch, length, ...], and the policy's memory before each."""

    memory: Tensor
    observation: Tensor
    first: Tensor
    action: Tensor
    logprob: Tensor
    advantage: Tensor
    target: Tensor
    weight: Tensor
    """0 for a gap, and otherwise 1."""

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.weight).sum() / self.weight.sum().clamp(min=1)


class AdaptiveRate(nn.Module):
    """Divides the rate by 1.5 above twice the target KL, and multiplies it below half (Rudin et al. 2021)."""

    def __init__(self, start: float, target: float) -> None:
        super().__init__()
        self._target, self._bounds = target, (min(start, 1e-5), max(start, 1e-2))
        self.lr: Tensor = nn.Buffer(torch.tensor(start))

    def rate(self, lr: Tensor, kl: Tensor) -> Tensor:
        # Before a rollout's first update the KL is only rounding, and says nothing about the rate.
        slow = (kl > 1e-10) & (kl < self._target / 2)
        factor = torch.where(kl > 2 * self._target, 1 / 1.5, torch.where(slow, 1.5, 1.0))
        return self.lr.copy_((self.lr * factor).clamp(*self._bounds))


class Curiosity(nn.Module):
    """Random network distillation (Burda et al. 2018, arXiv 1810.12894).

    The bonus is a predictor's error on a fixed random network, over its running deviation. It is large where few
    observations have been.
    """

    def __init__(self, weight: float, bench: Bench) -> None:
        super().__init__()
        self._weight, self.errors, self._bonus = weight, Moments(1), 0.0
        self.encoder = bench.encoder(normalize=True).requires_grad_(False)
        self.fixed = layers(self.encoder.size, [64, 64], "relu", 32).requires_grad_(False)
        self.predictor = layers(self.encoder.size, [64, 64], "relu", 32)

    def error(self, observation: Tensor) -> Tensor:
        features = self.encoder(observation)
        difference: Tensor = self.predictor(features) - self.fixed(features)
        return difference.square().mean(-1)

    def bonus(self, rollout: Transitions) -> Tensor:
        errors = self.error(rollout.next_observation).sqrt()
        self.errors.observe(errors[rollout.span > 0][:, None])
        bonus = self._weight * (errors * self.errors.scale).clamp(max=10)
        self._bonus = float(bonus.mean())
        return bonus

    def loss(self, batch: Samples, outputs: Tensor) -> Tensor:
        return batch.mean(self.error(batch.observation))

    def metrics(self) -> dict[str, float]:
        return {"curiosity": self._bonus}


Mirror = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class MirroredSamples:
    """Adds each sample's reflection, under the original's log-probability (Mittal et al. 2024, arXiv 2403.04359)."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def augment(self, batch: Samples) -> Samples:
        observation, action = reflected(self._mirror, batch.observation, batch.action)
        mirrored = batch._replace(observation=observation, action=action)
        return Samples(*map(torch.cat, zip(batch, mirrored, strict=True)))


class MirrorLoss:
    """The squared gap between the action for a reflected observation and the reflected action (Yu et al. 2018)."""

    def __init__(self, mirror: Mirror, weight: float, policy: NetworkPolicy) -> None:
        self._mirror, self._weight, self._policy = mirror, weight, policy

    def loss(self, batch: Samples, outputs: Tensor) -> Tensor:
        policy = self._policy
        observation, action = reflected(self._mirror, batch.observation, policy.actions.best(outputs.detach()))
        return self._weight * batch.mean(disagreement(policy, policy.outputs(observation), action))


def reflected(mirror: Mirror, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The user's function gets copies, with one dimension for the batch."""
    given = observation.flatten(0, 1).clone(), action.flatten(0, 1).clone()
    result = mirror(*given)
    if not isinstance(result, tuple | list) or [getattr(r, "shape", None) for r in result] != [g.shape for g in given]:
        raise UserError("symmetry: the function must return (observation, action), as tensors of the shapes given.")
    return result[0].reshape(observation.shape).float(), result[1].reshape(action.shape).float()


def disagreement(policy: NetworkPolicy, outputs: Tensor, action: Tensor) -> Tensor:
    """The squared error of the reals, plus the cross-entropy of the choices."""
    reals, counts = policy.actions.reals, policy.actions.counts
    mean, *scores = outputs.split([reals, *counts], -1)
    error: Tensor = (mean - action[..., :reals]).square().sum(-1)
    if counts:
        logprobs = torch.cat([score.log_softmax(-1) for score in scores], -1)
        error = error - (logprobs * policy.actions.one_hot(action[..., reals:])).sum(-1)
    return error


class Imitation:
    """The student acts, and learns what the teacher would have done there (Ross et al. 2011, arXiv 1011.0686)."""

    def __init__(self, teacher: Policy, weight: float, student: NetworkPolicy) -> None:
        self._teacher, self._weight, self._student = teacher, weight, student

    def loss(self, batch: Samples, outputs: Tensor) -> Tensor:
        with torch.no_grad():
            action = self._teacher.actions.clipped(self._teacher.decide(batch.observation, batch.memory)[0])
        return self._weight * batch.mean(disagreement(self._student, outputs, action))


def _shaped(hook: Any, value: Any, like: Tensor) -> Any:
    if (shape := getattr(value, "shape", None if value is None else ())) not in ((), like.shape):
        wanted = f"a tensor of shape {tuple(like.shape)}" if like.ndim else "one number, such as batch.mean(terms)"
        raise UserError(f"{hook.__qualname__} must return {wanted}, and gave {shape}.")
    return value


class Parts(nn.Module):
    """The parts that a stage asks for, called in turn."""

    def __init__(self, stage: recipe.PPO, policy: NetworkPolicy, bench: Bench) -> None:
        super().__init__()
        parts: dict[str, Any] = {}
        if stage.adaptive_lr:
            parts["adaptive_lr"] = AdaptiveRate(stage.lr.start, stage.adaptive_lr)
        if stage.curiosity:
            parts["curiosity"] = Curiosity(stage.curiosity, bench)
        if stage.symmetry and stage.symmetry.augment:
            parts["mirrored"] = MirroredSamples(stage.symmetry.build())
        if stage.symmetry and stage.symmetry.weight:
            parts["mirror_loss"] = MirrorLoss(stage.symmetry.build(), stage.symmetry.weight, policy)
        if stage.teacher and bench.teacher:
            parts["teacher"] = Imitation(bench.teacher, stage.teacher.weight, policy)
        for index, named in enumerate(stage.parts):
            own = parts[f"part_{index}"] = named.build()
            if not any(hasattr(own, hook) for hook in HOOKS):
                raise UserError(f"{stage.name}.parts: {named.label} has none of the methods {', '.join(HOOKS)}.")
            if hasattr(own, "attach"):
                own.attach(policy, bench)
        self.trained = nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})
        self.hooks = Hooks(parts.values())
        self._calls = {hook: [getattr(p, hook) for p in parts.values() if hasattr(p, hook)] for hook in HOOKS}

    def add_bonuses(self, rewards: Tensor, rollout: Transitions) -> Tensor:
        return sum((_shaped(bonus, bonus(rollout), rewards) for bonus in self._calls["bonus"]), rewards)

    def augment(self, batch: Samples) -> Samples:
        for augment in self._calls["augment"]:
            batch = augment(batch)
        return batch

    def add_losses(self, loss: Tensor, batch: Samples, outputs: Tensor) -> Tensor:
        return sum((_shaped(term, term(batch, outputs), loss) for term in self._calls["loss"]), loss)

    def rate(self, lr: Tensor, kl: Tensor) -> Tensor:
        for rate in self._calls["rate"]:
            lr = rate(lr, kl)
        return lr
