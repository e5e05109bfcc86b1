"""Environments whose right answers can be worked out by hand, and short ways to train on them."""

from contextlib import closing, contextmanager
from copy import deepcopy
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from keel.control import domain
from keel.run.progress import Progress
from keel.run.recipe import Recipe


def box(low=-1.0, high=1.0, size=1):
    return spaces.Box(low, high, (size,), np.float32)


def control(env, top=None, **online):
    """A recipe that runs in a moment."""
    small = {} if online.get("method") == "open_loop" else {"hidden": [16], "batch_size": 16}
    stage = {"steps": 64} | small | online
    return {"env": env, "compile": False, "eval": {"episodes": 2}, "stages": [{"online": stage}]} | (top or {})


@contextmanager
def trainer(env, top=None, **online):
    with domain.session(Recipe.read(control(env, top, **online)), Progress(quiet=True)) as session:
        session.load()
        with closing(session.trainer(session.recipe.stages[0])) as running:
            yield running


class Counter(gymnasium.Env):
    """Observes start, start + 1, ... and pays 1 a step. After `length` steps it sets the flags named in `ends`."""

    observation_space, action_space = box(-np.inf, np.inf), box()

    def __init__(self, length=3, ends="truncated", start=0, stride=1):
        self.length, self.ends, self.start, self.stride, self.pay = length, ends, start, stride, 1.0

    def observe(self):
        return np.array([self.start + self.stride * self.age], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        return self.observe(), self.pay, over and "terminated" in self.ends, over and "truncated" in self.ends, {}


class Anything(gymnasium.Env):
    """Random observations from any space. It fails on an action outside its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        return self.observation_space.sample(), self.np_random.normal(), False, self.age == 5, {}


class Aim(gymnasium.Env):
    """One step, which costs the squared distance from the action to a target. `blurred` shows it less well."""

    observation_space = spaces.Dict({"blurred": box(-2, 2), "target": box()})
    action_space = box()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        target, blur = self.np_random.uniform(-0.8, 0.8, 1), self.np_random.uniform(-0.1, 0.1, 1)
        self.seen = {"blurred": (target + blur).astype(np.float32), "target": target.astype(np.float32)}
        return self.seen, {}

    def step(self, action):
        return self.seen, -float((action[0] - self.seen["target"][0]) ** 2), True, False, {}


class Cue(gymnasium.Env):
    """Shows a side at the start, and pays 1 for choosing it three steps later."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.age = int(self.np_random.integers(2)), 0
        return self.side, {}

    def step(self, action):
        self.age += 1
        return 2, float(self.age == 4 and action == self.side), self.age == 4, False, {}


class Corridor(gymnasium.Env):
    """Pays only at its far end. One action of three moves on, and the others slip back."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=20):
        self.length, self.observation_space = length, spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return 0, {}

    def step(self, action):
        self.place, self.age = self.place + 1 if action == 2 else max(0, self.place - 2), self.age + 1
        return self.place, float(self.place == self.length), self.place == self.length, self.age == 50, {}


class Bits(gymnasium.Env):
    """Flip bits until they match the goal: the task of Andrychowicz et al. 2017."""

    def __init__(self, size=10):
        self.size, self.action_space = size, spaces.Discrete(size)
        self.observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), box(0, 1, size)))

    def compute_reward(self, achieved, desired, info):
        return float(self.compute_terminated(achieved, desired, info)) - 1

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.age = self.np_random.integers(2, size=(2, self.size)).astype(np.float32), 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action], self.age = 1 - self.bits[action], self.age + 1
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, reward == 0, self.age == self.size, {}


class Sliders:
    """A batch of points in torch, which pay for nearness to 0. It fails on anything but a tensor."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = box(-9, 9), box()

    def __init__(self, num_envs=1):
        self.num_envs, self.random, self.speed = num_envs, torch.Generator(), 0.5

    def fresh(self):
        return 4 * torch.rand(self.num_envs, 1, generator=self.random) - 2

    def reset(self, *, seed=None, options=None):
        self.random.manual_seed(seed)
        self.place, self.age = self.fresh(), 0
        return self.place, {}

    def step(self, action):
        final, self.age = self.place + self.speed * action.detach(), (self.age + 1) % 10
        self.place, over = final if self.age else self.fresh(), torch.full([self.num_envs], not self.age)
        return self.place, -final.abs()[:, 0], torch.zeros_like(over), over, {"final_obs": final}

    def close(self):
        pass


NESTED = spaces.Dict(
    [
        ("pose", spaces.Dict([("angle", box(-3, 3, 2)), ("gear", spaces.Discrete(3, start=-1))])),
        ("extra", spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4]), box(-np.inf, np.inf)])),
    ]
)
MIXED = spaces.Dict(
    [
        ("throttle", box(2, 5, 2)),
        ("gear", spaces.Discrete(3, start=1)),
        ("brake", box(0, np.inf)),
        ("lights", spaces.MultiBinary(2)),
        ("notch", spaces.Box(0, 9, (1,), np.int32)),
    ]
)
PICTURE = spaces.Dict({"camera": spaces.Box(0, 255, (16, 20, 3), np.uint8), "speed": box()})
