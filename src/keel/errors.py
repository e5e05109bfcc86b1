"""Errors that a user can put right. The command prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(Exception):
    """A mistake in a recipe, a file or a command. The message names the place, the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or all of them when none is near."""
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(word.casefold(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(folded.values())}." if folded else "There is none to choose from."


def require(module: str, extra: str) -> Any:
    """Import a module that one of keel's extras installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"this needs `{error.name}`. Install keel with its extra: pip install '.[{extra}]'.") from None


def describe(error: BaseException) -> str:
    """Another library's or the user's exception, as one phrase."""
    return f"{type(error).__name__}: {error}"
