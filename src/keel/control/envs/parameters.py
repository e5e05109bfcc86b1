"""Parameters of an environment: its attributes, named by dotted paths such as `model.opt.gravity.2`."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from keel.control.envs.making import layers_of
from keel.control.settings import Range
from keel.errors import UserError, suggest


class Parameter:
    """A number or an array, found in the innermost of an environment's wrappers that has it."""

    def __init__(self, env: Any, name: str) -> None:
        layers, self._name, self._path = layers_of(env), name, name.split(".")
        self._root = next((layer for layer in reversed(layers) if hasattr(layer, self._path[0])), layers[-1])
        self.nominal = deepcopy(_child(self._holder(), self._path[-1], name))
        if isinstance(self._holder(), tuple):
            raise UserError(f"the environment's '{name}' is in a tuple, which cannot be changed. Make that a list.")
        if not isinstance(self.nominal, Real) and not hasattr(self.nominal, "shape"):
            raise UserError(f"the environment's '{name}' is a {type(self.nominal).__name__}, not a number or an array.")

    def _holder(self) -> Any:
        """Looked up each time, as a reset may have replaced it."""
        holder = self._root
        for key in self._path[:-1]:
            holder = _child(holder, key, self._name)
        return holder

    def set(self, value: Any) -> None:
        holder, key = self._holder(), self._path[-1]
        if getattr(self.nominal, "ndim", 0):
            if "float" not in str(self.nominal.dtype) and np.any(value % 1):
                raise UserError(f"the environment's '{self._name}' holds integers, which would cut {value} short.")
            _child(holder, key, key)[...] = value
            return
        value = int(value) if isinstance(self.nominal, int) and value == int(value) else float(value)
        if isinstance(holder, Mapping) or key.isdecimal():
            holder[key if isinstance(holder, Mapping) else int(key)] = value
        else:
            setattr(holder, key, value)

    def draw(self, spread: Range, random: np.random.Generator) -> None:
        """Each element of an array gets its own draw."""
        value = random.uniform(spread.low, spread.high, np.shape(self.nominal))
        self.set(self.nominal * value if spread.relative else value)


def _child(holder: Any, key: str, name: str) -> Any:
    with suppress(AttributeError, LookupError, TypeError):
        return (
            holder[key]
            if isinstance(holder, Mapping)
            else holder[int(key)]
            if key.isdecimal()
            else getattr(holder, key)
        )
    names = map(str, holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", None) or dir(holder))
    raise UserError(f"the environment has no parameter '{name}'. {suggest(key, names)}")
