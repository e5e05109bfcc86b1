"""One thread for tensors and one for waiting.

`drive` runs a coroutine on an event loop in a second thread, while the calling thread serves the jobs handed to
`compute`. So tools and rewards stay responsive during a long update; all tensor work shares one pool of threads (a
second OpenMP pool makes the first sleep between operations); Ctrl-C lands in the work; and a caller that already has
an event loop, such as a notebook, needs no care.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Job = tuple[Callable[[], Any], Future[Any]]
_jobs: ContextVar[SimpleQueue[Job | None]] = ContextVar("jobs")


async def compute(work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Run `work` on the thread that called `drive`. Jobs run one at a time, in order."""
    future = Future[Result]()
    _jobs.get().put((partial(work, *args, **kwargs), future))
    return await asyncio.wrap_future(future)


def drive(main: Coroutine[Any, Any, Result]) -> Result:
    """Run `main` to its end. If this thread is interrupted, cancel `main` and let it clean up first."""
    jobs, outcome = SimpleQueue[Job | None](), Future[Result]()
    started = Future[tuple[asyncio.AbstractEventLoop, asyncio.Task[Result]]]()

    async def begin() -> Result:
        _jobs.set(jobs)
        task = asyncio.ensure_future(main)
        started.set_result((asyncio.get_running_loop(), task))
        return await task

    def wait() -> None:
        try:
            outcome.set_result(asyncio.run(begin()))
        except BaseException as error:
            outcome.set_exception(error)
        jobs.put(None)

    Thread(target=wait, name="keel-loop", daemon=True).start()
    try:
        _serve(jobs)
    except BaseException:
        loop, task = started.result()
        with suppress(RuntimeError):  # the loop has closed already
            loop.call_soon_threadsafe(task.cancel)
        _serve(jobs)
        raise
    return outcome.result()


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        work, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        del job, work, future  # or the last job's tensors would live on while this thread waits
