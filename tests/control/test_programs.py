import pytest
import torch

import keel
from keel.control.optimisers import Adam
from keel.control.programs import native
from keel.control.programs.program import Program, Programs
from keel.run.progress import Progress
from toys import Counter, control


def regression(width=8):
    """A step on noisy inputs, which reads its weights again after changing them."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in [(3, width), (width, width), (width, 1)]))
    optimiser, data, rate = Adam(network), torch.randn(width, 4), torch.tensor(1e-3)

    def step():
        inputs = data[:, :3] + torch.randn(width, 3)
        optimiser.descend((network(inputs)[:, 0] - data[:, 3]).square().mean(), rate)
        return {"after": network(inputs).mean()}

    return step, optimiser.vector


def plainly(width):
    step, weights = regression(width)
    torch.manual_seed(1)
    return sum(step()["after"].item() for _ in range(3)) / 3, weights


@pytest.mark.parametrize("width", [8, 160])
def test_a_program_does_what_its_function_does(width):
    step, weights = regression(width)
    before = weights.clone()
    program = Program(step, torch.Generator().manual_seed(1))
    assert torch.equal(weights, before)
    for _ in range(3):
        program()
    mean, expected = plainly(width)
    assert program.metrics() == {"after": pytest.approx(mean, abs=1e-5)}
    torch.testing.assert_close(weights, expected)


def test_machine_code_does_the_same_and_is_built_once(capsys):
    for built_before in (False, True):
        step, weights = regression(160)
        programs = Programs(torch.Generator().manual_seed(1))
        program = programs.add(step, calls=1e9)
        with programs.running(None, Progress()):
            for _ in range(3):
                program()
        assert program.compiled
        assert ("Compiling" in capsys.readouterr().err) != built_before
        mean, expected = plainly(160)
        assert program.metrics() == {"after": pytest.approx(mean, abs=1e-5)}
        torch.testing.assert_close(weights, expected)
    assert [file.suffix for file in native.cache_folder().iterdir()] == [".so"]


def test_a_tensor_made_inside_is_new_at_each_call():
    def count():
        total = torch.tensor(1.0)
        total += 2
        return {"total": total}

    program = Program(count, torch.Generator())
    for _ in range(3):
        program()
    assert program.metrics() == {"total": 3}


def test_a_short_run_is_not_compiled():
    run = keel.train(control(Counter, {"compile": None}), quiet=True)
    assert (run.summary["status"], native.cache_folder().exists()) == ("finished", False)


@pytest.mark.parametrize(("compiler", "note"), [("no-such-c++", "no C++ compiler"), ("false", "without compiling")])
def test_it_works_without_a_compiler(monkeypatch, capsys, compiler, note):
    monkeypatch.setenv("CXX", compiler)
    threads = torch.get_num_threads()
    assert keel.train(control(Counter, {"compile": True})).summary["status"] == "finished"
    assert note in capsys.readouterr().err
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "escape",
    [lambda x: x.numpy(), lambda x: 1 if x.sum() > 0 else 0, lambda x: x[x > 0], lambda x: torch.randint(3, [1])],
)
def test_what_a_trace_would_get_wrong_is_refused(escape):
    static = torch.ones(2)
    with pytest.raises(keel.UserError, match="inside the update"):
        Program(lambda: escape(static.mul_(2)), torch.Generator())
    assert static.tolist() == [1, 1]
