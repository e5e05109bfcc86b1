"""From a recipe's `env` to an environment."""

import inspect
import warnings
from typing import Any

import gymnasium

from keel.control.settings import Environment
from keel.errors import UserError, describe
from keel.run.parts import load_reference


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_observation_space")


def layers_of(env: Any) -> list[Any]:
    """An environment's wrappers from the outside in, and then itself."""
    return [env, *(layers_of(env.env) if hasattr(env, "env") else [])]


def is_instance(settings: Environment) -> bool:
    """Whether the recipe holds the environment itself, so that there is only that one."""
    return hasattr(settings.name, "step") and not inspect.isclass(settings.name)


def make(settings: Environment, **offered: Any) -> Any:
    """A function is passed those of the `offered` arguments that it names, unless the recipe sets them."""
    if is_instance(settings):
        env = settings.name
    elif isinstance(settings.name, str) and not settings.file:
        offered.pop("num_envs", None)
        fixed = {"max_episode_steps": settings.time_limit, "disable_env_checker": True}
        return _registered(gymnasium.make, settings.name, fixed | offered | settings.settings)
    else:
        env = _called(settings, offered)
    if settings.time_limit and is_vector(env):
        raise UserError("env.time_limit: a vector environment resets itself, so it must keep its own time limit.")
    if not all(hasattr(env, name) for name in ("reset", "step")):
        raise UserError(f"env: {settings.label} gave {env!r}, which is not an environment with reset() and step().")
    return env


def _called(settings: Environment, offered: dict[str, Any]) -> Any:
    with warnings.catch_warnings():  # importing some environments turns every warning into an error
        function = load_reference(settings.name) if settings.file else settings.name
    signature = inspect.signature(function)
    arguments = {key: offered[key] for key in offered if key in signature.parameters} | settings.settings
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"env: {settings.label} cannot be called: {error}. Set its arguments in `env`.") from None
    return function(**arguments)


def has_native_vector(env: Any, settings: Environment) -> bool:
    registered = isinstance(settings.name, str) and not settings.file
    return registered and env.spec.vector_entry_point is not None and not env.spec.additional_wrappers


def make_native_vector(settings: Environment, count: int) -> Any:
    limit = {"max_episode_steps": settings.time_limit} if settings.time_limit else {}
    arguments = {"num_envs": count, "vectorization_mode": "vector_entry_point"} | limit | settings.settings
    return _registered(gymnasium.make_vec, settings.name, arguments)


def _registered(maker: Any, name: str, arguments: dict[str, Any]) -> Any:
    try:
        with warnings.catch_warnings():
            return maker(name, **arguments)
    except gymnasium.error.UnregisteredEnv as error:
        advice = "For a package's own, write package:Name-v0; for yours, envs.py:make."
        raise UserError(f"env: {str(error).strip()} {advice}") from None
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"env: Gymnasium cannot make '{name}'. {describe(error)}") from None
