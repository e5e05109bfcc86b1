import asyncio
from contextlib import aclosing

import psutil
import pytest
import torch

import tiny
from keel.lm.engine.placements import local, process
from keel.lm.engine.protocol import EngineSetup, Request
from keel.lm.model.files import ModelCard
from keel.lm.model.network import Blueprint, Network
from keel.run.compute import drive
from keel.run.worker import WorkerError

REQUEST = Request([5, 6, 7], 5, seed=1)


@pytest.fixture
def setup(llama):
    return EngineSetup(Network(Blueprint(llama)), ModelCard.read(llama).chat, 1000, overlapped=True)


def test_a_child_engine_reports_a_failed_publish_takes_a_retry_and_ends_with_its_owner(setup, models):
    other, before = models("llama", seed=1), psutil.Process().children()

    async def main():
        async with aclosing(process(setup)) as engine:
            with pytest.raises(WorkerError, match="KeyError: 'value_head'"):
                await engine.publish({"wrong": torch.zeros(1)}, 1)
            await engine.publish({name: w.data for name, w in Network(Blueprint(other)).trainable().items()}, 1)
            return await engine.generate(REQUEST)

    completion = drive(main())
    assert completion.tokens == tiny.generate(tiny.scheduler(other), [REQUEST])[0].tokens
    assert set(completion.versions) == {1}
    assert psutil.Process().children() == before


def test_an_overlapped_engine_changes_only_when_it_is_published_to(setup, llama):
    async def main():
        async with aclosing(local(setup)) as engine:
            setup.network.assign({name: 0 * weight for name, weight in setup.network.trainable().items()})
            return await engine.generate(REQUEST)

    assert drive(main()).logprobs == tiny.generate(tiny.scheduler(llama), [REQUEST])[0].logprobs


def test_a_cancelled_request_leaves_the_others_alone(setup, llama):
    async def main():
        async with aclosing(local(setup)) as engine:
            dropped, kept = (asyncio.create_task(engine.generate(r)) for r in (Request([9], 500, 0), REQUEST))
            await engine.generate(Request([8], 1))
            dropped.cancel()
            return await kept

    assert drive(main()).tokens == tiny.generate(tiny.scheduler(llama), [REQUEST])[0].tokens
