import json

import pytest
from scipy import stats

import keel
from toys import Aim, control


def train(seed, lr, *overrides):
    recipe = control(Aim, {"seed": seed, "eval": {"episodes": 30}}, lr=lr, steps=1024, rollout=32, batch_size=128)
    return keel.train(recipe, *overrides, out=f"{lr}-{seed}{''.join(overrides)}", quiet=True)


def test_two_runs_are_paired_by_task_and_judged_as_checkpoints(command):
    idle, learnt = train(0, 0), train(0, 0.01)
    result = json.loads(command("compare", idle.path, learnt.path, "--json")[1])
    expected = stats.ttest_rel(*(run.read("scores.json")["scores"] for run in (learnt, idle))).confidence_interval()
    assert (result["arms"][1]["gain"]["low"], result["arms"][1]["gain"]["high"]) == pytest.approx(tuple(expected))
    assert (result["unit"], result["verdicts"]) == ("task", ["0.01-0 is better than 0-0."])
    assert (
        "0-0 is worse than 0.01-0.\nThis concerns these checkpoints." in command("compare", learnt.path, idle.path)[1]
    )


def test_seeds_of_each_recipe_are_judged_as_methods():
    runs = [train(seed, lr) for seed in range(3) for lr in (0, 0.01, 1e-9)]
    result = keel.compare(*runs)
    assert result["verdicts"] == [
        "online.lr=0.01 is better than online.lr=0.0.",
        "The data cannot tell online.lr=1e-09 from online.lr=0.0.",
    ]
    means = [[run.summary["after"]["mean"] for run in runs[arm::3]] for arm in (1, 0)]
    expected = stats.ttest_ind(*means, equal_var=False).confidence_interval(0.975)
    assert (result["unit"], result["arms"][1]["gain"]["low"]) == ("seed", pytest.approx(expected.low))
    assert keel.compare(*runs[:4])["unit"] == keel.compare(*runs[::3])["unit"] == "task"


def test_language_runs_on_other_rows_are_another_method(recipe, tmp_path):
    runs = []
    for name in ("a", "b"):
        (tmp_path / f"{name}.csv").write_text("prompt,answer\n" + "".join(f"{name}{n},1\n" for n in range(4)))
        data = {"train": f"{name}.csv", "eval": [{"prompt": f"q{n}", "answer": "1"} for n in range(3)]}
        for _ in range(2):
            runs.append(keel.train(recipe({"data": data, "seed": len(runs)}, steps=1), out=str(len(runs)), quiet=True))
    assert [arm["runs"] for arm in keel.compare(*runs)["arms"]] == [["0", "1"], ["2", "3"]]


def test_what_cannot_be_compared_is_refused():
    run = train(0, 0)
    with pytest.raises(keel.UserError, match=r"not scored alike: they differ in eval\.sensor_noise"):
        keel.compare(run, train(0, 0, "eval.sensor_noise=1"))
    with pytest.raises(keel.UserError, match="two different runs"):
        keel.compare(run, run)
    run.write("summary.json", run.summary | {"status": "failed"})
    with pytest.raises(keel.UserError, match="has not finished"):
        keel.compare(run, train(1, 0))
