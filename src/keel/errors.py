"""Errors that a user can put right. The command prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a recipe, a file or a command. The message names the place, the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or all of them when none is near."""
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(word.casefold(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(folded.values())}." if folded else "There is none to choose from."


def describe(error: BaseException) -> str:
    """Another library's or the user's exception, as one phrase."""
    return f"{type(error).__name__}: {error}"
