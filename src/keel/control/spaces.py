"""Layouts: how a Gymnasium space, however nested, lies in one flat vector of floats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from operator import getitem
from typing import Any, Literal, Self

import numpy as np

from keel.errors import UserError, suggest

Keys = tuple[str | int, ...]
UNBOUNDED = 1e30
SMALLEST_IMAGE = 16


@dataclass(frozen=True)
class Field:
    """A leaf of a space. A `choice` holds whole numbers from `low` to `high`."""

    path: Keys
    """Text for the key of a Dict, and a number for the position in a Tuple."""
    kind: Literal["real", "choice", "image"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    """One bound for each element, or one for all."""
    start: int = 0

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, and infinite where there is none."""
        both = np.array([np.broadcast_to(bound, self.size) for bound in (self.low, self.high)], np.float64)
        low, high = np.where(abs(both) >= UNBOUNDED, np.copysign(np.inf, both), both)
        return low, high

    @property
    def counts(self) -> list[int]:
        """How many values each element of a choice has."""
        low, high = self.bounds
        return [int(count) for count in high - low + 1]


@dataclass(frozen=True)
class Layout:
    role: str
    """`observation` or `action`."""
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, space: Any, role: str) -> Self:
        return cls.packed(role, [*_leaves(space, role, ())])

    @classmethod
    def packed(cls, role: str, fields: Sequence[Field]) -> Self:
        starts = np.cumsum([0, *(field.size for field in fields)]).tolist()
        return cls(role, tuple(replace(field, start=start) for field, start in zip(fields, starts, strict=False)))

    @cached_property
    def size(self) -> int:
        return sum(field.size for field in self.fields)

    def having(self, kind: str) -> list[Field]:
        return [field for field in self.fields if field.kind == kind]

    def label(self, field: Field) -> str:
        return ".".join(filter(None, [self.role, field.name]))

    def column_name(self, column: int) -> str:
        """As `observation.joints[2]`."""
        field = next(field for field in self.fields if column < field.start + field.size)
        position = ", ".join(map(str, np.unravel_index(column - field.start, field.shape or (1,))))
        return self.label(field) + (f"[{position}]" if field.shape else "")

    def under(self, name: str) -> list[Field]:
        """The fields at or below a dotted name."""
        if not (found := [field for field in self.fields if f"{field.name}.".startswith(f"{name}.")]):
            names = [field.name for field in self.fields if field.path]
            advice = suggest(name, names) if names else "Make the observation a Dict, so that its parts have names."
            raise UserError(f"the {self.role} has no part '{name}'. {advice}")
        return found

    def without(self, names: Sequence[str]) -> "Layout":
        hidden = [field for name in names for field in self.under(name)]
        return Layout.packed(self.role, [field for field in self.fields if field not in hidden])

    def located_in(self, source: "Layout") -> list[Field]:
        """These fields, with the columns that they have in `source`."""
        places = {(field.path, field.kind, field.shape): field.start for field in source.fields}
        for field in self.fields:
            if (field.path, field.kind, field.shape) not in places:
                raise UserError(
                    f"the policy needs {self.label(field)} of shape {field.shape}, and the environment has {source}."
                )
        return [replace(field, start=places[field.path, field.kind, field.shape]) for field in self.fields]

    def parts(self, value: Any) -> list[Any]:
        """The value of each field."""
        return [reduce(getitem, field.path, value) for field in self.fields]

    def flatten(self, value: Any, into: Any) -> None:
        """Write a value into a vector, or a batch into rows. Both are numpy's, or both torch's."""
        for field in self.fields:
            part = reduce(getitem, field.path, value)
            if not hasattr(part, "reshape"):
                part = np.asarray(part)
            into[..., field.columns] = part.reshape((*into.shape[:-1], field.size))

    def unflatten(self, flat: Any) -> Any:
        """A copy of a vector or of rows, in the space's own structure and types."""
        if len(self.fields) == 1 and not self.fields[0].path:
            return _typed(flat, self.fields[0])
        return _nest([(field.path, _typed(flat[..., field.columns], field)) for field in self.fields])

    def described(self, field: Field) -> str:
        return f"{self.label(field)} ({_described(field)})"

    def __str__(self) -> str:
        return ", ".join(map(self.described, self.fields))


def _described(field: Field) -> str:
    if field.kind == "choice":
        return f"one of {' x '.join(map(str, field.counts))}"
    low, high = field.bounds
    size = " x ".join(map(str, field.shape)) or "1"
    return f"{size} image" if field.kind == "image" else f"{size} real, {low.min():g} to {high.max():g}"


def _typed(flat: Any, field: Field) -> Any:
    part = flat.reshape((*flat.shape[:-1], *field.shape))
    if isinstance(part, np.ndarray):
        typed = part.astype(field.dtype)
        return typed if typed.ndim or field.kind == "real" else int(typed)
    return part.clone() if field.kind == "real" else part.long()


def _nest(parts: list[tuple[Keys, Any]]) -> Any:
    if not parts[0][0]:
        return parts[0][1]
    keys = dict.fromkeys(path[0] for path, _ in parts)
    nested = {key: _nest([(path[1:], part) for path, part in parts if path[0] == key]) for key in keys}
    return tuple(nested.values()) if isinstance(parts[0][0][0], int) else nested


def _leaves(space: Any, role: str, path: Keys) -> Iterator[Field]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and space.spaces and all(isinstance(key, str) for key in space.spaces):
        for key, part in space.spaces.items():
            yield from _leaves(part, role, (*path, key))
    elif isinstance(space, spaces.Tuple) and space.spaces:
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, role, (*path, index))
    elif isinstance(space, spaces.Box):
        image = role == "observation" and _is_image(space)
        yield _field(path, "image" if image else "real", space, space.low, space.high)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield _field(path, "choice", space, space.start, space.start + counts - 1)
    elif isinstance(space, spaces.MultiBinary):
        yield _field(path, "choice", space, 0, 1)
    else:
        raise UserError(
            f"{'.'.join(map(str, (role, *path)))} is {space!r}. keel takes Gymnasium's Box, Discrete, MultiDiscrete "
            "and MultiBinary, in any nesting of Tuple and of Dict with text keys. Wrap the environment to give those."
        )


def _field(path: Keys, kind: Any, space: Any, low: Any, high: Any) -> Field:
    def compact(bound: Any) -> tuple[float, ...]:
        values = np.asarray(bound, np.float64).ravel().clip(-UNBOUNDED, UNBOUNDED)
        return tuple((values[:1] if (values == values[0]).all() else values).tolist())

    return Field(path, kind, tuple(map(int, space.shape)), space.dtype.name, compact(low), compact(high))


def image_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Height and width are the largest pair of neighbouring axes. Any others are channels."""
    first = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    return first, first + 1


def _is_image(box: Any) -> bool:
    if len(box.shape) < (2 if box.dtype == np.uint8 else 3) or not box.is_bounded():
        return False
    return bool(min(box.shape[axis] for axis in image_axes(box.shape)) >= SMALLEST_IMAGE)
