"""`reward: math` against published labels. Run with `-s` to see the figures."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

import keel

pytestmark = pytest.mark.real


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def scored(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return keel.score("rows.jsonl", "math")


def test_it_agrees_with_gsm8ks_labels(data):
    rows = scored(
        {"completion": attempt["solution"], "answer": row["ground_truth"], "label": attempt["is_correct"]}
        for row in lines(data / "gsm8k/example_model_solutions.jsonl")
        for attempt in row.values()
        if isinstance(attempt, dict)
    )
    agreed = sum(row["reward"] == row["label"] for row in rows)
    print(f"\nGSM8K: agrees on {agreed} of {len(rows)}")
    assert agreed >= 0.995 * len(rows) > 4000


def test_it_accepts_each_math_500_solution_and_few_under_another_answer(data):
    problems = lines(data / "math500/test.jsonl")
    own, others = (
        [row["reward"] for row in scored({"completion": p["solution"], "answer": q["answer"]} for p, q in pairs)]
        for pairs in (zip(problems, problems, strict=True), pairwise(problems))
    )
    print(f"\nMATH-500: accepts {own.count(1)} of 500, and {others.count(1)} of 499 under the next problem's answer")
    assert own == [1] * 500
    assert others.count(0) > 490
