"""What the API asks of language models. torch is imported once a recipe holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keel.errors import UserError
from keel.lm.recipe import LanguageRecipe, Setup
from keel.run.folder import Run
from keel.run.progress import Progress
from keel.run.recipe import Recipe

if TYPE_CHECKING:
    from keel.lm.inference import TextPolicy
    from keel.lm.session import LanguageSession


@contextmanager
def session(recipe: Recipe, progress: Progress, run: Run | None = None) -> Iterator[LanguageSession]:
    settings = recipe.validate(LanguageRecipe).inherited()

    from keel.lm.session import LanguageSession

    yield LanguageSession(settings, progress, run.path / "episodes" if run else None)


def as_trained(recipe: Recipe, run: Run, overrides: tuple[str, ...], settings: Mapping[str, Any]) -> Recipe:
    """A run's recipe for evaluation, without what only training needs."""
    recipe.settings |= {"lora": None, "reward": None}
    if "reward" in settings or any(re.match("reward[=.]", override) for override in overrides):
        del recipe.settings["eval"]["reward"]
    recipe = Recipe.read(recipe, overrides)
    if isinstance(data := recipe.settings["data"], dict) and data.get("eval"):
        data |= {"train": None, "validation": None}
    return recipe


def evaluate(recipe: Recipe, run: Run | None, progress: Progress, video: Path | None) -> dict[str, Any] | None:
    if video:
        raise UserError("--video is for control policies.")
    setup = (recipe.validate(LanguageRecipe) if "stages" in recipe.settings else recipe.validate(Setup)).inherited()

    from keel.lm.session import Examination

    examination = Examination(setup, progress)
    if run:
        examination.compare_with_training(run.read("trained.json")["questions"])
    for note in examination.sets.notes:
        progress.note(note)
    if not examination.sets.held_out.tasks:
        raise UserError("there is nothing to evaluate on. Give held-out tasks with data.eval=FILE.")
    return examination.score().summary()


def load(folder: Path, **settings: Any) -> TextPolicy:
    from keel.lm.inference import TextPolicy

    return TextPolicy(folder, **settings)


def export(folder: Path, to: Path, format: str, progress: Progress) -> None:
    raise UserError(f"--format {format} is not for language models. Leave it out to get a Hugging Face folder.")
