"""Whether a stage can work on an environment, decided before anything is trained."""

from contextlib import closing
from dataclasses import asdict

import numpy as np
import psutil

from keel.control.envs.copies import Copies
from keel.control.envs.vectors import Vector
from keel.control.envs.world import World
from keel.control.hindsight import Goals
from keel.control.learners.off_policy import capacity
from keel.control.policy import Blueprint
from keel.control.recipe import DQN, PPO, Neural, OffPolicy, Online, OpenLoop
from keel.control.replay import row_bytes
from keel.control.transitions import Spaces
from keel.errors import UserError


def blueprint(stage: Online, spaces: Spaces) -> Blueprint:
    if not isinstance(stage, Neural):
        return Blueprint(spaces.observations, spaces.actions, "oscillators")
    if not (visible := spaces.observations.without(stage.privileged)).fields:
        raise UserError("`privileged` leaves the policy nothing to observe.")
    memory = stage.recurrent if isinstance(stage, PPO) else 0
    return Blueprint(
        visible, spaces.actions, stage.form, tuple(stage.hidden), stage.activation, memory, stage.normalize
    )


def differences(earlier: Blueprint, later: Blueprint) -> str:
    changed = [key for key, value in asdict(earlier).items() if value != asdict(later)[key]]
    return "; ".join(f"{key} was {getattr(earlier, key)} and is now {getattr(later, key)}" for key in changed)


def experience_bytes(stage: Online, world: World) -> int:
    envs = world.count(stage.envs)
    if isinstance(stage, OffPolicy):
        return capacity(stage, envs) * row_bytes(world.spaces)
    return 2 * stage.rollout * envs * world.spaces.width * 4 if isinstance(stage, PPO) else 0


def check(stage: Online, world: World) -> None:
    _check_actions(stage, world.spaces)
    if isinstance(stage, OffPolicy) and stage.hindsight:
        Goals(world.env, world.spaces.observations)
    if isinstance(stage, DQN) and stage.privileged:
        raise UserError("in DQN the policy is its own critic, so nothing can be `privileged`.")
    if isinstance(stage, OpenLoop) and world.count(stage.envs) < 4:
        raise UserError("`open_loop` needs at least 4 environments. Give `env` a function that makes them.")
    if both := sorted(stage.parameters.keys() & stage.randomize.keys()):
        raise UserError(f"'{both[0]}' is in both `parameters` and `randomize`. Keep it in one.")
    if (needed := experience_bytes(stage, world)) > psutil.virtual_memory().total:
        remedy = "`replay`" if isinstance(stage, OffPolicy) else "`rollout` or `envs`"
        raise UserError(f"its experience needs {needed / 1e9:,.0f} GB, which is more than there is. Lower {remedy}.")
    if stage.parameters or stage.randomize:
        vector = Vector(world.env, world.spaces, world.trial.device, 0, owned=False) if world.vector else None
        with closing(vector or Copies(world.plan(stage, 0), range(1))) as batch:
            batch.configure({name: schedule.start for name, schedule in stage.parameters.items()})
            batch.reset()


def _check_actions(stage: Online, spaces: Spaces) -> None:
    actions = spaces.actions
    reals, choices = actions.having("real"), actions.having("choice")
    if isinstance(stage, DQN):
        if reals or actions.size != 1:
            raise UserError(
                f"{stage.method} needs one Discrete action, and this has {actions}. Use ppo, which takes any."
            )
    elif choices and not isinstance(stage, PPO):
        raise UserError(f"{stage.method} needs real actions, and this has {actions}. Use ppo, which takes any.")
    elif isinstance(stage, PPO):
        if stage.exploration.name == "gsde" and not reals:
            raise UserError(f"gsde is noise on real actions, and this has {actions}.")
    elif unbounded := [field for field in reals if not np.isfinite(field.bounds).all()]:
        raise UserError(
            f"{stage.method} spreads its actions between bounds, and {actions.label(unbounded[0])} lacks them. "
            "Set the range that makes sense, as in env.action_bounds=[-1,1], or use ppo."
        )
