"""The Python API, which the commands wrap. It joins a domain to the runner, and imports torch once a recipe holds."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keel.errors import UserError
from keel.lm.recipe import LanguageRecipe, Setup
from keel.run.folder import Run, replacing
from keel.run.progress import Progress
from keel.run.recipe import Recipe

if TYPE_CHECKING:
    from keel.lm.inference import TextPolicy

Location = str | PathLike[str]
RecipeLike = Location | Mapping[str, Any] | Recipe


def train(recipe: RecipeLike, *overrides: str, out: Location | None = None, quiet: bool = False) -> Run:
    """Run a recipe, with overrides such as `"rl.steps=10"`. The same call again resumes."""
    written = Recipe.read(recipe, overrides)
    settings, progress = written.validate(LanguageRecipe).inherited(), Progress(quiet)
    run = Run(Path(out).expanduser() if out else written.default_folder())

    from keel.lm.session import LanguageSession
    from keel.run.runner import Runner

    Runner(LanguageSession(settings, progress, run.path / "episodes"), run, progress).train()
    return run


def check(recipe: RecipeLike, *overrides: str) -> dict[str, Any]:
    """Validate a recipe and its data without loading weights, and describe the run that it would make."""
    settings = Recipe.read(recipe, overrides).validate(LanguageRecipe).inherited()

    from keel.lm.session import LanguageSession

    return LanguageSession(settings, Progress()).overview()


def evaluate(target: RecipeLike, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Score a run's trained model, or a recipe's starting one: `mean`, `low`, `high`, `n` and more.

    Keywords replace top-level keys of the recipe, as in `reward=my_function`.
    """
    run = _open(target) if isinstance(target, str | PathLike) and Path(target).is_dir() else None
    recipe = _run_as_recipe(run, overrides, settings) if run else Recipe.read(target, overrides)
    recipe.settings |= settings
    setup = (recipe.validate(LanguageRecipe) if "stages" in recipe.settings else recipe.validate(Setup)).inherited()

    from keel.lm.session import Examination

    examination = Examination(setup, Progress(quiet))
    if run:
        examination.compare_with_training(run.read("trained.json")["questions"])
    for note in examination.sets.notes:
        examination.progress.note(note)
    if not examination.sets.held_out.tasks:
        raise UserError("there is nothing to evaluate on. Give held-out tasks with data.eval=FILE.")
    if (summary := examination.score().summary()) is None:
        raise UserError("the reward returned None for every task, so there is no score.")
    return summary


def _run_as_recipe(run: Run, overrides: tuple[str, ...], settings: Mapping[str, Any]) -> Recipe:
    """The run's recipe, with its trained model, and without what only training needs."""
    recipe = Recipe.read(run.path / "recipe.yaml")
    del recipe.settings["stages"]
    recipe.settings = run.relocated(recipe.settings) | {"model": str(run.model.resolve()), "lora": None, "reward": None}
    if "reward" in settings or any(re.match("reward[=.]", override) for override in overrides):
        del recipe.settings["eval"]["reward"]
    recipe = Recipe.read(recipe, overrides)
    if isinstance(data := recipe.settings["data"], dict) and data.get("eval"):
        data |= {"train": None, "validation": None}
    return recipe


def score(file: Location, reward: Any, *overrides: str) -> list[dict[str, Any]]:
    """Apply a reward, written as in a recipe, to the rows of a file that has a `completion` column."""
    from keel.lm.rewards.files import Scoring, score_file

    return score_file(Path(file), Recipe.read({"reward": reward}, overrides).validate(Scoring))


def export(run: Location, to: Location) -> Path:
    """Copy a run's model to a new folder, which plain `transformers` loads."""
    model, target = _open(run).model, Path(to).expanduser().resolve()
    if target.is_file() or any(target.glob("*")) or target.is_relative_to(model.resolve()):
        raise UserError(f"{to} exists already, or lies inside the model. Choose a new or empty folder with --to.")
    with replacing(target) as draft:
        shutil.copytree(model, draft)
    return target


def load(run: Location, **settings: Any) -> TextPolicy:
    """The trained policy of a run or an exported folder. `settings` may give `device` and `precision`."""
    folder = Path(run) if (Path(run) / "keel.json").is_file() else _open(run).model

    from keel.lm.inference import TextPolicy

    return TextPolicy(folder, **settings)


def _open(path: Location) -> Run:
    run = Run(Path(path))
    if not run.exists:
        raise UserError(f"{path} is not a keel run. Give the folder that `keel train` wrote, such as runs/quickstart.")
    run.read("environment.json")
    return run
