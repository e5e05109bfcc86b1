"""The built-in engine's async face, and the two places where its scheduler can run."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file
from torch import Tensor

from keel.lm.engine.protocol import Completion, Engine, EngineSetup, Request
from keel.lm.engine.scheduler import Scheduler
from keel.lm.model.files import ModelCard
from keel.lm.model.network import Blueprint, Network
from keel.run.compute import compute
from keel.run.worker import Worker

Advance = Callable[[list[tuple[int, Request]], list[int]], Awaitable[list[tuple[int, Completion]]]]


class Front:
    """Gathers concurrent requests, and advances a scheduler for as long as any is open."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._ids = advance, count()
        self._arrivals: list[tuple[int, Request]] = []
        self._open: dict[int, asyncio.Future[Completion]] = {}
        self._pump: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        if not request.context or request.max_tokens < 1:
            raise ValueError("a request needs at least one token of context, and room for one more")
        id = next(self._ids)
        self._arrivals.append((id, request))
        result = self._open[id] = asyncio.Future[Completion]()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await result

    async def _run(self) -> None:
        while self._open:
            # Requests that are started together must be batched together, or results would depend on timing.
            seen = -1
            while seen < len(self._arrivals):
                seen = len(self._arrivals)
                await asyncio.sleep(0)
            arrivals, self._arrivals = self._arrivals, []
            dropped = [id for id, result in self._open.items() if result.done()]
            for id in dropped:
                del self._open[id]
            try:
                finished = await self._advance(arrivals, dropped)
            except Exception as error:
                for result in self._open.values():
                    if not result.done():
                        result.set_exception(error)
                return
            for id, completion in finished:
                if not (result := self._open.pop(id)).done():
                    result.set_result(completion)

    async def aclose(self) -> None:
        if self._pump:
            self._pump.cancel()
            await asyncio.wait([self._pump])


class _Local(Front):
    def __init__(self, setup: EngineSetup) -> None:
        network = setup.network.snapshot() if setup.overlapped else setup.network
        self._scheduler = Scheduler(network, setup.chat, setup.cache_tokens)
        super().__init__(lambda arrivals, dropped: compute(self._scheduler.advance, arrivals, dropped))

    async def publish(self, weights: Mapping[str, Tensor], version: int) -> None:
        await compute(self._scheduler.publish, weights, version)


class _ChildScheduler(Scheduler):
    def __init__(self, blueprint: Blueprint, cache_tokens: int) -> None:
        super().__init__(Network(blueprint), ModelCard.read(blueprint.model).chat, cache_tokens)

    def publish_file(self, path: Path, version: int) -> None:
        self.publish(load_file(path), version)


class _Child(Front):
    def __init__(self, setup: EngineSetup) -> None:
        self._worker = Worker(_ChildScheduler, setup.network.blueprint, setup.cache_tokens, restart=False)
        super().__init__(partial(self._worker.call, "advance"))

    async def publish(self, weights: Mapping[str, Tensor], version: int) -> None:
        with TemporaryDirectory(prefix="keel-") as folder:
            path = Path(folder, "weights.safetensors")
            await compute(save_file, dict(weights), path)
            await self._worker.call("publish_file", path, version)

    async def aclose(self) -> None:
        await super().aclose()
        await self._worker.close()


def local(setup: EngineSetup) -> Engine:
    """In this process, taking turns with the learner. At staleness 0 it reads the learner's own weights."""
    return _Local(setup)


def process(setup: EngineSetup) -> Engine:
    """In a child process with its own copy of the model, so that with `staleness` it samples during updates."""
    return _Child(setup)
