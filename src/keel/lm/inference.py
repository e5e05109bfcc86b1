"""Answering with a trained model, prompted as it was in training."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

from keel.errors import UserError
from keel.lm.engine.placements import local
from keel.lm.engine.protocol import Request
from keel.lm.model.network import Network
from keel.lm.recipe import Setup
from keel.lm.records import Message
from keel.lm.saved import PROMPTING
from keel.lm.session import Examination
from keel.lm.tasks.columns import fields, fill, with_system
from keel.run.compute import drive
from keel.run.folder import check_format
from keel.run.progress import Progress
from keel.run.recipe import Recipe
from keel.tables import as_text

Prompt = str | Mapping[str, Any] | list[Message]


class TextPolicy:
    """What `keel.load` returns. A prompt is text, a row for the recipe's template, or chat messages."""

    def __init__(self, folder: Path, **settings: Any) -> None:
        self._saved = check_format(json.loads((folder / PROMPTING).read_bytes()), folder)
        setup = Recipe(model=folder.resolve(), thinking=self._saved["thinking"], **settings).validate(Setup)
        examination = Examination(setup, Progress(quiet=True))
        self._bench = examination.bench(Network(examination.blueprint))

    def act(self, prompt: Prompt) -> str:
        """The greedy answer."""
        return self.answer_all([prompt])[0]

    def answer_all(self, prompts: Iterable[Prompt]) -> list[str]:
        """The greedy answers, in one batch."""
        return drive(self._answers([self._request(prompt) for prompt in prompts]))

    def _request(self, prompt: Prompt) -> Request:
        if not isinstance(prompt, list):
            template = self._saved["prompt"] or "prompt"
            names = list(dict.fromkeys(fields(template)))
            row = {names[0]: prompt} if isinstance(prompt, str) else dict(prompt)
            if not row.keys() >= set(names):
                raise UserError(f"this model's prompt is made from {names}. Pass a mapping that holds them all.")
            filled = fill(template, row)
            prompt = filled if isinstance(filled, list) else [{"role": "user", "content": as_text(filled)}]
        if not prompt or not all(isinstance(message, dict) for message in prompt):
            raise UserError("a list should hold chat messages. For several prompts, use `answer_all`.")
        card = self._bench.card
        context = card.chat.encode(with_system(prompt, self._saved["system"]))
        if len(context) >= card.context:
            raise UserError(f"the prompt has {len(context)} tokens, and the model takes {card.context}. Shorten it.")
        return Request(
            context, min(self._saved["max_tokens"], card.context - len(context)), 0, 0, tuple(self._saved["stop"])
        )

    async def _answers(self, requests: list[Request]) -> list[str]:
        async with aclosing(local(self._bench.engine_setup())) as engine:
            completions = await asyncio.gather(*map(engine.generate, requests))
        return [self._bench.card.chat.reply(completion.tokens, self._saved["stop"]) for completion in completions]
