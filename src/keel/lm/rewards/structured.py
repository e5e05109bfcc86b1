"""Rewards that hand the reply to another library's checker."""

import json
from typing import Any, NoReturn

from keel.lm.rewards.text import reply
from keel.run.parts import part


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


@part(can_hang=True)
def json_schema(completion: str, *, schema: dict[str, Any] | str | None = None) -> float:
    """1 if the reply is JSON, and nothing else, that fits `schema`: the setting, or else the row's column."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    rules = json.loads(schema) if isinstance(schema, str) else schema or {}
    kind = validators.validator_for(rules, Draft202012Validator)
    kind.check_schema(rules)
    try:
        value = json.loads(reply(completion), parse_constant=_not_json)
    except (ValueError, RecursionError):
        return 0.0
    # With an empty registry, a `$ref` is never fetched from the network.
    return float(kind(rules, registry=Registry()).is_valid(value))


@part(can_hang=True)
def reasoning_gym(completion: str, metadata: dict[str, Any], **row: Any) -> float:
    """The score that a reasoning-gym task gives the reply, or the text in its last `<answer>` tags."""
    from reasoning_gym import get_score_answer_fn
    from reasoning_gym.utils import extract_answer

    text = reply(completion)
    score = get_score_answer_fn(metadata["source_dataset"])
    return float(score(extract_answer(text) or text, {**row, "metadata": metadata}))
