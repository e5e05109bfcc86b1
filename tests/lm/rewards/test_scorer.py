import asyncio
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

import tiny
from keel import Episode, Turn, UserError
from keel.lm.rewards.scorer import Scorer
from keel.lm.slots import Reward
from keel.run.compute import drive


def scored(rewards, completions, check=False, **row):
    episodes = [Episode([Turn([1], [5, 6], text=text)]) for text in completions]

    async def main():
        async with aclosing(Scorer([Reward.model_validate(reward) for reward in rewards])) as scorer:
            await scorer.score(tiny.task("rows.csv, line 2", **row), episodes)
            if check:
                scorer.check()

    drive(main())
    return episodes


def rewards(*arguments, **row):
    return [episode.reward for episode in scored(*arguments, **row)]


def test_each_form_of_function_gets_the_rows_columns():
    def plain(completion, bonus):
        return len(completion) + bonus

    async def waiting(completion, **row):
        await asyncio.sleep(0)
        return len(completion) + row["bonus"]

    def trl(prompts, completions, completion_ids, bonus, trainer_state, **_):
        assert (prompts, completion_ids, trainer_state.global_step) == (["?", "?"], [[5, 6], [5, 6]], 0)
        return [len(text) + extra for text, extra in zip(completions, bonus, strict=True)]

    class Configured:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, text, bonus):
            return self.factor * len(text) + bonus

    for reward in (plain, waiting, trl, {"name": Configured, "factor": 1}):
        assert rewards([reward], ["a", "bcd"], bonus=10) == [11, 13]


def test_a_trl_function_gets_messages_when_the_prompt_is_messages():
    def trl(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    assert rewards([trl], ["abc"], prompt=[{"role": "user", "content": "?"}]) == [3]


def test_a_weighted_list_is_summed_and_each_part_is_kept():
    [episode] = scored(
        [{"name": "exact", "weight": 2}, {"name": "length", "scale": 3, "weight": -1}], ["yes"], answer="yes"
    )
    assert (episode.reward, episode.scores) == (1.5, {"exact": 1, "length": 0.5})


def test_one_missing_value_unscores_one_episode_only():
    first, second = {"x": 1, "y": 0, "z": 1}, {"x": 0.5, "y": None, "z": 0.2}
    assert rewards([lambda text: first[text], lambda text: second[text]], "xyz") == [1.5, None, 1.2]


def test_a_function_that_returns_none_for_a_whole_task_does_not_apply_to_it():
    assert rewards([lambda _: 1, lambda _: None], "xy") == [1, 1]
    assert rewards([lambda _: None], "xy") == [None, None]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion: 1 / 0, "ZeroDivisionError"),
        (lambda completion: float("nan"), "returned nan"),
        (lambda completion: "1", "returned '1'"),
        (lambda completions: [1, 2], "returned 2 values for 1 completions"),
    ],
)
def test_a_failure_is_recorded_and_never_scored_zero(reward, message):
    [episode] = scored([reward, "length"], ["x"])
    assert episode.reward is None
    assert message in episode.error


def test_the_run_stops_with_the_first_error_only_when_most_fail():
    assert rewards([lambda text: int(text)], "1x", check=True) == [1, None]
    with pytest.raises(UserError, match=r"2 of the last 3 rewards failed.*rows.csv, line 2: ValueError.*'x'"):
        scored([lambda text: int(text)], "1xy", check=True)


def test_a_stuck_or_dead_worker_is_replaced():
    Path("mine.py").write_text(
        "import os\n"
        "def grade(completion):\n"
        "    print('this must not reach the pipe')\n"
        "    while completion == 'hang': pass\n"
        "    return os._exit(1) if completion == 'die' else 1\n"
    )
    before = psutil.Process().children()
    episodes = scored([{"name": "mine.py:grade", "timeout": 1, "workers": 1}], ["hang", "fine", "die", "fine"])
    assert [episode.reward for episode in episodes] == [None, 1, None, 1]
    assert "did not finish in 1 s" in episodes[0].error
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("reward", "hostile", "answer"),
    [
        ({"name": "math"}, r"\boxed{9^{9^{9^{9}}}}", "7"),
        ({"name": "regex", "pattern": "^(7+)+$"}, "7" * 60 + "!", None),
    ],
)
def test_built_in_checks_that_hang_are_cut_off(reward, hostile, answer):
    first, second = scored([reward | {"timeout": 2, "workers": 1}], [hostile, "7"], answer=answer)
    assert (first.reward, second.reward) == (None, 1)
    assert "did not finish" in first.error


def test_an_async_function_is_cut_off():
    async def never(completion):
        await asyncio.Event().wait()

    assert "did not finish in 0.05 s" in scored([{"name": never, "timeout": 0.05}], ["x"])[0].error


def test_a_schema_may_come_from_the_row():
    assert rewards(["json_schema"], ["1", "[]"], schema='{"type": "array"}') == [0, 1]
