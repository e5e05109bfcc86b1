"""A user's file with a part of each kind. Each leaves a trace that a test can find in the run folder."""

import torch

import keel
from keel.lm.engine.placements import local


def tasks(seed):
    for number in range(6):
        yield {"prompt": f"q{number}", "answer": number}


class Backwards:
    """A curriculum with state."""

    def __init__(self, start):
        self.at = start

    def __call__(self, tasks, draw, seed):
        self.at -= 1
        return tasks[self.at % len(tasks)]

    def state(self):
        return {"at": self.at}

    def restore(self, state):
        self.at = state["at"]

    def metrics(self):
        return {"position": self.at}


async def retry_once(task, policy):
    episodes = []
    for sample in range(policy.samples):
        first = await policy.sample(task.messages, key=(sample, 0))
        attempt = keel.Episode([first])
        await policy.reward(task, [attempt])
        hint = policy.chat.encode([{"role": "user", "content": f"That scored {attempt.reward}."}])
        second = await policy.sample(first.context + first.tokens + hint, key=(sample, 1), max_tokens=2)
        gap = abs(sum(await policy.logprobs(second.context, second.tokens)) - sum(second.logprobs))
        episodes.append(keel.Episode([first, second], notes={"gap": gap}))
    return keel.Group(task, episodes)


def reward(completion, answer, modulus):
    return answer + sum(completion.encode()) % modulus


def bonus(group, amount=1):
    return [reward + amount for reward in group.rewards]


def not_four(group):
    return group.task.answer != 4


@keel.part(needs=["entropy", "teacher"])
def note_entropy(groups):
    for group in groups:
        for episode in group.episodes:
            assert episode.notes["gap"] < 1e-4
            assert episode.signals.under["teacher"].shape == episode.signals.entropy.shape
            episode.notes["ones"] = episode.signals.entropy**0


@keel.part(needs=["values"])
def advantage(groups, scale):
    return [scale * (e.reward * e.notes["ones"] - e.signals.values) for group in groups for e in group.episodes]


def one_by_one(groups):
    return [keel.Batch([group]) for group in groups]


@keel.part(needs=["values"])
def value_loss(outputs):
    return (outputs.values - outputs.episode.reward) ** 2


@keel.part(unit="group")
def best_over_worst(group):
    ranked = sorted(group, key=lambda outputs: outputs.episode.reward)
    return torch.nn.functional.softplus(ranked[0].logprobs.sum() - ranked[-1].logprobs.sum())


def momentum(parameters, lr, beta=0.9):
    return torch.optim.SGD(parameters, lr, momentum=beta)


class NeverTruncated:
    """An engine that wraps the built-in one."""

    def __call__(self, setup):
        self.inner = local(setup)
        return self

    async def generate(self, request):
        completion = await self.inner.generate(request)
        completion.finish = "stop"
        return completion

    async def publish(self, weights, version):
        await self.inner.publish(weights, version)

    async def aclose(self):
        await self.inner.aclose()
