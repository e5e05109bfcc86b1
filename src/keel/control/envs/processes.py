"""Copies of a slow environment, shared among a process for each core. The results are those of `Copies`."""

import multiprocessing
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch

from keel.control.envs.batch import Outcome
from keel.control.envs.copies import Copies, Plan
from keel.errors import UserError, describe
from keel.run.parts import place_in_user_code


def _serve(pipe: Connection, parents_end: Connection, plan: bytes, indices: range) -> None:
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    # Forked processes would otherwise all draw the same numbers from the global generators.
    np.random.seed()
    torch.default_generator.seed()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            copies = Copies(cloudpickle.loads(plan), indices)
            while request := pipe.recv():
                pipe.send((getattr(copies, request[0])(*request[1]), copies.outcome.rows))
            copies.close()
        except Exception as error:
            place = place_in_user_code(error) or "an environment's process"
            pipe.send(error if isinstance(error, UserError) else UserError(f"{place}: {describe(error)}"))


class Processes:
    """A `Batch`."""

    device: Any = None
    gaps = False

    def __init__(self, plan: Plan, count: int, cores: int) -> None:
        self.count = count
        self.outcome = Outcome.of(np.zeros((count, Outcome.width(plan.spaces.observations.size)), np.float32))
        edges = np.linspace(0, count, min(count, cores) + 1).round().astype(int).tolist()
        self._shares = [slice(*pair) for pair in pairwise(edges)]
        self._pipes, self._processes = list[Any](), list[multiprocessing.Process]()
        for share in self._shares:
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, ours, cloudpickle.dumps(plan), range(count)[share]
            self._processes.append(multiprocessing.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _ask(self, method: str, *each: Any, common: tuple[Any, ...] = ()) -> list[Any]:
        """Each process gets its share of `each`. Their lists of results are joined."""
        for pipe, share in zip(self._pipes, self._shares, strict=True):
            with suppress(ConnectionError):  # its last message tells why
                pipe.send((method, (*(None if values is None else values[share] for values in each), *common)))
        results = list[Any]()
        for pipe, share in zip(self._pipes, self._shares, strict=True):
            try:
                reply = pipe.recv()
            except (EOFError, ConnectionError):
                raise UserError("an environment's process died. Use vector: loop to see why.") from None
            if isinstance(reply, UserError):
                raise reply
            result, self.outcome.rows[share] = reply
            results += result or []
        return results

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        self._ask("reset", seeds)

    def step(self, commands: Any, live: Any = None) -> None:
        self._ask("step", commands, live)

    def configure(self, parameters: Mapping[str, float]) -> None:
        self._ask("configure", common=(parameters,))

    def state(self) -> list[Any]:
        return self._ask("state")

    def resume(self, state: list[Any]) -> list[bool]:
        return self._ask("resume", state)

    def close(self) -> None:
        for pipe in self._pipes:
            with suppress(ConnectionError):
                pipe.send(None)
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(2)
            process.kill()
            pipe.close()
