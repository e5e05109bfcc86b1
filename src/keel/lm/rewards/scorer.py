"""Calling reward functions: in whichever form they are written, in the place where they are safe to run."""

import asyncio
import inspect
import math
import os
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from keel.errors import UserError, describe
from keel.lm.records import Episode, Task
from keel.lm.slots import Reward
from keel.run.compute import compute
from keel.run.worker import Worker, WorkerError

FROM_EPISODES = ("completion", "completions", "completion_ids", "prompts", "trainer_state", "log_metric", "log_extra")


class Function:
    """A reward function with its settings. It receives those arguments that its signature takes."""

    def __init__(self, reward: Reward, prepare: bool = False) -> None:
        self._reward, target = reward, reward.target
        self.settings = {} if inspect.isclass(target) else reward.settings
        if reward.reference in Reward.built_in:  # a setting that is left out may come from the row
            self.settings = {key: value for key, value in self.settings.items() if value is not None}
        called = partial(target.__call__, None) if inspect.isclass(target) else target
        parameters = inspect.signature(called).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.batched = "completions" in named
        self.is_async = any(map(inspect.iscoroutinefunction, (called, type(called).__call__)))
        # The first parameter takes the completion, whatever it is called.
        self._positional = not self.batched and "completion" not in named
        self._names = list(named)[self._positional :]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.columns = [name for name in self._names if name not in (*FROM_EPISODES, *self.settings)]
        self.required = [name for name in self.columns if named[name].default is inspect.Parameter.empty]
        if prepare:
            reward.trait("prepare", lambda: None)()

    @cached_property
    def callable(self) -> Any:
        return self._reward.build() if inspect.isclass(self._reward.target) else self._reward.target

    def call(self, arguments: dict[str, Any]) -> Any:
        given = arguments | self.settings
        if self.batched:
            given |= dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        first = [given.pop("completion")] if self._positional else []
        return self.callable(*first, **{key: given[key] for key in given if self._takes_all or key in self._names})


def _in_worker(name: str, settings: dict[str, Any]) -> Function:
    return Function(Reward.model_validate({"name": name, **settings}), prepare=True)


class Caller:
    """Runs one reward.

    A check that can hang, and a plain function in a user's file, run in worker processes that are killed on timeout.
    An async function runs on the event loop. A class or an object passed from Python keeps its state in this process.
    """

    def __init__(self, reward: Reward) -> None:
        self.reward, self.function, self._built_in = reward, Function(reward), reward.reference in Reward.built_in
        from_file = reward.file is not None and inspect.isfunction(reward.target)
        isolated = not self.function.is_async and isinstance(reward.name, str) and reward.trait("can_hang", from_file)
        count = reward.workers or (min(os.cpu_count() or 1, 4) if isolated else 64)
        self._workers = [Worker(_in_worker, reward.name, reward.settings) for _ in range(count if isolated else 0)]
        self._idle, self._capacity = list(self._workers), asyncio.Semaphore(count)

    async def __call__(self, task: Task, episodes: Sequence[Episode], step: int) -> list[float | str | None]:
        """For each episode a number, None, or the text of what went wrong."""
        if not self.function.batched:
            calls = [self._values({**task.row, "completion": episode.completion}, 1) for episode in episodes]
            return [value for [value] in await asyncio.gather(*calls)]
        chat = not isinstance(task.row["prompt"], str)
        arguments = {key: [value] * len(episodes) for key, value in task.row.items() if key != "completion"} | {
            "prompts": [task.row["prompt"]] * len(episodes),
            "completions": [
                [{"role": "assistant", "content": e.completion}] if chat else e.completion for e in episodes
            ],
            "completion_ids": [episode.tokens for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=step),
        }
        return await self._values(arguments, len(episodes))

    async def _values(self, arguments: dict[str, Any], count: int) -> list[float | str | None]:
        try:
            async with self._capacity:
                result = await self._call(arguments)
            values = list(result) if self.function.batched else [result]
            if len(values) != count:
                return [f"it returned {len(values)} values for {count} completions"] * count
            return [_number(value) for value in values]
        except Exception as error:
            return [str(error) if isinstance(error, WorkerError) else describe(error)] * count

    async def _call(self, arguments: dict[str, Any]) -> Any:
        if self._workers:
            worker = self._idle.pop()
            try:
                return await worker.call("call", arguments, timeout=self.reward.timeout)
            finally:
                self._idle.append(worker)
        if self.function.is_async or self._built_in:
            result = self.function.call(arguments)
        else:  # on the caller's own thread, where timeouts by signal work
            result = await compute(self.function.call, arguments)
        try:
            return await asyncio.wait_for(result, self.reward.timeout) if inspect.isawaitable(result) else result
        except TimeoutError as error:
            raise WorkerError(str(error) or f"it did not finish in {self.reward.timeout:g} s") from None

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))


def _number(value: Any) -> float | str | None:
    if value is None:
        return None
    usable = hasattr(value, "__float__") and math.isfinite(value)
    return float(value) if usable else f"it returned {value!r}, which is not a finite number or None"


class Scorer:
    """The weighted sum of a list of rewards."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._callers = [Caller(reward) for reward in rewards]
        labels = [reward.label for reward in rewards]
        self._labels = [f"{label}-{i + 1}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]
        self._recent = deque[str | None](maxlen=256)
        self.step = 0

    @property
    def functions(self) -> list[Any]:
        return [caller.function.callable for caller in self._callers]

    async def score(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Set each episode's reward, or leave it unscored if any function fails or returns None for it.

        A function that returns None for all the episodes does not apply to this task, and is left out of the sum.
        """
        results = await asyncio.gather(*(caller(task, episodes, self.step) for caller in self._callers))
        applies = [any(value is not None for value in values) for values in results]
        for episode, values in zip(episodes, zip(*results, strict=True), strict=True):
            named = dict(zip(self._labels, values, strict=True))
            errors = [
                f"reward {label} on {task.id}: {value}" for label, value in named.items() if isinstance(value, str)
            ]
            episode.error = errors[0] if errors else None
            episode.scores = {label: None if isinstance(value, str) else value for label, value in named.items()}
            terms = [
                None if score is None else caller.reward.weight * score
                for caller, score, used in zip(self._callers, episode.scores.values(), applies, strict=True)
                if used
            ]
            total = sum(term for term in terms if term is not None)
            episode.reward = episode.score = total if terms and None not in terms else None
            self._recent.append(episode.error)

    def check(self) -> None:
        """Stop the run if most of the recent calls have failed."""
        errors = [error for error in self._recent if error]
        if 2 * len(errors) > len(self._recent):
            raise UserError(f"{len(errors)} of the last {len(self._recent)} rewards failed. The first: {errors[0]}")

    async def aclose(self) -> None:
        await asyncio.gather(*(caller.close() for caller in self._callers))
