import asyncio
import subprocess
import sys

import pytest

from keel.run.compute import compute, drive
from keel.run.worker import Worker, WorkerError

ORPHANING = """
import asyncio, os, psutil
from keel.run.worker import Worker
async def main():
    worker = Worker(list)
    await worker.call("copy")
    print(len(psutil.Process().children()), flush=True)
    os._exit(0)
asyncio.run(main())
"""


def test_closing_a_worker_ends_no_other():
    async def main():
        mine, theirs = Worker(list, [1], restart=False), Worker(list, [2], restart=False)
        await asyncio.gather(mine.call("append", 3), theirs.call("append", 4))
        await mine.close()
        with pytest.raises(WorkerError, match="has ended"):
            await mine.call("copy")
        survived = await theirs.call("copy")
        await theirs.close()
        return survived

    assert asyncio.run(main()) == [2, 4]


def test_a_worker_ends_when_its_parent_dies():
    # The worker shares its parent's stderr, so this returns only once both have let go of it.
    ended = subprocess.run([sys.executable, "-c", ORPHANING], capture_output=True, timeout=60)
    assert (ended.stdout, ended.stderr) == (b"1\n", b"")


def test_work_can_be_driven_from_inside_an_event_loop():
    async def notebook():
        return drive(compute(sum, [1, 2]))

    assert asyncio.run(notebook()) == 3
