"""Short digests of users' code, by which a run folder notices that it has changed."""

import hashlib
import inspect
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any


def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def code_fingerprint(target: Any) -> str:
    """Of a callable's own code, and the plain values in its defaults and closure. Not of what it calls."""
    if isinstance(target, partial):
        facts = [code_fingerprint(target.func), target.args, tuple(target.keywords.items())]
    else:
        owner = target if inspect.isclass(target) else type(target)
        members: Iterable[Any] = [target] if inspect.isroutine(target) else vars(owner).values()
        facts = [
            (f.__code__, f.__defaults__, tuple((f.__kwdefaults__ or {}).items()), _closure(f))
            for f in members
            if hasattr(f, "__code__")
        ]
    return hashlib.sha256(ascii(_stable(tuple(facts))).encode()).hexdigest()[:16]


def _closure(function: Any) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _stable(value: Any) -> Any:
    """The part of a value that is the same in every process. A mutable object counts only by its type."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _stable(value.co_consts)
    if isinstance(value, tuple):
        return [_stable(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(ascii(_stable(item)) for item in value)
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__
