"""The Python API, which the commands wrap. It joins a domain to the runner."""

import shutil
from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from keel.errors import UserError
from keel.run.folder import Run, replacing
from keel.run.progress import Progress
from keel.run.recipe import Recipe

Location = str | PathLike[str]
RecipeLike = Location | Mapping[str, Any] | Recipe
# The file by which each domain's saved policy is known.
MARKS = {"control": "policy.json", "lm": "keel.json"}
FORMATS = {".onnx": "onnx", ".c": "c"}


def train(recipe: RecipeLike, *overrides: str, out: Location | None = None, quiet: bool = False) -> Run:
    """Run a recipe, with overrides such as `"rl.steps=10"`. The same call again resumes."""
    written, progress = Recipe.read(recipe, overrides), Progress(quiet)
    run = Run(Path(out).expanduser() if out else written.default_folder())
    with _domain(written).session(written, progress, run) as session:
        from keel.run.runner import Runner

        Runner(session, run, progress).train()
    return run


def check(recipe: RecipeLike, *overrides: str) -> dict[str, Any]:
    """Validate a recipe with its data or environment, and describe the run that it would make."""
    written = Recipe.read(recipe, overrides)
    with _domain(written).session(written, Progress()) as session:
        return dict(session.overview())


def evaluate(
    target: RecipeLike, *overrides: str, quiet: bool = False, video: Location | None = None, **settings: Any
) -> dict[str, Any]:
    """Score a run's trained policy, or a recipe's starting one: `mean`, `low`, `high`, `n` and more.

    Keywords replace top-level keys of the recipe, as in `reward=my_function`. `video` films an environment's episode.
    """
    run = _open(target) if isinstance(target, str | PathLike) and Path(target).is_dir() else None
    recipe = Recipe.read(run.path / "recipe.yaml") if run else Recipe.read(target, overrides)
    domain = _domain(recipe)
    if run:
        del recipe.settings["stages"]
        recipe.settings = run.relocated(recipe.settings) | {"model": str(run.model.resolve())}
        recipe = domain.as_trained(recipe, run, overrides, settings)
    recipe.settings |= settings
    if (summary := domain.evaluate(recipe, run, Progress(quiet), video and Path(video).expanduser())) is None:
        raise UserError("the reward returned None for every task, so there is no score.")
    return dict(summary)


def compare(*runs: Location) -> dict[str, Any]:
    """Set finished runs against the first: `arms` with each one's `score` and `gain`, `verdicts`, and their `scope`."""
    from keel.run import comparison

    return comparison.compare([_open(Path(run).expanduser()) for run in runs])


def score(file: Location, reward: Any, *overrides: str) -> list[dict[str, Any]]:
    """Apply a reward, written as in a recipe, to the rows of a file that has a `completion` column."""
    from keel.lm.rewards.files import Scoring, score_file

    return score_file(Path(file), Recipe.read({"reward": reward}, overrides).validate(Scoring))


def export(run: Location, to: Location, format: str | None = None, quiet: bool = False) -> Path:
    """Copy a run's model to a new folder, or write a control policy as one `onnx` or `c` file, by `to`'s suffix."""
    (domain, model), target = _saved(run), Path(to).expanduser().resolve()
    if target.is_file() or any(target.glob("*")) or target.is_relative_to(model.resolve()):
        raise UserError(f"{to} exists already, or lies inside the model. Choose a new name with --to.")
    if format := format or FORMATS.get(target.suffix.lower()):
        domain.export(model, target, format, Progress(quiet))
    else:
        with replacing(target) as draft:
            shutil.copytree(model, draft)
    return target


def load(run: Location, **settings: Any) -> Any:
    """The trained policy of a run or an exported folder. `settings` may give `device`, and for text `precision`."""
    domain, folder = _saved(run)
    return domain.load(folder, **settings)


def _domain(recipe: Recipe) -> ModuleType:
    stages = recipe.settings.get("stages")
    online = isinstance(stages, list) and any(s == "online" or (isinstance(s, dict) and "online" in s) for s in stages)
    return import_module("keel.control.domain" if "env" in recipe.settings or online else "keel.lm.domain")


def _saved(location: Location) -> tuple[ModuleType, Path]:
    """The domain and the folder of a saved policy."""
    path = Path(location).expanduser()
    folder = path if any((path / mark).is_file() for mark in MARKS.values()) else _open(path).model
    return import_module(f"keel.{'control' if (folder / MARKS['control']).is_file() else 'lm'}.domain"), folder


def _open(path: Location) -> Run:
    run = Run(Path(path))
    if not run.exists:
        raise UserError(f"{path} is not a keel run. Give the folder that `keel train` wrote, such as runs/quickstart.")
    run.read("environment.json")
    return run
