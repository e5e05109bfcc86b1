"""The stage runner: evaluates, steps, logs, saves and resumes, for any domain."""

import shutil
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from keel.errors import UserError
from keel.run import checkpoint
from keel.run.compute import compute, drive
from keel.run.folder import SCORES, Run, replacing
from keel.run.interrupts import Interrupts
from keel.run.progress import Progress
from keel.run.recipe import dump_yaml, flattened
from keel.run.settings import BY_CONTENT, Checkpointing, Settings, Stage
from keel.run.statistics import interval, paired_gain, show


@dataclass(frozen=True)
class Evaluation:
    """A score per task (None: unscored). Evaluations with equal `tasks` can be compared pair by pair."""

    tasks: str
    scores: list[float | None]
    details: dict[str, Any]

    def summary(self) -> dict[str, Any] | None:
        scored = [score for score in self.scores if score is not None]
        return {**interval(scored), "unscored": len(self.scores) - len(scored), **self.details} if scored else None


class Trainer(Protocol):
    """A stage while it runs."""

    async def step(self, index: int) -> dict[str, Any]:
        """Take step `index`, counted from 0, and return its metrics. After several, `step` says how far it got."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...

    async def aclose(self) -> None: ...


class Pipeline(Protocol):
    """What the runner reads from a domain's recipe."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def checkpoint(self) -> Checkpointing: ...


class Session(Protocol):
    """A domain's side of a run: the policy, its data, and the stages that train it."""

    @property
    def packages(self) -> Sequence[str]:
        """Those besides keel and torch whose versions a run records."""

    @property
    def recipe(self) -> Any:
        """A `Settings` and a `Pipeline`, with every default filled in."""

    def fingerprints(self) -> dict[str, str]:
        """Digests of what the run depends on besides its recipe."""

    def records(self) -> dict[str, dict[str, Any]]:
        """JSON files of the domain's own for the run folder, by name."""

    def load(self) -> dict[str, Any]:
        """Load the policy, and return the choices made for this machine."""

    def trainer(self, stage: Any) -> Trainer: ...

    async def evaluate(self, stage: Any, label: str) -> Evaluation | None:
        """Score the policy on the stage's held-out tasks, or with no stage on the recipe's."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...

    def save(self, folder: Path) -> None: ...


@dataclass
class Position:
    """How far a run has come."""

    stage: int = 0
    step: int = 0
    seconds: float = 0
    logged: int = 0
    before: dict[str, Any] | None = None
    stages: list[dict[str, Any]] = field(default_factory=list)
    latest: dict[str, Any] | None = None
    """The evaluation that the current stage's gain is measured from."""


class Runner:
    def __init__(self, session: Session, run: Run, progress: Progress) -> None:
        self._session, self._run, self._progress = session, run, progress
        self._recipe: Pipeline = session.recipe
        self._at, self._interrupts = Position(), Interrupts()

    def train(self) -> None:
        """Start the run, or go on from its checkpoint."""
        with self._run.claim():
            identity = _identity(self._session.recipe, self._session.fingerprints())
            saved = checkpoint.load(self._run.path / "checkpoints", self._progress.note) or {}
            if saved or (self._run.path / "model").exists():
                self._at = Position(**saved["position"]) if saved else Position(stage=len(self._recipe.stages))
                if not self._has_work(identity):
                    self._progress.note(f"{self._run.path} is finished already.")
                    return
            if not saved:
                self._at = Position()
                shutil.rmtree(self._run.path / "episodes", ignore_errors=True)
            choices = self._session.load()
            versions = {name: version(name) for name in ("keel-rl", "torch", *self._session.packages)}
            self._run.write("recipe.yaml", dump_yaml(self._session.recipe.model_dump(mode="json", fallback=repr)))
            environment = {"versions": versions, "choices": choices, "folder": self._run.path.resolve()}
            self._run.write("environment.json", environment | {"identity": identity})
            for name, record in self._session.records().items():
                self._run.write(name, record)
            self._run.rewind_log(self._at.logged)
            self._summarise("running")
            try:
                with self._interrupts.handled():
                    drive(self._stages(saved))
            except BaseException as error:
                with suppress(OSError):  # a full disk must not hide the first error
                    self._summarise("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                raise

    def _has_work(self, identity: dict[str, Any]) -> bool:
        """Refuse a recipe that differs from the folder's, but for steps still to come. True if work is left."""
        earlier = self._run.read("environment.json")["identity"]
        changed = [key for key in earlier | identity if earlier.get(key) != identity.get(key)]
        ahead = [
            stage for i, stage in enumerate(self._recipe.stages) if (i, stage.steps) >= (self._at.stage, self._at.step)
        ]
        if refused := [key for key in changed if key not in [f"{stage.name}.steps" for stage in ahead]]:
            lines = "".join(
                f"\n  {key}: was {earlier.get(key)!r}, is now {identity.get(key)!r}" for key in refused[:10]
            )
            if self._at.stage == len(self._recipe.stages) and all(key.endswith(".steps") for key in refused):
                raise UserError(
                    f"{self._run.path} has no checkpoint to go on from. Start a new run with it as `model`."
                )
            raise UserError(f"{self._run.path} holds a different run. Undo the change, or use a new --out.{lines}")
        return bool(changed) or self._run.summary["status"] != "finished" or not (self._run.path / "model").is_dir()

    async def _stages(self, saved: dict[str, Any]) -> None:
        at, session = self._at, self._session
        if saved:
            self._progress.note(f"Resuming {self._recipe.stages[at.stage].name} after step {at.step}.")
            await compute(session.restore, saved.pop("session"))
        elif before := await self._evaluate(None, "before"):
            at.before, at.latest = before.summary(), asdict(before)
        self._summarise("running")
        for stage in self._recipe.stages[at.stage :]:
            await self._steps(stage, saved)
            result = await self._evaluate(stage, f"after-{stage.name}")
            gain = None
            if result and at.latest and at.latest["tasks"] == result.tasks:
                gain = paired_gain(at.latest["scores"], result.scores)
            at.stages.append(
                {"name": stage.name, "seconds": at.seconds, "eval": result and result.summary(), "gain": gain}
            )
            at.stage, at.step, at.seconds, at.latest = at.stage + 1, 0, 0, asdict(result) if result else None
            self._summarise("running")
        with replacing(self._run.path / "model") as draft:
            await compute(session.save, draft)
        after = await session.evaluate(None, "after")
        if after:
            self._run.write(SCORES, {"tasks": after.tasks, "scores": after.scores})
        self._summarise("finished", after.summary() if after else None)

    async def _steps(self, stage: Stage, saved: dict[str, Any]) -> None:
        at, saved_at, interrupts, saving = self._at, time.monotonic(), self._interrupts, self._recipe.checkpoint
        async with aclosing(await compute(self._session.trainer, stage)) as trainer:
            if "trainer" in saved:
                await compute(trainer.restore, saved.pop("trainer"))
            with self._progress.stepping(stage.name, at.step, stage.steps) as advance, interrupts.postponed():
                while at.step < stage.steps:
                    start = time.monotonic()
                    metrics = await trainer.step(at.step)
                    seconds = time.monotonic() - start
                    metrics = {"stage": stage.name, "step": at.step + 1, "seconds": seconds, "reward": None, **metrics}
                    at.step, at.logged, at.seconds = metrics["step"], at.logged + 1, at.seconds + seconds
                    self._run.log(metrics)
                    advance(metrics)
                    stopping = interrupts.asked
                    if stopping or at.step == stage.steps or time.monotonic() - saved_at >= saving.seconds:
                        state = {"position": asdict(at), "session": self._session.state(), "trainer": trainer.state()}
                        await compute(checkpoint.save, self._run.path / "checkpoints", state, saving.keep)
                        saved_at = time.monotonic()
                    if stopping:
                        break

    async def _evaluate(self, stage: Stage | None, label: str) -> Evaluation | None:
        result = await self._session.evaluate(stage, label)
        if result and (score := result.summary()):
            self._progress.note(f"{label.replace('-', ' ', 1)}: {show(score)}")
        return result

    def _summarise(self, status: str, after: dict[str, Any] | None = None) -> None:
        summary = {"status": status, "before": self._at.before, "after": after, "stages": self._at.stages}
        self._run.write("summary.json", summary)


def _identity(recipe: Settings, fingerprints: dict[str, str]) -> dict[str, Any]:
    """All that a run's result depends on, under the keys that overrides use."""
    settings = recipe.model_dump(
        mode="json", context=BY_CONTENT, exclude={"checkpoint"}, fallback=lambda value: type(value).__name__
    )
    return flattened(settings) | fingerprints
